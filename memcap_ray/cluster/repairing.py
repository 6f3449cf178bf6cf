"""`memcap memory repair`: the bank's own repair, with the model at hand to make damaged keys again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from memcap_ray.cluster.bank_workers import BatchReader
from memcap_ray.cluster.banks import rebuild_bank
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.records import BankImage, Entries
from memcap_ray.memory.bank.repair import Repaired, repair, restore_manifest
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.encoding import encode_entries
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.reader import model_of
from memcap_ray.models.store import Model


def repair_bank(where: Where, model: str | None = None, datasets: Sequence[Dataset] = ()) -> Repaired:
    """The model, by default the bank's own, is loaded only if keys must be made again."""
    location = Location(where)
    report, bank = restore_manifest(location), Bank(location)

    @cache
    def loaded() -> Model:
        found = Model.load(model or model_of(bank), None)
        bank.check_model(found.fingerprint, found.source)
        return found

    def encode(bank: Bank, images: list[BankImage]) -> Iterator[Entries]:
        transform, reader = KeyTransform.from_bytes(bank.transform_bytes()), BatchReader(loaded())
        known = [
            Dataset(one) for one in {image.dataset for image in images} if one and (Location(one) / MANIFEST).exists()
        ]
        stores = [FeatureStore(dataset, loaded().manifest.encoder_fingerprint) for dataset in [*datasets, *known]]
        for batch in batched(images, 256):
            found: list[tuple[BankImage, Features]] = []
            for image in batch:
                store = next((store for store in stores if image.hash in store.addresses), None)
                with suppress(InputError):
                    features = store.read([image.hash])[0] if store else reader.from_pixels(image, location)
                    found.append((replace(image, vector=features.image_G, sketch=features.sketch), features))
            if found:
                yield encode_entries(loaded(), transform, *zip(*found, strict=True))

    try:
        bank.transform_bytes()
    except Damaged as error:
        report.version = rebuild_bank(location, loaded().source, datasets=datasets).version
        report.mended.append(f"{error.args[0]}: fitted the key transform and made every key again")
    return repair(location, encode, report)
