"""A segment's FAISS file: a cache, which is made again from the keys when it is missing or damaged."""

from contextlib import suppress

from filelock import Timeout

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import digest
from memcap_ray.memory import index
from memcap_ray.memory.bank.commits import writer_lock
from memcap_ray.memory.bank.manifest import SegmentRecord
from memcap_ray.memory.bank.segments import KEYS, Segment

INDEX = "index.faiss"
_CHECKSUM = len(digest())


def write_index(segment: Segment, built: index.Approximate) -> None:
    # FAISS can crash on a damaged file, and ignores whatever follows an index: so the checksum follows it. It covers
    # the segment's name, since another segment's index would load and give wrong neighbours.
    data = built.to_bytes()
    segment.file(INDEX).write_bytes(data + digest(data, segment.name).encode())


def load_index(segment: Segment, record: SegmentRecord) -> index.Approximate:
    keys_ND, file = segment.keys(), segment.file(INDEX)
    with suppress(InputError):
        data = memoryview(file.read_bytes())
        body, checksum = data[:-_CHECKSUM], data[-_CHECKSUM:]
        intact = digest(body, segment.name).encode() == checksum or (
            not record.key_checksums and digest(body).encode() == checksum  # as formats 1 and 2 wrote it
        )
        if intact and (found := index.Approximate.from_bytes(body, keys_ND)):
            return found
    log.info("Indexing %d keys, since %s is missing or damaged", len(keys_ND), file)
    segment.verified(KEYS)
    built = index.Approximate.build(keys_ND)
    if file.is_local:
        # A read-only or busy bank is left alone, and so is a segment that a compaction has just deleted.
        with suppress(OSError, Timeout), writer_lock(segment.folder.parent).acquire(timeout=0):
            if segment.file(KEYS).exists():
                write_index(segment, built)
    return built
