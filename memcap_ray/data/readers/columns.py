"""Records with named columns: finding the image, caption, id and split columns, and making rows of their cells."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from memcap_ray.data.placeholders import is_description
from memcap_ray.data.readers.annotations import UNNAMED, AnnotationFile, Row, id_text
from memcap_ray.data.readers.column_names import (
    EXIFTOOL_PATH,
    ID_NAMES,
    IMAGE_NAMES,
    SHOPIFY_IMAGES,
    SPLIT_NAMES,
    caption_family,
    listed,
    names_an_image,
    no_header_message,
    normalise_name,
    own_columns,
    own_prefixes,
    photo_fields,
)
from memcap_ray.data.readers.facts import FactColumns
from memcap_ray.data.readers.image_lists import images_in
from memcap_ray.data.readers.texts import holds_word_lists, is_word_list, joined_words

SAMPLE_ROWS = 50
"""How many rows show what a column holds."""
_IMAGE_KEY = re.compile(
    r"(?:image|img|photo|pic|picture|file|foto|bild)(?:no|nr|num|number|id|name|ref|key|code|stem)?"
)
_EXPORTED = {"id", "image", "captions", "split"}
_SOMETIMES_EXPORTED = {"truth", "facts", "group"}
_ROLE_NAMES = {*IMAGE_NAMES, *ID_NAMES, *SPLIT_NAMES}
_JOINED = "Lists of single words that were joined into one caption (--no-join keeps each word as a caption)"
_PAIRED = "Records that list as many captions as images, so that each image got the caption in its own place"


class Columns:
    """The indices of the image, id, split, group and caption columns among `names`. `sample` is the first rows.

    With `native`, only memcap's JSON keys are recognised without a flag, and not their synonyms. A column in `hidden`
    is a fact only if it is named as one.
    """

    def __init__(
        self,
        file: AnnotationFile,
        place: str,
        names: Sequence[str],
        sample: Sequence[Sequence[Any]] = (),
        native: bool = False,
        hidden: Collection[int] = (),
    ) -> None:
        self.file, self.place, self.names, self.sample, self.native = file, place, names, sample, native
        self._usual_keys = [normalise_name(name) for name in names]
        self.keys = [name.strip().lower() if native else normalise_name(name) for name in names]
        options, prefixes = file.options, own_prefixes(names)
        self.is_own = bool(prefixes)
        """Whether memcap wrote the table, or added its columns to it."""
        self.ours = prefixes[-1] if prefixes else ""
        """The prefix of the columns that memcap last added to the table."""
        self.is_export = (native or file.is_table) and _EXPORTED <= set(names) <= _EXPORTED | _SOMETIMES_EXPORTED
        """Whether these are the lines of `data export`."""
        cells = [[row[index] for row in sample if index < len(row)] for index in range(len(names))]
        source_files = cells[self._usual_keys.index(EXIFTOOL_PATH)] if EXIFTOOL_PATH in self._usual_keys else []
        exiftool = [EXIFTOOL_PATH] if any(map(names_an_image, source_files)) else []
        self.image = self._find("image", options.image_column, (f"{self.ours}image", *exiftool, *IMAGE_NAMES))
        self.extras = {name: index for name in file.extra_columns if (index := self._own(name)) is not None}
        self.checksum = self._own("checksum")
        self.id = self._find_id()
        self.split = self._find("split", options.split_column, SPLIT_NAMES)
        self.group = (
            self._find("group", options.group_column, ["group"]) if options.group_column or self.is_export else None
        )
        self.product = self._product()
        flagged = [index for name in options.caption_column or () for index in self._named_by_flag("caption", name)]
        self.captions = list(dict.fromkeys(flagged)) or (self._usual_captions() if options.NEEDS_CAPTIONS else [])
        self._are_photo_fields = bool(self.captions) and set(self.captions) <= set(photo_fields(names))
        self.has_own_captions = self.is_own and self.captions == [self._own("caption")]
        self.verbatim = self.is_export or self.has_own_captions
        """Whether the captions are read back exactly, as those that memcap wrote are."""
        if self.image is None and not native:
            self.image = self._image_by_contents(cells)
        if (options.NEEDS_CAPTIONS and not self.captions) or (self.image is None and self.id is None):
            raise file.error(place, no_header_message(names, options))
        self.word_lists = {index for index in self.captions if options.join is None and holds_word_lists(cells[index])}
        self._has_pairs = self._lists_pairs(cells)
        self.facts = self._fact_columns(hidden)
        file.exact_paths &= native
        file.columns = file.columns or str(self)

    def __str__(self) -> str:
        single = {"image": self.image, "id": self.id, "split": self.split, "group": self.group}
        parts = [f"{role} {self.names[index]!r}" for role, index in single.items() if index is not None]
        role = "captions" if self.file.options.NEEDS_CAPTIONS else "words"
        texts = [f"{role} {listed([self.names[index] for index in self.captions])}"] if self.captions else []
        return ", ".join(parts + texts)

    @cached_property
    def used(self) -> list[int]:
        return sorted(
            {*self.captions, *(index for index in (self.image, self.id, self.split, self.group) if index is not None)}
        )

    def _own(self, name: str) -> int | None:
        """Find one of the columns that memcap last added."""
        return self._usual_keys.index(key) if (key := self.ours + name) in self._usual_keys else None

    def _find_id(self) -> int | None:
        flag = self.file.options.id_column
        theirs = [index for index, key in enumerate(self._usual_keys) if key in IMAGE_NAMES and index != self.image]
        if self.is_own and self.image == self._own("image") and theirs and not flag:
            return None  # memcap gave each of a record's photos a row, so the record's id is no photo's
        if (index := self._find("id", flag, ID_NAMES)) is not None or not self.native:
            return index
        # BLIP's records are memcap's own but for their image_id. It is the id, provided that it tells images apart.
        index = next((self._usual_keys.index(key) for key in ID_NAMES if key in self._usual_keys), None)
        if index is None or self.image is None:
            return index
        pairs = {(str(row[index]), str(row[self.image])) for row in self.sample}
        return index if len(pairs) == len({id for id, _ in pairs}) else None

    def _named_by_flag(self, role: str, flag: str) -> list[int]:
        indices = [index for index, name in enumerate(self.names) if name.strip() == flag]
        if not indices:
            indices = [index for index, key in enumerate(self._usual_keys) if key == normalise_name(flag)]
        if not indices:
            # In a table of images, the "captions" are prefixes or required words, which other flags name.
            is_roles_flag = role != "caption" or self.file.options.NEEDS_CAPTIONS
            for_flag = f" for --{role}-column" if is_roles_flag else ""
            problem = f"there is no column {flag!r}{for_flag}; the columns are {listed(self.names)}"
            raise self.file.error(self.place, problem)
        return indices

    def _find(self, role: str, flag: str | None, usual: Sequence[str]) -> int | None:
        """Return the column that the flag names or, without a flag, the first that has one of the `usual` names."""
        if flag:
            indices = self._named_by_flag(role, flag)
        else:
            wanted = next((key for key in ([role] if self.native else usual) if key in self.keys), None)
            indices = [index for index, key in enumerate(self.keys) if key == wanted]
        if len(indices) > 1:
            name = self.names[indices[0]]
            raise self.file.error(self.place, f"{len(indices)} columns are called {name!r}: rename one")
        return indices[0] if indices else None

    def _product(self) -> int | None:
        """Find the handle of a Shopify export, which has a row for each photo. It groups them, and is no image's id."""
        handle = next((self.keys.index(key) for key in ("handle", "urlhandle") if key in self.keys), None)
        if handle is None or self.image is None or self.keys[self.image] not in SHOPIFY_IMAGES:
            return None
        if self.ours or "checksum" in self.keys:  # memcap has captioned it, so each photo has a text of its own
            self.id = None if self.id == handle else self.id
            return None
        if self.file.options.NEEDS_CAPTIONS and not self.file.options.caption_column:
            texts = [name for name in self.names if re.match("title|body|description|image ?alt", name.lower())]
            raise self.file.error(self.place, _choice(texts, "captions", "caption"))
        if self.id == handle:
            self.id = None
        if self.group is None:
            self.group = handle
        return handle

    def _image_by_contents(self, cells: list[list[Any]]) -> int | None:
        """With no column named as an image's, take the one that holds file names, or else the id."""
        options = self.file.options
        if options.no_images and self.id is not None:
            return self.id
        others = [index for index in range(len(self.names)) if index not in self.captions]
        candidates = [index for index in others if _mostly_names_images(cells[index])]
        is_row_number = self.id is not None and self.keys[self.id] == "id" and not options.id_column
        if self.id in candidates and not is_row_number:
            return self.id
        if not candidates and self.id is not None and is_row_number:  # names with no extension could be in either
            candidates = [self.id, *(index for index in others if _IMAGE_KEY.fullmatch(self.keys[index]))]
        if len(candidates) > 1:
            raise self.file.error(self.place, _choice([self.names[index] for index in candidates], "images", "image"))
        return candidates[0] if candidates else self.id

    def _usual_captions(self) -> list[int]:
        """All the columns of one family, such as caption_1 to caption_5."""
        if self.ours:
            return [self.keys.index(f"{self.ours}caption")]
        if self.native:
            return [self.keys.index(key) for key in ("caption", "captions") if key in self.keys]
        families: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if family := caption_family(key):
                families.setdefault(family, []).append(index)
        if "caption" not in families and (fields := photo_fields(self.names)):
            return fields
        if len(families) > 1 and "caption" not in families:
            firsts = [self.names[indices[0]] for indices in families.values()]
            raise self.file.error(self.place, _choice(firsts, "captions", "caption"))
        return families.get("caption") or next(iter(families.values()), [])

    def _lists_pairs(self, cells: list[list[Any]]) -> bool:
        """Return whether every record that lists several images lists as many captions, one for each."""
        if self.image is None or len(self.captions) != 1 or not self.file.options.NEEDS_CAPTIONS:
            return False
        records = zip(cells[self.image], cells[self.captions[0]], strict=False)
        lists = [(images, texts) for images, texts in records if isinstance(images, list) and len(images) > 1]
        return bool(lists) and all(isinstance(texts, list) and len(texts) == len(images) for images, texts in lists)

    def _fact_columns(self, hidden: Collection[int]) -> FactColumns:
        """Choose the columns of facts. In a table of images, those for a prefix or required words are facts too."""
        options = self.file.options
        captions = self.captions if options.NEEDS_CAPTIONS else []
        roles = (self.image, self.id, self.split, *captions, None if options.group_column else self.group)
        taken = {index for index in roles if index is not None and index != self.product} | own_columns(self.names)
        families = {"caption", *filter(None, (caption_family(self._usual_keys[index]) for index in captions))}
        unlikely = set(hidden)
        for index, key in enumerate(self._usual_keys):
            is_about_variant = self.product is not None and key.startswith(("variant", "option"))
            if key in _ROLE_NAMES or caption_family(key) in families or is_about_variant:
                unlikely.add(index)
        if options.group_column and self.group is not None:
            unlikely.discard(self.group)
        return FactColumns(self.file, self.names, taken, unlikely)

    def rows(self, place: str, cells: list[Any]) -> list[Row]:
        """Make a row for each of a record's images. Those of one record, such as a study's views, share a split."""
        if self.image is None:
            return [self.row(place, cells)]
        images = cell = cells[self.image]
        if isinstance(cell, str) and not self.is_export:
            images = images_in(cell)
            if len(images) == 1:
                cells[self.image] = images[0]
                return [self.row(place, cells)]
        if not isinstance(images, list) or not images:
            return [self.row(place, cells)]
        rows = [self.row(place, [*cells[: self.image], image, *cells[self.image + 1 :]]) for image in images]
        if self._has_pairs and len(rows[0].captions) == len(rows) > 1:
            self.file.notes[_PAIRED] += 1
            rows = [row._replace(captions=[caption]) for row, caption in zip(rows, rows[0].captions, strict=True)]
        is_named = isinstance(cell, str) or self.id is not None
        group = rows[0].group or (rows[0].id if is_named else f"{self.file.location.name} {place}")
        return [row._replace(id=row.image or UNNAMED, group=group, is_listed=True) for row in rows]

    def row(self, place: str, cells: Sequence[Any]) -> Row:
        """Make a row from the cells of a record that has one image.

        A caption cell may be a list. An image cell may be a path, a file's bytes or Hugging Face's {bytes, path}.
        """
        captions: list[str] = []
        for index in self.captions:
            value = id_text(cells[index]) if self._are_photo_fields else cells[index]
            captions += (value,) if type(value) is str else self._captions(place, index, value)
        if self._are_photo_fields:
            captions = [next(filter(is_description, captions), "")]
        image: Any = None if self.image is None else cells[self.image]
        pixels: bytes | None = None
        if isinstance(image, bytes):
            image, pixels = UNNAMED, image
        elif isinstance(image, dict) and image.keys() & {"bytes", "path"}:
            pixels = image["bytes"] if isinstance(image.get("bytes"), bytes) else None
            image = image.get("path") or (None if pixels is None else UNNAMED)
        path = self._name(place, self.image, image)
        # An id that is the path is left out here, so that it becomes the normalised path.
        id = "" if self.id in (None, self.image) else self._name(place, self.id, cells[self.id])
        split = "" if self.split is None else self._name(place, self.split, cells[self.split])
        group = "" if self.group is None else self._name(place, self.group, cells[self.group])
        facts = self.facts.of(cells) if self.facts.names or self.facts.nested is not None else None
        row = self.file.row(place, id, path, captions, split, "", group, pixels, not self.verbatim, facts)
        if self.extras:
            row = row._replace(extras={name: str(cells[index] or "") for name, index in self.extras.items()})
        return row if self.native or row.id.isascii() else row._replace(id=unicodedata.normalize("NFC", row.id))

    def _captions(self, place: str, index: int, value: Any, nested: bool = False) -> list[str]:
        if isinstance(value, dict) and "text" in value:  # as Label Studio writes several
            return self._captions(place, index, value["text"])
        if not isinstance(value, list):
            return [] if value is None and not nested else [self._text(place, index, value)]
        join = self.file.options.join
        may_be_words = index in self.word_lists or (nested and join is None)
        if may_be_words and not self.verbatim and is_word_list(value):
            self.file.notes[_JOINED] += 1
            return [joined_words(value)]
        texts: list[str] = []
        for item in value:
            texts += [item] if type(item) is str else self._captions(place, index, item, nested=True)
        return [joined_words(texts)] if join and all(isinstance(item, str) for item in value) else texts

    def _name(self, place: str, index: int | None, value: object) -> str:
        if type(value) is str:
            return value
        return "" if value is None else self._text(place, index, id_text(value))

    def _text(self, place: str, index: int | None, value: object) -> str:
        if not isinstance(value, str):
            name = self.names[index or 0]
            hint = f", or a JMESPath to text, such as {name}.KEY or {name}[].KEY" if isinstance(value, dict) else ""
            raise self.file.error(place, f"{name!r} cannot be {value!r:.60}: it must be text{hint}")
        return value


def _mostly_names_images(cells: list[Any]) -> bool:
    filled = sum(cell not in ("", None) for cell in cells)
    return sum(map(names_an_image, cells)) > filled / 2


def _choice(names: Sequence[str], what: str, role: str) -> str:
    return f"any of {listed(names)} could hold the {what}; choose with --{role}-column (in a run, data.{role}_column)"
