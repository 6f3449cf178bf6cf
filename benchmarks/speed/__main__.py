"""python -m benchmarks.speed [PART ...] [--run DIR] [--device cuda] [--gguf DIR] [--json FILE]

DIR is what `memcap run` wrote. Without it, the parts that need one run the built-in scenes first. The parts `steps` and
`device` need torch alone, and neither Ray nor FAISS. Run it on an idle machine.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.timing import Row, Setup

NEED_A_RUN = ("decoding", "nearest", "shards", "ray_overhead", "pixels", "precision")
PARTS = ("startup", "steps", "device", *NEED_A_RUN, "scale", "million", "editing", "listing")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--device", default="cpu", help="for `steps`")
    parser.add_argument("--keys", type=int, default=10_000_000, help="for `scale`, which needs 2.2 KB of disk for each")
    parser.add_argument("--photos", type=int, default=64, help="for `pixels`")
    parser.add_argument("--gguf", type=Path, help="for `pixels`: SmolVLM's model.gguf and mmproj.gguf, for llama.cpp")
    parser.add_argument("--banks", type=Path, help="for `million`: keep its banks here, and use them again")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    parts, rows = options.parts or PARTS, list[Row]()
    with tempfile.TemporaryDirectory() as scratch:
        run = (options.run or Path(scratch, "run")).resolve()
        setup = Setup(run, options.device, options.keys, options.photos, options.gguf, options.banks, Path(scratch))
        if not options.run and set(NEED_A_RUN) & set(parts):
            command = [Path(sys.executable).with_name("memcap"), "run", "scenes", f"out={setup.run}"]
            subprocess.run(command, check=True, stdout=sys.stderr)
        print("| What | Measured | Target | Met | Detail |\n|---|---:|---|---|---|")
        for part in parts:
            for row in importlib.import_module(f"benchmarks.speed.{part}").measure(setup):
                print(row, flush=True)
                rows.append(row)
    if options.json:
        options.json.write_text(json.dumps([row._asdict() for row in rows], indent=2) + "\n")


if __name__ == "__main__":
    main()
