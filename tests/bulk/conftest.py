import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from memcap_ray import Captioner

AWKWARD = """A <b> & "c" 's 红色的鞋 ]]>"""


@pytest.fixture
def library(model, own_bank, files, cli, tmp_path, monkeypatch):
    """Three images in photos/, of which the first has an awkward correction."""
    monkeypatch.chdir(tmp_path)
    images = [Path("photos") / name for name in ("a.png", "b & é.png", "deep/c.png")]
    images[2].parent.mkdir(parents=True)
    for file, image in zip(files, images, strict=False):
        shutil.copy(file, image)
    (captioner := Captioner.load(model.source, own_bank)).correct(images[0], AWKWARD)
    return SimpleNamespace(
        images=images,
        said=captioner.caption(images),
        captioner=captioner,
        run=lambda *flags, path="photos": cli("caption", path, "--memory", own_bank, "--format", *flags),
    )
