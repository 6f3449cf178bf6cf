"""Run memcap on a head and two workers that share no files, with every dataset, model and bank in S3:

    python -m benchmarks.cluster [pipeline] [serving] [faults] [writers] [--short]

It stops at the first result that is wrong. It needs Linux, iproute2 and SeaweedFS. The tests run its short form.
"""

import argparse
import os
import sys

from benchmarks.cluster.testbed import ISOLATE, testbed, why_not

PARTS = "pipeline", "serving", "faults", "writers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--short", action="store_true", help="one model, one replica, and fewer edits")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if os.getpid() != 1:
        if reason := why_not():
            sys.exit(f"The testbed cannot run here: {reason}")
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, "-u", "-m", "benchmarks.cluster", *sys.argv[1:]])

    from benchmarks.cluster import pipeline, serving, writers

    print("| Part | Result |\n|---|---|")
    long, on_ray = not options.short, set(options.parts) != {"writers"}
    with testbed(on_ray, serving.QUICK_DETECTION if long and "serving" in options.parts else {}) as bed:
        if on_ray:
            local = pipeline.write_sources(bed.folder, 1024 if long and options.parts != ["serving"] else 256)
        if "pipeline" in options.parts:
            pipeline.refusals(bed, local, long)
            pipeline.compare(bed, local, long)
        elif "serving" in options.parts:
            pipeline.upload_a_run(local)
        if "faults" in options.parts:
            pipeline.lose_nodes(bed, local)
        if "writers" in options.parts:
            writers.contest(bed, *(200, 6) if long else (12, 1))
        if "serving" in options.parts:
            serving.serve(bed, local, long)


if __name__ == "__main__":
    main()
