"""What every annotation reader shares: the file being read, and the validated row that a reader makes of it."""

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.images import has_image_suffix
from memcap_ray.data.readers.texts import without_html
from memcap_ray.data.readers.verbatim import Verbatim

MAX_CAPTION = 5_000
MAX_NAME = 1_000
"""The longest id or path."""
MAX_LINE = 1_000_000
UNNAMED = "(unnamed)"
"""The placeholder path of an image that is embedded in the source with no name."""

# Control characters other than white space, and the surrogates that stand for undecodable bytes or half an emoji.
NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ud800-\udfff]")


def id_text(value: object) -> object:
    """Convert a whole number to its digits, even 7.0 as table libraries write 7. Other values pass unchanged."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value) if type(value) is int else value


POINTED = re.compile(r"(\d+)[.,]0+")
"""A whole number with a decimal point, as pandas writes those of a column that has an empty cell."""


def whole_numbers(names: list[str]) -> list[str]:
    """Turn a column of 101.0 and 102.0 into 101 and 102. One that holds anything else, such as 1.1, stays as it is."""
    whole = [match[1] if (match := POINTED.fullmatch(name)) else name for name in names]
    are_all_numbers = all(name.isdecimal() for name in whole if name)
    stay_distinct = len(set(whole)) == len(set(names))
    return whole if are_all_numbers and stay_distinct else names


Id = Annotated[str, BeforeValidator(id_text)]


class Row(NamedTuple):
    """What a file says about one image. Rows with the same id are merged."""

    id: str
    image: str
    """The path as the file gives it, with forward slashes."""
    captions: list[str]
    split: str | None
    file: "AnnotationFile"
    place: str
    """Where in the file, for messages: "line 7" or "images[3]"."""
    folder: str = ""
    """The subfolder in which the set's own download keeps the image."""
    truth: dict[str, Any] | None = None
    group: str = ""
    pixels: bytes | None = None
    """The image file's bytes, where the source holds them, until they are unpacked."""
    hash: str = ""
    fault: str = ""
    """Why the image cannot be used."""
    lacking: str = ""
    """Why it has no caption, where the source says."""
    extras: dict[str, str] | None = None
    """A table's cells in the file's `extra_columns`."""
    facts: dict[str, str] | None = None
    is_listed: bool = False
    """Whether it is one of the images that a record lists, and so is known by its path."""

    def error(self, problem: str) -> InputError:
        return self.file.error(self.place, problem)


class JsonRecord(BaseModel):
    """The keys that a reader needs from a JSON object. Other keys are ignored."""


RecordT = TypeVar("RecordT", bound=JsonRecord)


class AnnotationFile:
    """An annotation file, with helpers that decode it, validate its values and name the place of an error.

    `subfolder` is the folder of the source that holds it, such as train. With `is_folder`, it is a folder of sidecars.
    """

    def __init__(
        self, location: Location, options: ImportOptions, subfolder: str = "", is_folder: bool = False
    ) -> None:
        self.location, self.options, self.subfolder, self.is_folder = location, options, subfolder, is_folder
        self.home = location if is_folder else location.parent
        self.encoding = options.encoding or "utf-8"
        self.exact_paths = True
        """Whether to try its paths exactly before any fuzzy match. True for the research formats and memcap's own."""
        self.is_table = False
        """Whether it is a table. Its columns may then have any of the usual names, and not only memcap's own."""
        self.format = self.columns = ""
        """How it was read, in words."""
        self.notes: Counter[str] = Counter()
        """What was changed or left out in reading it, and how often."""
        self.other_columns: dict[str, None] = {}
        """The names of the columns that could be facts, in order."""
        self.extra_columns: tuple[str, ...] = ()
        """Other columns to keep of a table that has them."""
        self.bad_rows: list[tuple[str, str]] | None = None
        """Given a list, each bad row's place and problem go there, and reading goes on."""
        self.keeps_lines = False
        """Whether a caption keeps its line breaks, as a correction does."""
        self.verbatim: Verbatim | None = None
        """If given, it gets every record, with or without an image."""

    def __str__(self) -> str:
        return str(self.location)

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self}, {place}: {problem}" if place else f"{self}: {problem}")

    def refuse_row(self, place: str, error: InputError) -> None:
        """Raise a row's error, unless the bad rows are being listed."""
        if self.bad_rows is None:
            raise error
        self.bad_rows.append((place, str(error).removeprefix(f"{self}, {place}: ")))

    @cached_property
    def start(self) -> str:
        """The first few lines, for recognising the format."""
        with self.location.open() as file:
            return bytes(file.read(65_536)).decode(self.encoding, "replace").lstrip("\ufeff").lstrip()

    @cached_property
    def document(self) -> Any:
        with self.location.open() as file:
            data = bytes(file.read())
        try:
            text = data.decode(self.encoding).lstrip("\ufeff") if self.options.encoding else data
            return json.loads(text, object_pairs_hook=self._object)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise self._not_text(f"line {line}") from None
        except (ValueError, RecursionError) as error:
            raise self.error("", f"not valid JSON: {error}") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1 and has_image_suffix(key):
                    raise self.error("", f"the key {key!r} is there {count} times: give it one list of captions")
        if "raw" in fields:  # Karpathy's token lists take most of the memory, and nothing reads them
            fields.pop("tokens", None)
        return fields

    def release(self) -> None:
        """Free the parsed contents. Rows refer to their file only to name it in messages."""
        vars(self).pop("document", None)
        vars(self).pop("start", None)

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each line that is not blank."""
        for number, line in enumerate(self.all_lines(), 1):
            if line := line.strip():
                yield f"line {number}", line

    def all_lines(self) -> Iterator[str]:
        return self.decoded(self.location.open())

    def decoded(self, stream: IO[bytes], within: str = "") -> Iterator[str]:
        """Yield each line, with its line ending. `within` names an archive's member in error messages."""
        with io.TextIOWrapper(stream, self.encoding, "surrogateescape") as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                    if len(line) > MAX_LINE:
                        raise self.error(f"{within}line {number}", f"the line has more than {MAX_LINE:,} characters")
                    if match := NOT_TEXT.search(line):
                        raise self._not_text(f"{within}line {number}", match[0])
                    # Joining files end to end leaves a byte-order mark where each began.
                    yield line.lstrip("\ufeff")
            except UnicodeError:  # UTF-16 has faults that no escape can stand for
                raise self._not_text(within.removesuffix(", ")) from None

    def _not_text(self, place: str, character: str = "\ufffd") -> InputError:
        problem = f"it is not plain {self.encoding.upper()} text; save it as UTF-8"
        if character < " ":  # UTF-16 without a byte-order mark looks like this too
            problem = f"it holds the control character {character!r}; remove that"
        flag = "--encoding (in a run, data.encoding), such as cp1252, utf-16 or gb18030"
        return self.error(place, f"{problem}, or name the file's encoding with {flag}")

    def fields(self, place: str, item: object) -> dict[str, Any]:
        """Return a JSON object with its keys stripped and in lower case."""
        if not isinstance(item, dict):
            raise self.error(place, f"expected a JSON object, but found {item!r:.60}")
        return {key.strip().lower(): value for key, value in item.items()}

    def record(self, kind: type[RecordT], place: str, item: object) -> RecordT:
        try:
            return kind.model_validate(self.fields(place, item))
        except ValidationError as error:
            problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise self.error(place, f"{key!r} is missing")
        raise self.error(place, f"{key!r} cannot be {problem['input']!r:.60}: {problem['msg'].lower()}")

    def records(self, kind: type[RecordT], key: str = "") -> Iterator[tuple[str, RecordT]]:
        return ((place, self.record(kind, place, item)) for place, item in self.items(key))

    def items(self, key: str = "") -> Iterator[tuple[str, Any]]:
        """The objects in the document's list `key`, or in the document if it is itself the list."""
        items = self.document.get(key) if key and isinstance(self.document, dict) else self.document
        if not isinstance(items, list):
            raise self.error("", f"expected a list under {key!r}" if key else "expected a JSON list")
        return ((f"{key}[{index}]", item) for index, item in enumerate(items))

    def row(
        self,
        place: str,
        id: str | None,
        image: str,
        captions: Iterable[str] = (),
        split: str | None = None,
        folder: str = "",
        group: str = "",
        pixels: bytes | None = None,
        html: bool = False,
        facts: dict[str, str] | None = None,
    ) -> Row:
        """Validate and normalise one image's values, the same way for every format. The id defaults to the path."""
        image = self._text(place, "path", image, MAX_NAME).replace("\\", "/").removeprefix("./")
        id = self._text(place, "id", id or "", MAX_NAME) or image
        if not id and self.options.NEEDS_CAPTIONS:
            raise self.error(place, "it names no image: every row needs its own path or id")
        tidy = [self.caption(place, caption, html) for caption in captions]
        spelling = "" if self.options.split else (split or "").strip().lower()
        if spelling and spelling not in SPELLINGS:
            raise self.error(place, f"the split is {split!r:.60}, but must be train, val or test; or use --split")
        group = group and unicodedata.normalize("NFC", self._text(place, "group", group, MAX_NAME))
        return Row(id, image, tidy, SPELLINGS.get(spelling), self, place, folder, None, group, pixels, facts=facts)

    def caption(self, place: str, text: str, html: bool = False) -> str:
        """Validate and normalise a caption. With `html`, any markup is taken out."""
        may_have_markup = html and not self.options.keep_html and ("<" in text or "&" in text)
        if may_have_markup and (shown := without_html(text)) != text:
            text = shown
            self.notes["Captions whose HTML was turned into text (--keep-html keeps it)"] += 1
        text = unicodedata.normalize("NFC", self._text(place, "caption", text, MAX_CAPTION))
        if self.keeps_lines:
            return "\n".join(" ".join(line.split()) for line in text.splitlines())
        return " ".join(text.split())

    def _text(self, place: str, what: str, text: str, limit: int) -> str:
        if len(text) > limit:
            raise self.error(place, f"the {what} has {len(text):,} characters, and the limit is {limit:,}")
        if match := NOT_TEXT.search(text):
            raise self.error(place, f"the {what} holds {match[0]!r}, which is not a character of text")
        return text.strip()
