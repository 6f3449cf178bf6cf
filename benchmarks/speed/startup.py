"""How long the command takes to say what it can do and, with `--data`, to caption one photo."""

from collections.abc import Iterator

from benchmarks.speed.examples import bank_of, compared, median_costs, memcap, new_photos, python
from benchmarks.speed.timing import Row, Setup


def measure(setup: Setup) -> Iterator[Row]:
    [helping] = median_costs(lambda: memcap(setup, ["--help"]))
    yield Row("`memcap --help`, seconds", helping.seconds)
    if setup.data:
        arguments = ["caption", new_photos(setup, 1), "--memory", bank_of(setup)]
        ours, theirs = median_costs(lambda: memcap(setup, arguments), lambda: python(setup, "import torch"))
        what = "One photo, the whole command: time over `import torch`"
        yield Row(what, ours.seconds / theirs.seconds, compared(ours, theirs))
