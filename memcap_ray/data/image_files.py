"""Checking and hashing the images that rows name or carry."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Self

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.annotations import UNNAMED, Row
from memcap_ray.data.image_paths import WEB, Finder, locate
from memcap_ray.data.images import MAX_BYTES, TOO_MANY_BYTES, verify_image

UNPACKED = "unpacked"
"""The dataset's folder for images that came inside the source."""
_THREADS, _CHUNK = 8, 32


def hash_images(rows: Sequence[Row], finder: Finder) -> Iterator[Row]:
    """Each row in order, with its image's full path, and its hash or its fault."""
    roots = finder.roots([row for row in rows if not row.hash])

    @lru_cache(4096)  # rows with ids of their own may share a file
    def check(root: Location, image: str) -> tuple[str, str, str]:
        if image.startswith(WEB):
            return image, "", f"{image} is a web address: download the images, and give their folder with --images"
        file = locate(root, image)
        hash, fault = _check(file)
        if fault and (near := finder.near(root, image)) and near != file:
            if finder.forgiving:
                return str(near), *_check(near)
            fault += f", though {near} does: spell it so"
        return str(file), hash, fault

    def checked(row: Row) -> Row:
        if row.hash or row.fault:
            return row
        if not row.image:
            return row._replace(fault=f"it names no image file ({row.file}, {row.place})")
        path, hash, fault = check(roots[row.file, row.folder], row.image)
        return row._replace(image=path, hash=hash, fault=fault)

    progress = Progress("Checking images", len(rows))
    pool = ThreadPoolExecutor(_THREADS)
    try:
        # A pool queues all that it is given at once, so it gets a little at a time.
        for chunks in batched(batched(rows, _CHUNK), 4 * _THREADS):
            for done in pool.map(lambda chunk: [checked(row) for row in chunk], chunks):
                yield from done
                progress.advance(len(done))
    finally:
        pool.shutdown(cancel_futures=True)


def _check(file: Location) -> tuple[str, str]:
    """The hash, or the fault."""
    try:
        with file.open() as stream:
            if stream.size() > MAX_BYTES:
                return "", f"cannot read {file}: {TOO_MANY_BYTES}"
            data = stream.read()
        verify_image(data, str(file))
    except InputError as error:
        return "", str(error)
    return digest(data), ""


class Unpacker:
    """Gives the images inside a source files of their own, named by content. A refused import takes them away again."""

    def __init__(self, dataset: Location, store: bool) -> None:
        self.dataset, self.store = dataset, store
        self._new_folders = [folder for folder in (dataset, dataset / UNPACKED) if not folder.exists()]
        self._new_files: list[Location] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure and self._new_files:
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
                for row in pool.map(self._unpack, batch):
                    # Shards and splits often number their images from 0 each, so a name alone tells none apart.
                    owner = digest(row.hash, row.split or "")[:8]
                    if row.hash and owners.setdefault(row.id, owner) != owner:
                        row, renamed = row._replace(id=f"{row.id}#{owner}"), renamed + 1
                    yield row
        if renamed:
            log.warning("Rows whose id was taken by another image or split, and so got a #suffix: %d", renamed)

    def _unpack(self, row: Row) -> Row:
        if (data := row.pixels) is None:
            return row
        hash, name, unnamed = digest(data), f"{row.file}, {row.place}", row.id == UNNAMED
        row = row._replace(id=hash if unnamed else row.id, image="", pixels=None, hash=hash)
        if not self.store:
            return row
        try:
            file = self.dataset / f"{UNPACKED}/{hash[:2]}/{hash}.{verify_image(data, name).lower()}"
        except InputError as error:
            return row._replace(id=name if unnamed else row.id, fault=str(error))
        if not file.exists():
            self._new_files.append(file)
            file.write_bytes(data)
        return row._replace(image=str(file))
