"""`run auto` on shop titles, as one command, against the checkout that `--baseline` names."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.examples import EXAMPLES, THIS_CHECKOUT, Cost, auto_arguments, compared, memcap
from benchmarks.speed.timing import Row, Setup

FEW, WARM_UP = 40, 3


def measure(setup: Setup) -> Iterator[Row]:
    def run(name: str, count: int, checkout: Path) -> Cost:
        return memcap(setup, auto_arguments(setup, "products", count, setup.scratch / f"{name}-{count}"), checkout)

    assert setup.baseline
    # A first run reads the weights from disk, converts the towers, and creates the tracker's store.
    run("baseline", WARM_UP, setup.baseline)
    run("ours", WARM_UP, THIS_CHECKOUT)
    for count in (FEW, EXAMPLES):
        ours, theirs = run("ours", count, THIS_CHECKOUT), run("baseline", count, setup.baseline)
        what = f"`run auto` on {count} examples: speed-up over the baseline"
        yield Row(what, theirs.seconds / ours.seconds, compared(ours, theirs))
