"""Simulate the review loop from a dataset's references, and plot CIDEr against the images reviewed.

    python -m benchmarks.review.loop BANK DATASET --plot FILE.png

BANK holds the first examples. Each seed draws a folder from the other training images. In each round the folder is
captioned, and some images get their reference and are taught: the least confident, or any. The bank is not tuned again.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from random import Random

import numpy as np
from matplotlib.figure import Figure

from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.summary import text_table
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory import corrections
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import MemoryReader, model_of
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_split

FOLDER, ROUND, ROUNDS = 500, 50, 5
ORDERS = {"Least confident first": "#e08a1e", "Random order": "#3563c9"}
SCORED = {"val": "New images (validation)", "test": "New images (test)", "folder": "The folder, with its fixes"}


def simulate(
    model: Model, bank: str, folder: list[Example], held_out: list[Split], order: str
) -> dict[str, np.ndarray]:
    """Return, for each set that is scored, every image's CIDEr before each round and after the last."""
    references, features = [example.captions for example in folder], held_out[0].store.of_examples(folder)
    waiting = list(range(len(folder)))
    scores: dict[str, list[np.ndarray]] = {name: [] for name in SCORED}
    with tempfile.TemporaryDirectory() as scratch:
        memory = MemoryReader.open(model, shutil.copytree(bank, f"{scratch}/bank"))
        for number in range(ROUNDS + 1):
            written = caption_features(model, [features[row] for row in waiting], decode_config(model), memory())
            captions = dict(zip(waiting, written, strict=True))
            texts = [captions[row].caption if row in captions else own[0] for row, own in enumerate(references)]
            scores["folder"].append(cider(texts, references))
            for split in held_out:
                scores[split.name].append(cider(caption_split(model, split, memory()), split.references))
            if order != "Random order":  # in which the folder was drawn
                waiting.sort(key=lambda row: captions[row].confidence)
            chosen, waiting = waiting[:ROUND], waiting[ROUND:]
            if number < ROUNDS:
                images = [features[row] for row in chosen]
                drafts = corrections.draft(model, memory().bank, images, [references[row][0] for row in chosen])
                corrections.store(model, memory, [drafts], corrections.Request(teach=True))
    return {name: np.stack(rounds) for name, rounds in scores.items()}


def plot(means: dict[str, dict[str, np.ndarray]], file: Path) -> None:
    figure = Figure((8, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("test", "folder"), strict=True):
        for order, colour in ORDERS.items():
            axes.plot(ROUND * np.arange(ROUNDS + 1), means[order][name].mean(1), "o-", color=colour, label=order)
        axes.set(title=SCORED[name], xlabel="images reviewed", ylabel="CIDEr")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bank")
    parser.add_argument("dataset", type=Dataset)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, required=True)
    options = parser.parse_args()
    model, known = Model.load(model_of(Bank(options.bank))), {image.hash for image in Bank(options.bank).images()}
    training, *held_out = (open_split(model, options.dataset, name) for name in ("train", "val", "test"))
    unseen = list({example.hash: example for example in training.examples if example.hash not in known}.values())
    folders = [Random(seed).sample(unseen, FOLDER) for seed in range(options.seeds)]
    means = {}
    for order in ORDERS:
        runs = [simulate(model, options.bank, folder, held_out, order) for folder in folders]
        means[order] = {name: np.mean([run[name] for run in runs], 0) for name in ("val", "test")}
        means[order]["folder"] = np.hstack([run["folder"] for run in runs])
    rows = [["", "", *(str(ROUND * number) for number in range(ROUNDS + 1)), "Over the rounds, less random"]]
    for name, title in SCORED.items():
        first, second = (means[order][name] for order in ORDERS)
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_bootstrap(first[1:].mean(0), second[1:].mean(0)))
        for order, scores, remark in zip(ORDERS, (first, second), (gain, ""), strict=True):
            rows.append([title, order, *(f"{score:.1f}" for score in scores.mean(1)), remark])
    print(text_table(rows))
    plot(means, options.plot)


if __name__ == "__main__":
    main()
