"""Simulate the review loop from a dataset's references, and score the captions after each round.

    python -m benchmarks.review BANK DATASET

BANK holds the first examples. Each seed draws a folder from the other training images. In each round the folder is
captioned, and some images get their reference and are taught: the least confident, or any. The bank is not tuned again.
"""

import argparse
import shutil
import tempfile
from random import Random

import numpy as np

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
LEAST_CONFIDENT, RANDOM = "Least confident first", "Random"
ORDERS = LEAST_CONFIDENT, RANDOM
SCORED = {"test": "New images", "folder": "The folder, with its fixes"}


def simulate(model: Model, bank: str, folder: list[Example], test: Split, order: str) -> dict[str, np.ndarray]:
    """Return, for each set that is scored, every image's CIDEr before each round and after the last."""
    references, features = [example.captions for example in folder], test.store.of_examples(folder)
    waiting = list(range(len(folder)))
    scores: dict[str, list[np.ndarray]] = {name: [] for name in SCORED}
    with tempfile.TemporaryDirectory() as scratch:
        memory = MemoryReader.open(model, shutil.copytree(bank, f"{scratch}/bank"))
        for number in range(ROUNDS + 1):
            written = caption_features(model, [features[row] for row in waiting], decode_config(model), memory())
            captions = dict(zip(waiting, written, strict=True))
            texts = [captions[row].caption if row in captions else own[0] for row, own in enumerate(references)]
            scores["folder"].append(cider(texts, references))
            scores["test"].append(cider(caption_split(model, test, memory()), test.references))
            if order == LEAST_CONFIDENT:  # the folder was drawn in a random order
                waiting.sort(key=lambda row: captions[row].confidence)
            chosen, waiting = waiting[:ROUND], waiting[ROUND:]
            if number < ROUNDS:
                images = [features[row] for row in chosen]
                drafts = corrections.draft(model, memory().bank, images, [references[row][0] for row in chosen])
                corrections.store(model, memory, [drafts], corrections.Request(teach=True))
    return {name: np.stack(rounds) for name, rounds in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bank")
    parser.add_argument("dataset", type=Dataset)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    model, known = Model.load(model_of(Bank(options.bank))), {image.hash for image in Bank(options.bank).images()}
    training, test = (open_split(model, options.dataset, name) for name in ("train", "test"))
    unseen = list({example.hash: example for example in training.examples if example.hash not in known}.values())
    folders = [Random(seed).sample(unseen, FOLDER) for seed in range(options.seeds)]
    means = {}
    for order in ORDERS:
        runs = [simulate(model, options.bank, folder, test, order) for folder in folders]
        means[order] = {"test": np.mean([run["test"] for run in runs], 0)}
        means[order]["folder"] = np.hstack([run["folder"] for run in runs])
    reviewed = [f"{ROUND * number} reviewed" for number in range(ROUNDS + 1)]
    rows = [["Scored on", "Order", *reviewed, "Mean gain over the random order"]]
    for name, title in SCORED.items():
        first, second = (means[order][name] for order in ORDERS)
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_bootstrap(first[1:].mean(0), second[1:].mean(0)))
        for order, scores, remark in zip(ORDERS, (first, second), (gain, ""), strict=True):
            rows.append([title, order, *(f"{score:.1f}" for score in scores.mean(1)), remark])
    print(text_table(rows))


if __name__ == "__main__":
    main()
