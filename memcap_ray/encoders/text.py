"""SigLIP's text tower, which puts a word or a caption in the same space as its whole-image vectors.

Once it has been converted for the CPU, nothing here imports torch or transformers.

Shapes: C captions, N tokens, G whole-image width.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress
from memcap_ray.core.storage import Location
from memcap_ray.encoders.hub import Checkpoint, find_checkpoint
from memcap_ray.encoders.runtimes.base import Network
from memcap_ray.encoders.runtimes.choice import load_runner, network_folder
from memcap_ray.encoders.runtimes.converted import ConvertedRunner

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from memcap_ray.encoders.networks import TextNetwork

Tokenize = Callable[[list[str]], list[list[int]]]
_PROBES = ("red", "harbour", "t-shirt", "two dogs run on the beach.")
_FEW_TEXTS = 256
"""With fewer texts than this, a converted network takes them one at a time. A batch loads its weights again."""


class TextTower:
    def __init__(self, name: str, device: str = "cpu", precision: str | None = None) -> None:
        checkpoint = find_checkpoint(name)
        folder = network_folder("text", checkpoint.identity)
        self._tokenize = _load_tokenizer(checkpoint, folder / "compact-tokenizer.json")
        build = cache(partial(_build, checkpoint))
        network = Network(f"the text tower of {checkpoint.path}", folder, build, partial(self._tokens, _PROBES))
        self.runner = load_runner(network, device, precision)
        self._batch_size = 32 if device == "cpu" else 256

    def _tokens(self, texts: Sequence[str]) -> np.ndarray:
        return np.array(self._tokenize([text.lower() for text in texts]), np.int64)  # it was trained on lower case

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return `vectors_CG`, each of length 1. Texts with the same tokens are encoded once."""
        distinct_CN, row_C = np.unique(self._tokens(texts), axis=0, return_inverse=True)
        vectors, progress = [], Progress("Encoded words and captions", len(distinct_CN))
        one_at_a_time = isinstance(self.runner, ConvertedRunner) and len(distinct_CN) < _FEW_TEXTS
        for batch in batched(distinct_CN, 1 if one_at_a_time else self._batch_size):
            vectors += self.runner(np.stack(batch))
            progress.advance(len(batch))
        vectors_CG = np.concatenate(vectors)[row_C]
        return vectors_CG / np.linalg.norm(vectors_CG, axis=1, keepdims=True)


load_text_tower = lru_cache(1)(TextTower)


def _build(checkpoint: Checkpoint) -> "TextNetwork":
    from memcap_ray.encoders.networks import TextNetwork

    return TextNetwork(checkpoint)


def _load_tokenizer(checkpoint: Checkpoint, copy: Path) -> Tokenize:
    """Return a tokenizer that pads to the tower's full length. `copy` keeps it in a form that needs no transformers."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # at a missing or damaged file, tokenizers raises a bare Exception
        return partial(_encode, Tokenizer.from_file(str(copy)))
    import transformers

    tokenizer = checkpoint.load(transformers.AutoTokenizer)
    length = checkpoint.load(transformers.SiglipTextConfig).max_position_embeddings
    if not tokenizer.is_fast:  # as the first SigLIP's, which cleans its text in Python
        return lambda texts: tokenizer(texts, padding="max_length", truncation=True, max_length=length)["input_ids"]
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(length, direction=tokenizer.truncation_side)
    backend.enable_padding(direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, length=length)
    with suppress(OSError, InputError):
        Location(copy).write_text(_compact_json(backend))
    return partial(_encode, backend)


def _compact_json(tokenizer: "Tokenizer") -> str:
    """Return the tokenizer as JSON, with each merge as one string unless a token holds a space.

    Written as pairs, SigLIP 2's merges take 200 MB more memory to read.
    """
    description = json.loads(tokenizer.to_str())
    merges = description["model"].get("merges", [])
    if merges and all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        description["model"]["merges"] = [" ".join(pair) for pair in merges]
    return json.dumps(description, ensure_ascii=False)


def _encode(tokenizer: "Tokenizer", texts: list[str]) -> list[list[int]]:
    return [tokenizer.encode(text).ids for text in texts]
