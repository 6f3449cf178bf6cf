"""What every annotation format shares: the file being read, and the row that a reader makes of it."""

import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.splits import SPELLINGS

MAX_CAPTION = 5_000
MAX_NAME = 1_000
"""For an id or a path."""
MAX_LINE = 1_000_000

# Control characters other than white space, and the surrogates that stand for undecodable bytes or half an emoji.
NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ud800-\udfff]")
_NOT_UTF8 = "it is not plain UTF-8 text; save the file as UTF-8, without control characters"


def id_text(value: object) -> object:
    """A whole number's digits, also when a table library has written 7 as 7.0. Anything else is left to be checked."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value) if type(value) is int else value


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

    def error(self, problem: str) -> InputError:
        return self.file.error(self.place, problem)


class Record(BaseModel):
    """The keys that a reader needs from a JSON object. Other keys are ignored."""


RecordT = TypeVar("RecordT", bound=Record)


class AnnotationFile:
    def __init__(self, location: Location) -> None:
        self.location = location

    def __str__(self) -> str:
        return str(self.location)

    def error(self, place: str, problem: str) -> InputError:
        return InputError(f"{self}, {place}: {problem}" if place else f"{self}: {problem}")

    @cached_property
    def start(self) -> str:
        """The first few lines, for recognising the format."""
        with self.location.open() as file:
            return bytes(file.read(65_536)).decode("utf-8-sig", "replace").lstrip()

    @cached_property
    def document(self) -> Any:
        with self.location.open() as file:
            data = bytes(file.read())
        try:
            # Karpathy's token lists take most of the memory, and nothing reads them.
            return json.loads(data, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k != "tokens"})
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise self.error(f"line {line}", _NOT_UTF8) from None
        except (ValueError, RecursionError) as error:
            raise self.error("", f"not valid JSON: {error}") from None

    def release(self) -> None:
        """Rows keep their file for the sake of messages, which have no need of its parsed contents."""
        vars(self).pop("document", None)
        vars(self).pop("start", None)

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and the text of each line that is not blank."""
        with io.TextIOWrapper(self.location.open(), "utf-8-sig", "surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise self.error(f"line {number}", f"the line has more than {MAX_LINE:,} characters")
                if NOT_TEXT.search(line):
                    raise self.error(f"line {number}", _NOT_UTF8)
                # Joining files end to end leaves a byte-order mark where each began.
                if line := line.lstrip("\ufeff").strip():
                    yield f"line {number}", line

    def record(self, kind: type[RecordT], place: str, fields: object) -> RecordT:
        if not isinstance(fields, dict):
            raise self.error(place, f"expected a JSON object, but found {fields!r:.60}")
        try:
            return kind.model_validate({key.strip().lower(): value for key, value in fields.items()})
        except ValidationError as error:
            problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise self.error(place, f"{key!r} is missing")
        raise self.error(place, f"{key!r} cannot be {problem['input']!r:.60}: {problem['msg'].lower()}")

    def records(self, kind: type[RecordT], key: str = "") -> Iterator[tuple[str, RecordT]]:
        """The objects in the document's list `key`, or in the document if it is itself the list."""
        items = self.document.get(key) if key and isinstance(self.document, dict) else self.document
        if not isinstance(items, list):
            raise self.error("", f"expected a list under {key!r}" if key else "expected a JSON list")
        for index, fields in enumerate(items):
            yield f"{key}[{index}]", self.record(kind, f"{key}[{index}]", fields)

    def row(
        self,
        place: str,
        id: str | None,
        image: str,
        captions: Iterable[str] = (),
        split: str | None = None,
        folder: str = "",
    ) -> Row:
        """Check and tidy the values, the same way for every format. The id defaults to the path."""
        image = self._text(place, "path", image, MAX_NAME).replace("\\", "/").removeprefix("./")
        id = self._text(place, "id", id or "", MAX_NAME) or image
        if not id:
            raise self.error(place, "it names no image: expected the key 'image'")
        checked = (self._text(place, "caption", caption, MAX_CAPTION) for caption in captions)
        tidy = [" ".join(unicodedata.normalize("NFC", caption).split()) for caption in checked]
        spelling = (split or "").strip().lower()
        if spelling and spelling not in SPELLINGS:
            raise self.error(place, f"the split is {split!r:.60}, but must be train, val or test")
        return Row(id, image, tidy, SPELLINGS.get(spelling), self, place, folder)

    def _text(self, place: str, what: str, text: str, limit: int) -> str:
        if len(text) > limit:
            raise self.error(place, f"the {what} has {len(text):,} characters, and the limit is {limit:,}")
        if found := NOT_TEXT.search(text):
            raise self.error(place, f"the {what} holds {found[0]!r}, which is not a character of text")
        return text.strip()
