"""What one version of a bank consists of."""

from typing import Any

from pydantic import BaseModel, Field

from memcap_ray.core.manifest import Manifest
from memcap_ray.memory.neighbours import Company
from memcap_ray.memory.settings import KeyRecipe, Mixing

MAX_SHARDS = 4096
INDEX_FROM = 16_384
"""Below this many keys, exact search is about as quick as an index."""
SHARED_FROM = 1 << 19
"""Segments of this many keys share a search's effort, or it would take as much longer as the bank is larger."""


class Counts(BaseModel):
    images: int = 0
    entries: int = 0
    corrections: int = 0

    def is_large(self) -> bool:
        return self.entries >= INDEX_FROM


class SegmentRecord(BaseModel):
    name: str
    """Starts with the version that wrote it."""
    shard: int
    stored: Counts
    """What the files hold, live or not."""
    checksums: dict[str, str]
    superseded: list[int] = []
    """The rows of its image table that a later segment replaces in this version."""

    def dead(self, removed: dict[str, list[int]]) -> list[int]:
        return sorted({*self.superseded, *removed.get(self.name, ())})


class Basis(BaseModel):
    """What the keys were made with. Only a rebuild changes it."""

    model: str
    """Where the model was at the time."""
    model_fingerprint: str
    encoder_fingerprint: str
    key: KeyRecipe = KeyRecipe()
    key_width: int = Field(ge=1)
    scale: float = Field(gt=0)
    """The typical squared distance between neighbours, which is the unit of the temperature."""


class BankManifest(Basis, Manifest):
    KIND = "bank"
    FORMAT = 2
    IN_A_RUN = "memory"

    version: int = 0
    time: str = ""
    action: str = ""
    """What made this version. It never names an image, since it outlives compaction."""
    transform: str = ""
    """The key transform's file, named by the version that wrote it and by its checksum."""
    image_width: int | None = None
    """None until the first image arrives."""
    shards: int = Field(2, ge=1, le=MAX_SHARDS)
    exact: bool = False
    """Search even the large segments exactly."""
    mixing: Mixing = Mixing()
    tuning: dict[str, Any] | None = None
    """The record of how `mixing` was chosen."""
    counts: Counts = Counts()
    """What was live when this version was published."""
    segments: list[SegmentRecord] = []

    # The newest version's values of these three apply to every version.
    oldest: int = 1
    """Compaction has dropped the versions before this one."""
    removed: dict[str, list[int]] = {}
    """The image rows, by segment, that have been removed and not yet compacted away."""
    ledger: str | None = None
    """The file of digests by which a routine add recognises a removed image."""

    def is_indexed(self, record: SegmentRecord) -> bool:
        return not self.exact and record.stored.is_large()

    def company(self, record: SegmentRecord) -> Company:
        huge = [one.name for one in self.segments if one.stored.entries >= SHARED_FROM]
        return Company(self.shards, len(huge) if record.name in huge else 1)


def version_file(version: int) -> str:
    return f"versions/{version:06d}.json"
