"""Finding the files that annotations name, and checking and hashing them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.formats import ANNOTATION_FOLDERS
from memcap_ray.data.images import check_image

_THREADS, _CHUNK, _PROBES = 8, 32, 20


def hash_images(rows: Sequence[Row], images: Location | None) -> Iterator[tuple[Row, str, str | InputError]]:
    """Each row in order, with its image's full path, and its hash or the reason why it cannot be used."""
    groups: dict[tuple[AnnotationFile, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.file, row.folder), []).append(row)
    roots = {key: _root(group, images) for key, group in groups.items()}

    def check(row: Row) -> tuple[Row, str, str | InputError]:
        file = _locate(roots[row.file, row.folder], row.image)
        try:
            data = file.read_bytes()
            check_image(data, str(file))
        except InputError as error:
            return row, str(file), InputError(str(error))  # a copy, since the traceback holds the file's bytes
        return row, str(file), digest(data)

    progress = Progress("Checking images", len(rows))
    with ThreadPoolExecutor(_THREADS) as pool:
        # A pool queues all that it is given at once, so it gets a little at a time.
        for chunks in batched(batched(rows, _CHUNK), 4 * _THREADS):
            for checked in pool.map(lambda chunk: [check(row) for row in chunk], chunks):
                yield from checked
                progress.advance(len(checked))


def _root(rows: list[Row], images: Location | None) -> Location:
    """One folder for all these rows, so that a missing file is never replaced by its namesake from another."""
    home, folder = rows[0].file.location.parent, rows[0].folder
    bases = [images] if images else [home, home / "images", home / "Images"]
    if not images and home.name in ANNOTATION_FOLDERS:
        bases += [home.parent, home.parent / "images"]
    candidates = [base / folder for base in bases if folder] + bases
    probes = rows[:: 1 + len(rows) // _PROBES]
    counts = {root: sum(_exists(_locate(root, row.image)) for row in probes) for root in candidates}
    return max(counts, key=lambda root: counts[root]) if any(counts.values()) else bases[0]


def _locate(root: Location, image: str) -> Location:
    return Location(image) if image.startswith("/") or "://" in image else root / image


def _exists(file: Location) -> bool:
    try:
        return file.exists()
    except (InputError, OSError):  # reading the file will report the reason
        return False
