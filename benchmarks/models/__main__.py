"""Score pretrained models alone, with the word memory, with examples in the prompt, and as `run auto` uses them:

    python -m benchmarks.models --data DIR --work DIR --models hf:NAME openai:NAME

`--data` holds the sets as `benchmarks/truth/sets.py` lists them. Features and finished cells, with all their captions,
are kept in `--work`, and the table shows every finished cell. Any KEY=VALUE arguments go to `run auto`.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.models.cells import COLUMNS, Cells
from benchmarks.truth.sets import SOURCES, open_set
from memcap_ray.core.progress import show_progress
from memcap_ray.evaluation.summary import text_table
from memcap_ray.metrics.coco import paired_bootstrap

SMOLVLM = [f"hf:HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")]
SHOWN_WORDS = 14


def score(result: dict | None, alone: dict | None) -> str:
    """Return a cell's CIDEr, and the interval of its gain over the model alone."""
    if result is None:
        return "not run"
    ciders_I = np.array(result["CIDEr"])
    if alone is None or result is alone:
        return f"{ciders_I.mean():.0f}"
    gain = paired_bootstrap(ciders_I, np.array(alone["CIDEr"]))
    return f"{ciders_I.mean():.0f} ({gain.low:+z.0f} to {gain.high:+z.0f})"


def opening(caption: str) -> str:
    """Return a caption's first words, as the text of a Markdown table's cell."""
    words = caption.replace("|", r"\|").replace("<", "&lt;").split()
    return " ".join(words[:SHOWN_WORDS]) + " …" * (len(words) > SHOWN_WORDS)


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

    scores = [["Model", "Set", "Examples", *COLUMNS.values(), "It chose"]]
    samples = [["Model", "A reference", *COLUMNS.values()]]
    for source, name in product(options.models, options.sets):
        dataset, model = open_set(name, options.data, options.work), source.rpartition("/")[2]
        cells = Cells(source, dataset, options.split, options.images, options.work, options.overrides)
        for size in options.sizes:
            row = {column: cells.result(column, size, run=column in options.columns) for column in COLUMNS}
            chosen = row["auto"]["method"] if row["auto"] else ""
            scores.append([model, name, str(size), *(score(result, row["alone"]) for result in row.values()), chosen])
        captions = [result["captions"][0] if result else "" for result in row.values()]
        samples.append([model, *map(opening, [cells.scored[0].captions[0], *captions])])
    print(f"CIDEr on up to {options.images} {options.split} images, with the 95% interval of its gain over Alone\n")
    print(text_table(scores))
    print(f"\nEach set's first image, with {options.sizes[-1]} examples\n\n{text_table(samples)}")


if __name__ == "__main__":
    main()
