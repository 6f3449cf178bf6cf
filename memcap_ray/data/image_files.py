"""The image files of an import: resolving their paths, verifying and hashing them, and unpacking embedded ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Self

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.images import MAX_BYTES, TOO_MANY_BYTES, has_image_suffix, verify_image
from memcap_ray.data.readers.annotations import UNNAMED, AnnotationFile, Row
from memcap_ray.data.readers.formats import ANNOTATION_FOLDERS

WEB = ("http://", "https://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|https?://")
_SPOT_CHECKS = 20


class PathResolver:
    """Finds the file that a row names, even when the path was written on another machine.

    With `fuzzy`, a name may differ in case or Unicode normalisation, or lack its extension. Windows and macOS open such
    names, so tables made there are full of them.
    """

    def __init__(self, images: Location | None, fuzzy: bool, also: Sequence[Location] = ()) -> None:
        """The folders in `also` are tried as roots after the usual ones."""
        self.images, self.fuzzy, self.also = images, fuzzy, also
        self._listing = lru_cache(256)(_listing)

    def roots(self, rows: Sequence[Row]) -> dict[tuple[AnnotationFile, str], Location]:
        """Choose one root folder for each annotation file, so that a missing image is not taken from another."""
        groups: dict[tuple[AnnotationFile, str], list[Row]] = {}
        for row in rows:
            groups.setdefault((row.file, row.folder), []).append(row)
        roots = {}
        for (file, folder), group in groups.items():
            bases = self._bases(file)
            candidates = [base / folder for base in bases if folder] + [*bases, *self.also]
            counts = {root: sum(self._has(root, row.image) for row in _spot_checks(group)) for root in candidates}
            roots[file, folder] = max(counts, key=counts.__getitem__) if any(counts.values()) else bases[0]
        return roots

    def strip_foreign_prefix(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Cut another machine's folder, such as C:/Users/me/photos/, off paths whose rest is among the images here."""
        absolute = [row for row in rows if not row.hash and _ABSOLUTE.match(row.image)]
        votes: Counter[str] = Counter()
        if not any(self._has(Location("/"), row.image) for row in _spot_checks(absolute) if row.image.startswith("/")):
            for row in _spot_checks(absolute):
                for cut in (slash.end() for slash in re.finditer("/+", row.image)):
                    votes[row.image[:cut]] += any(self._has(base, row.image[cut:]) for base in self._bases(row.file))
        prefix = max(votes, key=votes.__getitem__) if votes.total() else ""
        if prefix:
            log.info("Looking for the files of %s among the images here", prefix)
        for row in rows:
            if prefix and not row.hash and row.image.startswith(prefix):
                named_by_path = row.id in (row.image, unicodedata.normalize("NFC", row.image))
                id = row.id.split("/", prefix.count("/"))[-1] if named_by_path else row.id
                row = row._replace(id=id, image=row.image.removeprefix(prefix))
            yield row

    def fuzzy_match(self, root: Location, image: str) -> Location | None:
        """Return the only file that the name could mean, or None."""
        if "://" in image:
            return None
        found = Location("/") if image.startswith("/") else root
        for part in filter(None, image.split("/")):
            names = [part] if part in (".", "..") else self._listing(found).get(_folded(part), [])
            if part not in names and len(names) != 1:
                return None
            found /= part if part in names else names[0]
        return found

    def _bases(self, file: AnnotationFile) -> list[Location]:
        if file.is_folder:
            return [file.location]
        if self.images:
            return [self.images / file.subfolder, self.images] if file.subfolder else [self.images]
        home = file.location.parent
        above = [home.parent, home.parent / "images"] if home.name in ANNOTATION_FOLDERS or file.subfolder else []
        return [home, home / "images", home / "Images", *above]

    def _has(self, root: Location, image: str) -> bool:
        if not image or image.startswith(WEB):
            return False
        try:
            return locate(root, image).exists() or (self.fuzzy and self.fuzzy_match(root, image) is not None)
        except (InputError, OSError):  # reading the file will report the reason
            return False


def locate(root: Location, image: str) -> Location:
    return Location(image) if image.startswith("/") or "://" in image else root / image


def _spot_checks(rows: Sequence[Row]) -> Sequence[Row]:
    """Return an evenly spaced sample of the rows."""
    return rows[:: 1 + len(rows) // _SPOT_CHECKS]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _listing(folder: Location) -> dict[str, list[str]]:
    """Map each folded name in a folder, with and without its image extension, to the real names."""
    found: dict[str, list[str]] = {}
    try:
        names = folder.names()
    except (InputError, OSError):
        return found
    for name in names:
        found.setdefault(_folded(name), []).append(name)
        if has_image_suffix(name):
            found.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
    return found


UNPACKED = "unpacked"
"""The dataset's folder for images that came inside the source."""
_THREADS, _CHUNK = 8, 32


def hash_images(rows: Sequence[Row], resolver: PathResolver) -> Iterator[Row]:
    """Yield each row in order, with its image's full path, and its content hash or its fault."""
    roots = resolver.roots([row for row in rows if not row.hash])

    @lru_cache(4096)  # rows with ids of their own may share a file
    def check(root: Location, image: str) -> tuple[str, str, str]:
        if image.startswith(WEB):
            return image, "", f"{image} is a web address: download the images, and give their folder with --images"
        file = locate(root, image)
        hash, fault = _check(file)
        if fault and (near := resolver.fuzzy_match(root, image)) and near != file:
            if resolver.fuzzy:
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
    """Return (hash, "") for a readable image, and ("", the reason) for any other file."""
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
    """Writes embedded images to files named by content hash, and deletes them again if the import fails."""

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
