"""A correction is for its image: what it leaves alone, what passes for a copy, and many at once."""

import io
import shutil
from pathlib import Path
from random import Random

import pytest
from PIL import Image

from memcap_ray import Captioner, InputError
from memcap_ray.building.rebuilding import rebuild_bank, repair_bank
from memcap_ray.data.scenes import SceneObject, draw_scene
from memcap_ray.encoders.base import sketch, sketches_match
from memcap_ray.memory.bank import adding, edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import MemoryReader
from memcap_ray.memory.settings import Consensus
from memcap_ray.methods.mixture import Mixing
from tests.support import copy_of, make_scenes

MIXINGS = [
    Mixing(k=4, weight=0.99, temperature=0.05),
    Mixing(k=4, weight=0.99, temperature=0.05, nearest_images=2),
    Mixing(k=8, weight=0.5, consensus=Consensus()),
]


def drawn(shape, colour="orange"):
    return draw_scene([SceneObject("small", colour, shape, "right")], Random(0))


def saved(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.parametrize("mixing", [*MIXINGS, "ngram"])
def test_only_teaching_changes_anything_about_another_image(request, model, bank, files, tmp_path, mixing):
    if mixing == "ngram":
        model, bank = request.getfixturevalue("ngram_model"), request.getfixturevalue("ngram_bank")
    own = shutil.copytree(bank.path, tmp_path / "memory")
    if mixing != "ngram":
        edits.set_method(own, mixing)
    captioner, others = Captioner.load(model.source, own), [drawn("ring"), *files[:4]]
    before = captioner.explain(others)
    captioner.correct(drawn("star"), "SKU-4471 on the right.")
    assert captioner.explain(others) == before
    captioner.correct(drawn("star"), "SKU-4471 on the right.", teach=True)
    assert "SKU-4471" in str(captioner.explain(others[0]).to_dict())


def test_a_bank_of_untaught_corrections_alone_is_an_empty_one_for_other_images(
    ngram_model, ngram_bank, files, tmp_path
):
    captioner = Captioner.load(ngram_model.source, shutil.copytree(ngram_bank.path, tmp_path / "memory"))
    captioner.remove([record.id for record in captioner.list_memory().records])
    before = captioner.caption(files[1])
    captioner.correct(files[0], "Mine")
    assert captioner.caption(files[:2]) == ["Mine", before]


def test_copies_pass_and_another_drawing_with_the_same_sketch_does_not(model, own_bank):
    captioner, original = Captioner.load(model.source, own_bank), saved(drawn("diamond"))
    captioner.correct(original, "Mine.")
    copies = [copy_of(io.BytesIO(original), *how) for how in ((0.33, 80), (0.5, 50), (1, 30), (3, 85))]
    assert captioner.caption(copies) == ["Mine."] * 4
    others = [drawn("circle"), drawn("star"), drawn("ring")]
    assert all(sketches_match(sketch(drawn("diamond")), sketch(other)) for other in others)
    assert [result.pinned for result in captioner.explain(others)] == [None] * 3


def test_an_exact_pin_tells_one_pixel_apart_in_any_lossless_format_and_wins_over_a_copys(model, own_bank):
    captioner, (plain, first, second) = Captioner.load(model.source, own_bank), (drawn("ring") for _ in range(3))
    first.putpixel((3, 3), (240, 240, 240))
    second.putpixel((3, 3), (241, 240, 240))
    before = captioner.caption(plain)
    captioner.correct_many([first, second], ["First.", "Second."], exact=True)
    images = [saved(first, "BMP"), second, plain, copy_of(io.BytesIO(saved(first)), 1, 95)]
    assert captioner.caption(images[:3]) == ["First.", "Second.", before]
    captioner.correct(plain, "Any.")
    assert captioner.caption(images) == ["First.", "Second.", "Any.", "Any."]
    captioner.correct(saved(first, "TIFF"), "First again.", exact=True)
    assert captioner.caption(first) == "First again." and captioner.list_memory(corrections=True).total == 3


def test_stored_features_find_their_pins_with_and_without_the_file(model, own_bank, tmp_path):
    scenes = make_scenes(tmp_path / "scenes", train=2, val=2, test=2, seed=5)
    captioner, [first, second, *_] = Captioner.load(model.source, own_bank), scenes.examples("test")
    captioner.correct(first.image, "Own.", exact=True)
    captioner.correct(copy_of(second.image, 0.7, 80), "Of a copy.")
    assert [result.caption for result in captioner.explain_ids(scenes.location, [first.id, second.id])] == [
        "Own.",
        "Of a copy.",
    ]
    for example in (first, second):
        Path(example.image).unlink()
    assert [bool(result.pinned) for result in captioner.explain_ids(scenes.location, [first.id, second.id])] == [
        True,
        False,
    ]


def test_many_at_once_are_one_version_and_equal_one_at_a_time(model, bank, own_bank, files, tmp_path):
    together = Captioner.load(model.source, own_bank)
    singly = Captioner.load(model.source, shutil.copytree(bank.path, tmp_path / "singly"))
    texts = [f"Part {number} in red." for number in range(6)]
    done = together.correct_many(files[:6], texts, teach=True)
    assert done.ids == [singly.correct(*pair, teach=True).id for pair in zip(files, texts, strict=False)]
    assert together.caption(files) == singly.caption(files) and together.caption(files[:6]) == texts
    assert (
        done.bank_version == Bank(bank).version + 1 == together.correct_many(files[:6], texts, teach=True).bank_version
    )
    for images, message in (([files[7], b"text"], "not an image"), ([files[7]] * 2, "1 and 2 are the same file, with")):
        with pytest.raises(InputError, match=message):
            together.correct_many(images, texts[:2])
    assert Bank(own_bank).version == done.bank_version and edits.verify(own_bank).problems == []


def test_files_with_the_same_pixels_each_keep_their_own_caption_in_one_call(model, own_bank):
    captioner, twins = (
        Captioner.load(model.source, own_bank),
        [saved(drawn("ring"), file_format) for file_format in ("PNG", "BMP", "TIFF")],
    )
    captioner.correct(twins[1], "Old.")
    captioner.correct_many(twins, ["One.", "Two.", "Three."])
    assert captioner.caption(twins) == ["One.", "Two.", "Three."] and captioner.list_memory(corrections=True).total == 3


def test_a_lookalike_in_the_bank_is_named_unless_the_pin_is_exact(model, own_bank, scenes):
    captioner, example = Captioner.load(model.source, own_bank), next(scenes.examples("train"))
    copy = copy_of(example.image, 0.8, 80)
    assert [captioner.correct(copy, "Mine.", exact=exact).lookalikes for exact in (False, True)] == [[example.id], []]


def test_a_file_that_changes_before_it_is_stored_fails_the_edit(model, own_bank, files, tmp_path):
    def changed_first(*arguments):
        shutil.copy(files[1], file)
        return adding.add(*arguments)

    file, version = shutil.copy(files[0], tmp_path / "a.png"), Bank(own_bank).version
    with pytest.raises(InputError, match="changed while it was being stored"):
        Captioner(model, MemoryReader.open(model, own_bank), add=changed_first).correct(file, "Mine.")
    assert (Bank(own_bank).version, list(own_bank.glob("pixels/*"))) == (version, [])


def test_a_rebuild_and_a_repair_keep_what_each_record_is(model, own_bank, files):
    captioner = Captioner.load(model.source, own_bank)
    captioner.correct(files[0], "Quiet.")
    captioner.correct(files[1], "Exact.", teach=True, exact=True)
    listed = captioner.list_memory(limit=None).records
    rebuild_bank(own_bank, model.source)
    edits.compact(own_bank)
    for file in own_bank.glob("segments/*.keys.safetensors"):
        file.unlink()
    repair_bank(own_bank)
    assert captioner.list_memory(limit=None).records == listed and all(record.added for record in listed[:2])
    copies = [copy_of(file, 0.7, 80) for file in files[:2]]
    assert [bool(result.pinned) for result in captioner.explain([*copies, Image.open(files[1])])] == [True, False, True]


def test_an_examples_pixels_are_compared_without_reading_the_banks_tables_again(model, bank, scenes, monkeypatch):
    captioner, example = Captioner.load(model.source, bank), next(scenes.examples("train"))
    same_pixels = saved(Image.open(example.image), "BMP")
    monkeypatch.setattr(Bank, "locate", None)  # its time grows with the bank
    assert captioner.explain(same_pixels).pinned.id == example.id
