"""`memcap run pretrained` from raw images, as one command, against another checkout's. Prints a line of JSON for each.

    python benchmarks/first_run.py OTHER_CHECKOUT OUT data.source=FILE data.images=DIR [KEY=VALUE ...]

Give `memory.images`, so that both remember the same sample.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from serving_load import MEMCAP


def run(checkout: Path, out: Path, overrides: list[str]) -> dict[str, object]:
    command = [*MEMCAP, "run", checkout / "configs/pretrained.yaml", f"out={out}", *overrides]
    started, first_bank = time.monotonic(), None
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}, stdout=sys.stderr
    ) as job:
        while job.poll() is None:
            if first_bank is None and (out / "memory/manifest.json").exists():
                first_bank = round(time.monotonic() - started)
            time.sleep(0.5)
    if job.returncode:
        sys.exit(job.returncode)
    seconds, report = round(time.monotonic() - started), json.loads((out / "report.json").read_bytes())
    return {"seconds": seconds, "seconds_to_a_bank": first_bank, "stages": report["seconds"], "CIDEr": report["CIDEr"]}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("overrides", nargs="+")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    for name, checkout in (("this", Path(__file__).parents[1]), ("other", options.other)):
        print(
            json.dumps({"checkout": name} | run(checkout.resolve(), options.out / name, options.overrides)), flush=True
        )


if __name__ == "__main__":
    main()
