"""The data sets, and the columns that a user would know of each image."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.importer import import_dataset

_BRAND = re.compile(r"(.+?) (?:Men|Women|Boy|Girl|Kid|Unisex|Infant)(?:'?s|s')?\b", re.IGNORECASE)
"""The shop's table has no column of brands, so the brand is taken to be the title up to its word for the gender."""
_MATERIALS = (
    "acacia acrylic aluminium ash bamboo beech birch cardboard ceramic cotton cork down earthenware feather feathers "
    "foam glass iron jute latex leather linen lyocell marble melamine mesh metal oak paper pine plastic polyester "
    "porcelain rattan rubber seagrass silicone steel stoneware veneer velvet walnut wood wooden wool"
)
_CLAIM = re.compile(rf"\d.*|guarantee.*|{'|'.join(_MATERIALS.split())}")


@dataclass(frozen=True)
class Source:
    table: str
    images: str


SOURCES = {
    "products": Source("products/products.csv", "products/images"),
    "furniture": Source("furniture/captions.jsonl", "furniture/images"),
    "ucm": Source("ucm/dataset.json", "ucm/images"),
    "iu_xray": Source("iu_xray/captions.jsonl", "iu_xray/images"),
    "tell_me_more": Source("tell_me_more/paragraphs.jsonl", "tell_me_more"),
    "flickr8k": Source("flickr8k", "flickr8k/images"),
}
CELLS: dict[str, tuple[str, tuple[str, ...]]] = {
    "products": ("products", ("brand", "gender", "colour")),
    "products-no-facts": ("products", ()),
    "furniture": ("furniture", ("type", "colour")),
} | {name: (name, ()) for name in ("ucm", "iu_xray", "tell_me_more", "flickr8k")}
"""Each table of examples: its set, and the other columns that it has."""


def open_set(name: str, data: Path, work: Path) -> Dataset:
    """Import a set into the work folder, where its features are kept from run to run."""
    if (work / name / "manifest.json").exists():
        return Dataset(work / name)
    source = SOURCES[name]
    dataset = import_dataset(data / source.table, work / name, data / source.images, name=name)
    if name == "products":
        return Dataset.write(dataset.location, name, list(map(_with_brand, dataset.examples())))
    return dataset


def _with_brand(example: Example) -> Example:
    brand = _BRAND.match(example.captions[0])
    return replace(example, facts={"brand": brand[1], **example.facts}) if brand else example


def is_claim(word: str) -> bool:
    """Return whether a word is a figure, a material or a guarantee."""
    return bool(_CLAIM.fullmatch(word))
