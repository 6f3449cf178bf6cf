"""The example of docs/reference/python.md, and what a mistaken plug-in is told."""

import re
from pathlib import Path

import pytest
import yaml

from memcap_ray import Captioner, InputError
from memcap_ray.building import extraction
from memcap_ray.core.config import Plugin
from memcap_ray.plugins import TrainableDecoder
from memcap_ray.training.loop import MODEL
from tests.support import train_here

ROOT = Path(__file__).parents[1]


def test_the_documented_example_extracts_on_ray_trains_and_captions(ray_cluster, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "FILE_IMAGES", (64, 64))
    documented = yaml.safe_load(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.S)[1]
    )
    settings = [f"{part}.{key}={value}" for part in ("model", "encoder") for key, value in documented[part].items()]
    model = train_here(scenes, tmp_path, *settings, "train.epochs=10", "scst={epochs: 1, batch_images: 48}")
    assert (type(model.decoder).__name__, type(model.encoder).__name__) == ("GruDecoder", "ColourEncoder")
    examples = list(scenes.examples("test"))
    captions = Captioner.load(tmp_path / MODEL).caption([example.image for example in examples])
    placed = [
        example.truth["objects"][0]["place"] in text.lower() for example, text in zip(examples, captions, strict=True)
    ]
    assert sum(placed) > len(examples) / 2


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("no_such_module:Decoder", {}, "put its folder on PYTHONPATH"),
        ("examples.my_parts:Nothing", {}, "has no attribute 'Nothing'"),
        ("builtins:print", {}, "not a subclass of memcap_ray.plugins.TrainableDecoder"),
        ("memcap_ray.plugins:TrainableDecoder", {}, "lacks reorder, start, step"),
        ("examples.my_parts:GruDecoder", {"wdth": 3}, "unexpected keyword argument 'wdth'"),
    ],
)
def test_a_mistake_is_named(path, options, message):
    with pytest.raises(InputError, match=message):
        Plugin(path=path, options=options).build(TrainableDecoder, vocabulary_size=5, region_width=2, image_width=2)
