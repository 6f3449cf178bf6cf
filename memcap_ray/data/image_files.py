"""The image files of an import: verifying and hashing them, and unpacking embedded ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Self

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.image_paths import WEB, PathResolver, locate, root_key
from memcap_ray.data.images import Verified, read_image_file, verify_image
from memcap_ray.data.pixels import PixelRule
from memcap_ray.data.readers.annotations import UNNAMED, Row

UNPACKED = "unpacked"
"""The dataset's folder for images that came inside the source."""
_THREADS, _CHUNK = 8, 32


def hash_images(
    rows: Sequence[Row], resolver: PathResolver, rule: PixelRule, kinds: Counter[Verified]
) -> Iterator[Row]:
    """Yield each row in order, with its image's full path, and its content hash or its fault. Count the `kinds`."""
    roots = resolver.roots([row for row in rows if not row.hash])

    @lru_cache(4096)  # rows with ids of their own may share a file
    def check(root: Location, image: str) -> tuple[str, str, str, Verified | None]:
        if image.startswith(WEB):
            advice = "download the images, into folders like the addresses' if names repeat, and give --images"
            return image, "", f"{image} is a web address, and memcap fetches none: {advice}", None
        file = locate(root, image)
        hash, fault, kind = _check(file, rule)
        if fault and (near := resolver.fuzzy_match(root, image)) and near != file:
            if resolver.fuzzy:
                return str(near), *_check(near, rule)
            fault += f", though {near} does: spell it so"
        return str(file), hash, fault, kind

    def checked(row: Row) -> tuple[Row, Verified | None]:
        if row.hash or row.fault:
            return row, None
        if not row.image:
            return row._replace(fault=f"it names no image file ({row.file}, {row.place})"), None
        path, hash, fault, kind = check(roots[root_key(row)], row.image)
        return row._replace(image=path, hash=hash, fault=fault), kind

    progress = Progress("Checking images", len(rows))
    pool = ThreadPoolExecutor(_THREADS)
    try:
        # A pool queues all that it is given at once, so it gets a little at a time.
        for chunks in batched(batched(rows, _CHUNK), 4 * _THREADS):
            for results in pool.map(lambda chunk: [checked(row) for row in chunk], chunks):
                kinds.update(kind for _, kind in results if kind)
                yield from (row for row, _ in results)
                progress.advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)


def _check(file: Location, rule: PixelRule) -> tuple[str, str, Verified | None]:
    """Return a readable image's hash and kind, or the fault of any other file."""
    try:
        data = read_image_file(file)
        return digest(data), "", verify_image(data, str(file), rule)
    except InputError as error:
        return "", str(error), None


class Unpacker:
    """Writes embedded images to files named by content hash, and deletes them again if the import fails."""

    def __init__(self, dataset: Location, store: bool, rule: PixelRule) -> None:
        self.dataset, self.store, self.rule = dataset, store, rule
        self.kinds: Counter[Verified] = Counter()
        self._new_folders = [folder for folder in (dataset, dataset / UNPACKED) if not folder.exists()]
        self._new_files: list[Location] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure and self._new_files:
            # Delete the outermost folder that this import made or, if it made none, the files that it wrote.
            for made in self._new_folders[:1] or self._new_files:
                made.delete()

    def __call__(self, rows: Iterable[Row]) -> Iterator[Row]:
        owners: dict[str, str] = {}
        renamed = 0
        with ThreadPoolExecutor(_THREADS) as pool:
            for batch in batched(rows, 8 * _THREADS):
                if all(row.pixels is None for row in batch):
                    yield from batch
                    continue
                for row, kind in pool.map(self._unpack, batch):
                    if kind:
                        self.kinds[kind] += 1
                    # Each shard or split often numbers its images from 0, so two images may have the same name.
                    owner = digest(row.hash, row.split or "")[:8]
                    if row.hash and owners.setdefault(row.id, owner) != owner:
                        row, renamed = row._replace(id=f"{row.id}#{owner}"), renamed + 1
                    yield row
        if renamed:
            log.warning("Rows whose id was taken by another image or split, and so got a #suffix: %d", renamed)

    def _unpack(self, row: Row) -> tuple[Row, Verified | None]:
        if (data := row.pixels) is None:
            return row, None
        hash, name, unnamed = digest(data), f"{row.file}, {row.place}", row.id == UNNAMED
        row = row._replace(id=hash if unnamed else row.id, image="", pixels=None, hash=hash)
        if not self.store:
            return row, None
        try:
            kind = verify_image(data, name, self.rule)
        except InputError as error:
            return row._replace(id=name if unnamed else row.id, fault=str(error)), None
        file = self.dataset / f"{UNPACKED}/{hash[:2]}/{hash}.{kind.format.lower()}"
        if not file.exists():
            self._new_files.append(file)
            file.write_bytes(data)
        return row._replace(image=str(file)), kind
