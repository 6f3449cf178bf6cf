"""Measure the server, on a copy of a run's bank:

    python -m benchmarks.serving PART ... --run DIR --images DIR [--ray]

throughput  clients against in-process batched captioning of the same files, and the server's memory
banks       memory and throughput with 20 copies of the bank, whose requests are mixed, against one
shard       a shard's actor is killed; it needs --ray
edits       images are added, corrected and removed; then every process of the server is killed, and it is restarted
merge       one client's slowest caption while an HTTP edit, `memory correct` and `memory compact` merge large segments
stalled     captions and an edit while 200 uploads have stopped halfway
huge        the captioner's memory after the largest allowed JPEG and PNG are captioned, stored and shown

`shard` and `merge` need a bank with a word index. Leave OMP_NUM_THREADS unset, or the in-process baseline does not get
all the cores.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.serving.faults import edits, shard
from benchmarks.serving.load import CHECKED_FILES, Setup
from benchmarks.serving.strain import huge, merge, stalled
from benchmarks.serving.throughput import banks, throughput
from benchmarks.speed.timing import HEADER

PARTS = {part.__name__: part for part in (throughput, banks, shard, edits, merge, stalled, huge)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--run", type=lambda path: Path(path).resolve(), required=True, help="what `memcap run` wrote")
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEG or PNG files")
    parser.add_argument("--seconds", type=float, default=40, help="of load, in the first four parts")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--ray", action="store_true", help="serve on Ray, with shard actors")
    options = parser.parse_args()
    if "shard" in options.parts and not options.ray:
        parser.error("the part shard needs --ray")
    files = sorted(file for file in options.images.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(files) <= CHECKED_FILES:
        parser.error(f"{options.images} must hold more than {CHECKED_FILES} images")
    flags = ("--ray",) if options.ray else ()
    print(HEADER)
    for name in options.parts:
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short, for Ray's sockets
            bank = shutil.copytree(options.run / "memory", Path(folder, "memory"))
            setup = Setup(str(options.run / "model"), bank, files, options.seconds, options.clients, flags)
            for row in PARTS[name](setup):
                print(row, flush=True)


if __name__ == "__main__":
    main()
