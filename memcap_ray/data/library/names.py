"""Telling from their names which files are photos, and which are each photo's sidecars."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from memcap_ray.core.progress import counted, log
from memcap_ray.data.images import has_image_suffix

_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot"),  # Synology's
    *("@recycle", "@recently-snapshot"),  # QNAP's
    *("$recycle.bin", "system volume information", "__macosx"),
}
_MASK = re.compile(r".+-(?:mask|cond)label\.\w+", re.IGNORECASE)
"""OneTrainer keeps a-masklabel.png and a-condlabel.png beside a.jpg."""

_TEXTS = (".txt", ".caption")
_NOT_CAPTIONS = ("readme", "license", "licence")
_TAKEOUT_ENDING = ".supplemental-metadata"
_TAKEOUT_LENGTH = 46
"""Google Takeout cuts a JSON file's name to this many characters, before its number and its suffix."""
_TAKEOUT_PHOTO = re.compile(r"(.*?)(?:-(?:edited|bearbeitet|modifié|editado|modificato|bewerkt))?(\(\d+\))?(\.\w+)")


def is_system_folder(name: str) -> bool:
    """Return whether a folder holds a NAS's or a program's thumbnails or deleted files."""
    return name.lower() in _SYSTEM_FOLDERS or name.endswith(".lrdata")


def is_mask(name: str) -> bool:
    return bool(_MASK.fullmatch(name))


class PassedOver:
    """Counts what a search of a folder did not take for photos, to say so in one line."""

    def __init__(self) -> None:
        self.folders: set[str] = set()
        self.files: Counter[str] = Counter()

    def report(self, path: str) -> None:
        masks = self.files.pop("mask", 0)
        parts = [counted(masks, "mask")] if masks else []
        parts += [f"the folder {name}" for name in sorted(self.folders)]
        parts += [f"{count} {suffix}" for suffix, count in self.files.most_common(5)]
        if parts:
            log.info("Passed over in %s, as not photos: %s", path, ", ".join(parts))

    def without_clutter(self, paths: Iterable[str]) -> list[str]:
        """Return the paths that are neither masks nor in a system's folder."""
        kept = []
        for path in paths:
            *folders, name = path.split("/")
            if system_folder := next(filter(is_system_folder, folders), None):
                self.folders.add(system_folder)
            elif is_mask(name):
                if has_image_suffix(name):
                    self.files["mask"] += 1
            else:
                kept.append(path)
        return kept


class FolderListing:
    """The files of a folder or an archive, with each sidecar given to the images that it belongs to.

    A sidecar of a.jpg is named after a.jpg or after a. Its name may be in another Unicode form. It may also be in
    another letter case, unless a second image has exactly that spelling.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        self.images = [path for path in paths if has_image_suffix(path)]
        self.orphans: list[str] = []
        """The text files that belong to no image."""
        self._sidecars: dict[str, list[str]] = {}
        self._json = {_composed(path[:-5]): path for path in paths if path.lower().endswith(".json")}
        self._exact = _by_name_or_stem((_composed(image), image) for image in self.images)
        self._folded = _by_name_or_stem((_composed(image).casefold(), image) for image in self.images)
        for path in paths:
            suffix = posixpath.splitext(path)[1].lower()
            if suffix not in (*_TEXTS, ".xmp"):
                continue
            owners = self.owners(path)
            for image in owners:
                self._sidecars.setdefault(image, []).append(path)
            if not owners and suffix in _TEXTS and not _is_notice(path):
                self.orphans.append(path)

    def owners(self, sidecar: str) -> list[str]:
        """Return the images whose sidecar a file of this name is, or would be."""
        base = _composed(posixpath.splitext(sidecar)[0])
        return self._exact.get(base) or ([] if _is_notice(sidecar) else self._folded.get(base.casefold(), []))

    def texts(self, image: str) -> list[str]:
        """Return its text files: a.txt and a.caption before a.jpg.txt."""
        return sorted((path for path in self._sidecars.get(image, ()) if not is_xmp(path)), key=_is_long)

    def xmps(self, image: str) -> list[str]:
        """Return its XMP files: a.jpg.xmp before a.xmp, as libraries that read both prefer them."""
        return sorted(filter(is_xmp, self._sidecars.get(image, ())), key=_is_long, reverse=True)

    def fields(self, image: str) -> str | None:
        """Return its a.json or a.jpg.json, as img2dataset writes one."""
        return self._json.get(_composed(image)) or self._json.get(_composed(posixpath.splitext(image)[0]))

    def takeout_files(self, image: str) -> list[str]:
        """Return the files that may be Google Takeout's for it, the likeliest first.

        For a.jpg, and for a-edited.jpg, that is a.jpg.supplemental-metadata.json, which may be cut short anywhere. A
        second photo of that name is a(1).jpg, and has a.jpg.supplemental-metadata(1).json.
        """
        if not self._json:
            return []
        folder, name = posixpath.split(_composed(image))
        bases = _takeout_names(name)
        if parts := _TAKEOUT_PHOTO.fullmatch(name):
            original, number = parts[1] + parts[3], parts[2] or ""
            bases += [base + number for base in (*_takeout_names(original), original[:_TAKEOUT_LENGTH])]
        paths = dict.fromkeys(posixpath.join(folder, base) for base in bases)
        return [self._json[path] for path in paths if path in self._json]


def is_xmp(path: str) -> bool:
    return path.lower().endswith(".xmp")


def _takeout_names(photo: str) -> list[str]:
    return [photo + _TAKEOUT_ENDING[:length] for length in range(len(_TAKEOUT_ENDING), -1, -1)]


def _by_name_or_stem(keyed_images: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    by_name: dict[str, list[str]] = {}
    by_stem: dict[str, list[str]] = {}
    for key, image in keyed_images:
        by_name.setdefault(key, []).append(image)
        by_stem.setdefault(posixpath.splitext(key)[0], []).append(image)
    return by_stem | by_name


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _is_long(sidecar: str) -> bool:
    """Return whether a sidecar's name includes the image's suffix, as in a.jpg.txt."""
    return has_image_suffix(posixpath.splitext(sidecar)[0])


def _is_notice(path: str) -> bool:
    return posixpath.splitext(posixpath.basename(path))[0].lower() in _NOT_CAPTIONS
