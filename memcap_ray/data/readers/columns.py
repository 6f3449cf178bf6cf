"""Records with named columns: finding the image, caption, id and split columns, and making a row of their cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from memcap_ray.data.config import ImportOptions
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.readers.annotations import UNNAMED, AnnotationFile, Row, id_text
from memcap_ray.data.readers.texts import holds_word_lists, is_word_list, joined_words

# As `normalise_name` spells them. The first that a table has is used.
_SHOP_IMAGES = ("imagesrc", "productimageurl")
URL_NAMES = ("imageurl", "url")
IMAGE_NAMES = (
    *("image", "filename", "imagepath", "imagefile", "imagefilename", "imagename", "img", "imgpath", "imgname"),
    *("filepath", "path", "file", "photo", "picture", "jpg", "png", "webp", *_SHOP_IMAGES, *URL_NAMES, "images"),
)
ID_NAMES = ("imageid", "imgid", "id")
SPLIT_NAMES = ("split", "subset", "partition")
SAMPLE_ROWS = 50
"""How many rows show what a column holds."""
_CAPTION = re.compile(
    r"(?:image)?(caption|text|txt|comment|description|sentence|paragraph|alttext|alt|raw)(?:s|text)?\d*"
)
_IMAGE_KEY = re.compile(
    r"(?:image|img|photo|pic|picture|file|foto|bild)(?:no|nr|num|number|id|name|ref|key|code|stem)?"
)
_WRITTEN_BACK = re.compile(r"(memcap\d*)caption")
"""What `caption --table` calls its column in a table that has captions of its own."""
_ONLY_OURS = {"bankversion", "unfamiliar"}
_JOINED = "Lists of single words that were joined into one caption (--no-join keeps each word as a caption)"


def normalise_name(name: str) -> str:
    """Fold a column name's case, and drop its spaces and punctuation."""
    return re.sub(r"[\s_.\-]", "", unicodedata.normalize("NFKC", name).casefold())


def names_an_image(value: object) -> bool:
    """Return whether a value is an image file's name, path or address."""
    if not isinstance(value, str):
        return False
    return has_image_suffix(value := value.strip().strip('"')) or has_image_suffix(value.partition("?")[0])


def _is_caption(key: str) -> bool:
    return bool(_CAPTION.fullmatch(key) or _WRITTEN_BACK.fullmatch(key))


def could_be_taken_for(name: str, columns: Sequence[str]) -> bool:
    """Return whether a reader would take a column for one of `columns`, or for a sibling of one called caption."""
    found = _CAPTION.fullmatch(key := normalise_name(name))
    return ("caption" if found and found[1] == "caption" else key) in map(normalise_name, columns)


def caption_names(names: Sequence[str], options: ImportOptions) -> list[str]:
    """Return the names that a flag gives for captions, or that captions usually have."""
    flagged = set(map(normalise_name, options.caption_column or ()))
    return [name for name in names if (key := normalise_name(name)) in flagged or _is_caption(key)]


def is_header(names: Sequence[str], options: ImportOptions, below: Sequence[object] = ()) -> bool:
    """Return whether there is a caption column, and an image or id column: by its name, or by the cells `below`."""
    flagged = (normalise_name(name) for name in (options.image_column, options.id_column) if name)
    named = set(map(normalise_name, names)) & {*IMAGE_NAMES, *ID_NAMES, *flagged}
    captions = caption_names(names, options)
    shown = len(names) > 1 and not any(map(names_an_image, names)) and any(map(names_an_image, below))
    return bool((captions or not options.NEEDS_CAPTIONS) and (named or shown))


def no_header_message(names: Sequence[str], options: ImportOptions) -> str:
    if not options.NEEDS_CAPTIONS:
        return f"expected an image column, but found {_listed(names)}; name it with --image-column"
    return (
        f"expected an image column and a caption column, but found {_listed(names)}; name them with --image-column "
        "and --caption-column (in a run, data.image_column and data.caption_column)"
    )


class Columns:
    """The indices of the image, id, split, group and caption columns among `names`. `sample` is the first rows.

    With `native`, only memcap's JSON keys are recognised without a flag, and not their synonyms.
    """

    def __init__(
        self,
        file: AnnotationFile,
        place: str,
        names: Sequence[str],
        sample: Sequence[Sequence[Any]] = (),
        native: bool = False,
    ) -> None:
        self.file, self.place, self.names, self.native = file, place, names, native
        self.keys = [name.strip().lower() if native else normalise_name(name) for name in names]
        options = file.options
        self.ours = next((found[1] for key in self.keys[::-1] if (found := _WRITTEN_BACK.fullmatch(key))), "")
        """How the columns that memcap last added to the table begin."""
        self.image = self._find("image", options.image_column, (f"{self.ours}image", *IMAGE_NAMES))
        own = [normalise_name(name) for name in names]
        self.is_own = bool(self.ours) or not _ONLY_OURS.isdisjoint(own)
        """Whether memcap wrote the table, or added its columns to it."""
        self.checksum = own.index(key) if (key := f"{self.ours}checksum") in own else None
        self.verbatim = self.is_own
        """Whether the captions are read back exactly, as those that memcap wrote are."""
        self.extras = {name: own.index(key) for name in file.extra_columns if (key := self.ours + name) in own}
        self.id = self._find("id", options.id_column, ID_NAMES)
        self.split = self._find("split", options.split_column, SPLIT_NAMES)
        self.group = None if options.group_column is None else self._find("group", options.group_column, ())
        self.product = self._product()
        flagged = [index for name in options.caption_column or () for index in self._named_by_flag("caption", name)]
        self.captions = list(dict.fromkeys(flagged)) or (self._usual_captions() if options.NEEDS_CAPTIONS else [])
        cells = [[row[index] for row in sample if index < len(row)] for index in range(len(names))]
        if self.image is None and not native:
            self.image = self._image_by_contents(cells)
        if (options.NEEDS_CAPTIONS and not self.captions) or (self.image is None and self.id is None):
            raise file.error(place, no_header_message(names, options))
        self.word_lists = {index for index in self.captions if options.join is None and holds_word_lists(cells[index])}
        file.exact_paths &= native
        file.columns = file.columns or str(self)

    def __str__(self) -> str:
        single = {"image": self.image, "id": self.id, "split": self.split, "group": self.group}
        parts = [f"{role} {self.names[index]!r}" for role, index in single.items() if index is not None]
        role = "captions" if self.file.options.NEEDS_CAPTIONS else "words"
        texts = [f"{role} {_listed([self.names[index] for index in self.captions])}"] if self.captions else []
        return ", ".join(parts + texts)

    @property
    def used(self) -> list[int]:
        return sorted({*self.captions, *(n for n in (self.image, self.id, self.split, self.group) if n is not None)})

    def _named_by_flag(self, role: str, flag: str) -> list[int]:
        found = [index for index, name in enumerate(self.names) if name.strip() == flag]
        found = found or [
            index for index, name in enumerate(self.names) if normalise_name(name) == normalise_name(flag)
        ]
        if not found:
            asker = f" for --{role}-column" * (role != "caption" or self.file.options.NEEDS_CAPTIONS)
            problem = f"there is no column {flag!r}{asker}; the columns are {_listed(self.names)}"
            raise self.file.error(self.place, problem)
        return found

    def _find(self, role: str, flag: str | None, usual: Sequence[str]) -> int | None:
        key = next((key for key in ([role] if self.native else usual) if key in self.keys), None)
        found = (
            self._named_by_flag(role, flag) if flag else [index for index, one in enumerate(self.keys) if one == key]
        )
        if len(found) > 1:
            raise self.file.error(self.place, f"{len(found)} columns are called {self.names[found[0]]!r}: rename one")
        return found[0] if found else None

    def _product(self) -> int | None:
        """Find the handle of a Shopify export, which has a row for each photo. It groups them, and is no image's id."""
        handle = next((self.keys.index(key) for key in ("handle", "urlhandle") if key in self.keys), None)
        if handle is None or self.image is None or self.keys[self.image] not in _SHOP_IMAGES:
            return None
        if self.ours or "checksum" in self.keys:  # memcap has captioned it, so each photo has a text of its own
            self.id = None if self.id == handle else self.id
            return None
        if self.file.options.NEEDS_CAPTIONS and not self.file.options.caption_column:
            texts = [name for name in self.names if re.match("title|body|description|image ?alt", name.lower())]
            raise self.file.error(self.place, _choice(texts, "captions", "caption"))
        self.id, self.group = None if self.id == handle else self.id, handle if self.group is None else self.group
        return handle

    def _image_by_contents(self, cells: list[list[Any]]) -> int | None:
        """With no column named as an image's, take the one that holds file names, or else the id."""
        options = self.file.options
        if options.no_images and self.id is not None:
            return self.id
        others = [index for index in range(len(self.names)) if index not in self.captions]
        found = [
            index
            for index in others
            if 2 * sum(map(names_an_image, cells[index])) > sum(cell not in ("", None) for cell in cells[index])
        ]
        is_row_number = self.id is not None and self.keys[self.id] == "id" and not options.id_column
        if self.id in found and not is_row_number:
            return self.id
        if not found and self.id is not None and is_row_number:  # names with no extension could be in either
            found = [self.id, *(index for index in others if _IMAGE_KEY.fullmatch(self.keys[index]))]
        if len(found) > 1:
            raise self.file.error(self.place, _choice([self.names[index] for index in found], "images", "image"))
        return found[0] if found else self.id

    def _usual_captions(self) -> list[int]:
        """All the columns of one family, such as caption_1 to caption_5."""
        if self.ours:
            return [self.keys.index(f"{self.ours}caption")]
        if self.native:
            return [self.keys.index(key) for key in ("caption", "captions") if key in self.keys]
        families: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if found := _CAPTION.fullmatch(key):
                families.setdefault(found[1], []).append(index)
        if len(families) > 1 and "caption" not in families:
            firsts = [self.names[indices[0]] for indices in families.values()]
            raise self.file.error(self.place, _choice(firsts, "captions", "caption"))
        return families.get("caption") or next(iter(families.values()), [])

    def row(self, place: str, cells: Sequence[Any]) -> Row:
        """Make a row from a record's cells.

        A caption cell may be a list. An image cell may be a path, a file's bytes or Hugging Face's {bytes, path}.
        """
        captions: list[str] = []
        for index in self.captions:
            value = cells[index]
            captions += (value,) if type(value) is str else self._captions(place, index, value)
        image: Any = None if self.image is None else cells[self.image]
        pixels: bytes | None = None
        if isinstance(image, bytes):
            image, pixels = UNNAMED, image
        elif isinstance(image, dict) and image.keys() & {"bytes", "path"}:
            pixels = image["bytes"] if isinstance(image.get("bytes"), bytes) else None
            image = image.get("path") or (None if pixels is None else UNNAMED)
        path = self._name(place, self.image, image)
        id = (
            "" if self.id in (None, self.image) else self._name(place, self.id, cells[self.id])
        )  # tidied as the path is
        split = "" if self.split is None else self._name(place, self.split, cells[self.split])
        group = "" if self.group is None else self._name(place, self.group, cells[self.group])
        row = self.file.row(place, id, path, captions, split, "", group, pixels, html=not self.verbatim)
        if self.extras:
            row = row._replace(extras={name: str(cells[index] or "") for name, index in self.extras.items()})
        return row if self.native or row.id.isascii() else row._replace(id=unicodedata.normalize("NFC", row.id))

    def _captions(self, place: str, index: int, value: Any, nested: bool = False) -> list[str]:
        if isinstance(value, dict) and "text" in value:  # as Label Studio writes several
            return self._captions(place, index, value["text"])
        if not isinstance(value, list):
            return [] if value is None and not nested else [self._text(place, index, value)]
        join = self.file.options.join
        if (index in self.word_lists or (nested and join is None)) and not self.verbatim and is_word_list(value):
            self.file.notes[_JOINED] += 1
            return [joined_words(value)]
        texts = [
            text for one in value for text in ((one,) if type(one) is str else self._captions(place, index, one, True))
        ]
        return [joined_words(texts)] if join and all(isinstance(one, str) for one in value) else texts

    def _name(self, place: str, index: int | None, value: object) -> str:
        return value if type(value) is str else "" if value is None else self._text(place, index, id_text(value))

    def _text(self, place: str, index: int | None, value: object) -> str:
        if not isinstance(value, str):
            name = self.names[index or 0]
            hint = f", or a JMESPath to text, such as {name}.KEY or {name}[].KEY" * isinstance(value, dict)
            raise self.file.error(place, f"{name!r} cannot be {value!r:.60}: it must be text{hint}")
        return value


def _choice(names: Sequence[str], what: str, role: str) -> str:
    return f"any of {_listed(names)} could hold the {what}; choose with --{role}-column (in a run, data.{role}_column)"


def _listed(names: Sequence[str]) -> str:
    shown = [f"{name.strip()!r:.80}" for name in names if name.strip()]
    return ", ".join(shown[:20]) + ", ..." * (len(shown) > 20) or "nothing"
