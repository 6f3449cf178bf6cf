import io
from random import Random

import numpy as np
import pytest
from PIL import Image

from memcap_ray.data.images import load_image
from memcap_ray.data.scenes import COLOURS, PLACES, SHAPES, SIZES, SceneObject, draw_scene
from memcap_ray.encoders.builtin import BuiltinEncoder

encode = BuiltinEncoder().encode


def image_vectors(images):
    return np.array([features.image_G for features in encode(images)], np.float32)


@pytest.fixture(scope="module")
def scenes():
    random = Random(0)
    contents = [
        [
            SceneObject(*(random.choice(list(kinds)) for kinds in (SIZES, COLOURS, SHAPES)), place)
            for place in random.sample(PLACES, 5)
        ]
        for _ in range(60)
    ]
    images = [draw_scene(things, random) for things in contents]
    return contents, images, encode(images)


@pytest.mark.parametrize("attribute", SceneObject._fields)
def test_a_linear_probe_reads_each_attribute_of_held_out_objects(scenes, attribute):
    contents, _, encoded = scenes
    pairs = [(thing, features) for things, features in zip(contents, encoded, strict=True) for thing in things]
    vectors = np.array([features.vectors_MD[PLACES.index(thing.place)] for thing, features in pairs], float)
    names, labels = np.unique([getattr(thing, attribute) for thing, _ in pairs], return_inverse=True)
    weights = np.linalg.lstsq(vectors[:200], np.eye(len(names))[labels[:200]], rcond=0.01)[0]
    assert np.array_equal((vectors[200:] @ weights).argmax(1), labels[200:])


def test_phrases_name_each_cells_colour(scenes):
    for things, _, features in zip(*scenes, strict=True):
        expected = {thing.place: f"{thing.colour} patch" for thing in things}
        assert features.phrases == [expected.get(place, "background") for place in PLACES]
    assert features.boxes_M4[PLACES.index("top right")] == pytest.approx([2 / 3, 0, 1, 1 / 3])


def test_a_copy_is_nearer_than_any_other_scene(scenes):
    images = scenes[1][:15]
    copies = []
    for image in images:
        image.resize((200, 120)).save(file := io.BytesIO(), "JPEG", quality=70)
        copies.append(load_image(file.getvalue()))
    cosines = image_vectors(copies) @ image_vectors(images).T
    assert cosines.diagonal().min() > 0.98 > 0.9 > cosines[~np.eye(15, dtype=bool)].max()


def test_similarity_falls_as_scenes_differ_more():
    star = SceneObject("large", "red", "star", "top")
    things = [star, star, star._replace(colour="blue"), star._replace(place="left")]
    things.append(SceneObject("small", "green", "square", "bottom"))
    first, *others = image_vectors([draw_scene([thing], Random(seed)) for seed, thing in enumerate(things)])
    cosines = [first @ other for other in others]
    assert cosines == sorted(cosines, reverse=True)


def test_any_image_gives_finite_features():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (7, 300, 3), np.uint8))
    for features in encode([Image.new("RGB", (1, 1)), Image.new("RGB", (50, 9), "grey"), noise]):
        assert np.abs(features.vectors_MD).max() <= 1.001
        assert np.linalg.norm(features.image_G.astype(float)) == pytest.approx(1, abs=0.01)
