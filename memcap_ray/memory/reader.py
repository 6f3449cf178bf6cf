"""Opening a bank for captioning: one version as a `Memory`, and a reader that follows the newest version."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.encoders.base import IDENTICAL, Features
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.pins import CORRECTIONS_CHECKED, Match, find_correction
from memcap_ray.memory.retrieval.datastore import Datastore, LocalDatastore
from memcap_ray.memory.retrieval.neighbours import Among, SimilarImage
from memcap_ray.memory.settings import Calibration, MethodSettings
from memcap_ray.models.config import DECODE, REMOTE_SCHEME, PretrainedConfig, is_pretrained
from memcap_ray.models.folder import ModelManifest
from memcap_ray.models.store import Model, usual_encoder

_COPIES = 8
"""How many more images a search first asks for when it will leave some out."""


@dataclass(frozen=True)
class Memory:
    """One version of a bank, open for searching, with the method and the settings to caption by."""

    bank: Bank
    datastore: Datastore
    method: str
    settings: Mapping[str, Any]
    calibration: Calibration | None
    leaves_one_out: bool = False
    """Whether an image is hidden from itself, with its exact copies, so that the bank can be scored on its own."""
    variants: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By an image's content hash, the hashes of other images that are hidden from it too."""

    @classmethod
    def of(cls, model: Model, bank: Bank, datastore: Datastore | None = None) -> "Memory":
        """Check that this model can use the bank, and open it. By default it is searched in this process."""
        check_usable(model, bank)
        manifest, calibration = bank.manifest, bank.manifest.calibration
        if calibration and model.fingerprint != manifest.model_fingerprint:
            calibration = calibration.for_another_method()
        return cls(bank, datastore or LocalDatastore(bank), manifest.method, manifest.method_settings, calibration)

    def using(self, settings: MethodSettings) -> "Memory":
        """Return the same examples with another method, or other settings."""
        return replace(self, method=settings.METHOD, settings=settings.model_dump())

    def leaving_one_out(self, variants: Mapping[str, Collection[str]] | None = None) -> "Memory":
        return replace(self, leaves_one_out=True, variants=variants or {})

    def hides(self, record: SimilarImage, image: Features) -> bool:
        """Return whether a record is this very image or a variant of it, while each image is left out in turn."""
        is_related = record.hash == image.hash or record.hash in self.variants.get(image.hash or "", ())
        return self.leaves_one_out and (is_related or record.similarity >= IDENTICAL)

    def similar_images(self, features: Sequence[Features], k: int, among: Among = "images") -> list[list[SimilarImage]]:
        images_QG = np.stack([image.image_G for image in features])
        if not self.leaves_one_out:
            return self.datastore.similar_images(images_QG, k, among)
        others = self._without_hidden(features, images_QG, k, among)
        if among == "images" and not all(others) and not self.bank.manifest.counts.texts:
            raise InputError(
                f"the examples in {self.bank.location} are all one picture or its variants, so none can be "
                "tuned or scored by the others: add examples of other pictures"
            )
        return others

    def _without_hidden(
        self, features: Sequence[Features], images_QG: np.ndarray, k: int, among: Among
    ) -> list[list[SimilarImage]]:
        """Return each image's k nearest records that are not hidden from it.

        A table may repeat one photo many times, so the search widens until there are k, or the bank has no more.
        """
        wanted = k + _COPIES
        while True:
            nearest = self.datastore.similar_images(images_QG, wanted, among)
            others = [
                [record for record in records if not self.hides(record, image)][:k]
                for image, records in zip(features, nearest, strict=True)
            ]
            if all(len(kept) == k or len(records) < wanted for kept, records in zip(others, nearest, strict=True)):
                return others
            wanted *= 4

    def corrections(self, features: Sequence[Features]) -> list[Match | None]:
        """Return, for each image, the correction that gives its caption, if it has one."""
        if not self.bank.manifest.counts.corrections:
            return [None] * len(features)
        nearest = self.similar_images(features, CORRECTIONS_CHECKED, "corrections")
        return [find_correction(*pair, self.bank) for pair in zip(features, nearest, strict=True)]


class MemoryReader:
    """Gives a bank's newest version whenever it is called, loading only what has changed."""

    def __init__(self, model: Model, datastore: Datastore) -> None:
        self.model, self.memory = model, Memory.of(model, datastore.bank, datastore)

    @classmethod
    def open(cls, model: Model, where: Where) -> "MemoryReader":
        """Make a reader that searches the shards in this process."""
        check_usable(model, bank := Bank(where))
        if outdated := (bank.manifest.tuning or {}).get("outdated"):
            log.warning(
                "Warning: this bank was tuned with %s, which memcap has dropped: run `memcap memory tune`", outdated
            )
        return cls(model, LocalDatastore.newest(where))

    def __call__(self) -> Memory:
        memory = self.memory  # read once: a slower thread may put an older version there
        if (newest := memory.datastore.latest()) is not memory.datastore:
            memory = self.memory = Memory.of(self.model, newest.bank, newest)
        return memory


def load_model(source: Where, bank: Bank | None, device: str | None = "cpu", precision: str | None = None) -> Model:
    """Load a model to caption with. One that is given by name borrows the bank's encoder, so that any bank will do."""
    if bank is None and str(source).startswith(REMOTE_SCHEME):  # nothing is looked up, so no backbone is needed
        return Model.load(source, device, precision, EncoderConfig(kind="builtin"))
    if bank is None or not is_pretrained(source):
        return Model.load(source, device, precision)
    if is_pretrained(recorded := bank.manifest.model):
        encoder = usual_encoder(validate(PretrainedConfig, PretrainedConfig.fields_of(recorded)))
        return Model.load(source, device, precision, encoder)
    try:
        host = ModelManifest.read(Location(model_of(bank)))
    except InputError:  # the bank's own model has gone, and the usual encoder may still be the same
        return Model.load(source, device, precision)
    longest = max(DECODE["max_tokens"], host.decode.get("max_tokens", 0))  # the bank's captions may be paragraphs
    return Model.load(source, device, precision, host.encoder, DECODE | {"max_tokens": longest})


def shares_image_encoder(model: Model, bank: Bank) -> bool:
    """Return whether the model's whole-image vectors can be compared with the bank's."""
    manifest = bank.manifest
    if model.manifest.encoder_fingerprint == manifest.encoder_fingerprint:
        return True
    return manifest.image_fingerprint is not None and model.image_fingerprint == manifest.image_fingerprint


def check_usable(model: Model, bank: Bank) -> None:
    if not shares_image_encoder(model, bank):
        raise InputError(
            f"the bank at {bank.location} was built with another model ({bank.manifest.model}), whose image encoder "
            f"{model.source} does not share: use that model, or run "
            f"`memcap memory rebuild {bank.location} --model {model.source}`"
        )


def warn_if_weight_is_zero(bank: Bank) -> None:
    if bank.manifest.method_settings.get("weight") == 0:
        log.warning(
            "Warning: the memory's weight is 0, so it teaches nothing, and only an image's own caption takes effect. "
            "`memcap memory tune` chooses it again, and `memcap memory set --weight` sets it"
        )


def model_of(bank: Bank) -> str:
    """Find the bank's own model: where it was at the build, or where it has moved to along with the bank."""
    recorded = bank.manifest.model
    if is_pretrained(recorded):
        return recorded
    for place in (*bank.places(recorded), bank.location.parent / "model"):
        with suppress(InputError):
            if ModelManifest.read(place).fingerprint == bank.manifest.model_fingerprint:
                return str(place)
    if (Location(recorded) / MANIFEST).exists():
        return recorded  # it has been trained again since
    raise InputError(f"the model of the bank at {bank.location} is no longer at {recorded}; --model says where it is")
