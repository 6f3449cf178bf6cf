from itertools import product

import numpy as np
import pytest

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import SPLITS, hashed_split
from memcap_ray.data.images import load_image
from memcap_ray.data.scenes import (
    COLOURS,
    PLACES,
    RESERVED_SHAPE,
    SHAPES,
    SIZES,
    Coverage,
    SceneObject,
    ScenesConfig,
    coverage,
    generate_scenes,
    mentioned_objects,
)
from memcap_ray.text.words import sentences


def scenes(folder, **settings):
    return list(generate_scenes(ScenesConfig(**{"train": 20, "val": 4, "test": 4, **settings}), folder).examples())


def objects(example):
    return [SceneObject(**thing) for thing in example.truth["objects"]]


def test_pixels_and_captions_agree_with_the_truth(tmp_path):
    for example in scenes(tmp_path):
        assert len(set(example.captions)) == 3 and RESERVED_SHAPE not in {thing.shape for thing in objects(example)}
        for caption in example.captions:
            assert len(sentences(caption)) == 1 and mentioned_objects(caption) == objects(example)
        cells = np.asarray(load_image(example.image)).reshape(3, 48, 3, 48, 3).swapaxes(1, 2).reshape(9, -1, 3)
        painted = {
            (colour, place)
            for place, cell in zip(PLACES, cells, strict=True)
            for colour, rgb in COLOURS.items()
            if (cell == rgb).all(1).any()
        }
        assert painted == {(thing.colour, thing.place) for thing in objects(example)}


def test_a_paragraph_has_a_short_sentence_for_each_object_in_reading_order(tmp_path):
    examples = scenes(tmp_path, style="paragraph", min_objects=3, max_objects=6)
    assert {len(objects(example)) for example in examples} == {3, 4, 5, 6}
    for example in examples:
        (paragraph,) = example.captions
        assert mentioned_objects(paragraph) == sorted(objects(example), key=lambda thing: PLACES.index(thing.place))
        assert [len(sentence) <= 8 for sentence in sentences(paragraph)] == [True] * len(objects(example))


def test_the_seed_alone_decides_a_split(tmp_path):
    def val(name, **settings):
        return [(e.hash, e.captions) for e in scenes(tmp_path / name, **settings) if e.split == "val"]

    assert val("a", train=1) == val("b", train=3) != val("c", train=1, seed=1)


def test_no_scene_is_in_two_splits_even_when_there_are_few_to_choose_from(tmp_path):
    few = {"max_objects": 1, "required_shape": "star", "test": 25}
    splits = {}
    for example in scenes(tmp_path / "a", **few) + scenes(tmp_path / "b", seed=1, **few):
        (thing,) = objects(example)
        assert thing.shape == "star" and splits.setdefault(thing, example.split) == example.split


@pytest.mark.parametrize("shape", SHAPES)
def test_the_narrowest_config_has_scenes_for_every_split(shape):
    assert {hashed_split(" ".join(thing)) for thing in product(SIZES, COLOURS, [shape], PLACES)} == set(SPLITS)


@pytest.mark.parametrize(
    ("fields", "message"), [({"shapes": ["cat"]}, "no shape 'cat'"), ({"min_objects": 5}, "more than max_objects")]
)
def test_an_impossible_config_is_named(fields, message):
    with pytest.raises(InputError, match=message):
        validate(ScenesConfig, fields)


@pytest.mark.parametrize(
    ("caption", "covered", "invented", "wrong_size"),
    [
        ("A small red ring at the top left and a blue star at the top.", 2, 0, 0),
        ("a small red ring at the top left a large blue star at the top", 2, 0, 0),
        ("The top left has a large red ring. The top left has a large red ring.", 1, 0, 1),
        ("A small red ring at the top, and a large blue star at the top left.", 0, 2, 0),
        ("A green ring at the top left. A blue star.", 0, 2, 0),
        ("", 0, 0, 0),
    ],
)
def test_coverage(caption, covered, invented, wrong_size):
    things = [SceneObject("small", "red", "ring", "top left"), SceneObject("large", "blue", "star", "top")]
    truth = {"objects": [thing._asdict() for thing in things]}
    assert coverage(caption, truth) == Coverage(2, covered, invented, wrong_size)
