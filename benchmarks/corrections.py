"""Correct 50 test images, in a copy of the bank, and measure what that does to them and to the rest.

    python -m benchmarks.corrections BANK DATASET [--teach] [--pairs N]

A correction is the image's first reference; every third also gets a part number that the model never saw. Then pairs of
labels that differ in one word, digit or logo are printed on the test images, and on drawn packets. One of each pair is
corrected, and neither the other nor its copies may get that caption.
"""

import argparse
import io
import shutil
import tempfile
from collections.abc import Sequence
from random import Random

from PIL import Image

from benchmarks import lookalikes
from memcap_ray import Captioner
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.summary import text_table
from memcap_ray.inference import caption_features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import MemoryReader, model_of
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_split

CORRECTIONS = 50
COPIES = {"0.6x, JPEG 75": (0.6, 75), "1x, JPEG 40": (1, 40), "2x, JPEG 85": (2, 85)}


def copy_of(file: str, scale: float, quality: int) -> bytes:
    image, data = load_image(file), io.BytesIO()
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size, Image.Resampling.LANCZOS).save(data, "JPEG", quality=quality)
    return data.getvalue()


def measure(model: Model, bank: str, dataset: Dataset, teach: bool) -> list[list[str]]:
    split, memory = open_split(model, dataset, "test"), MemoryReader.open(model, bank)
    examples, features = split.examples, [image for batch in split.features() for image in batch]
    config, captioner = DecodeConfig(**model.manifest.decode), Captioner(model, memory)
    by_hash = sorted(range(len(examples)), key=lambda row: examples[row].hash)
    chosen, others = by_hash[:CORRECTIONS], by_hash[CORRECTIONS:]
    rest, files = [features[row] for row in others], [examples[row].image for row in chosen]
    texts = [f"AB-{row}: " * (place % 3 == 0) + examples[row].captions[0] for place, row in enumerate(chosen)]

    before = caption_features(model, rest, config, memory())
    captioner.correct_many(files, texts, teach=teach)
    after = caption_features(model, rest, config, memory())

    def taken(images: list[str] | list[bytes]) -> int:
        return sum(said == text for said, text in zip(captioner.caption(images), texts, strict=True))

    copies = {name: [copy_of(file, *how) for file in files] for name, how in COPIES.items()}
    changed = sum(old.caption != new.caption for old, new in zip(before, after, strict=True))
    pinned = sum(bool(caption.pinned and caption.pinned.kind == "correction") for caption in after)
    return [
        ["What happened", "Images"],
        ["The corrected image got its correction", f"{taken(files)} of {len(files)}"],
        *([f"So did its copy at {name}", f"{taken(images)} of {len(images)}"] for name, images in copies.items()),
        ["Another image's caption changed", f"{changed} of {len(others)}"],
        ["Another image got a correction's text", f"{pinned} of {len(others)}"],
    ]


def measure_labels(captioner: Captioner, photos: Sequence[str], count: int) -> list[str]:
    random = Random(1)
    outcomes = [lookalikes.try_pair(captioner, pair, random) for pair in lookalikes.pairs(photos, count, random)]
    missed, wrong, replaced = map(sum, zip(*outcomes, strict=True))
    return [f"{2 * count - missed} of {2 * count}", f"{wrong} of {3 * count}", f"{replaced} of {count}"]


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
        print(text_table(measure(model, copy, dataset, options.teach)), end="\n\n")
        captioner = Captioner(model, MemoryReader.open(model, copy))
        rows = [["Labels on", "True copies that took", "Answers for the other label", "Corrections replaced"]]
        for name, backgrounds in (("Photos", photos), ("Drawn packets", [])):
            rows.append([name, *measure_labels(captioner, backgrounds, options.pairs)])
    print(text_table(rows))


if __name__ == "__main__":
    main()
