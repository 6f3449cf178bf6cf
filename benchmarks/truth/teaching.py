"""What a large run gains from being taught the titles of brands that it has never seen."""

import shutil
from collections import Counter
from pathlib import Path
from random import Random

from benchmarks.truth.cell import run_auto
from memcap_ray.building.banks import add_dataset
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.inference import decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics.cider import Cider
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.pipeline.splits import split_of
from memcap_ray.runtime import Runtime
from memcap_ray.text.words import has_phrase

EXAMPLES, TAUGHT = 1879, 200
BRAND_SIZES = range(5, 60)
"""A brand is held back only if it has this many titles."""


def divided(dataset: Dataset) -> tuple[list[Example], list[Example], list[Example]]:
    """Hold whole brands back from the run. Return its examples, the titles to teach, and the titles to score."""
    rows = dataset.sample(None, dataset.count() - 1)
    sizes = Counter(example.facts.get("brand", "").lower() for example in rows)
    brands, room, held_back = sorted(filter(None, sizes)), len(rows) - EXAMPLES, set()
    for brand in Random(0).sample(brands, len(brands)):
        if sizes[brand] in BRAND_SIZES and sizes[brand] <= room:
            held_back.add(brand)
            room -= sizes[brand]
    new = [example for example in rows if example.facts.get("brand", "").lower() in held_back]
    known = [example for example in rows if example.facts.get("brand", "").lower() not in held_back]
    taught = new[:TAUGHT]
    products = {example.group or example.hash for example in taught}
    return known[:EXAMPLES], taught, [example for example in new if (example.group or example.hash) not in products]


def teaching_rows(dataset: Dataset, out: Path) -> list[list[str]]:
    examples, taught, scored = divided(dataset)
    if not (out / "report.json").exists():
        run_auto(dataset, examples, (), out)
    model, after = Runtime().load(out / "model"), out / "taught"
    shutil.rmtree(after, ignore_errors=True)
    shutil.copytree(out / "memory", after / "memory")
    lessons = Dataset.write(after / "dataset", "taught", taught)
    (after / "dataset" / "features").symlink_to((dataset.location.path / "features").resolve())
    add_dataset(after / "memory", model, lessons, split="all")

    split = split_of(model, dataset, "scored", scored).without_facts()
    scorer, rows = Cider(split.references), []
    for mode in ("omit", "keep"):
        config = decode_config(model, {"unsure": mode})
        captions = [caption_split(model, split, Memory.of(model, Bank(run / "memory")), config) for run in (out, after)]
        before_I, after_I = map(scorer.score, captions)
        brands = [_share_with_brand(texts, scored) for texts in captions]
        gain = "{:+.0f} ({:+.0f} to {:+.0f})".format(*paired_bootstrap(after_I, before_I))
        ciders = f"{before_I.mean():.0f}", f"{after_I.mean():.0f}"
        rows.append([f"`--unsure {mode}`", *ciders, gain, "{:.0%}, then {:.0%}".format(*brands)])
    header = [f"{len(scored)} other photos of those brands", "CIDEr before", "After", "Gain", "Brand named"]
    return [header, *rows]


def _share_with_brand(captions: list[str], examples: list[Example]) -> float:
    pairs = zip(captions, examples, strict=True)
    return sum(has_phrase(caption, example.facts["brand"]) for caption, example in pairs) / len(examples)
