"""How long the command takes to say what it can do."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.timing import Row, Setup, race


def measure(setup: Setup) -> Iterator[Row]:
    command = [Path(sys.executable).with_name("memcap"), "--help"]
    [seconds] = race(lambda: subprocess.run(command, check=True, capture_output=True), rounds=9)
    yield Row("`memcap --help`, seconds", seconds, at_most=0.5)
