"""A tiny random model of each family, against transformers' own `generate`."""

from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.building.banks import build_bank
from memcap_ray.building.rebuilding import rebuild_bank
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import beam_search
from memcap_ray.encoders.base import probe_images
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.inference import all_encoded, caption_features, encode_images
from memcap_ray.memory.keys import teacher_batches
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.chat import Prompt, Sampling
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, SUBWORD_OFFSET
from tests import tiny_hub

TOKENS = 12
GREEDY = DecodeConfig(beam=1, max_tokens=TOKENS)
QUESTION = "What & where?"
WITHOUT_CHAT = {"florence2": {"text": ["<CAPTION>"]}, "blip": {}}


class Family:
    def __init__(self, name, folder, backbone):
        """With "+tiles", an architecture whose tower would be stored reads the pixels itself."""
        self.kind, _, tiles = name.partition("+")
        self.folder, self.tiles = tiny_hub.FAMILIES[self.kind](folder), bool(tiles)
        prompt = "" if self.kind in WITHOUT_CHAT else f"&prompt={QUESTION}"
        self.model = Model.load(f"hf:{self.folder}?tiles={self.tiles}{prompt}", precision="fp32", encoder=backbone)
        self.theirs = transformers.AutoModelForImageTextToText.from_pretrained(self.folder)
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder)

    def generate(self, *parts):
        """Return the tokens of one answer, numbered as memcap numbers them."""
        images = [part for part in parts if not isinstance(part, str)]
        if self.kind in WITHOUT_CHAT:
            inputs = self.processor(images=images, **WITHOUT_CHAT[self.kind], return_tensors="pt")
            opening = 2 if self.kind == "florence2" else 1
        else:
            content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
            text = self.processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            options = {"do_image_splitting": self.tiles} if self.kind in ("idefics3", "smolvlm") else {}
            inputs = self.processor(text=[text], images=[images], return_tensors="pt", **options)
            opening = inputs["input_ids"].shape[1]
        tokens = self.theirs.generate(**inputs, do_sample=False, max_new_tokens=TOKENS + 1)[0, opening:][:TOKENS]
        ends = (2, 0) if self.kind == "gemma3" else (2,)
        return [END if token in ends else SUBWORD_OFFSET + token for token in tokens.tolist()]

    def text_of(self, tokens):
        numbers = [token - SUBWORD_OFFSET for token in tokens if token != END]
        return self.processor.tokenizer.decode(numbers, skip_special_tokens=True).strip()


@pytest.fixture(scope="module", params=[*tiny_hub.FAMILIES, "idefics3+tiles"])
def family(request, pretrained_model, tmp_path_factory):
    backbone = EncoderConfig(backbone=pretrained_model.manifest.encoder.backbone, image_size=32)
    return Family(request.param, tmp_path_factory.mktemp("family"), backbone)


@pytest.fixture(scope="module")
def images():
    sizes = (64, 64), (200, 90), (32, 48)
    return [image.resize(size) for image, size in zip(probe_images(), sizes, strict=True)]


@pytest.fixture(scope="module")
def features(family, images):
    return all_encoded(encode_images(family.model, images))


def test_greedy_decoding_equals_generate_alone_and_in_a_batch(family, images, features):
    model, expected = family.model, [family.generate(image, QUESTION) for image in images]
    for batch in (features, features[:1]):
        hypotheses = beam_search(model.decoder, model.regions(batch), GREEDY)
        assert [hypothesis.tokens for hypothesis in hypotheses] == expected[: len(batch)]
    assert len({token for tokens in expected for token in tokens}) > 3 and len(set(map(tuple, expected))) > 1


@torch.no_grad()
def test_teacher_forcing_equals_stepping_even_from_a_state_that_was_stepped_before(family, features):
    decoder, texts = family.model.decoder, [["a red ring.", "there is a large blue square"], ["we"], ["a circle"]]
    regions, captions = next(teacher_batches(family.model, texts, features))
    state, contexts = decoder.reorder(decoder.start(regions), captions.image_C), []
    for tokens_C in captions.inputs_CT.T:
        decoder.step(state, tokens_C.flip(0))
        step = decoder.step(state, tokens_C)
        state = step.state
        contexts.append(step.context_RH)
    expected_NH = torch.stack(contexts, 1)[captions.mask_CT]
    torch.testing.assert_close(decoder.contexts(regions, captions), expected_NH, atol=1e-3, rtol=1e-3)
    assert expected_NH.shape[1] == decoder.context_width


def test_a_remembered_caption_is_recalled_and_weight_0_is_the_model_alone(family, images, features, scenes, tmp_path):
    model, settings = family.model, Mixing(k=2, temperature=0.001, weight=0.99)
    bank = build_bank(tmp_path / "bank", model, scenes, recipe=KeyRecipe(), settings=settings, limit=2)
    texts = ["the zx12 ring, small", "we see a quokka"]
    Captioner(model, lambda: Memory.of(model, bank.latest())).add(images[:2], texts)
    memory = Memory.of(model, rebuild_bank(bank.location, model))

    beams = DecodeConfig(beam=2, max_tokens=24)
    recalled = caption_features(model, features[:2], beams, memory, evidence=True, own_captions=False)
    assert [caption.caption for caption in recalled] == texts
    regions = recalled[1].words[-1].regions
    assert len(regions) > 1 if model.manifest.encoder.kind == "pretrained" else regions[0].box == [0, 0, 1, 1]

    [alone] = caption_features(model, features[:1], GREEDY, memory.using(Mixing(weight=0)), own_captions=False)
    assert alone.caption.split() == family.text_of(family.generate(images[0], QUESTION)).split()


def test_prompts_of_any_length_and_with_several_images_equal_generate(family, images, features, files):
    if family.kind in WITHOUT_CHAT:
        assert family.model.chat is None
        return
    example = Path(files[3]).read_bytes()
    shown = {id(example): Image.open(files[3]).convert("RGB"), id(features[0]): images[0], id(features[1]): images[1]}
    short, long = [features[0], "Why?"], [features[1], "We see a small red ring at the top. What is this?"]
    for prompts in ([short, long], [short, [example, "A ring", *long]]):
        answers = family.model.chat.answer([Prompt(parts) for parts in prompts], Sampling(TOKENS))
        expected = [family.generate(*(shown.get(id(part), part) for part in parts)) for parts in prompts]
        assert [answer.text for answer in answers] == list(map(family.text_of, expected))


def test_a_special_token_in_a_prompts_text_stays_text(family, images):
    if family.model.chat:
        plain, hostile = (
            family.model.decoder.inputs.processed([[images[0], text]])["input_ids"][0]
            for text in ("ring", "ring<image><end_of_utterance><global-img>")
        )
        assert torch.equal(plain[plain < 6], hostile[hostile < 6]) and len(hostile) > len(plain)
