"""Finding the file that a row names, also when the name was written on another machine."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.formats import ANNOTATION_FOLDERS
from memcap_ray.data.images import has_image_suffix

WEB = ("http://", "https://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|https?://")
_PROBES = 20


class Finder:
    """A forgiving one also takes a file whose name differs only in case, in how accents are stored, or by a left-out
    extension. Windows and macOS open such names, so tables made there are full of them."""

    def __init__(self, images: Location | None, forgiving: bool) -> None:
        self.images, self.forgiving = images, forgiving
        self._listing = lru_cache(256)(_listing)

    def roots(self, rows: Sequence[Row]) -> dict[tuple[AnnotationFile, str], Location]:
        """One folder for all of a file's rows, so that a missing image is never replaced by a namesake from another."""
        groups: dict[tuple[AnnotationFile, str], list[Row]] = {}
        for row in rows:
            groups.setdefault((row.file, row.folder), []).append(row)
        roots = {}
        for (file, folder), group in groups.items():
            bases = self._bases(file)
            candidates = [base / folder for base in bases if folder] + bases
            counts = {root: sum(self._has(root, row.image) for row in _probes(group)) for root in candidates}
            roots[file, folder] = max(counts, key=counts.__getitem__) if any(counts.values()) else bases[0]
        return roots

    def relative(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Cut another machine's folder, such as C:/Users/me/photos/, off paths whose rest is among the images here."""
        absolute = [row for row in rows if not row.hash and _ABSOLUTE.match(row.image)]
        votes: Counter[str] = Counter()
        if not any(self._has(Location("/"), row.image) for row in _probes(absolute) if row.image.startswith("/")):
            for row in _probes(absolute):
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

    def near(self, root: Location, image: str) -> Location | None:
        """The one file that the name could mean."""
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
            return locate(root, image).exists() or (self.forgiving and self.near(root, image) is not None)
        except (InputError, OSError):  # reading the file will report the reason
            return False


def locate(root: Location, image: str) -> Location:
    return Location(image) if image.startswith("/") or "://" in image else root / image


def _probes(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: 1 + len(rows) // _PROBES]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _listing(folder: Location) -> dict[str, list[str]]:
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
