"""`run auto` on shop titles, as one command, against the checkout that `--baseline` names."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.speed.examples import EXAMPLES, THIS_CHECKOUT, Cost, auto_arguments, compared, memcap
from benchmarks.speed.timing import Row, Setup
from memcap_ray.core.cache import CACHE_VARIABLE

FEW, WARM_UP = 40, 8


def measure(setup: Setup) -> Iterator[Row]:
    def run(name: str, count: int, checkout: Path) -> Cost:
        return memcap(setup, auto_arguments(setup, "products", count, setup.scratch / f"{name}-{count}"), checkout)

    assert setup.baseline
    run("baseline", WARM_UP, setup.baseline)  # it reads the weights from disk, and creates the tracker's store
    with patch.dict(os.environ, {CACHE_VARIABLE: str(setup.scratch / "empty-cache")}):
        first = run("first", FEW, THIS_CHECKOUT)
        for count in (FEW, EXAMPLES):
            ours, theirs = run("ours", count, THIS_CHECKOUT), run("baseline", count, setup.baseline)
            what = f"`run auto` on {count} examples: speed-up over the baseline"
            yield Row(what, theirs.seconds / ours.seconds, compared(ours, theirs))
            if count == FEW:
                what = "The same, the first time on a machine, when both towers are converted"
                yield Row(what, theirs.seconds / first.seconds, compared(first, theirs))
