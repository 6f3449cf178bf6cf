"""Score runs on a shop's titles by what a shop would check: brand, colour and type, and when to trust them.

    python -m benchmarks.shop products.csv DATASET RUN [RUN ...] [--photos DIR]

The table has `image` and `colour` columns. A title's brand is its first word, and its type is its last.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from memcap_ray import Captioner
from memcap_ray.data.dataset import Dataset
from memcap_ray.evaluation.scoring import caption_split, decode_split
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.summary import text_table
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.confidence import word_overlap
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_split
from memcap_ray.text.words import has_phrase, plain_words


def right(caption: str, title: str, colour: str) -> tuple[bool, bool, bool]:
    """Return whether the brand, the colour and the type are right."""
    ours, theirs = plain_words(caption) or [""], plain_words(title)
    return ours[0] == theirs[0], has_phrase(caption, colour), ours[-1].rstrip("s") == theirs[-1].rstrip("s")


def is_broken(caption: str, known: list[list[str]]) -> bool:
    """A title is broken if it starts or ends as no known title does, or says a word twice running."""
    words = plain_words(caption) or [""]
    stutters = any(word == after for word, after in pairwise(words))
    return stutters or not all(any(title[end] == words[end] for title in known) for end in (0, -1))


def auc(scores_I: np.ndarray, truth_I: np.ndarray) -> float:
    """Return the chance that a right caption scores above a wrong one."""
    return float((np.sign(scores_I[truth_I][:, None] - scores_I[~truth_I]).mean() + 1) / 2)


def interval(ours_I: np.ndarray, theirs_I: np.ndarray) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_bootstrap(ours_I, theirs_I))


def with_brands(model: Model, split: Split, memory: Memory, free: list[str]) -> list[str]:
    """Give each image its brand as a prefix. Return the share kept, and the CIDEr of the titles less their brands."""
    brands, rows, given = [texts[0].split()[0] for texts in split.references], defaultdict(list), {}
    features = [one for batch in split.features() for one in batch]
    for row, brand in enumerate(brands):
        rows[brand].append(row)
    for brand, some in rows.items():
        found = caption_features(
            model, [features[row] for row in some], decode_config(model, {"prefix": brand}), memory
        )
        given |= {row: one.caption for row, one in zip(some, found, strict=True)}
    prefixed = [given[row] for row in range(len(brands))]
    with Scorer([[texts[0].partition(" ")[2]] for texts in split.references]) as scorer:
        before_I, after_I = (scorer.cider([text.partition(" ")[2] for text in texts]) for texts in (free, prefixed))
    kept = np.mean([text.split()[0] == brand for text, brand in zip(prefixed, brands, strict=True)])
    return [f"{kept:.0%}", f"{before_I.mean():.1f}", interval(after_I, before_I)]


def measure(run: Path, dataset: Dataset, name: str, colours: dict[str, str]) -> tuple[list[list[str]], list[str]]:
    """Return the run's rows of the table of quality, and its row of the table of trust."""
    model, bank = Model.load(run / "model"), Bank(run / "memory")
    split, memory = open_split(model, dataset, name), Memory.of(model, bank)
    known = [plain_words(text) for one in bank.images() for text in one.captions]
    found = decode_split(model, split, memory)
    systems = {f"{run}, alone": caption_split(model, split, None)} if model.is_trained else {}
    systems[str(run)] = texts = [one.caption for one in found]
    quality, ciders = [], []
    with Scorer(split.references) as scorer:
        for title, captions in systems.items():
            pairs = zip(captions, split.examples, strict=True)
            right_I3 = np.array([right(text, one.captions[0], colours[Path(one.image).name]) for text, one in pairs])
            ciders.append(scorer.cider(captions))
            shares = (f"{share:.1%}" for share in right_I3.mean(0))
            broken = sum(
                is_broken(text, known) for text, one in zip(captions, found, strict=True) if not one.unfamiliar
            )
            gain = interval(ciders[1], ciders[0]) if len(ciders) > 1 else ""
            quality.append([title, f"{ciders[-1].mean():.1f}", gain, *shares, str(broken)])

    bank.manifest = bank.manifest.model_copy(update={"calibration": None})
    by_tokens = decode_split(model, split, replace(memory, bank=bank))
    sure_I, token_I = (np.array([one.confidence for one in some]) for some in (found, by_tokens))
    trust = [
        str(run),
        *(f"{auc(scores_I, right_I3.all(1)):.3f}" for scores_I in (sure_I, token_I)),
        f"{sure_I.mean():.2f}; {np.mean(list(map(word_overlap, texts, split.references))):.2f}",
        f"{np.mean([one.unfamiliar for one in found]):.1%}",
    ]
    return quality, trust + with_brands(model, split, Memory.of(model, Bank(run / "memory")), texts)


def unrelated(run: Path, photos: list[Path]) -> str:
    """Caption photos that are nothing like the shop's. A caption that starts with one of its brands is jargon."""
    brands = {plain_words(text)[0] for one in Bank(run / "memory").images() for text in one.captions}
    found = Captioner.load(run / "model", run / "memory").explain(photos, evidence=False)
    jargon = sum((plain_words(one.caption) or [""])[0] in brands for one in found)
    return f"{run}: {sum(one.unfamiliar for one in found)} of {len(found)} photos flagged, {jargon} with jargon"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("dataset", type=Dataset)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--photos", type=Path, help="a folder of unrelated photos, which the first run captions")
    options = parser.parse_args()
    with options.table.open(encoding="utf-8-sig", newline="") as file:
        colours = {row["image"]: row["colour"] for row in csv.DictReader(file)}
    rows = [measure(run, options.dataset, options.split, colours) for run in options.runs]
    header = ["", "CIDEr", "Gain from memory", "Brand", "Colour", "Type", "Broken"]
    print(text_table([header, *(row for quality, _ in rows for row in quality)]), end="\n\n")
    header = ["", "AUC", "By token probability", "Mean confidence; words right", "Flagged", "Brand kept"]
    print(text_table([[*header, "CIDEr of the rest", "Its gain from the brand"], *(trust for _, trust in rows)]))
    if options.photos:
        print(unrelated(options.runs[0], sorted(options.photos.glob("*.jpg"))))


if __name__ == "__main__":
    main()
