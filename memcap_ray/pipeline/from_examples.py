"""`run auto` from Python: on a file of examples, or on a table that is in memory."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from memcap_ray.core.config import load_config, validate
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where
from memcap_ray.methods import merged
from memcap_ray.pipeline.run import run
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime


def run_on_examples(
    examples: Any, images: Where | None, out: Where, settings: Mapping[str, Any], precision: str | None
) -> Location:
    """Return the run's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        if not isinstance(examples, str | os.PathLike | Location):
            (file := Location(scratch) / "examples.parquet").write_table(_as_table(examples))
            examples, images = file, images or Path.cwd()
        fields = load_config(RunConfig, "auto").model_dump(exclude_unset=True)
        given = {"data.source": str(examples), "data.images": images and str(images), "out": str(out), **settings}
        for key, value in given.items():
            for part in reversed(key.split(".")):
                value = {part: value}
            fields = merged(fields, value)
        config = validate(RunConfig, fields)
        return run(config, Runtime(precision or config.precision))[0]


def _as_table(frame: Any) -> pa.Table:
    if hasattr(frame, "columns") and hasattr(frame, "map"):  # pandas, whose cells may be paths
        frame = frame.map(lambda cell: os.fspath(cell) if isinstance(cell, os.PathLike) else cell).reset_index(
            drop=True
        )
    try:
        return pa.table(frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"the examples are a path or a data frame, and this cannot be read as one: {error}") from None
