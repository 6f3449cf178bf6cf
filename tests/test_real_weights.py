"""`run auto` with its default backbone's real weights, on drawings. The tag cases need them to see anything."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import pytest

from memcap_ray import Captioner
from memcap_ray.data.scenes import COLOURS
from tests.project import SHAPES, draw
from tests.test_cases import CASES

NEW = ["blue-square", "green-triangle", "red-circle", "yellow-star"]


def run_auto(cli, folder, *settings):
    done = cli("run", "auto", f"data.images={folder}/examples", f"out={folder}/run", *settings)
    assert done.code == 0, done.err
    return folder / "run/memory"


def tag_bank(cli, tmp_path_factory, case):
    folder = shutil.copytree(CASES / case, tmp_path_factory.mktemp("case") / case)
    return run_auto(cli, folder, f"data.source={folder}/keywords.csv", "data.caption_column=Keywords")


@pytest.fixture(scope="module")
def spaced_bank(real_siglip, cli, tmp_path_factory):
    """The cases whose tags are parted by a comma and a space all have these examples."""
    return tag_bank(cli, tmp_path_factory, "tags-required")


def tags_of(name):
    colour, shape = name.split("-")
    return ["icon", colour, "flat", shape, "isolated"]


def captions(cli, case, bank, *flags):
    done = cli("caption", CASES / case / "new", "--memory", bank, "--json", *flags)
    assert done.code == 0, done.err
    return [json.loads(line)["caption"] for line in done.out.splitlines()]


def test_most_titles_are_right_though_no_example_has_their_colour_and_shape_together(real_siglip, cli, tmp_path):
    rows = [
        (draw(tmp_path / f"examples/{colour}-{shape}.png", colour, shape), f"Acme {colour} {shape} badge")
        for colour, shape in itertools.product(COLOURS, SHAPES)
    ]
    held_back = dict(rows[:: len(SHAPES) + 1])
    with (tmp_path / "titles.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *(row for row in rows if row[0] not in held_back)])
    captioner = Captioner.load(memory=run_auto(cli, tmp_path, f"data.source={tmp_path}/titles.csv"))
    said = dict(zip(held_back, captioner.caption(list(held_back)), strict=True))
    assert len(said.items() & held_back.items()) >= 0.8 * len(held_back), said  # copying would get none


def test_tags_no_space(real_siglip, cli, tmp_path_factory):
    bank = tag_bank(cli, tmp_path_factory, "tags-no-space")
    assert captions(cli, "tags-no-space", bank) == [",".join(tags_of(name)) for name in NEW]
    without_flat = [",".join(tags_of(name)).replace("flat,", "") for name in NEW]
    assert captions(cli, "tags-no-space", bank, "--ban", "flat") == without_flat


def test_tags_required(spaced_bank, cli):
    said = captions(cli, "tags-required", spaced_bank, "--require", "sticker", "--require", "die cut")
    expected = [sorted([*tags_of(name), "sticker", "die cut"]) for name in NEW]
    assert [sorted(caption.split(", ")) for caption in said] == expected


def test_sidecar_unfamiliar(spaced_bank, cli, tmp_path):
    folder = shutil.copytree(CASES / "sidecar-unfamiliar/new", tmp_path / "new")
    done = cli("caption", folder, "--memory", spaced_bank, "--format", "txt")
    assert done.code == 0 and "1 unfamiliar" in done.out and "house.png" in done.err
    assert {file.name: file.read_text().strip() for file in Path(folder).glob("*.txt")} == {
        "red-circle.txt": ", ".join(tags_of("red-circle"))
    }
