"""The text tower's vector for each word of some examples: from the bank where it has them, or else made now.

Shapes: V a batch's words, U some of them, G SigLIP's width.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, OpenVocabulary
from memcap_ray.text.splitting import word_number


class WordVectors:
    def __init__(self, by_token: Mapping[int, np.ndarray], width: int) -> None:
        tokens = sorted(by_token)
        self._tokens_V = np.array([*tokens, np.iinfo(np.int64).max])
        vectors = [*(by_token[token] for token in tokens), np.zeros(width, np.float16)]  # the last is for no word
        self._vectors_VG = np.array(vectors).astype(np.float32)

    def of(self, tokens_U: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens' vectors, and which of them have one. END and a slot have zeros."""
        rows_U = self._tokens_V.searchsorted(tokens_U)
        is_word_U = self._tokens_V[rows_U] == tokens_U
        return self._vectors_VG[np.where(is_word_U, rows_U, -1)], is_word_U


def word_vectors(
    model: Model, memory: Memory, examples: Sequence[SimilarImage], given: Sequence[str] = ()
) -> WordVectors:
    """Return the vectors of the examples' words and of the `given` ones."""
    distinct = list({example.handle: example for example in examples}.values())
    tokens = set(np.concatenate([example.split.tokens_N for example in distinct]).tolist())
    tokens = {token for token in tokens if token < 0} | set(map(word_number, given))
    vectors = memory.datastore.word_vectors(sorted(tokens))
    if missing := tokens - vectors.keys():
        lacking = [example for example in distinct if not missing.isdisjoint(example.split.tokens_N.tolist())]
        captions = (caption for example in lacking for caption in example.captions)
        words = [*words_of(captions, memory.bank.manifest.tag_separator), *given]
        vectors |= model.word_vectors([word for word in words if word_number(word) in missing])
    return WordVectors(vectors, len(distinct[0].vector))


def words_of(captions: Iterable[str], tag_separator: str | None) -> list[str]:
    lexicon = OpenVocabulary(tag_separator)
    return [piece.spelling for caption in captions for piece in lexicon.unspaced_pieces(caption) if piece.token != END]
