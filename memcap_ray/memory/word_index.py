"""Opening Fei's keys for a model: the bank's own index, or one that is derived now for another model."""

from collections.abc import Callable
from dataclasses import dataclass

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.keys import KeyTransform, read_captions
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import BufferedDatastore, Datastore
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.memory.sources import features_of_records
from memcap_ray.models.store import Model

MOST_DERIVED_IMAGES = 2000
"""A larger bank's index takes too long to derive each time that it is opened."""


@dataclass(frozen=True)
class OpenWordIndex:
    transform: KeyTransform
    datastore: Datastore
    handle_of: Callable[[SimilarImage], int]
    """Gives the handle, in `datastore`, of an image that the bank's own search found."""


def word_index_for(model: Model, memory: Memory) -> OpenWordIndex:
    """Return this model's word index. It is kept with the datastore, so it is made once for each version."""
    opened = memory.datastore.derived
    if model.fingerprint not in opened:
        manifest = memory.bank.manifest
        if manifest.word_index and manifest.model_fingerprint == model.fingerprint:
            opened[model.fingerprint] = KeyTransform.from_bytes(memory.bank.transform_bytes())
        else:
            opened[model.fingerprint] = _derive(model, memory)
    if isinstance(index := opened[model.fingerprint], KeyTransform):
        return OpenWordIndex(index, memory.datastore, lambda record: record.handle)
    return index


def _derive(model: Model, memory: Memory) -> OpenWordIndex:
    bank = memory.bank
    rebuild = f"`memcap memory rebuild {bank.location} --model {model.source}`"
    if bank.manifest.counts.images > MOST_DERIVED_IMAGES:
        raise InputError(f"the bank at {bank.location} has no word index for {model.source}: {rebuild} makes one")
    log.info("Deriving this model's word index from the bank's examples; %s would store it", rebuild)
    images: list[BankImage] = list(bank.images())
    contexts = read_captions(model, [image.captions for image in images], features_of_records(model, bank, images))
    transform = contexts.fit(bank.manifest.word_index.key if bank.manifest.word_index else KeyRecipe())
    rows = {(image.source, image.id): row for row, image in enumerate(images)}
    datastore = BufferedDatastore(Entries(images, contexts.word_keys(transform)))
    return OpenWordIndex(transform, datastore, lambda record: rows[record.source, record.image_id])
