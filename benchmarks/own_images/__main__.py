"""Fill the table of methods by number of examples, for datasets that have train, val and test splits:

    python -m benchmarks.own_images products=DATASET ucm=DATASET flickr8k=DATASET --work DIR

Features are kept in the datasets and each cell's captions in DIR, so a rerun does only the cells that are missing.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.own_images.lora import RATES
from benchmarks.own_images.methods import SLOW, Cell, Result
from memcap_ray.core.progress import log, show_progress
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.summary import text_table
from memcap_ray.metrics.coco import Scorer, paired_bootstrap

METHODS = {"copying": "Copying", "ngram": "N-gram", "pretrained": "Pretrained", "lora": "LoRA", "lstm": "LSTM"}


def results(cell: Cell, wanted: list[str]) -> dict[str, Result]:
    """Run the wanted methods that have no result yet, and return every result that the cell has."""
    found = {}
    for method in sorted(METHODS, key=lambda one: one == "copying"):  # it reads the n-gram model's bank
        file = cell.folder / f"{method}.json"
        if not file.exists() and (method in wanted or (method == "ngram" and "copying" in wanted)):
            log.info("%s, %d examples: %s", cell.dataset.name, cell.size, method)
            file.write_text(json.dumps(asdict(cell.run(method)), ensure_ascii=False))
        if file.exists():
            found[method] = Result(**json.loads(file.read_text()))
    return found


def row(cell: Cell, found: dict[str, Result], images: int | None, rival: str) -> list[str]:
    """Score the methods that captioned these test images, and compare what `run auto` chooses with the rival."""
    examples = cell.dataset.sample("test", images)
    with Scorer([one.captions for one in examples]) as scorer:
        scores = {
            method: scorer.cider([result.captions[one.id] for one in examples])
            for method, result in found.items()
            if all(one.id in result.captions for one in examples)
        }
    shown, chosen, gain = [one for one in METHODS if rival == "lora" or one not in SLOW], cell.chosen(), ""
    cells = [f"{scores[one].mean():.1f} ({found[one].seconds / 60:.1f})" if one in scores else "" for one in shown]
    if chosen in scores and rival in scores:
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_bootstrap(scores[chosen], scores[rival]))
    return [*cells, METHODS[chosen], gain]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", metavar="NAME=DATASET")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--sizes", nargs="+", default=["40", "300", "all"])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS), help="which to run if missing")
    parser.add_argument("--slow-images", type=int, default=100, help="test images for the pretrained captioner")
    parser.add_argument("--quiet", action="store_true", help="run the cells, and print no table")
    options = parser.parse_args()
    show_progress()
    whole, sampled = [], []
    for name, _, where in (one.partition("=") for one in options.datasets):
        dataset, smallest = Dataset(where), options.work / name / options.sizes[0] / "lora.json"
        for size in options.sizes:
            # LoRA's rate is searched at the first size, and kept for the others.
            rates = (json.loads(smallest.read_text())["settings"]["rate"],) if smallest.exists() else RATES
            (folder := options.work.resolve() / name / size).mkdir(parents=True, exist_ok=True)
            cell = Cell(
                dataset, dataset.count("train") if size == "all" else int(size), folder, options.slow_images, rates
            )
            found = results(cell, options.methods)
            if found and not options.quiet:
                whole.append([name, f"{cell.size:,}", *row(cell, found, None, "copying")])
                if found.keys() & set(SLOW):
                    sampled.append([name, f"{cell.size:,}", *row(cell, found, options.slow_images, "lora")])
    quick = [title for method, title in METHODS.items() if method not in SLOW]
    if whole:
        print("CIDEr (minutes) on the whole test split:\n")
        print(text_table([["", "Examples", *quick, "`auto` is", "`auto` less copying"], *whole]))
    if sampled:
        print(f"\nOn {options.slow_images} test images:\n")
        print(text_table([["", "Examples", *METHODS.values(), "`auto` is", "`auto` less LoRA"], *sampled]))


main()
