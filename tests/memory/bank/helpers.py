"""Banks of made-up entries, and a brute-force search that knows nothing of segments or shards."""

import hashlib
from dataclasses import replace

import numpy as np

from memcap_ray.core.storage import digest
from memcap_ray.memory.bank.examples import BankImage, Kind
from memcap_ray.memory.bank.manifest import Provenance, WordIndex
from memcap_ray.memory.bank.segments import Entries, WordKeys
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods.mixture import Mixing

WIDTH = 6
PROVENANCE = Provenance(
    model="model", model_fingerprint="m", encoder_fingerprint="e", word_index=WordIndex(key_width=WIDTH, scale=1.0)
)


def vector(text, width=WIDTH):
    seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
    return np.random.default_rng(seed).normal(size=width).astype(np.float16)


def image(name, *captions, source="set", pixels=None, **fields):
    pixels = pixels or name
    fields = {"location": "", "dataset": "", **fields}
    return BankImage(
        source, name, digest(pixels), list(captions or [f"a {name} here"]), vector=vector(pixels, 4), **fields
    )


def uploaded(name, *captions, **fields):
    """An image whose file the bank keeps."""
    return replace(image(name, *captions, **fields), pixels=name.encode())


def rows(images):
    """A key depends on the caption so far and nothing else, so different images share many keys."""
    for row, record in enumerate(images):
        for number, caption in enumerate(record.captions):
            words = caption.split()
            for position, word in enumerate(words):
                yield vector(" ".join(words[: position + 1])), sum(word.encode()) - 300, word, row, number, position


def entries(*images):
    keys, tokens, spellings, *places = zip(*rows(images), strict=True)
    return Entries(
        list(images), WordKeys(np.stack(keys), np.array(tokens), np.array(spellings, object), *map(np.array, places))
    )


def scenery(count, start=0):
    colours, things = ["red", "green", "blue"], ["dog", "cat", "boat", "tree", "kite"]
    return [
        image(f"{n}.jpg", f"a {colours[n % 3]} {things[n % 5]} number{n}", f"{things[n % 5]} seen{n} far away")
        for n in range(start, start + count)
    ]


def new_bank(folder, **layout):
    return Bank.create(folder, PROVENANCE, b"transform", **{"settings": Mixing()} | layout)


QUERIES = np.stack([vector(text) for text in ["a", "a red", "dog", "x", "y", "z"]]).astype(np.float32)


def answers(search, k, queries=QUERIES):
    """For each query, (distance, token, source, id, caption, position, spelling) of each neighbour."""
    hits = search.search(queries, k)
    result = []
    for distances, tokens, handles in zip(hits.distances_QK, hits.tokens_QK, hits.entries_QK, strict=True):
        real = handles >= 0
        assert np.isinf(distances[~real]).all() and not tokens[~real].any()
        described = zip(distances[real].tolist(), tokens[real].tolist(), search.describe(handles[real]), strict=True)
        result.append([(distance, token, *vars(source).values()) for distance, token, source in described])
    return result


def assert_brute_force(search, images, k):
    images = list(images)
    for query, neighbours in zip(QUERIES, answers(search, k), strict=True):
        truth = {}
        for key, token, word, row, number, position in rows(images):
            record = images[row]
            source = record.source, record.id, record.captions[number], position, word, record.kind == Kind.TEXT
            truth[token, *source] = ((key - query) ** 2).sum()
        distances = [neighbour[0] for neighbour in neighbours]
        assert len({neighbour[1:] for neighbour in neighbours}) == len(neighbours)
        np.testing.assert_allclose(distances, sorted(truth.values())[:k], rtol=1e-5)
        np.testing.assert_allclose(distances, [truth[neighbour[1:]] for neighbour in neighbours], rtol=1e-5)


def contents(folder):
    bank = Bank(folder)
    return sorted((record.id, record.captions) for record in bank.images()), answers(LocalDatastore(bank), 20)


def files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}
