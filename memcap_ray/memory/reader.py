"""Opening a bank for decoding: one version as a `Memory`, and a reader that follows the newest version."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.pins import CORRECTIONS_CHECKED, EXAMPLES_CHECKED, Match, find_correction, find_example
from memcap_ray.memory.retrieval.datastore import Datastore, LeaveOneOut, LocalDatastore
from memcap_ray.memory.retrieval.neighbours import Among, SimilarImage, Source
from memcap_ray.memory.settings import Mixing, mixing_for
from memcap_ray.models.config import is_pretrained
from memcap_ray.models.store import Model, ModelManifest

WHOLE_SMALL_BANK = 256
"""The `nearest_images` that stands for the whole bank when each image is left out, which is done with few."""


@dataclass(frozen=True)
class Memory:
    bank: Bank
    datastore: Datastore
    transform: KeyTransform
    mixing: Mixing

    @classmethod
    def of(cls, model: Model, bank: Bank, datastore: Datastore | None = None) -> "Memory":
        """Check that the bank was built with this model, and open it. By default it is searched in this process."""
        bank.check_model(model.fingerprint, model.source)
        transform = KeyTransform.from_bytes(bank.transform_bytes())
        return cls(bank, datastore or LocalDatastore(bank), transform, mixing_for(bank.manifest.mixing, model.is_ngram))

    def leaving_one_out(self) -> "Memory":
        """Return a memory in which no image finds itself. It has to search by nearest images."""
        mixing = self.mixing.model_copy(update={"nearest_images": self.mixing.nearest_images or WHOLE_SMALL_BANK})
        return replace(self, datastore=LeaveOneOut(self.datastore), mixing=mixing)

    @property
    def leaves_one_out(self) -> bool:
        return isinstance(self.datastore, LeaveOneOut)

    def sources(self, entries: Iterable[int]) -> dict[int, Source]:
        """Look up the image and caption that each entry came from, in one call to the shards."""
        wanted = sorted(set(entries) - {-1})
        return dict(zip(wanted, self.datastore.describe(wanted), strict=True)) if wanted else {}

    def similar_images(self, features: Sequence[Features], k: int, among: Among = "images") -> list[list[SimilarImage]]:
        return self.datastore.similar_images(np.stack([one.image_G for one in features]), k, among)

    def similar_examples(self, features: Sequence[Features], k: int) -> list[list[SimilarImage]]:
        """For each image, the k most similar images, and then the k captions with no image that match it best."""
        images = self.similar_images(features, k)
        if not self.bank.manifest.counts.texts:
            return images
        return [some + texts for some, texts in zip(images, self.similar_images(features, k, "texts"), strict=True)]

    def corrections(self, features: Sequence[Features]) -> list[Match | None]:
        """For each image, the correction that answers for it."""
        if not self.bank.manifest.counts.corrections:
            return [None] * len(features)
        nearest = self.similar_images(features, CORRECTIONS_CHECKED, "corrections")
        return [find_correction(*pair, self.bank) for pair in zip(features, nearest, strict=True)]

    def own_examples(self, features: Sequence[Features]) -> list[SimilarImage | None]:
        nearest = self.similar_images(features, EXAMPLES_CHECKED)
        return [find_example(*pair, self.bank) for pair in zip(features, nearest, strict=True)]


class MemoryReader:
    """Gives a bank's newest version whenever it is called, loading only what has changed."""

    def __init__(self, model: Model, datastore: Datastore) -> None:
        self.model, self.memory = model, Memory.of(model, datastore.bank, datastore)

    @classmethod
    def open(cls, model: Model, where: Where) -> "MemoryReader":
        """Make a reader that searches the shards in this process."""
        Bank(where).check_model(model.fingerprint, model.source)
        return cls(model, LocalDatastore.newest(where))

    def __call__(self) -> Memory:
        memory = self.memory  # read once: a slower thread may put an older version there
        if (newest := memory.datastore.latest()) is not memory.datastore:
            memory = self.memory = Memory.of(self.model, newest.bank, newest)
        return memory


def warn_if_weight_is_zero(bank: Bank) -> None:
    if not bank.manifest.mixing.weight:
        log.warning(
            "Warning: the memory's weight is 0, so it teaches nothing, and only corrections take effect. "
            "`memcap memory tune` chooses it again, and `memcap memory set --weight` sets it"
        )


def model_of(bank: Bank) -> str:
    """Find the bank's model: where it was at the build, or beside the bank, as in a run that has been moved."""
    recorded = bank.manifest.model
    if is_pretrained(recorded):
        return recorded
    for place in (Location(recorded), bank.location.parent / "model"):
        with suppress(InputError):
            if ModelManifest.read(place).fingerprint == bank.manifest.model_fingerprint:
                return str(place)
    if (Location(recorded) / MANIFEST).exists():
        return recorded  # trained again since, which `check_model` explains
    raise InputError(f"the model of the bank at {bank.location} is no longer at {recorded}; --model says where it is")
