"""Features, banks and corrections do not depend on the precision that made them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from memcap_ray import Captioner, InputError
from memcap_ray.building.extraction import extract
from memcap_ray.cluster.ray_runtime import RayRuntime
from memcap_ray.data.images import load_image
from memcap_ray.data.scenes import ScenesConfig, generate_scenes
from memcap_ray.encoders.base import probe_images
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.precision import resolve_precision
from memcap_ray.encoders.pretrained import join_fp16
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime
from tests import support, tiny_hub

pytestmark = pytest.mark.slow

quick = pytest.mark.parametrize("precision", ["bf16", "int8"])


def test_a_precision_that_cannot_be_used_is_refused(cli, model):
    result = cli("caption", "a.jpg", "--model", model.source, "--precision", "fp8")
    assert result.code == 2 and "one of auto, fp32, bf16, int8" in result.err
    with pytest.raises(InputError, match="int8 is for CPUs"):
        resolve_precision("int8", torch.device("meta"))


@quick
@pytest.mark.parametrize("name", ["dinov2", "siglip", "resnet"])
def test_features_are_near_float32s_under_the_same_fingerprint(tiny, pictures, name, precision):
    config = EncoderConfig(backbone=str(tiny(name)), image_size=32, grid=2)
    exact, other = (load_encoder(config, "cpu", chosen) for chosen in ("fp32", precision))
    assert exact.fingerprint == other.fingerprint
    for ours, theirs in zip(other.encode(pictures), exact.encode(pictures), strict=True):
        assert (unit(ours.vectors_MD) * unit(theirs.vectors_MD)).sum(1).min() > 0.99
        assert name == "resnet" or not np.array_equal(ours.vectors_MD, theirs.vectors_MD)


def test_cells_that_siglips_head_pools_are_near_float32s(siglip, pictures):
    config = EncoderConfig(backbone=siglip, grid=2, phrases=("red", "ring"))
    ours, theirs = (load_encoder(config, "cpu", precision).encode(pictures)[0] for precision in ("int8", "fp32"))
    assert (unit(ours.vectors_MD) * unit(theirs.vectors_MD)).sum(1).min() > 0.99


@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_a_captioners_image_tokens_in_int8_are_near_float32s(tiny, tmp_path, kind):
    captioner, picture = str(tiny_hub.captioner(tmp_path, kind)), probe_images()[0]
    config = EncoderConfig(kind="pretrained", captioner=captioner, backbone=tiny("vit"), image_size=32)
    encoders = [load_encoder(config, "cpu", precision) for precision in ("int8", "fp32")]
    ours, theirs = (join_fp16(torch.tensor(encoder.encode([picture])[0].vectors_MD)) for encoder in encoders)
    assert encoders[0].runner.runtime == "ONNX Runtime" and torch.cosine_similarity(ours, theirs).mean() > 0.98


@quick
def test_a_pretrained_language_model_keeps_its_keys(pretrained_model, scenes, precision):
    examples = scenes.sample("test", 2)
    features = pretrained_model.encode([load_image(example.image) for example in examples])
    other = Model.load(pretrained_model.source, "cpu", precision)
    assert other.fingerprint == pretrained_model.fingerprint
    ours, theirs = (
        read_captions(compared, [e.captions for e in examples], features) for compared in (other, pretrained_model)
    )
    assert (unit(ours.contexts_NH) * unit(theirs.contexts_NH)).sum(1).mean() > 0.99


@quick
def test_a_correction_is_found_and_replaced_at_another_precision(pretrained_model, scenes, tmp_path, precision):
    bank = support.make_bank(pretrained_model, tmp_path / "bank", dataset=scenes, limit=4)
    file = scenes.sample("train", 1)[0].image
    exact, other = (Captioner.load(pretrained_model.source, bank, precision=chosen) for chosen in ("fp32", precision))
    exact.correct(file, "Mine.", id="fix")
    assert other.caption(file) == "Mine." and other.explain(file).pinned.similarity < 0.999999
    Image.open(file).save(saved_again := io.BytesIO(), "BMP")
    again = other.correct(saved_again.getvalue(), "Mine again.")
    assert (again.id, again.lookalikes, exact.caption(file)) == ("fix", [], "Mine again.")


def test_a_large_jpeg_is_decoded_small_except_in_float32(tiny):
    Image.new("RGB", (1600, 1200), "red").save(file := io.BytesIO(), "JPEG")
    config = EncoderConfig(backbone=str(tiny("vit")), image_size=128)
    sides = [load_encoder(config, "cpu", chosen).min_side for chosen in ("fp32", "bf16")]
    assert [load_image(file.getvalue(), min_side=side).size for side in sides] == [(1600, 1200), (400, 300)]


@pytest.mark.cluster
def test_a_worker_gets_the_jobs_precision(ray_cluster, siglip, tmp_path):
    def features(name, runtime):
        dataset = generate_scenes(ScenesConfig(train=130, val=0, test=0), tmp_path / name, "scenes")
        store = extract(dataset, EncoderConfig(backbone=siglip), runtime=runtime)
        return np.stack([image.image_G for image in store.of_examples(list(dataset.examples()))]).astype(float)

    on_ray, here, exact = (
        features("a", RayRuntime("bf16")),
        features("b", Runtime("bf16")),
        features("c", Runtime("fp32")),
    )
    assert np.abs(on_ray - here).mean() < np.abs(on_ray - exact).mean() / 4


def test_xe_learns_as_well_in_bf16(model, scenes, tmp_path):
    other = support.train_here(scenes, tmp_path, "train.epochs=12", "precision=bf16")
    ours, theirs = (compared.manifest.training["xe"]["curve"][-1]["loss"] for compared in (other, model))
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.15)
