"""How import scales with the rows of a CSV file, and how soon it refuses input past its limits.

    python benchmarks/importing.py [ROWS]

ROWS (by default 1,000,000) is compared with a tenth as many. Each import runs in a process of its own, and is timed
from after Python's start-up, so no fixed cost flatters the ratio. Refusals are timed as whole commands. Prints JSON.
"""

import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CAPTIONS_PER_IMAGE = 5
_IMPORT = """
import sys, time
from memcap_ray.data.importer import import_dataset
wall, cpu = time.perf_counter(), time.process_time()
dataset = import_dataset(sys.argv[1], sys.argv[2], no_images=sys.argv[3] == "True")
print(time.perf_counter() - wall, time.process_time() - cpu, dataset.manifest.captions)
"""


def run(*arguments: object) -> tuple[int, str, dict[str, float]]:
    """A Python process's exit status, last line and cost."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        said = process.stdout.read().strip().splitlines()[-1]
        _, status, usage = os.wait4(process.pid, 0)
    cost = {
        "wall_seconds": round(time.perf_counter() - started, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_gb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }
    return os.waitstatus_to_exitcode(status), said, cost


def png(width: int, height: int, kind: bytes, lines: bytes) -> bytes:
    """Written by hand, since Pillow would need a bomb's pixels in memory."""
    chunks = [b"IHDR" + struct.pack(">II", width, height) + kind + bytes(3), b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def scaling(folder: Path, rows: int, images: bool, facts: bool = False) -> dict[str, Any]:
    """With images, each of 8 x 8 pixels has five rows. Without, every row is an image, which takes the most memory.

    With `facts`, each row has three more columns.
    """
    rows_per_image = CAPTIONS_PER_IMAGE if images else 1
    for number in range(rows // rows_per_image if images else 0):
        (folder / str(number // 1000)).mkdir(exist_ok=True)
        pixels = (b"\0" + number.to_bytes(3) * 8) * 8
        (folder / f"{number // 1000}/{number}.png").write_bytes(png(8, 8, b"\x08\x02", pixels))
    costs = {}
    for count in (rows // 10, rows):
        with (folder / "rows.csv").open("w") as table:
            table.write(f"image,caption{',breed,colour,number' if facts else ''}\n")
            for row in range(count):
                name = f"{row // rows_per_image // 1000}/{row // rows_per_image}.png"
                others = f",Border collie,Brown,{row}" if facts else ""
                table.write(f'{name},"A brown dog, number {row}, runs through the long grass beside a lake."{others}\n')
        status, said, cost = run("-c", _IMPORT, folder / "rows.csv", folder / f"out-{count}", not images)
        if status or int(said.split()[2]) != count:
            raise SystemExit(f"the import of {count} rows failed: {said}")
        wall, cpu = (round(float(value), 2) for value in said.split()[:2])
        costs[str(count)] = {**cost, "wall_seconds": wall, "cpu_seconds": cpu}
    small, large = costs.values()
    return costs | {
        f"{kind}_ratio": round(large[f"{kind}_seconds"] / small[f"{kind}_seconds"], 1) for kind in ("wall", "cpu")
    }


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


def refusals(folder: Path) -> dict[str, Any]:
    costs = {}
    for source in write_oversized(folder):
        command = "from memcap_ray.cli.main import main; main()"
        status, said, cost = run("-c", command, "data", "import", source, "--out", folder / "out")
        if status != 2:
            raise SystemExit(f"{source.name} was not refused: {said}")
        del cost["peak_gb"]  # a child starts with its parent's peak, and this process has held the caption
        costs[source.name] = {**cost, "message": said.replace(f"{folder}/", "")[:140]}
    return costs


def measure(rows: int = 1_000_000) -> dict[str, Any]:
    parts = {
        "with_images": lambda folder: scaling(folder, rows, images=True),
        "no_images": lambda folder: scaling(folder, rows, images=False),
        "with_facts": lambda folder: scaling(folder, rows, images=False, facts=True),
        "refusals": refusals,
    }
    results = {}
    for name, part in parts.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = part(Path(folder))
    return results


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:2])), indent=2))
