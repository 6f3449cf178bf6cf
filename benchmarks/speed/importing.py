"""How import scales with the rows of a CSV file, and how soon it refuses input past its limits.

Each import runs in a process of its own, and is timed from after Python's start-up, so no fixed cost flatters the
ratio. Refusals are timed as whole commands.
"""

import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.speed.timing import Row, Setup

ROWS, CAPTIONS_PER_IMAGE = 1_000_000, 5
_IMPORT = """
import sys, time
from memcap_ray.data.importer import import_dataset
started = time.perf_counter()
dataset = import_dataset(sys.argv[1], sys.argv[2], no_images=sys.argv[3] == "True")
print(time.perf_counter() - started, dataset.manifest.captions)
"""


class Finished(NamedTuple):
    status: int
    last_line: str
    seconds: float
    peak_bytes: int


def run_python(*arguments: object) -> Finished:
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        last_line = process.stdout.read().strip().splitlines()[-1]
        _, status, usage = os.wait4(process.pid, 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(os.waitstatus_to_exitcode(status), last_line, time.perf_counter() - started, peak_bytes)


def png(width: int, height: int, kind: bytes, lines: bytes) -> bytes:
    """Written by hand, since Pillow would need a bomb's pixels in memory."""
    chunks = [b"IHDR" + struct.pack(">II", width, height) + kind + bytes(3), b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def scaling(folder: Path, what: str, images: bool) -> Row:
    """With images, each of 8 x 8 pixels has five rows. Without, every row is an image, and has three facts."""
    folder.mkdir()
    facts = not images
    rows_per_image = CAPTIONS_PER_IMAGE if images else 1
    for number in range(ROWS // rows_per_image if images else 0):
        (folder / str(number // 1000)).mkdir(exist_ok=True)
        pixels = (b"\0" + number.to_bytes(3) * 8) * 8
        (folder / f"{number // 1000}/{number}.png").write_bytes(png(8, 8, b"\x08\x02", pixels))
    seconds = []
    for count in (ROWS // 10, ROWS):
        with (folder / "rows.csv").open("w") as table:
            table.write(f"image,caption{',breed,colour,number' if facts else ''}\n")
            for row in range(count):
                name = f"{row // rows_per_image // 1000}/{row // rows_per_image}.png"
                others = f",Border collie,Brown,{row}" if facts else ""
                table.write(f'{name},"A brown dog, number {row}, runs through the long grass beside a lake."{others}\n')
        done = run_python("-c", _IMPORT, folder / "rows.csv", folder / f"out-{count}", not images)
        if done.status or int(done.last_line.split()[1]) != count:
            raise SystemExit(f"the import of {count} rows failed: {done.last_line}")
        seconds.append(float(done.last_line.split()[0]))
    detail = f"{seconds[0]:.1f} for a tenth of them; {done.peak_bytes / 1e9:.1f} GB at the peak"
    return Row(f"Seconds to import {ROWS:,} rows {what}", seconds[1], detail)


def write_oversized(folder: Path) -> list[Path]:
    """A pixel bomb, and a caption of 100 MB in each kind of file."""
    (folder / "bomb.png").write_bytes(png(30_000, 30_000, b"\x01\x00", bytes(30_000 * (1 + 30_000 // 8))))
    (folder / "bomb.csv").write_text("image,caption\nbomb.png,A dark night.\n")
    caption, pairs = "a dog " * (100_000_000 // 6), folder / "sidecar"
    pairs.mkdir()
    Image.new("RGB", (8, 8)).save(pairs / "a.png")
    (pairs / "a.txt").write_text(caption)
    with tarfile.open(folder / "caption.tar", "w") as tar:
        tar.add(pairs, ".")
    (folder / "caption.csv").write_text(f"image,caption\na.png,{caption}\n")
    (folder / "caption.jsonl").write_text(json.dumps({"image": "a.png", "caption": caption}))
    (folder / "caption.json").write_text(json.dumps([{"image": "a.png", "caption": caption}]))
    pq.write_table(pa.table({"image": ["a.png"], "caption": [caption]}), folder / "caption.parquet")
    write_workbook(folder / "caption.xlsx", caption)
    return [folder / "bomb.csv", pairs, *sorted(folder.glob("caption.*"))]


def write_workbook(file: Path, caption: str) -> None:
    """openpyxl cuts a cell to Excel's limit, so the caption goes into the saved XML."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["image", "caption"])
    book.active.append(["a.png", "CAPTION"])
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"CAPTION", caption.encode()))


def refusals(folder: Path) -> Row:
    folder.mkdir()
    seconds = {}
    for source in write_oversized(folder):
        command = "from memcap_ray.cli.main import main; main()"
        done = run_python("-c", command, "data", "import", source, "--out", folder / "out")
        if done.status != 2:
            raise SystemExit(f"{source.name} was not refused: {done.last_line}")
        seconds[source.name] = done.seconds
    slowest = max(seconds, key=seconds.__getitem__)
    detail = f"the slowest of {len(seconds)} files, {slowest}"
    return Row("Seconds to refuse a caption of 100 MB, or an image of 900 megapixels", seconds[slowest], detail)


def measure(setup: Setup) -> Iterator[Row]:
    yield scaling(setup.scratch / "with-images", "of tiny images", images=True)
    yield scaling(setup.scratch / "with-facts", "of facts, with `--no-images`", images=False)
    yield refusals(setup.scratch / "refused")  # last, since a child starts with its parent's peak memory
