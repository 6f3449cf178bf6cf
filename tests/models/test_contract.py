"""What search, SCST, the bank and serving assume of a decoder, over every kind of decoder."""

import pytest
import torch

from memcap_ray import Captioner
from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_features
from memcap_ray.memory.keys import teacher_batches
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import START
from tests import support

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
TEXTS = [["A red ring.", "There is a large blue square at the top. We see it."], ["Größe"], ["A small circle."]]
CUSTOM = ["model.kind=custom", "model.custom={path: 'examples.my_parts:GruDecoder', options: {width: 32}}"]


@pytest.fixture(scope="module", params=["lstm", "transformer", "imap", "pretrained", "custom"])
def any_model(request, scenes, tmp_path_factory):
    if request.param == "custom":
        return support.train_here(scenes, tmp_path_factory.mktemp("custom"), *CUSTOM)
    return request.getfixturevalue({"lstm": "model"}.get(request.param, f"{request.param}_model"))


@pytest.fixture(scope="module")
def files(scenes):
    return [example.image for example in scenes.examples("test")][:3]


@pytest.fixture(scope="module")
def features(any_model, files):
    return any_model.encode([load_image(file) for file in files])


@torch.no_grad()
def test_stepping_equals_teacher_forcing(any_model, features):
    decoder, (regions, captions) = any_model.decoder, next(teacher_batches(any_model, TEXTS, features))
    has_maps = any_model.is_trained  # a pretrained model gives them only when it is asked to
    state, steps = decoder.reorder(decoder.start(regions), captions.image_C), []
    for tokens_C in captions.inputs_CT.T:
        steps.append(decoder.step(state, tokens_C))
        state = steps[-1].state

    def stepped(name):
        return torch.stack([getattr(step, name) for step in steps], 1)[captions.mask_CT]

    torch.testing.assert_close(stepped("log_probs_RV"), decoder.log_probs(regions, captions), **CLOSE)
    torch.testing.assert_close(stepped("context_RH"), decoder.contexts(regions, captions), **CLOSE)
    assert stepped("context_RH").shape[1] == decoder.context_width
    assert stepped("log_probs_RV").shape[1] == len(any_model.vocabulary)
    assert stepped("attention_RM").shape[1] == regions.mask_BM.shape[1] * has_maps
    for shares in (stepped("log_probs_RV").exp(), *[stepped("attention_RM")] * has_maps):
        torch.testing.assert_close(shares.sum(1), torch.ones(len(shares)), **CLOSE)


@torch.no_grad()
def test_a_state_can_be_stepped_twice_and_its_rows_reordered(any_model, features):
    decoder, rows, tokens = any_model.decoder, torch.tensor([2, 0, 2, 2]), torch.tensor([10, 11, 12])
    state = decoder.step(decoder.start(any_model.regions(features)), torch.full((3,), START)).state
    state = decoder.step(state, tokens.flip(0)).state
    first = decoder.step(state, tokens).log_probs_RV
    moved = decoder.step(decoder.reorder(state, rows), tokens[rows]).log_probs_RV
    assert torch.equal(decoder.step(state, tokens).log_probs_RV, first)
    torch.testing.assert_close(moved, first[rows], **CLOSE)


@pytest.mark.parametrize("beam", [1, 3])
def test_a_batch_equals_its_images_one_at_a_time(any_model, features, beam):
    config = DecodeConfig(beam=beam, max_tokens=12)
    alone = [caption_features(any_model, [image], config)[0] for image in features]
    assert caption_features(any_model, features, config) == alone


def test_loading_it_again_gives_the_same_model(any_model, files):
    again = Model.load(any_model.source)
    assert again.fingerprint == any_model.fingerprint
    assert Captioner(again).caption(files) == Captioner(any_model).caption(files)


def test_a_memory_teaches_it_new_words_with_evidence_that_adds_up(any_model, files, scenes, tmp_path):
    key, mixing = KeyRecipe(kind="image_aware"), Mixing(k=4, temperature=0.001, weight=0.99)
    bank = support.make_bank(any_model, tmp_path / "bank", dataset=scenes, key=key, mixing=mixing, limit=12)
    captioner, texts = Captioner.load(any_model.source, bank), ["The AB-1234, of Größe XL.", "A 3.5 mm runway."]
    captioner.add(files[:2], texts)
    assert captioner.caption(files[:2], max_tokens=40) == texts
    words = captioner.explain(files[0], max_tokens=40).words
    assert [word.word for word in words][:6] == ["The", "AB-1234", ",", "of", "Größe", "XL"]
    for token in (token for word in words for token in word.tokens):
        assert token.p_memory == pytest.approx(
            sum(neighbour.share for neighbour in token.neighbours if neighbour.token == token.token)
        )
        assert token.p == pytest.approx(token.weight * token.p_memory + (1 - token.weight) * token.p_model, abs=1e-5)
    assert captioner.correct(files[2], "Not a <image> at all").after == "Not a <image> at all"
    assert "".join(word.word for word in captioner.explain(files[2]).words) == "Nota<image>atall"
