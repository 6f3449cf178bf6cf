"""Reading what older formats of the bank stored. No other module knows how they differ from today's."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from memcap_ray.memory.bank.examples import IMAGE_SCHEMA, Kind

ReadColumns = Callable[[Sequence[str]], pa.Table]
"""Reads those of the columns that a segment's table has."""

_KINDS_OF_VERSION = {"set": "settings", "create": "build"}


def manifest_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a manifest of format 1 to 3 as format 4 has them."""
    verb, *rest = fields["action"].replace(":", "").split()
    upgraded = fields | {"kind_of_edit": _KINDS_OF_VERSION.get(verb, verb)}
    if verb == "rollback":
        upgraded["restores"] = int(rest[-1])
    # Its own place was not recorded, but a run puts it beside the model.
    run, _, name = fields["model"].rpartition("/")
    return upgraded | {"homes": [f"{run}/memory"] if name == "model" else []}


def missing_column(name: str, read: ReadColumns) -> pa.Array:
    """Make a column that a segment's image table lacks, from those that it has."""
    if name == "kind":
        return pa.array(map(_kind, read(["pin", "text_only", "untaught", "exact"]).to_pylist()), pa.string())
    return pa.nulls(len(read(["serial"])), IMAGE_SCHEMA.field(name).type)


def _kind(row: dict[str, Any]) -> Kind:
    if row["pin"] is None:
        return Kind.TEXT if row.get("text_only") else Kind.EXAMPLE
    return Kind.correction(teaches=not row.get("untaught"), exact=bool(row.get("exact")))
