"""Reading what older formats of the bank stored. No other module knows how they differ from today's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from memcap_ray.memory.bank.examples import IMAGE_SCHEMA, Kind

ReadColumns = Callable[[Sequence[str]], pa.Table]
"""Reads those of the columns that a segment's table has."""

_KINDS_OF_VERSION = {"set": "settings", "create": "build"}
_WEIGHT_WITHOUT_GATE = 0.4
_NGRAM_CONSTANTS = {
    "ridge": 0.1,
    "kernel_width": 3.0,
    "caption_ridge": 1.0,
    "caption_weight": 1.5,
    "text_sharpness": 50.0,
    "fit_sharpness": 10.0,
    "tilt": 0.5,
    "smoothing": 0.02,
    "same_word": 3.0,
    "most_alike": 0.9,
    "least_alike": 0.12,
    "repeat_penalty": 3.0,
    "match_weight": 0.3,
}
"""The n-gram method's constants in format 3, which did not store them."""


def manifest_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a manifest of format 1 to 3 as format 4 has them."""
    verb, *rest = fields["action"].replace(":", "").split()
    upgraded = fields | {"kind_of_edit": _KINDS_OF_VERSION.get(verb, verb)}
    if verb == "rollback":
        upgraded["restores"] = int(rest[-1])
    # Its own place was not recorded, but a run puts it beside the model.
    run, _, name = fields["model"].rpartition("/")
    upgraded["homes"] = [f"{run}/memory"] if name == "model" else []

    mixing = dict(fields["mixing"])
    vote = dict(mixing.get("consensus") or {})
    gate = mixing.pop("gate", None)
    quotes = vote.pop("quotes", 0)
    ngram = mixing.pop("ngram", None)
    mixing["consensus"] = vote or None
    if ngram:
        del mixing["weight"]
        segments = [record | {"centred_by": fields["transform"]} for record in fields["segments"]]
        upgraded |= {
            "method": "ngram",
            "settings": {"ngram": mixing | {"ngram": _NGRAM_CONSTANTS | ngram}},
            "segments": segments,
        }
        upgraded["has_word_vectors"] = True
    else:
        index = {name: fields[name] for name in ("key", "key_width", "scale", "transform")}
        if gate:  # its weight was the gate's greatest
            mixing["weight"] = min(mixing["weight"], _WEIGHT_WITHOUT_GATE)
        upgraded |= {"settings": {"mixture": mixing}, "word_index": index}
    if gate or quotes:
        upgraded["tuning"] = {"outdated": "a gate" if gate else "quoting"}
    return upgraded


def word_vectors(tokens_N: np.ndarray, keys_ND: np.ndarray, transform: bytes) -> dict[int, np.ndarray]:
    """Recover the words' vectors from a segment of format 3, which stored them as keys, less their mean."""
    tokens_U, first_U = np.unique(tokens_N, return_index=True)
    vectors_UG = (keys_ND[first_U] + safetensors.numpy.load(transform)["mean"]).astype(np.float16)
    return {token: vector_G for token, vector_G in zip(tokens_U.tolist(), vectors_UG, strict=True) if token < 0}


def was_imported_by_run(dataset: str, homes: Sequence[str]) -> bool:
    """Return whether a record's dataset is that of the bank's own run. Older formats have no `table` column."""
    return any(dataset == f"{home.rpartition('/')[0]}/dataset" for home in homes)


def missing_column(name: str, read: ReadColumns) -> pa.Array:
    """Make a column that a segment's image table lacks, from those that it has."""
    if name == "kind":
        return pa.array(map(_kind, read(["pin", "text_only", "untaught", "exact"]).to_pylist()), pa.string())
    return pa.nulls(len(read(["serial"])), IMAGE_SCHEMA.field(name).type)


def _kind(row: dict[str, Any]) -> Kind:
    if row["pin"] is None:
        return Kind.TEXT if row.get("text_only") else Kind.EXAMPLE
    return Kind.correction(teaches=not row.get("untaught"), exact=bool(row.get("exact")))
