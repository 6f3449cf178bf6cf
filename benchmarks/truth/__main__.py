"""Run `auto` on 40 and on 300 of each set's training rows, and score it on new images:

    python -m benchmarks.truth --data DIR --work DIR

`--data` holds the sets as `sets.py` lists them. Features and finished cells are kept in `--work`.
"""

import argparse
import json
from pathlib import Path

from benchmarks.truth.cell import results, run_auto, unseen
from benchmarks.truth.sets import SOURCES, open_set
from memcap_ray.core.progress import show_progress
from memcap_ray.evaluation.summary import text_table


def cell(name: str, size: int, options: argparse.Namespace) -> dict:
    out = options.work / f"{name}-{size}"
    file = out / f"{options.split}.json"
    if options.again or not file.exists():
        dataset = open_set(name, options.data, options.work)
        examples = dataset.sample("train", size)
        if options.again or not (out / "report.json").exists():
            run_auto(dataset, examples, out)
        scored = unseen(dataset, examples, options.split, options.images)
        file.write_text(json.dumps(results(dataset, examples, scored, out), ensure_ascii=False))
    return json.loads(file.read_text()) | {
        "estimate": json.loads((out / "report.json").read_text())["truth"]["default"]
    }


def rows(result: dict) -> list[list[str]]:
    table = [["", "No false word", "Words said", "False claim", "Empty", "CIDEr", "Over the better control"]]
    for system, measured in result["systems"].items():
        shares = (f"{measured[name]:.0f}%" for name in ("no_false_word", "words_said", "false_claim", "empty"))
        lead = "{:+.0f} ({:+.0f} to {:+.0f})".format(*result["over_control"][system])
        table.append([system, *shares, f"{measured['CIDEr']:.0f}", lead])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--sets", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[40, 300])
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--images", type=int, default=350, help="the most that are scored")
    parser.add_argument("--again", action="store_true", help="run finished cells again")
    options = parser.parse_args()
    show_progress()
    for name in options.sets:
        for size in options.sizes:
            result = cell(name, size, options)
            print(f"\n{name}, {size} examples: {result['method']}\n\n{text_table(rows(result))}\n")
            print(
                "AUC of the words' confidence:",
                ", ".join(f"{view} {auc:.3f}" for view, auc in result["word_auc"].items()),
            )
            for measure in ("no_false_word", "words_said", "CIDEr"):
                estimate = result["estimate"][measure]
                print(
                    "Its own estimate of {}: {:.3g} ({:.3g} to {:.3g})".format(
                        measure, estimate["mean"], *estimate["interval"]
                    ),
                    flush=True,
                )


if __name__ == "__main__":
    main()
