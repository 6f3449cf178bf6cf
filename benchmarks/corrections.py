"""Correct 50 test images, in a copy of the bank, and measure what that does to them and to the rest.

    python -m benchmarks.corrections BANK DATASET [--teach] [--pairs N]

A correction is the image's first reference; every third also gets a part number that the model never saw. Then pairs of
labels that differ in one word, digit or logo are printed on the test images, and on drawn packets. One of each pair is
corrected, and neither the other nor its copies may get that caption. Prints JSON.
"""

import argparse
import io
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from random import Random

import numpy as np
from PIL import Image

from benchmarks import lookalikes
from memcap_ray import Captioner
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.inference import caption_features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import MemoryReader, model_of
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.metrics.cider import cider
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_split

CORRECTIONS, NEAREST = 50, 10
COPIES = {"0.6x, JPEG 75": (0.6, 75), "same size, JPEG 40": (1, 40), "2x, JPEG 85": (2, 85)}


def copy_of(file: str, scale: float, quality: int) -> bytes:
    image, data = load_image(file), io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size, Image.Resampling.LANCZOS).save(data, "JPEG", quality=quality)
    return data.getvalue()


def measure(model: Model, bank: str, dataset: Dataset, teach: bool) -> dict[str, object]:
    split, memory = open_split(model, dataset, "test"), MemoryReader.open(model, bank)
    examples, features = split.examples, [one for batch in split.features() for one in batch]
    config, captioner = DecodeConfig(**model.manifest.decode), Captioner(model, memory)
    by_hash = sorted(range(len(examples)), key=lambda row: examples[row].hash)
    chosen, others = by_hash[:CORRECTIONS], by_hash[CORRECTIONS:]
    rest, files = [features[row] for row in others], [examples[row].image for row in chosen]
    texts = [f"AB-{row}: " * (place % 3 == 0) + examples[row].captions[0] for place, row in enumerate(chosen)]

    before = caption_features(model, rest, config, memory())
    captioner.caption(files[0])  # loads the encoder
    seconds, pinned = [], {}
    for row, file, text in zip(chosen, files, texts, strict=True):
        started = time.perf_counter()
        pinned[captioner.correct(file, text, teach=teach).id] = examples[row].id
        seconds.append(time.perf_counter() - started)
    after = caption_features(model, rest, config, memory())

    def taken(images: list[str] | list[bytes]) -> int:
        return sum(said == text for said, text in zip(captioner.caption(images), texts, strict=True))

    vectors = unit(np.stack([one.image_G for one in features]))
    nearest = np.argsort(-vectors[chosen] @ vectors[others].T)[:, :NEAREST]
    changed = np.array([old.caption != new.caption for old, new in zip(before, after, strict=True)])
    wanted = [[text] for text in texts for _ in range(NEAREST)]
    return {
        "taken": {"original": taken(files)}
        | {key: taken([copy_of(f, *how) for f in files]) for key, how in COPIES.items()},
        "other_images": len(others),
        "changed": int(changed.sum()),
        "false_pins": {
            examples[row].id: pinned[caption.pinned.id]
            for row, caption in zip(others, after, strict=True)
            if caption.pinned and caption.pinned.kind == "correction"
        },
        "changed_share_of_ten_nearest": float(changed[nearest].mean()),
        "changed_share_of_the_rest": float(np.delete(changed, nearest.ravel()).mean()),
        "ten_nearest_CIDEr_against_the_correction": [
            float(cider([said[row].caption for row in nearest.ravel()], wanted).mean()) for said in (before, after)
        ],
        "seconds": {"median": statistics.median(seconds), "longest": max(seconds)},
    }


def measure_labels(captioner: Captioner, photos: Sequence[str], count: int) -> dict[str, str]:
    random = Random(1)
    outcomes = [lookalikes.try_pair(captioner, pair, random) for pair in lookalikes.pairs(photos, count, random)]
    missed, wrong, replaced = map(sum, zip(*outcomes, strict=True))
    return {
        "copies_taken": f"{2 * count - missed} of {2 * count}",
        "wrong_answers": f"{wrong} of {3 * count}",
        "replaced": f"{replaced} of {count}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("bank", "dataset"):
        parser.add_argument(name)
    parser.add_argument("--teach", action="store_true")
    parser.add_argument("--pairs", type=int, default=300, help="of labels, on photos and again on drawings")
    options = parser.parse_args()
    model, dataset = Model.load(model_of(Bank(options.bank))), Dataset(options.dataset)
    photos = [example.image for example in dataset.examples("test")]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(options.bank, f"{folder}/bank")
        results = measure(model, copy, dataset, options.teach)
        captioner = Captioner(model, MemoryReader.open(model, copy))
        for name, backgrounds in (("labels_on_photos", photos), ("labels_on_drawings", [])):
            results[name] = measure_labels(captioner, backgrounds, options.pairs)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
