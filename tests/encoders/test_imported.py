import base64
import json
import os

import numpy as np
import pytest
from PIL import Image

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.store import FeatureStore, encode_examples, sync_with_source

BOXES = np.array([[0, 0, 100, 50], [50, 25, 200, 100]], np.float32)


def vectors(seed, width=6):
    return np.random.default_rng(seed).normal(size=(2, width)).astype(np.float32)


def row(id, values, wrap=bytes.decode):
    return "\t".join([id, "200", "100", "2", *(wrap(base64.b64encode(array)) for array in (BOXES, values))])


def bottom_up(source, **settings):
    return EncoderConfig(kind="bottom_up", source=str(source), **settings)


@pytest.fixture
def described(tiny, tmp_path):
    def load(kind, content, **settings):
        source = tmp_path / "regions.json"
        source.write_text(json.dumps(content), "utf-8-sig")
        config = EncoderConfig(kind=kind, source=str(source), backbone=tiny("vit"), image_size=32, **settings)
        return load_encoder(config)

    return load


def test_densecap_and_visual_genome_boxes_over_grid_cells_give_those_cells(described, tiny, pictures, example):
    examples = [example("x", pictures[0], "7.jpg"), example("unknown", pictures[1])]  # the first is 80x40
    cells = load_encoder(EncoderConfig(backbone=tiny("vit"), image_size=32, grid=2)).encode(pictures[:1])[0]
    result = {
        "img_name": "7.jpg",
        "scores": [1, -3, 2],
        "boxes": [[301, 151, 310, 150], [1, 1, 5, 5], [-9, 1, 310, 150]],
        "captions": ["a dog", "worst", "the  sky "],
    }
    regions = [
        {"x": 0, "y": 0, "width": 40, "height": 20, "phrase": "the sky"},
        {"x": 40, "y": 20, "width": 40, "height": 20, "phrase": "a dog\n"},
    ]
    for kind, content in [
        ("densecap", {"opt": {"image_size": 600}, "results": [result]}),
        ("visual_genome", [{"id": 7, "regions": regions}]),
    ]:
        encoder = described(kind, content, regions=2)
        features, error = encode_examples(encoder, examples)
        assert features.phrases == ["whole image", "the sky", "a dog"]
        np.testing.assert_allclose(features.boxes_M4, cells.boxes_M4[[0, 1, 4]], atol=1e-6)
        np.testing.assert_allclose(features.vectors_MD, cells.vectors_MD[[0, 1, 4]], atol=2e-3)
        assert "has nothing for image unknown" in str(error)
        with pytest.raises(InputError, match="cannot compute from pixels"):
            encoder.encode(pictures)


def test_regions_that_do_not_fit_their_image_are_refused(described, pictures, example):
    far = [{"x": 400, "y": 300, "width": 50, "height": 50, "phrase": "a tree"}] * 3
    images = [{"id": id, "regions": far if id == 1 else []} for id in (1, 2, 3, 3)]
    examples = [example(id, pictures[0]) for id in "123"]
    resized, bare, twice = encode_examples(described("visual_genome", images), examples)
    assert "lie outside" in str(resized) and "2 entries" in str(twice)
    assert (bare.phrases, bare.vectors_MD.shape) == (["whole image"], (1, 16))


@pytest.mark.parametrize("kind", ["densecap", "visual_genome"])
@pytest.mark.parametrize("content", [{"images": []}, [1], {"results": [{"img_name": "1"}]}, {"regions": [{}], "id": 1}])
def test_a_file_of_another_shape_is_one_message(described, example, kind, content):
    with pytest.raises(InputError, match=r"regions\.json does not hold"):
        encode_examples(described(kind, content), [example("1")])


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("kind", "file", "name", "size", "phrase"),
    [
        ("densecap", "densecap_results.json", "14.jpg", (1500, 1000), "a group of people"),
        ("visual_genome", "vg_region_descriptions_image1.json", "1.jpg", (800, 600), "the clock is green in colour"),
    ],
)
def test_real_files(shared_data, described, example, kind, file, name, size, phrase):
    encoder = described(kind, json.loads((shared_data / "formats" / file).read_bytes()))
    [features] = encode_examples(encoder, [example(name, Image.new("RGB", size), name)])
    assert (len(features.phrases), features.phrases[1]) == (51, phrase)
    assert features.boxes_M4[1:, 2:].max(0).min() > 0.95  # the boxes reach the far edges, so their scale is right


def test_every_bottom_up_layout_gives_the_same_features(tmp_path, example):
    values = {"9": vectors(0), "391895": vectors(1)}
    (tmp_path / "plain.tsv").write_text("\n".join(row(*item) for item in values.items()))
    header = "image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures"
    lines = [header, *(row(*item, wrap=str) for item in values.items()), "", ""]
    (tmp_path / "windows.tsv").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    np.savez(tmp_path / "all.npz", **values)
    for folder in ("shards", "boxed", "bare"):
        (tmp_path / folder).mkdir()
    for shard, (id, array) in enumerate(values.items()):
        (tmp_path / "shards" / f"train.tsv.{shard}").write_text(row(id, array) + "\n")
        np.savez(tmp_path / "boxed" / id, x=array, bbox=BOXES, image_w=200, image_h=100)
        np.savez_compressed(tmp_path / "bare" / id, feat=array)

    fingerprints = set()
    for name in ("plain.tsv", "windows.tsv", "shards", "boxed", "bare", "all.npz"):
        encoder = load_encoder(bottom_up(tmp_path / name))
        fingerprints.add(encoder.fingerprint)
        encoded = encode_examples(encoder, [example("9"), example("val2014/COCO_val2014_000000391895.jpg")])
        for features, array in zip(encoded, values.values(), strict=True):
            np.testing.assert_array_equal(features.vectors_MD, array.astype(np.float16))
            np.testing.assert_allclose(features.image_G, array.mean(0), atol=1e-3)
            boxes = None if name in ("bare", "all.npz") else [[0, 0, 0.5, 0.5], [0.25, 0.25, 1, 1]]
            np.testing.assert_equal(features.boxes_M4, boxes)
    assert len(fingerprints) == 1


def test_features_of_another_sort_have_another_fingerprint(tmp_path):
    (tmp_path / "a.tsv").write_text(row("1", vectors(0)))
    (tmp_path / "b.tsv").write_text(row("1", vectors(0, width=8)))
    sorts = [("a.tsv", {}), ("b.tsv", {}), ("a.tsv", {"regions": 1}), ("a.tsv", {"source_tag": "vinvl"})]
    assert len({load_encoder(bottom_up(tmp_path / name, **more)).fingerprint for name, more in sorts}) == 4


def test_a_bad_row_names_its_line_and_fails_alone(tmp_path, example):
    rows = [row("1", vectors(0)), row("2", vectors(0))[:-9], row("3", vectors(0) * np.nan), row("4", vectors(0, 8))]
    (tmp_path / "f.tsv").write_text("\n".join([*rows, "5\t200"]))
    good, *errors = encode_examples(load_encoder(bottom_up(tmp_path / "f.tsv")), [example(id) for id in "12345"])
    assert good.vectors_MD.shape == (2, 6)
    for line, error in enumerate(errors, 2):
        assert isinstance(error, InputError) and f"f.tsv line {line}" in str(error)


def test_a_source_with_no_features_is_one_message(tmp_path):
    np.savez(tmp_path / "pickled.npz", one=np.array([{}]))
    (tmp_path / "text.npz").write_text("words")
    (tmp_path / "empty.tsv").touch()
    for name in ("pickled.npz", "text.npz", "empty.tsv", "absent.tsv"):
        with pytest.raises(InputError, match=name):
            load_encoder(bottom_up(tmp_path / name))
    with pytest.raises(InputError, match="needs a source"):
        validate(EncoderConfig, {"kind": "densecap"})
    with pytest.raises(InputError, match="reads no source"):
        validate(EncoderConfig, {"source": "features.tsv"})


def test_each_dataset_follows_its_own_source(tmp_path, example):
    only = example("1")
    home, away = (Dataset.write(tmp_path / name, name, [only]) for name in ("home", "away"))
    for seed, name in enumerate(["home.tsv", "away.tsv"]):
        (tmp_path / name).write_text(row("1", vectors(seed)))
    trained = bottom_up(tmp_path / "home.tsv")
    fingerprint = load_encoder(trained).fingerprint

    def check(dataset, config, seed, *, from_model, stored):
        store = FeatureStore(dataset, fingerprint)
        config = sync_with_source(store, config, from_model=from_model)
        assert (only.hash in store.addresses) == stored
        if not stored:
            store.write({only.hash: encode_examples(load_encoder(config), [only])[0]})
        np.testing.assert_array_equal(store.read([only.hash])[0].vectors_MD, vectors(seed).astype(np.float16))

    check(home, trained, 0, from_model=False, stored=False)
    check(away, bottom_up(tmp_path / "away.tsv"), 1, from_model=False, stored=False)
    check(away, trained, 1, from_model=True, stored=True)
    os.utime(tmp_path / "away.tsv", (0, 0))  # touched, and the same
    check(away, trained, 1, from_model=True, stored=True)
    (tmp_path / "away.tsv").write_text(row("1", vectors(2)))  # edited, at the same size
    check(away, trained, 2, from_model=True, stored=False)
    (tmp_path / "away.tsv").unlink()
    check(away, trained, 2, from_model=True, stored=True)
    check(away, trained, 0, from_model=False, stored=False)
    with pytest.raises(InputError, match=r"away\.tsv does not exist"):
        check(home, bottom_up(tmp_path / "away.tsv"), 0, from_model=False, stored=False)
