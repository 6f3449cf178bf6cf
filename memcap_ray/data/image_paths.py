"""Finding the file that a row names, when its path was written for another machine, or as an address."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import parse_qsl, unquote, unquote_plus

from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import split_in_name
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.readers.annotations import AnnotationFile, Row
from memcap_ray.data.readers.formats import ANNOTATION_FOLDERS

WEB = ("http://", "https://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|https?://|file://")
_FOLDER_END = re.compile(r"/+|\?d=")
"""Label Studio serves local files as /data/local-files/?d=PATH."""
_ESCAPED = re.compile(r"[%?#+]")
_UPLOADED = re.compile(r"/upload/(?:\d+/)?(?:[\da-f]{8}-)?")
"""Label Studio puts eight characters before an upload's name."""
COCO_NAME = re.compile(r"(?:coco_[a-z]+\d{4}_)?(\d{12})")
_SAME_IMAGE_KEY = re.compile(
    r"v|ver|version|t|ts|cb|w|h|width|height|size|resize|fit|crop|q|quality|dpr|auto|fm|format|ssl|token|sig|signature"
    r"|expires|x-(?:amz|goog)-.*|utm_.*",
    re.IGNORECASE,
)
"""The keys of a query that choose a version or a size of one image, or that sign its address."""
_SPOT_CHECKS = 20

RootKey = tuple[AnnotationFile, str, str | None]


def root_key(row: Row) -> RootKey:
    return row.file, row.folder, row.split


class PathResolver:
    """Finds the file that a row names, even when the path was written on another machine.

    With `fuzzy`, a name may differ in case or Unicode normalisation, or lack its extension. Windows and macOS open such
    names, so tables made there are full of them.
    """

    def __init__(self, images: Location | None, fuzzy: bool, also: Sequence[Location] = ()) -> None:
        """The folders in `also` are tried as roots after the usual ones."""
        self.images, self.fuzzy, self.also = images, fuzzy, also
        self._listing = lru_cache(256)(_listing)
        self.chosen: list[Location] = []
        """The roots that were last chosen."""

    def roots(self, rows: Sequence[Row]) -> dict[RootKey, Location]:
        """Choose one root folder for each annotation file, so that a missing image is not taken from another.

        If none has its images, each split looks for a folder of its own, such as val2017 or train_images.
        """
        groups: dict[tuple[AnnotationFile, str], list[Row]] = {}
        for row in rows:
            groups.setdefault((row.file, row.folder), []).append(row)
        roots = {}
        for (file, folder), group in groups.items():
            bases = self._bases(file)
            shared = self._best([*(base / folder for base in bases if folder), *bases, *self.also], group)
            for split in dict.fromkeys(row.split for row in group):
                root = shared or self._best(self._of_split(file, split), [row for row in group if row.split == split])
                roots[file, folder, split] = root or bases[0]
        self.chosen = list(roots.values())
        return roots

    def _best(self, candidates: Sequence[Location], rows: Sequence[Row]) -> Location | None:
        """Return the folder that has the most of a sample of the rows' images, or None if none has any."""
        counts = {root: sum(self._has(root, row.image) for row in _spot_checks(rows)) for root in candidates}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else None

    def _of_split(self, file: AnnotationFile, split: str | None) -> list[Location]:
        """Return the folders whose names give this split or, if it is None, the split in the file's own name."""
        split = split or split_in_name(file.location.name)
        return [
            base / name
            for base in self._bases(file)
            for names in self._listing(base).values()
            for name in names
            if split and "." not in name and split_in_name(name) == split
        ]

    def localise(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Rewrite another machine's paths, and addresses, as the paths of the files here. Nothing is fetched."""
        absolute = [row for row in rows if not row.hash and _ABSOLUTE.match(row.image)]
        paths_work = any(self._spelling(row.file, row.image) for row in _spot_checks(absolute))
        prefix = "" if paths_work else self._foreign_prefix(absolute)
        # A download keeps only an address's last name, so that name is used only if no other address has it too.
        names = Counter(map(_last_name, {_without_query(row.image) for row in absolute if not paths_work}))
        elsewhere = {_last_name(row.image) for row in absolute if not row.image.startswith(prefix)}
        identities: dict[str, set[str]] = {}
        for address in (row.image for row in rows if "?" in row.image):
            identities.setdefault(_without_query(address), set()).add(_identity(address))
        for row in rows:
            image = row.image
            if identities and len(identities.get(_without_query(image), ())) > 1:
                yield row  # show.jpg?id=1 and show.jpg?id=2 are two images, and one file cannot be both
                continue
            if prefix and image.startswith(prefix) and unquote(_without_query(image[len(prefix) :])) not in elsewhere:
                image = image.removeprefix(prefix)
            if _ESCAPED.search(image):
                image = self._spelling(row.file, image) or image
            is_address = names and (row.image.startswith(WEB) or _UPLOADED.search(row.image))
            if is_address and names[name := _last_name(row.image)] == 1 and not self._spelling(row.file, image):
                image = self._spelling(row.file, name) or image
            if image != row.image and not row.hash:
                named_by_path = row.id in (row.image, unicodedata.normalize("NFC", row.image))
                row = row._replace(id=unicodedata.normalize("NFC", image) if named_by_path else row.id, image=image)
            yield row

    def _foreign_prefix(self, absolute: Sequence[Row]) -> str:
        """Return the start, such as C:/Users/me/photos/, without which most of the paths are among the images here."""
        votes: Counter[str] = Counter()
        for row in _spot_checks(absolute):
            for cut in (end.end() for end in _FOLDER_END.finditer(row.image)):
                votes[row.image[:cut]] += bool(self._spelling(row.file, row.image[cut:]))
        if not votes.total():
            return ""
        log.info("Looking for the files of %s among the images here", prefix := max(votes, key=votes.__getitem__))
        return prefix

    def _spelling(self, file: AnnotationFile, image: str) -> str | None:
        """Return the name as it is, or else decoded as an address, whichever first names a file here."""
        bare = _without_query(image)
        spellings = dict.fromkeys([image, bare, unquote(bare).replace("\\", "/"), unquote_plus(bare)])
        roots = [*self._bases(file), *self.also]
        return next((spelling for spelling in spellings if any(self._has(root, spelling) for root in roots)), None)

    def fuzzy_match(self, root: Location, image: str) -> Location | None:
        """Return the only file that the name could mean, or None."""
        if "://" in image:
            return None
        path = Location("/") if image.startswith("/") else root
        for part in filter(None, image.split("/")):
            listing = self._listing(path)
            names = [part] if part in (".", "..") else listing.get(_folded(part)) or listing.get(f"/{part}", [])
            if part not in names and len(names) != 1:
                return None
            path /= part if part in names else names[0]
        return path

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


def _without_query(address: str) -> str:
    return address if "?d=" in address else re.split("[?#]", address)[0]


def _identity(address: str) -> str:
    """Return the part of an address's query that may say which image it is."""
    query = parse_qsl(address.partition("?")[2].partition("#")[0], keep_blank_values=True)
    return str(sorted(pair for pair in query if not _SAME_IMAGE_KEY.fullmatch(pair[0])))


def _last_name(address: str) -> str:
    """Return the name under which an address's file was downloaded, or uploaded to Label Studio."""
    path = unquote(_without_query(address))
    return _FOLDER_END.split(path if path.startswith(WEB) and "/data/" not in path else _UPLOADED.sub("/", path))[-1]


def _spot_checks(rows: Sequence[Row]) -> Sequence[Row]:
    """Return an evenly spaced sample of the rows."""
    return rows[:: 1 + len(rows) // _SPOT_CHECKS]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _listing(folder: Location) -> dict[str, list[str]]:
    """Map each folded name in a folder, with and without its image extension, to the real names.

    COCO's files are also found by their bare number, whose key is /139 for 000000000139.jpg.
    """
    by_key: dict[str, list[str]] = {}
    try:
        names = folder.names()
    except (InputError, OSError):
        return by_key
    for name in names:
        by_key.setdefault(_folded(name), []).append(name)
        if has_image_suffix(name):
            by_key.setdefault(stem := _folded(name.rpartition(".")[0]), []).append(name)
            if number := COCO_NAME.fullmatch(stem):
                by_key.setdefault(f"/{int(number[1])}", []).append(name)
    return by_key
