"""Run `auto` on 40 and on 300 of each set's training rows, and score it on new images:

    python -m benchmarks.truth --data DIR --work DIR

`--data` holds the sets as `sets.py` lists them. Features and finished cells are kept in `--work`.
"""

import argparse
import json
from pathlib import Path

from benchmarks.truth import tables
from benchmarks.truth.cell import results, run_auto, unseen
from benchmarks.truth.sets import CELLS, open_set
from benchmarks.truth.teaching import teaching_rows
from memcap_ray.core.progress import show_progress
from memcap_ray.evaluation.summary import text_table

TEACHING = "teaching"


def cell(name: str, size: int, options: argparse.Namespace) -> dict:
    out, (source, facts) = options.work / f"{name}-{size}", CELLS[name]
    file = out / f"{options.split}.json"
    if options.again or not file.exists():
        dataset = open_set(source, options.data, options.work)
        examples = dataset.sample("train", size)
        if options.again or not (out / "report.json").exists():
            run_auto(dataset, examples, facts, out)
        scored = unseen(dataset, examples, options.split, options.images)
        result = results(dataset, examples, scored, out, out.name in options.lora)
        file.write_text(json.dumps(result, ensure_ascii=False))
    estimate = json.loads((out / "report.json").read_text())["truth"]["default"]
    return json.loads(file.read_text()) | {"estimate": estimate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--sets", nargs="+", choices=[*CELLS, TEACHING], default=[*CELLS, TEACHING])
    parser.add_argument("--sizes", nargs="+", type=int, default=[40, 300])
    parser.add_argument("--skip", nargs="+", default=[], metavar="SET-SIZE", help="cells to leave out")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--images", type=int, default=350, help="the most that are scored")
    parser.add_argument(
        "--lora",
        nargs="+",
        default=[],
        metavar="SET-SIZE",
        help="cells in which SmolVLM-256M is fine-tuned as a control",
    )
    parser.add_argument("--again", action="store_true", help="run finished cells again")
    options = parser.parse_args()
    show_progress()
    names = [name for name in options.sets if name != TEACHING]
    wanted = [(name, size) for name in names for size in options.sizes if f"{name}-{size}" not in options.skip]
    cells = {(name, size): cell(name, size, options) for name, size in wanted}
    for table in (tables.systems, tables.race, tables.trust) if cells else ():
        print(text_table(table(cells)), end="\n\n", flush=True)
    if TEACHING in options.sets:
        products = open_set("products", options.data, options.work)
        print(text_table(teaching_rows(products, options.work / TEACHING)))


if __name__ == "__main__":
    main()
