"""The text tower's vector for each word of some examples: from the bank where it has them, or else made now."""

from collections.abc import Iterable, Sequence

import numpy as np

from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, OpenVocabulary, Piece
from memcap_ray.text.splitting import word_number


def word_vectors(
    model: Model, memory: Memory, examples: Sequence[SimilarImage], given: Sequence[Piece] = ()
) -> dict[int, np.ndarray]:
    """Return the vectors of the examples' words and of the `given` ones, by their numbers."""
    distinct = list({example.handle: example for example in examples}.values())
    tokens = set(np.concatenate([example.split.tokens_N for example in distinct]).tolist())
    tokens = {token for token in tokens if token < 0} | {word_number(piece.spelling) for piece in given}
    vectors = memory.datastore.word_vectors(sorted(tokens))
    if missing := tokens - vectors.keys():
        lacking = [example for example in distinct if not missing.isdisjoint(example.split.tokens_N.tolist())]
        captions = (caption for example in lacking for caption in example.captions)
        words = [*words_of(captions, memory.bank.manifest.tag_separator), *(piece.spelling for piece in given)]
        vectors |= model.word_vectors([word for word in words if word_number(word) in missing])
    return vectors


def words_of(captions: Iterable[str], tag_separator: str | None) -> list[str]:
    lexicon = OpenVocabulary(tag_separator)
    return [piece.spelling for caption in captions for piece in lexicon.unspaced_pieces(caption) if piece.token != END]
