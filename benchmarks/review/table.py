"""Time `memory correct --table` against `caption --table`, on the same training images and a copy of the bank.

    python -m benchmarks.review.table BANK DATASET [IMAGES]

Each is a whole command, with its start. Run it on an idle machine.
"""

import csv
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memcap_ray.data.dataset import Dataset


def timed(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("memcap"), *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - started


def main(bank: str, dataset: str, images: str = "1000") -> None:
    examples = {example.hash: example for example in Dataset(dataset).sample("train", None)}
    rows = [(example.image, example.captions[0]) for example in examples.values()][-int(images) :]
    with tempfile.TemporaryDirectory() as folder:
        copy, table = shutil.copytree(bank, f"{folder}/bank"), Path(folder, "fixes.csv")
        with table.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("image", "caption"), *rows])
        captioning = timed("caption", "--table", table, "--memory", copy)
        correcting = timed("memory", "correct", copy, "--table", table)
    print(f"{len(rows):,} images: captioned in {captioning:.0f} s, corrected in {correcting:.0f} s")
    print(f"Correcting takes {correcting / captioning:.2f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])
