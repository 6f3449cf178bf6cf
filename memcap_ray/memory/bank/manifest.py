"""The bank's manifest, which lists one version's segments and settings, and reading the newest intact one.

`manifest.json` is the newest version, and `versions/` has a copy of it and of each older one that is kept. The copy is
written second, so a copy with a higher number proves that `manifest.json` has been lost or replaced.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.manifest import MANIFEST, Manifest
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.pixels import USUAL_RULE, PixelRule
from memcap_ray.memory.bank import upgrades
from memcap_ray.memory.settings import Calibration, Fact, KeyRecipe, MethodSettings

MAX_SHARDS = 4096
DEFAULT_HISTORY = 40
INDEX_FROM = 16_384
"""Below this many keys, exact search is about as quick as an index."""
IMAGE_INDEX_FROM = 4096
"""Below this many images, a segment's image vectors are searched exactly."""
KEY_INDEX, IMAGE_INDEX = "index.faiss", "images.faiss"
HUGE_FROM = 1 << 22
"""From this many keys, jobs search a bank through shard actors, and tuning tries only the nearest-image search."""
SHARED_FROM = 1 << 19
"""Segments of this many keys share one search budget, so that search time does not grow in step with the bank."""

EditKind = Literal[
    "build", "add", "correct", "remove", "tune", "settings", "rollback", "compact", "reshard", "rebuild", "repair"
]


class Damaged(InputError):
    """A file of the bank is missing, or is not what was written. Its one argument names the file and the fault."""

    def __str__(self) -> str:
        return f"the bank is damaged: {self.args[0]}. Restore that file, or run `memcap memory repair` on the bank"


class VersionGone(MemcapError):
    """A removal or a compaction invalidated this version before it had been loaded. Retry with the newest."""


class SearchBudget(NamedTuple):
    """How many indexes share a search. The more results are merged, the less thoroughly each index need search."""

    shards: int = 1
    """The bank's shards. Images are spread at random, so each holds a similar share of the nearest keys."""
    large_segments: int = 1
    """How many of the bank's segments have at least `SHARED_FROM` keys. It is 1 for a smaller segment."""


class Counts(BaseModel):
    images: int = 0
    entries: int = 0
    """The number of keys in the word index. With no word index, it is the number of words."""
    corrections: int = 0
    texts: int = 0
    """Captions with no image. Like the corrections, they are counted among the images too."""
    untaught: int = 0
    """The corrections that no search finds."""

    @property
    def searched(self) -> int:
        """How many records a caption can draw on."""
        return self.images - self.untaught

    def is_large(self) -> bool:
        return self.entries >= INDEX_FROM


class SegmentRecord(BaseModel):
    name: str
    """Starts with the version that wrote it."""
    shard: int
    stored: Counts
    """What the files hold, live or not."""
    checksums: dict[str, str]
    """The checksum of each of its files, by the file's kind."""
    superseded: list[int] = []
    """The rows of its image table that a later segment replaces in this version."""
    uploads: int | None = None
    """How many of its images have a file in `pixels/`. None for an older format's, which may hold pixels itself."""
    key_checksums: bool = False
    """Whether each key has a checksum of its own. Without them, a reader has to verify all the keys at once."""
    centred_by: str | None = None
    """For a segment of format 3 whose keys are its words' vectors: the transform that holds their mean."""

    def tombstones(self, removed: dict[str, list[int]]) -> list[int]:
        return sorted({*self.superseded, *removed.get(self.name, ())})


class WordIndex(BaseModel):
    """Fei's keys for every word of the examples. They are derived for one model, and only Fei's method reads them."""

    key: KeyRecipe = KeyRecipe()
    key_width: int = Field(ge=1)
    scale: float = Field(gt=0)
    """The typical squared distance between neighbours, which is the unit of the temperature."""
    transform: str = ""
    """The key transform's file. Its name starts with the version that wrote it, and ends with its checksum."""


class Provenance(BaseModel):
    """What the bank's vectors, words and keys were made with. Only a rebuild changes it."""

    model: str
    """Where the bank's own model was at the time."""
    model_fingerprint: str
    encoder_fingerprint: str
    image_fingerprint: str | None = None
    """A hash of the part of the encoder that gives the whole-image vector. A model that shares it can use the bank."""
    pixel_rule: PixelRule = USUAL_RULE
    """The encoder's pixel rule. The bank's own images are read by it when they are compared or shown."""
    tag_separator: str | None = None
    """The separator between tags, if the captions are lists of tags."""
    has_word_vectors: bool = False
    """Whether the text tower's vector of each word is kept, so that captioning need not load that tower."""
    word_index: WordIndex | None = None


class BankManifest(Provenance, Manifest):
    KIND = "bank"
    FORMAT = 4
    IN_A_RUN = "memory"

    version: int = 0
    time: str = ""
    kind_of_edit: EditKind = "build"
    action: str = ""
    """What made this version, in words. It never names an image, since it outlives compaction."""
    restores: int | None = None
    """For a rollback, the version that it published again."""
    image_width: int | None = None
    """None until the first image arrives."""
    shards: int = Field(2, ge=1, le=MAX_SHARDS)
    exact: bool = False
    """Search even the large segments exactly."""
    method: str = "mixture"
    settings: dict[str, dict[str, Any]] = {}
    """Each method's settings, by its name. The bank reads only `nearest_images`, which says what to index."""
    tuning: dict[str, Any] | None = None
    """The record of how the method and its settings were chosen."""
    calibration: Calibration | None = None
    facts: list[Fact] = []
    """The table's columns that the captions use. The examples keep their values of these, and of no others."""
    omits_unsure: bool = False
    """Whether unsure words are left out, unless the caller says otherwise."""
    counts: Counts = Counts()
    """What was live when this version was published."""
    segments: list[SegmentRecord] = []

    # For the fields below, the newest version's value applies to every version.
    oldest: int = 1
    """The versions before this one have been dropped."""
    removed: dict[str, list[int]] = {}
    """The image rows, by segment, that have been removed and not yet compacted away."""
    ledger: str | None = None
    """The file of digests by which a routine add recognises a removed image."""
    history: int | None = Field(None, ge=0)
    """How many versions are kept, the newest included. 0 keeps all, as does None, which an older format gives."""
    erased_up_to: str | None = None
    """The value of `ledger` when a compaction last erased removed images from memcap's outputs elsewhere."""
    homes: list[str] = []
    """Each location at which the bank has been edited. They show where a moved project's files are now."""
    lost: list[int] = []
    """Versions that a repair gave up."""
    checksum: str | None = None
    """A hash of all the other fields as they were stored. Formats 1 and 2 have none."""

    @classmethod
    def upgraded(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        has_checksum = fields.get("checksum") or fields["format_version"] not in (1, 2)
        if has_checksum and fields.get("checksum") != _checksum(fields):
            raise Damaged(f"{file} fails its checksum")
        return fields if fields["format_version"] == cls.FORMAT else upgrades.manifest_fields(fields)

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        return fields | {"checksum": _checksum(fields)}

    @property
    def kept(self) -> list[int]:
        """The versions that can be opened, oldest first."""
        return [version for version in range(self.oldest, self.version + 1) if version not in self.lost]

    @property
    def is_huge(self) -> bool:
        return self.counts.entries >= HUGE_FROM

    @property
    def searched_index(self) -> str:
        """The kind of index in which the bank's method finds its neighbours."""
        searches_keys = self.word_index and not self.method_settings.get("nearest_images")
        return KEY_INDEX if searches_keys else IMAGE_INDEX

    @property
    def method_settings(self) -> dict[str, Any]:
        return self.settings.get(self.method, {})

    def use(self, settings: MethodSettings) -> None:
        """Make these settings' method the bank's."""
        self.method = settings.METHOD
        self.settings = self.settings | {settings.METHOD: settings.model_dump(mode="json")}

    @property
    def transforms(self) -> set[str]:
        """The files in `transforms/` that this version reads."""
        names = {self.word_index and self.word_index.transform, *(record.centred_by for record in self.segments)}
        return {name for name in names if name}

    def indexes(self, stored: Counts) -> list[str]:
        """The kinds of index that a segment of this size may have. What has no index is searched exactly."""
        if self.exact or not stored.is_large():
            return []
        of_keys = [KEY_INDEX] if self.word_index else []
        return [*of_keys, IMAGE_INDEX] if stored.images >= IMAGE_INDEX_FROM else of_keys

    def budget(self, record: SegmentRecord) -> SearchBudget:
        huge = [other.name for other in self.segments if other.stored.entries >= SHARED_FROM]
        return SearchBudget(self.shards, len(huge) if record.name in huge else 1)


def _checksum(fields: dict[str, Any]) -> str:
    return digest(json.dumps(fields | {"checksum": None}, sort_keys=True))


def version_file(version: int) -> str:
    return f"versions/{version:06d}.json"


def file_version(name: str) -> int | None:
    """The version that wrote a file of this name. None for a name that memcap does not give."""
    digits = re.match(r"\d{6,}(?=[-.])", name)
    return int(digits[0]) if digits else None


def copied_versions(location: Location) -> list[int]:
    """The versions that have a copy in `versions/`, oldest first."""
    folder = location / "versions"
    if location.is_local and not folder.is_folder():
        return []
    return sorted(filter(None, map(file_version, folder.names())))


def read_head(location: Location) -> BankManifest:
    """The newest version. Raises `Damaged` if `manifest.json` and the copies do not agree on it."""
    newest = max(copied_versions(location), default=0)  # listed first, so that a commit meanwhile cannot mislead
    if not newest:
        return BankManifest.read(location)
    file = location / MANIFEST
    try:
        head = read_manifest(file)
    except Damaged:
        refuse_newer_format(location / version_file(newest))
        raise
    copy = location / version_file(head.version)
    if head.checksum is None and newest == head.version + 1 and not read_version(location, newest).checksum:
        return read_version(location, newest)  # formats 1 and 2 wrote the copy first, and their writer died there
    if newest > head.version:
        raise Damaged(f"{file} is an old copy, of version {head.version}, and the bank has reached version {newest}")
    if newest == head.version or head.checksum is None:
        try:
            if read_manifest(copy) != head:
                raise Damaged(f"{file} and its copy, {copy}, differ")
        except Damaged:
            if read_manifest(file) == head:  # otherwise a writer has just dropped the copy
                raise
    return head


def read_version(location: Location, version: int) -> BankManifest:
    """Read a version's manifest as it was published."""
    manifest = read_manifest(file := location / version_file(version))
    if manifest.version != version:
        raise Damaged(f"{file} holds version {manifest.version}")
    return manifest


def read_kept(location: Location, head: BankManifest) -> list[BankManifest]:
    """Every version that `head` keeps, oldest first."""
    read = partial(read_version, location)
    if location.is_local:
        return [*map(read, head.kept[:-1]), head]
    with ThreadPoolExecutor(8) as pool:  # each read waits for the network
        return [*pool.map(read, head.kept[:-1]), head]


def read_manifest(file: Location) -> BankManifest:
    """Read and verify a manifest. The result is cached and shared: copy it deeply before changing it."""
    try:
        return _parse(read_file(file), file)
    except Damaged:
        raise
    except InputError as error:
        raise Damaged(f"{file} cannot be used ({str(error).replace(str(file), 'it')})") from None


_parse = lru_cache(4 * DEFAULT_HISTORY)(BankManifest.parse)  # each edit reads all the kept versions


def read_file(file: Location, checksum: str | None = None) -> bytes:
    """Read a file of the bank, raising `Damaged` if it is missing or fails the given checksum."""
    try:
        data = file.read_bytes()
    except InputError:
        if file.exists():
            raise
        raise Damaged(f"{file} is missing") from None
    if checksum not in (None, digest(data)):
        raise Damaged(f"{file} fails its checksum")
    return data


def named_checksum(name: str) -> str:
    """The checksum in the name of a transform or a ledger."""
    return name.rpartition("-")[2].partition(".")[0]


def refuse_newer_format(copy: Location) -> None:
    """Raise the error that says to upgrade if the newest copy has a later format, so the bank is not called damaged."""
    try:
        newer = json.loads(copy.read_bytes())["format_version"] > BankManifest.FORMAT
    except (InputError, ValueError, KeyError, TypeError):
        return
    if newer:
        BankManifest.read(copy.parent.parent)
