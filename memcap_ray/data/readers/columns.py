"""Records with named columns: finding the image, caption, id and split columns, and reading JSON Lines and Parquet."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.core.progress import log
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.readers.annotations import UNNAMED, AnnotationFile, Row, id_text

# As `normalise_name` spells them. The first that a table has is used.
IMAGE_NAMES = (
    *("image", "filename", "imagepath", "imagefile", "imagefilename", "imagename", "img", "imgpath", "imgname"),
    *("filepath", "path", "file", "photo", "picture", "jpg", "png", "webp", "imageurl", "url"),
)
ID_NAMES = ("imageid", "imgid", "id")
SPLIT_NAMES = ("split", "subset", "partition")
_CAPTION = re.compile(
    r"(?:image)?(caption|text|txt|comment|description|sentence|paragraph|alttext|alt|raw)(?:s|text)?\d*"
)


def normalise_name(name: str) -> str:
    """Fold a column name's case, and drop its spaces and punctuation."""
    return re.sub(r"[\s_.\-]", "", unicodedata.normalize("NFKC", name).casefold())


def is_header(names: Sequence[str], options: ImportOptions) -> bool:
    """Return whether the names include a caption column, and an image or id column."""
    have = set(map(normalise_name, names))
    images = {
        *IMAGE_NAMES,
        *ID_NAMES,
        *(normalise_name(name) for name in (options.image_column, options.id_column) if name),
    }
    captions = have & set(map(normalise_name, options.caption_column or ())) or any(map(_CAPTION.fullmatch, have))
    return bool((captions or not options.NEEDS_CAPTIONS) and have & images)


def no_header_message(names: Sequence[str], options: ImportOptions) -> str:
    if not options.NEEDS_CAPTIONS:
        return f"expected an image column, but found {_listed(names)}; name it with --image-column"
    return (
        f"expected an image column and a caption column, but found {_listed(names)}; name them with --image-column "
        "and --caption-column (in a run, data.image_column and data.caption_column)"
    )


class Columns:
    """The indices of the image, id, split, group and caption columns among `names`.

    With `native`, only memcap's JSON keys are recognised without a flag, and not their synonyms.
    """

    def __init__(self, file: AnnotationFile, place: str, names: Sequence[str], native: bool = False) -> None:
        self.file, self.place, self.names, self.native = file, place, names, native
        self.keys = [name.strip().lower() if native else normalise_name(name) for name in names]
        options = file.options
        self.image = self._find("image", options.image_column, IMAGE_NAMES)
        self.id = self._find("id", options.id_column, ID_NAMES)
        self.split = self._find("split", options.split_column, SPLIT_NAMES)
        self.group = None if options.group_column is None else self._find("group", options.group_column, ())
        flagged = [index for name in options.caption_column or () for index in self._named_by_flag("caption", name)]
        self.captions = list(dict.fromkeys(flagged)) or (self._usual_captions() if options.NEEDS_CAPTIONS else [])
        if (options.NEEDS_CAPTIONS and not self.captions) or (self.image is None and self.id is None):
            raise file.error(place, no_header_message(names, options))
        if not native:
            file.exact_paths = False
            self.image = self.id if self.image is None else self.image

    def __str__(self) -> str:
        single = {"image": self.image, "id": self.id, "split": self.split, "group": self.group}
        parts = [f"{role} {self.names[index]!r}" for role, index in single.items() if index is not None]
        role = "captions" if self.file.options.NEEDS_CAPTIONS else "words"
        return ", ".join([*parts, f"{role} {_listed([self.names[index] for index in self.captions])}"])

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

    def _usual_captions(self) -> list[int]:
        """All the columns of one family, such as caption_1 to caption_5."""
        if self.native:
            return [self.keys.index(key) for key in ("caption", "captions") if key in self.keys]
        families: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if found := _CAPTION.fullmatch(key):
                families.setdefault(found[1], []).append(index)
        if len(families) > 1 and "caption" not in families:
            candidates = _listed([self.names[indices[0]] for indices in families.values()])
            raise self.file.error(
                self.place, f"any of {candidates} could hold the captions; choose with --caption-column"
            )
        return families.get("caption") or next(iter(families.values()), [])

    def row(self, place: str, cells: Sequence[Any]) -> Row:
        """Make a row from a record's cells.

        A caption cell may be a list. An image cell may be a path, a file's bytes or Hugging Face's {bytes, path}.
        """
        captions: list[str] = []
        for index in self.captions:
            value = cells[index]
            texts = value if isinstance(value, list) else () if value is None else (value,)
            captions += [self._text(place, index, text) for text in texts]
        image: Any = None if self.image is None else cells[self.image]
        pixels: bytes | None = None
        if isinstance(image, bytes):
            image, pixels = UNNAMED, image
        elif isinstance(image, dict) and image.keys() & {"bytes", "path"}:
            pixels = image["bytes"] if isinstance(image.get("bytes"), bytes) else None
            image = image.get("path") or (None if pixels is None else UNNAMED)
        path = "" if image is None else self._text(place, self.image, id_text(image))
        id, split, group = (
            "" if index is None or cells[index] is None else self._text(place, index, id_text(cells[index]))
            for index in (self.id, self.split, self.group)
        )
        if self.id == self.image and not self.native:
            id = ""  # tidied as the path is
        row = self.file.row(place, id, path, captions, split, group=group, pixels=pixels)
        return row if self.native or row.id.isascii() else row._replace(id=unicodedata.normalize("NFC", row.id))

    def _text(self, place: str, index: int | None, value: object) -> str:
        if not isinstance(value, str):
            raise self.file.error(place, f"{self.names[index or 0]!r} cannot be {value!r:.60}: it must be text")
        return value


def _listed(names: Sequence[str]) -> str:
    shown = [f"{name.strip()!r:.40}" for name in names if name.strip()]
    return ", ".join(shown[:20]) + ", ..." * (len(shown) > 20) or "nothing"


def read_json_lines(file: AnnotationFile) -> Iterator[Row]:
    """Read one object from each line, or the same objects from one JSON list."""
    layouts: dict[tuple[str, ...], Columns] = {}
    for place, item in file.items() if file.start.startswith("[") else _json_lines(file):
        fields = file.fields(place, item)
        if (keys := tuple(fields)) not in layouts:
            layouts[keys] = Columns(file, place, keys, _is_native(file, keys))
            if len(layouts) == 1 and not layouts[keys].native:
                log.info("Keys: %s", layouts[keys])
        row, truth = layouts[keys].row(place, list(fields.values())), fields.get("truth")
        yield row._replace(truth=truth) if isinstance(truth, dict) and "objects" in truth else row


def _is_native(file: AnnotationFile, keys: tuple[str, ...]) -> bool:
    """Return whether memcap's own keys describe the object fully, in which case its other keys are ignored."""
    if "caption" not in keys and "captions" not in keys:
        return False
    pathless = file.options.no_images or not any(normalise_name(key) in IMAGE_NAMES for key in keys)
    return "image" in keys or ("id" in keys and pathless)


def _json_lines(file: AnnotationFile) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(strict=False)  # a tab typed inside a caption has only one meaning
    for place, text in file.lines():
        try:
            yield place, decoder.decode(text)
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise file.error(place, f"not valid JSON ({problem}); each line must be one whole object") from None


def read_parquet(file: AnnotationFile) -> Iterator[Row]:
    """Read a Parquet table that holds image paths or, as Hugging Face data sets do, the images themselves."""
    try:
        with file.location.open() as stream:
            # Buffered, because one row group of images can be gigabytes.
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            schema = parquet.schema_arrow
            names = [schema.names[index] for index in Columns(file, "", schema.names).used]
            columns, numbers = Columns(file, "", names), count(1)
            log.info("Columns: %s", columns)
            kind = schema.field(names[columns.image or 0]).type
            embedded = pa.types.is_struct(kind) or "binary" in str(kind)
            for batch in parquet.iter_batches(32 if embedded else 4096, columns=names, use_threads=False):
                values = [batch[name].to_pylist() for name in names]
                if embedded:  # a missing image is then listed as an empty one is
                    values[columns.image or 0] = [image or b"" for image in values[columns.image or 0]]
                for cells in zip(*values, strict=True):
                    yield columns.row(f"row {next(numbers)}", cells)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise file.error("", f"not a readable Parquet file: {error}") from None
