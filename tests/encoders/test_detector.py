import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.backbone import pool_boxes
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.detector import COLOURS, describe_boxes


@pytest.fixture
def detector(tiny):
    def load(name="detr", **settings):
        sizes = {"image_size": 32, "detector_size": 32, "regions": 4, "min_score": 0}
        config = EncoderConfig(kind="detector", detector=tiny(name), backbone=tiny("vit"), **sizes | settings)
        return load_encoder(config)

    return load


@pytest.mark.parametrize("name", ["detr", "conditional_detr", "yolos"])
def test_the_best_box_is_the_one_that_transformers_reports(detector, tiny, pictures, name):
    processor = transformers.AutoImageProcessor.from_pretrained(tiny(name))
    model = transformers.AutoModelForObjectDetection.from_pretrained(tiny(name))
    with torch.no_grad():
        output = model(processor(pictures[1], do_resize=False, return_tensors="pt").pixel_values)
    [detected] = processor.post_process_object_detection(output, threshold=0)
    best = detected["scores"].argmax()

    features = detector(name, vectors="detector").encode(pictures)[1]
    np.testing.assert_allclose(features.boxes_M4[1], detected["boxes"][best].clamp(0, 1), atol=1e-3)
    assert ["dining table", "couch", "cat"][detected["labels"][best]] in features.phrases[1]
    assert 2 <= len(features.vectors_MD) == len(features.boxes_M4) == len(features.phrases) <= 5


def test_a_batch_equals_its_images_one_at_a_time(detector, tiny, pictures):
    encoder = detector()
    grid = load_encoder(EncoderConfig(backbone=tiny("vit"), image_size=32))
    for picture, together in zip(pictures, encoder.encode(pictures), strict=True):
        [alone] = encoder.encode([picture])
        assert alone.phrases == together.phrases
        np.testing.assert_allclose(alone.vectors_MD, together.vectors_MD, atol=5e-3)
        np.testing.assert_allclose(alone.boxes_M4, together.boxes_M4, atol=1e-3)
        np.testing.assert_array_equal(alone.image_G, grid.encode([picture])[0].image_G)
        assert (alone.phrases[0], alone.boxes_M4[0].tolist()) == ("whole image", [0, 0, 1, 1])


def test_a_doubtful_label_is_not_said(detector, pictures):
    [features] = detector(min_score=1).encode(pictures[:1])
    assert all("area" in phrase for phrase in features.phrases[1:])


def test_every_setting_that_changes_the_output_changes_the_fingerprint(detector):
    changes = [{}, {"regions": 3}, {"detector_size": 64}, {"min_score": 0.5}, {"vectors": "detector"}]
    assert len({detector(**change).fingerprint for change in changes}) == len(changes)
    assert detector(grid=9).fingerprint == detector().fingerprint


def test_a_model_that_detects_nothing_is_refused(detector):
    with pytest.raises(InputError, match="cannot load the Hugging Face model"):
        detector("resnet")


def test_pooling_equals_the_mean_over_an_enlarged_map():
    map_HWD = np.random.default_rng(0).standard_normal((4, 5, 3), np.float32)
    enlarged = map_HWD.repeat(25, 0).repeat(20, 1).astype(float)
    boxes = [(0, 0, 100, 100), (13, 7, 58, 91), (41, 52, 43, 55), (90, 0, 100, 30)]
    expected = [enlarged[top:bottom, left:right].mean((0, 1)) for left, top, right, bottom in boxes]
    np.testing.assert_allclose(pool_boxes(map_HWD, np.array(boxes) / 100), expected, atol=1e-5)
    points = np.array([[0.5, 0.3, 0.5, 0.3], [1, 1, 1, 1]])
    np.testing.assert_allclose(pool_boxes(map_HWD, points), [map_HWD[1, 2], map_HWD[3, 4]], atol=1e-5)


def test_phrases_say_what_the_pixels_show():
    image = Image.new("RGB", (200, 100), "white")
    image.paste("saddlebrown", (0, 10, 80, 90))
    image.paste("blue", (170, 0, 190, 20))
    boxes = np.array([[0, 0.1, 0.4, 0.9], [0.85, 0, 0.95, 0.2], [0.4, 0.3, 0.6, 0.7], [1, 1, 1, 1]])
    assert describe_boxes(image, boxes, ["couch", "clock", "person", None]) == [
        "large brown couch on the left",
        "small blue clock at the top right",
        "person in the middle",
        "small white area at the bottom right",
    ]


def test_named_colours_are_recognised_and_a_mixture_has_none():
    whole = np.array([[0, 0, 1, 1]])
    for name in COLOURS:
        image = Image.new("RGB", (8, 8), {"brown": "sienna"}.get(name, name))
        assert describe_boxes(image, whole, ["cup"]) == [f"large {name} cup in the middle"]
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))
    assert describe_boxes(noise, whole, ["cup"]) == ["large cup in the middle"]
