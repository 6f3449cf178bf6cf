"""python -m benchmarks.speed [PART ...] [--run DIR ...] [--data DIR] [--baseline DIR] [--device cuda]

`--run` is what `memcap run` wrote. Without it, the parts that need one run the built-in scenes first. The parts
`folder`, `growth`, `pixels` and `auto` need real photos in `--data`, and `auto` an earlier checkout in `--baseline`.
The parts `steps` and `device` need torch alone, and neither Ray nor FAISS. Run it on an idle machine.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.timing import HEADER, Setup
from memcap_ray.core.cpu import cpu_flags, cpu_name, thread_count

NEED_A_RUN = ("decoding", "memory", "captions", "keys", "shards", "ray_overhead")
NEED_DATA = ("folder", "auto", "pixels", "growth")
GENERATED = ("steps", "reward", "device", "scale", "million", "editing", "listing", "importing")
PARTS = ("startup", *NEED_A_RUN, *NEED_DATA, "precision", *GENERATED)


def absolute(path: str) -> Path:
    return Path(path).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all that can run")
    parser.add_argument("--run", type=absolute, nargs="+", help="the parts that need a run measure each of these")
    parser.add_argument("--data", type=absolute, help="holds products/ and ucm/: see benchmarks/speed/examples.py")
    parser.add_argument("--baseline", type=absolute, help="for `auto`: another checkout of memcap")
    parser.add_argument(
        "--folder-photos", type=int, default=500, help="for `folder`; it scales `growth` and `memory` too"
    )
    parser.add_argument("--device", default="cpu", help="for `steps`")
    parser.add_argument("--keys", type=int, default=10_000_000, help="for `scale`, which needs 2.2 KB of disk for each")
    parser.add_argument("--photos", type=int, default=64, help="for `pixels`")
    parser.add_argument("--gguf", type=Path, help="for `pixels`: SmolVLM's model.gguf and mmproj.gguf, for llama.cpp")
    parser.add_argument("--banks", type=absolute, help="keep the banks that the parts make here, and use them again")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    needs = dict.fromkeys(() if options.data else NEED_DATA, "--data")
    needs |= {} if options.baseline else {"auto": "--data and --baseline"}
    for part in needs.keys() & options.parts:
        parser.error(f"the part {part} needs {needs[part]}")
    parts = options.parts or [part for part in PARTS if part not in needs]
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.run or [Path(scratch, "run")]
        setup = Setup(runs[0], options.device, options.keys, options.photos, options.gguf, options.banks, Path(scratch))
        setup = setup._replace(data=options.data, baseline=options.baseline, folder_photos=options.folder_photos)
        if not options.run and (set(NEED_A_RUN) & set(parts) or ("precision" in parts and not options.data)):
            command = [Path(sys.executable).with_name("memcap"), "run", "scenes", f"out={setup.run}"]
            subprocess.run(command, check=True, stdout=sys.stderr)
        instructions = [flag for flag in cpu_flags() if flag == "avx2" or flag.endswith(("vnni", "bf16"))]
        print(f"{cpu_name()} ({', '.join(instructions)}), threads: {thread_count()}\n")
        print(HEADER)
        for part in parts:
            measure = importlib.import_module(f"benchmarks.speed.{part}").measure
            for run in runs if part in NEED_A_RUN else runs[:1]:
                for row in measure(setup._replace(run=run)):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
