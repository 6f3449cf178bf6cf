"""Score pretrained models alone, with the word memory, with examples in the prompt, and as `run auto` uses them:

    python -m benchmarks.models --data DIR --work DIR --models hf:NAME openai:NAME

`--data` holds the sets as `benchmarks/truth/sets.py` lists them. Features and finished cells are kept in `--work`, and
the table shows every finished cell. Any KEY=VALUE arguments go to `run auto`.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.models.cells import COLUMNS, Cells
from benchmarks.truth.sets import SOURCES, open_set
from memcap_ray.core.progress import show_progress
from memcap_ray.evaluation.summary import text_table

SMOLVLM = [f"hf:HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")]


def shown(result: dict | None) -> str:
    if result is None:
        return "not run"
    ciders = np.array(result["CIDEr"])
    return f"{ciders.mean():.0f} ± {1.96 * ciders.std(ddof=1) / len(ciders) ** 0.5:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--models", nargs="+", default=SMOLVLM)
    parser.add_argument("--sets", nargs="+", choices=SOURCES, default=["products", "furniture", "flickr8k"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[40, 300])
    parser.add_argument("--columns", nargs="*", choices=COLUMNS, default=list(COLUMNS), help="those to run")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--images", type=int, default=200, help="the most that are scored")
    options = parser.parse_args()
    show_progress()

    table, results = [["Model", "Set", "Examples", *COLUMNS.values(), "It chose"]], []
    for source, name in product(options.models, options.sets):
        dataset = open_set(name, options.data, options.work)
        cells = Cells(source, dataset, options.split, options.images, options.work, options.overrides)
        for size in options.sizes:
            row = {column: cells.result(column, size, run=column in options.columns) for column in COLUMNS}
            chosen = row["auto"]["method"] if row["auto"] else ""
            table.append([source.rpartition("/")[2], name, str(size), *map(shown, row.values()), chosen])
            results.append({"model": source, "set": name, "examples": size, **row})
    print(f"CIDEr with its 95% interval, on up to {options.images} {options.split} images\n\n{text_table(table)}")
    (options.work / "models.json").write_text(json.dumps(results, ensure_ascii=False, indent=1))


if __name__ == "__main__":
    main()
