"""Getting the features of a bank's records again: from a dataset that has stored them, or else from their pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import Progress
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank.examples import BankImage, Kind
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models.store import Model


def recorded_datasets(bank: Bank, recorded: Iterable[str]) -> list[Dataset]:
    """Open those of the datasets that are still there, or have moved along with the bank."""
    places = (place for folder in sorted(set(recorded)) for place in bank.places(folder))
    return [Dataset(place) for place in dict.fromkeys(places) if (place / MANIFEST).exists()]


def features_of_records(
    model: Model, bank: Bank, images: Sequence[BankImage], datasets: Sequence[Dataset] = ()
) -> list[Features]:
    """Return the records' features: stored ones where a dataset has them, and otherwise from their pixels.

    `datasets` are searched before those that the records name.
    """
    features: dict[str, Features] = {}
    for dataset in [*datasets, *recorded_datasets(bank, (image.dataset for image in images))]:
        store = FeatureStore(dataset, model.manifest.encoder_fingerprint)
        hashes = list(({image.hash for image in images} - features.keys()) & store.addresses.keys())
        features |= zip(hashes, store.read(hashes), strict=True)
    missing = {image.hash: image for image in images if image.hash not in features}
    progress = Progress("Encoded", len(missing))
    for content_hash, image in missing.items():
        features[content_hash] = features_from_pixels(model, bank, image)
        progress.advance(1)
    return [with_source(model, bank, image, features[image.hash]) for image in images]


def with_source(model: Model, bank: Bank | None, image: BankImage, features: Features) -> Features:
    """Say where a record's pixels are, for a model that reads them itself. A file is opened only when it does."""
    if not model.reads_pixels or features.source is not None:
        return features
    as_recorded = [Location(image.location)] if image.location else []
    places = bank.places(image.location) if bank else as_recorded
    file = next((place for place in places if place.exists()), None)
    kept = bank.pixels(image) if bank else None
    if not (source := kept or file):
        raise InputError(
            f"{model.source} reads each example's own file, and that of {image.id!r} from {image.source!r} is gone: "
            f"put it back at {image.location}, or remove the example from the bank"
        )
    return replace(features, source=source)


def features_from_pixels(model: Model, bank: Bank, image: BankImage) -> Features:
    if image.kind == Kind.TEXT:
        return model.text_features(image.captions)[0]
    if not (data := bank.pixels(image) or bank.original_file(image.location, image.hash)):
        raise InputError(
            f"cannot encode image {image.id!r} from {image.source!r} again: it is no longer in the dataset "
            f"{image.dataset or '(none)'} or the file {image.location or '(none)'}. Name a dataset that has it "
            "with --data, or remove it from the bank"
        )
    return model.encode([model.load_image(data, image.id)])[0]
