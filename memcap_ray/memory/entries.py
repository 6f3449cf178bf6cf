"""Deriving from new records what their bank keeps beside them: their words' vectors, and their keys."""

from collections.abc import Sequence

import numpy as np

from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.manifest import Provenance
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.keys import KeyTransform, read_captions
from memcap_ray.memory.reader import check_usable, model_of
from memcap_ray.memory.word_vectors import words_of
from memcap_ray.models.store import Model
from memcap_ray.text.splitting import word_number


def transform_of(bank: Bank) -> KeyTransform | None:
    return KeyTransform.from_bytes(bank.transform_bytes()) if bank.manifest.word_index else None


def writer_model(bank: Bank, model: Model) -> Model:
    """Return the model that makes this bank's new entries: its own, even while another one captions from it."""
    if model.fingerprint == bank.manifest.model_fingerprint:
        return model
    check_usable(model, bank)
    own = Model.load(model_of(bank), str(model.device), model.precision)
    bank.check_model(own.fingerprint, own.source)
    return own


def encode_entries(
    model: Model,
    provenance: Provenance,
    transform: KeyTransform | None,
    images: Sequence[BankImage],
    features: Sequence[Features],
    known: Bank | None = None,
) -> Entries:
    """Derive the records' keys and their words' vectors, as far as the bank keeps those.

    Words whose vectors the `known` bank has are not encoded again. `features` are read only if there is a `transform`.
    """
    captions = [image.captions for image in images]
    keys = read_captions(model, captions, features).word_keys(transform) if transform else None
    return Entries(list(images), keys, encode_words(model, provenance, images, known))


def encode_words(
    model: Model, provenance: Provenance, images: Sequence[BankImage], known: Bank | None
) -> dict[int, np.ndarray]:
    """Return the vector of each word of these records' captions, if their bank keeps such vectors."""
    if not provenance.has_word_vectors:
        return {}
    words = words_of((caption for image in images for caption in image.captions), provenance.tag_separator)
    stored = [segment.word_vectors() for segment in known.segments.values()] if known else []
    numbers = set(map(word_number, words))
    vectors = {number: table[number] for table in stored for number in numbers & table.keys()}
    return vectors | model.word_vectors([word for word in words if word_number(word) not in vectors])
