import json
import zlib

import pytest
from PIL import Image

from memcap_ray.data.importer import import_dataset


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


@pytest.fixture
def put(folder):
    """Write a file in the source folder: bytes, text, a JSON value, or by default an image unlike the others."""

    def put(name, content=None):
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (8, 8), zlib.crc32(name.encode()) >> 8).save(file, "PNG")
        elif isinstance(content, bytes):
            file.write_bytes(content)
        elif isinstance(content, str):
            file.write_bytes(content.encode())
        elif name.endswith(".jsonl"):
            file.write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            file.write_text(json.dumps(content))
        return file

    return put


@pytest.fixture
def read(tmp_path, folder):
    def read(source, **options):
        examples = import_dataset(source, tmp_path / "out", **options).examples()
        return [(e.id, e.image.removeprefix(f"{folder}/"), e.captions, e.split) for e in examples]

    return read


@pytest.fixture
def skipped(tmp_path):
    """The reason for each id that `read` last left out."""

    def skipped():
        lines = map(json.loads, (tmp_path / "out/skipped.jsonl").read_bytes().splitlines())
        return {line["id"]: line["reason"] for line in lines}

    return skipped
