"""The GPU's ways of working give the CPU's answers. They need torch alone, and run on the CPU too where they can."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from memcap_ray.decoding import search as decoding
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import ranked_beams, sample
from memcap_ray.encoders.base import Features
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder
from memcap_ray.memory.retrieval.device import DeviceIndex
from memcap_ray.memory.retrieval.neighbours import Hits
from memcap_ray.memory.retrieval.retrievers import DevicePart, DeviceRetriever, ShardRetriever
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.decoder import Captions, Regions
from memcap_ray.models.folder import Architecture
from memcap_ray.models.imap import model as imap_model
from memcap_ray.models.imap import words as imap_words
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import BREAK, END, SPECIAL_TOKENS, Vocabulary
from tests import support

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
VOCABULARY, WIDTH = Vocabulary(words=[*SPECIAL_TOKENS, *"abcdefgh"]), 12
CONFIG = DecodeConfig(max_tokens=9, trigram_penalty=1, max_sentences=2)
MIXING = Mixing(k=8, weight=0.9)
SIZES = {
    "lstm": {"embedding": 8, "hidden": 8, "attention": 8},
    "transformer": {"width": 16, "layers": 2, "heads": 2, "feed_forward": 8},
    "imap": {f"{part}_width": 8 for part in ("embedding", "hidden", "topic", "slot", "attention")} | {"epsilon": 0.3},
}
every_decoder = pytest.mark.parametrize("kind", SIZES)


def make(kind, device):
    torch.manual_seed(0)
    architecture = Architecture(model=ModelConfig(kind=kind, **SIZES), region_width=WIDTH, image_width=WIDTH)
    decoder, random = architecture.build(VOCABULARY).eval(), np.random.default_rng(0)
    with torch.no_grad():
        decoder.output.weight.mul_(3)
        decoder.output.bias[END] += 3 if kind == "imap" else 1
    features = [Features.of(random.normal(size=(count, WIDTH)), phrases=["a b"] * count) for count in (3, 1, 4, 2)]
    return decoder.to(device), Regions.collate(features, VOCABULARY, device)


class BruteForce:
    def __init__(self, keys, stored, live):
        self.keys, self.stored, self.live = keys.astype(np.float32), stored, live

    def search(self, queries, k):
        distances = np.where(self.live, np.square(queries[:, None] - self.keys).sum(2), np.inf)
        best = distances.argsort(1)[:, :k]
        return Hits(np.take_along_axis(distances, best, 1), best, self.stored[best], best)


def remembering(decoder, regions, device=None):
    """With keys on the device or, by default, on the host."""
    random = np.random.default_rng(1)
    stored, live = random.choice([END, BREAK, *range(4, 12), -77, -5], 300), random.random(300) < 0.8
    parts = random.normal(size=(300, decoder.context_width)), random.normal(size=(300, WIDTH))
    inputs = *(part.astype(np.float32) for part in parts), random.choice(stored, (300, 3))
    transform = KeyTransform.fit(KeyRecipe(kind="image_aware", context_dims=6), *inputs, np.arange(300))
    keys = transform.of_arrays(*inputs).astype(np.float16)
    retriever = ShardRetriever(BruteForce(keys, stored, live))
    if device:
        halves = [slice(0, 100), slice(100, 300)]
        parts = [DevicePart(DeviceIndex(keys[half], device), stored[half], live[half], half.start) for half in halves]
        retriever = DeviceRetriever(parts, device)
    return MemoryDecoder(decoder, retriever.open(regions.image_BG, len(VOCABULARY)), transform, MIXING)


def beams(decoder, regions):
    all_beams = [beam for image_beams in ranked_beams(decoder, regions, CONFIG) for beam in image_beams]
    new_words = decoder.search.vocabulary.new_words if hasattr(decoder, "search") else {}
    stored = {number: word for word, number in new_words.items()}
    numbers = [value for beam in all_beams for value in (beam.score, *beam.log_probs)]
    attention = torch.cat(
        [trace.attention_RM[row].cpu() for beam in all_beams for trace, row in zip(beam.traces, beam.rows, strict=True)]
    )
    return [[stored.get(token, token) for token in beam.tokens] for beam in all_beams], torch.tensor(numbers), attention


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(decoding, "keeps_finished_rows", lambda *_: True)
        for module in (imap_model, imap_words):
            monkeypatch.setattr(module, "can_branch", lambda _: False)

    return switch


@every_decoder
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_masking_finished_rows_and_searching_on_the_device_change_nothing(kind, device, as_on_a_gpu):
    decoder, regions = make(kind, "cpu")
    expected = [beams(candidate, regions) for candidate in (decoder, remembering(decoder, regions))]
    assert len({len(tokens) for tokens in expected[1][0]}) > 1
    if device == "cpu":
        as_on_a_gpu()
    decoder, regions = make(kind, device)
    tried = decoder, remembering(decoder, regions, torch.device(device)), remembering(decoder, regions)
    for candidate, (tokens, *numbers) in zip(tried, [*expected, expected[1]], strict=True):
        actual = beams(candidate, regions)
        assert actual[0] == tokens
        torch.testing.assert_close(list(actual[1:]), numbers, atol=1e-3, rtol=1e-3)
    drawn = sample(decoder, regions, CONFIG, per_image=3, greedy_first=True)
    greedy = ranked_beams(decoder, regions, CONFIG.model_copy(update={"beam": 1}))
    assert [beam.tokens for beam in drawn[::3]] == [image_beams[0].tokens for image_beams in greedy]
    assert all(END not in beam.tokens[:-1] for beam in drawn)


@needs_gpu
@every_decoder
def test_the_word_loop_never_makes_the_gpu_wait(kind, monkeypatch):
    decoder, regions = make(kind, "cuda")
    mixed, read_back = remembering(decoder, regions, torch.device("cuda")), torch.stack
    ranked_beams(mixed, regions, CONFIG)  # uploads the key transform
    steps, step = [], mixed.step

    def watched(*arguments):
        steps.append(torch.cuda.set_sync_debug_mode("error"))
        return step(*arguments)

    def after_the_loop(tensors, *arguments):
        if isinstance(tensors, tuple) and len(tensors) == len(steps) > 4:
            torch.cuda.set_sync_debug_mode("default")
        return read_back(tensors, *arguments)

    monkeypatch.setattr(mixed, "step", watched)
    monkeypatch.setattr(torch, "stack", after_the_loop)
    try:
        assert len(ranked_beams(mixed, regions, CONFIG)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@every_decoder
def test_bf16_gives_the_cpus_loss_and_gradients(kind):
    results = []
    for device in ("cpu", "cuda"):
        decoder, regions = make(kind, device)
        captions = Captions.collate(
            [[[4, 5, BREAK, 6, END]], [[7, END], [8, 9, END]], [[10, END]], [[11, END]]], device
        )
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            loss = decoder.loss(regions, captions, 0.1)
        loss.backward()
        results.append((loss.item(), torch.cat([parameter.grad.flatten().cpu() for parameter in decoder.parameters()])))
    assert results[1][0] == pytest.approx(results[0][0], rel=0.03)
    assert torch.cosine_similarity(results[0][1], results[1][1], 0) > 0.97


@needs_gpu
def test_a_pretrained_model_in_bf16_is_near_the_cpus(tmp_path):
    folder, results = support.tiny_pretrained(tmp_path), []
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8))
    for device in ("cpu", "cuda"):
        model = Model.load(folder, device)
        [features] = model.encode([image])
        regions = model.regions([features, replace(features, vectors_MD=features.vectors_MD[::-1])])
        tokens = [piece.token for piece in model.vocabulary.pieces("A red ring at the top.")]
        results.append(model.decoder.contexts(regions, Captions.collate([[tokens]] * 2, device)).float().cpu())
        assert len(ranked_beams(model.decoder, regions, DecodeConfig(max_tokens=5))) == 2
    assert torch.cosine_similarity(*results).mean() > 0.98
