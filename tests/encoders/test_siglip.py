import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from memcap_ray import Captioner
from memcap_ray.data.images import load_image
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.text import TextTower
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.models.store import Model
from tests import support


def test_the_image_and_text_vectors_are_siglips_own(siglip, files):
    image, texts = load_image(files[0]), ["A Red circle", "ring"]
    pixels = transformers.AutoImageProcessor.from_pretrained(siglip)(image, return_tensors="pt")
    tokenize = transformers.AutoTokenizer.from_pretrained(siglip)
    tokens = tokenize([text.lower() for text in texts], padding="max_length", max_length=16, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(siglip)(input_ids=tokens["input_ids"], **pixels)
    [features] = load_encoder(EncoderConfig(backbone=siglip)).encode([image])
    np.testing.assert_allclose(unit(features.image_G), expected.image_embeds[0], atol=2e-3)
    for _ in range(2):  # the second tower reads the tokenizer's copy in the cache
        np.testing.assert_allclose(TextTower(siglip)(texts), expected.text_embeds, atol=1e-5)


def test_a_model_of_format_2_keeps_the_mean_of_its_patches(siglip, files, tmp_path):
    dataset = support.make_scenes(tmp_path / "scenes", train=8, val=2, test=2)
    settings = "encoder.kind=grid", f"encoder.backbone={siglip}", "encoder.pooled=false", "train.epochs=1"
    model = support.train_here(dataset, tmp_path, *settings)
    expected, file = Captioner.load(model.location).caption(files[:2]), model.location.path / "manifest.json"
    manifest = json.loads(file.read_text()) | {"format_version": 2}
    del manifest["encoder"]["pooled"]
    file.write_text(json.dumps(manifest))
    assert not Model.load(model.location).encoder.backbone.pooled
    assert Captioner.load(model.location).caption(files[:2]) == expected


def test_a_model_of_format_3_keeps_the_phrases_that_its_run_retrieved(siglip, files, tmp_path):
    dataset = support.make_scenes(tmp_path / "scenes", train=8, val=2, test=2)
    settings = "encoder.kind=grid", f"encoder.backbone={siglip}", "encoder.phrases=[red, ring]", "train.epochs=1"
    model = support.train_here(dataset, tmp_path, *settings, "model.kind=imap")
    expected, file = Captioner.load(model.location).caption(files[:2]), model.location.path / "manifest.json"
    manifest = json.loads(file.read_text()) | {"format_version": 3}
    for encoder in (manifest["encoder"], manifest["training"]["settings"]["encoder"]):
        encoder["retrieved_phrases"] = 2
    file.write_text(json.dumps(manifest))
    assert Model.load(model.location).manifest == model.manifest
    assert Captioner.load(model.location).caption(files[:2]) == expected


@pytest.mark.parametrize("grid", [1, 2])
def test_each_region_retrieves_another_phrase_and_the_whole_image_the_best(siglip, files, grid):
    phrases, image = ("red", "blue", "ring", "square", "top", "left"), load_image(files[0])
    [features] = load_encoder(EncoderConfig(backbone=siglip, grid=grid, phrases=phrases)).encode([image])
    vectors_PG = TextTower(siglip)(phrases)
    assert features.phrases[0] == phrases[(unit(vectors_PG - vectors_PG.mean(0)) @ features.image_G).argmax()]
    assert len(set(features.phrases)) == 1 + grid**2


def test_a_tokenizer_that_works_in_python_is_used_as_it_is(siglip, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (tokenize := transformers.ByT5Tokenizer()).save_pretrained(folder)
    tokens = tokenize(["ring"], padding="max_length", max_length=16, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = transformers.SiglipTextModel.from_pretrained(folder)(input_ids=tokens).pooler_output
    np.testing.assert_allclose(TextTower(str(folder))(["Ring"]), unit(expected.numpy()), atol=1e-5)
