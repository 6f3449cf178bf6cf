"""Exporting a dataset as JSON Lines."""

import json
from collections.abc import Iterator

from memcap_ray.data.dataset import Dataset


def export_lines(dataset: Dataset, split: str | None = None) -> Iterator[str]:
    """Yield the dataset as JSON Lines. Importing them under the same name gives the same dataset."""
    for example in dataset.examples(split):
        fields = {"id": example.id, "image": example.image, "captions": example.captions, "split": example.split}
        yield json.dumps({**fields, "truth": example.truth} if example.truth else fields, ensure_ascii=False) + "\n"
