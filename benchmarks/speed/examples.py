"""Real photos for the parts that time whole commands, and the means to run and measure such a command.

The folder that `--data` names holds `products/products.csv` and `ucm/dataset.json`, each with `images/` beside it.
"""

import csv
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.speed.timing import Setup

THIS_CHECKOUT = Path(__file__).parents[2]
EXAMPLES = 300


class Photo(NamedTuple):
    file: str
    captions: list[str]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def photos(setup: Setup, dataset: str, split: str) -> list[Photo]:
    """Return a split of `products` or `ucm`, in an order whose first rows are a fair sample."""
    folder = Path(setup.data or "", dataset)
    if dataset == "products":
        with (folder / "products.csv").open(newline="") as file:
            rows = [(row["image"], [row["caption"]], row["split"]) for row in csv.DictReader(file)]
    else:
        images = json.loads((folder / "dataset.json").read_bytes())["images"]
        rows = [(row["filename"], [line["raw"] for line in row["sentences"]], row["split"]) for row in images]
        random.Random(0).shuffle(rows)  # they are sorted by class
    return [Photo(str(folder / "images" / name), captions) for name, captions, within in rows if within == split]


def new_photos(setup: Setup, count: int) -> Path:
    """Return a folder of links to shop photos that are not among the examples."""
    if not (folder := setup.scratch / f"photos-{count}").exists():
        folder.mkdir()
        for photo in photos(setup, "products", "train")[EXAMPLES:][:count]:
            (folder / Path(photo.file).name).symlink_to(photo.file)
    return folder


def auto_arguments(setup: Setup, dataset: str, count: int, out: Path) -> list[object]:
    """Return the arguments of `run auto` on a table of the first `count` training photos and their captions."""
    table, examples = setup.scratch / f"{dataset}-{count}.csv", photos(setup, dataset, "train")[:count]
    with table.open("w", newline="") as file:
        rows = [(Path(photo.file).name, caption) for photo in examples for caption in photo.captions]
        csv.writer(file).writerows([("image", "caption"), *rows])
    return ["run", "auto", f"data.source={table}", f"data.images={Path(examples[0].file).parent}", f"out={out}"]


def bank_of(setup: Setup, dataset: str = "products", precision: str = "auto") -> Path:
    """Return the bank that `run auto` makes of `EXAMPLES` photos. It is made once, and `--banks` keeps it."""
    out = (setup.banks or setup.scratch) / f"{dataset}-{EXAMPLES}-{precision}"
    if not (out / "report.json").exists():
        memcap(setup, [*auto_arguments(setup, dataset, EXAMPLES, out), f"precision={precision}"])
    return out / "memory"


def memcap(setup: Setup, arguments: Sequence[object], checkout: Path = THIS_CHECKOUT) -> Cost:
    return python(setup, "from memcap_ray.cli.main import main; main()", arguments, checkout)


def python(setup: Setup, script: str, arguments: Sequence[object] = (), checkout: Path = THIS_CHECKOUT) -> Cost:
    """Run a script in a new process, with a tracker of the benchmark's own. Its output goes to stderr."""
    variables = {"PYTHONPATH": str(checkout), "MLFLOW_TRACKING_URI": f"sqlite:///{setup.scratch}/mlflow.db"}
    command, started = [sys.executable, "-P", "-c", script, *map(str, arguments)], time.perf_counter()
    with (
        subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr) as process,
        ThreadPoolExecutor() as pool,
    ):
        peak_bytes = pool.submit(_peak_bytes, psutil.Process(process.pid))
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak_bytes.result())


def _peak_bytes(process: psutil.Process) -> int:
    """Watch a process until it ends. The system's own figure for a child starts from its parent's size."""
    peak = 0
    with suppress(psutil.NoSuchProcess):
        while True:
            time.sleep(0.1)
            peak = max(peak, process.memory_info().rss)
    return peak


def median_costs(*commands: Callable[[], Cost], rounds: int = 9) -> list[Cost]:
    """Run the commands in turn, after one round to warm up, and return each one's medians."""
    _, *costs = ([command() for command in commands] for _ in range(1 + rounds))
    return [Cost(*medians) for medians in np.median(costs, axis=0)]


def compared(ours: Cost, theirs: Cost) -> str:
    cpu = f"{ours.cpu_seconds:.1f} against {theirs.cpu_seconds:.1f}"
    return f"{ours.seconds:.1f} s against {theirs.seconds:.1f}; of CPU time, {cpu}"
