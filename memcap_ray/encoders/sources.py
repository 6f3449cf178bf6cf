"""Invalidating a store of imported features when its source file changes.

A model records the type of features that it needs, and each dataset's store records its own source. So the model works
on any dataset with that type, and stale features are never served.
"""

import hashlib
from pathlib import Path

from memcap_ray.core.errors import InputError
from memcap_ray.core.manifest import Manifest
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.imported import source_files
from memcap_ray.encoders.store import FeatureStore

RECORD = "source.json"


class SourceRecord(Manifest):
    KIND = "feature source"

    source: str
    stamp: str
    """A hash of the files' sizes and times. While it is unchanged, their contents are not hashed again."""
    content: str


def follow_source(store: FeatureStore, config: EncoderConfig, *, from_model: bool) -> EncoderConfig:
    """Empty the store if its source has changed, and return the config with which to fill it.

    Call this before asking what the store holds. A config `from_model` names the source of the model's training
    set, so the store's own source wins over it. A config that the user gave wins over the store's.
    """
    if config.reads_pixels_alone:
        return config
    recorded = SourceRecord.read(store.location, RECORD) if (store.location / RECORD).exists() else None
    source = recorded.source if recorded and from_model else str(config.source)
    path = Location(source).path
    if path.exists():
        _refresh(store, path, recorded)
    elif recorded is None or recorded.source != source:  # a dataset that moved away from its source keeps its features
        raise InputError(
            f"{source} does not exist: import this dataset's {config.kind} features with "
            "`memcap extract DATASET --config CONFIG`, where the config's encoder.source names their file"
        )
    return config.model_copy(update={"source": source})


def _refresh(store: FeatureStore, source: Path, recorded: SourceRecord | None) -> None:
    files = source_files(source)
    stamp = digest(str(source), *(f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}\n" for file in files))
    if recorded and recorded.stamp == stamp:
        return
    log.info("Reading this dataset's features from %s", source)
    # In a folder, a file's name can be its image's id.
    content = digest(*(f"{file.relative_to(source)} {_file_digest(file)}\n" for file in files))
    if recorded is None or recorded.content != content:
        if recorded:
            log.info("It is not what the stored features were imported from, so they are imported again")
        for part in store.location.children():
            if part.name.endswith(".parquet"):
                part.delete()
        vars(store).pop("addresses", None)
    SourceRecord(source=str(source), stamp=stamp, content=content).write(store.location, RECORD)


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
