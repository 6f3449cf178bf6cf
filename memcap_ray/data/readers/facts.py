"""A record's facts: its other columns, such as brand and colour."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.data.readers.annotations import MAX_CAPTION, NOT_TEXT, AnnotationFile, id_text
from memcap_ray.data.readers.column_names import listed, normalise_name

NESTED = "facts"
"""The key under which `data export` writes a record's facts, as one object."""
_UNUSABLE = f"Facts left out for having more than {MAX_CAPTION:,} characters, or a control character"
_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")
"""What pandas calls a column that had no name."""


class FactColumns:
    """The columns of `names` that are facts. Those in `taken` never are, and those in `unlikely` only if named."""

    def __init__(
        self, file: AnnotationFile, names: Sequence[str], taken: Collection[int], unlikely: Collection[int]
    ) -> None:
        self._file = file
        self._wanted = None if file.options.facts is None else set(map(normalise_name, file.options.facts))
        others = {index: name for index, name in enumerate(_distinct(names)) if name and index not in taken}
        self.nested = next((index for index, name in others.items() if name == NESTED), None)
        file.other_columns.update(dict.fromkeys(others.values()))
        self.names = {
            index: name
            for index, name in others.items()
            if self._is_wanted(name, by_default=index not in unlikely and not _ROW_NUMBERS.fullmatch(name))
        }

    def _is_wanted(self, name: str, by_default: bool = True) -> bool:
        return by_default if self._wanted is None else normalise_name(name) in self._wanted

    def of(self, cells: Sequence[Any]) -> dict[str, str]:
        facts: dict[str, str] = {}
        for index, name in self.names.items():
            self._add(facts, name, cells[index])
        if self.nested is not None and isinstance(nested := cells[self.nested], dict):
            self._file.other_columns.update(dict.fromkeys(nested))
            for name in filter(self._is_wanted, nested):
                self._add(facts, name, nested[name])
        return facts

    def _add(self, facts: dict[str, str], name: str, value: object) -> None:
        """Add a fact, or count it as unusable. Facts are optional, so a bad one does not stop the import."""
        text = value if type(value) is str else _as_text(value)
        if len(text) > MAX_CAPTION or (tidy := _tidy(text)) is None:
            self._file.notes[_UNUSABLE] += 1
        elif tidy:
            facts[name] = tidy


@lru_cache(4096)  # most values repeat, and so share one string too
def _tidy(text: str) -> str | None:
    return None if NOT_TEXT.search(text) else " ".join(unicodedata.normalize("NFC", text).split())


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the second and later columns of one name, as in "Colour (2)"."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        name = unicodedata.normalize("NFC", NOT_TEXT.sub("", name).strip())
        seen[name] += 1
        distinct.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
    return distinct


def _as_text(value: object) -> str:
    """Return a single value as text, and "" for a missing value, a list, an object or bytes."""
    if value is None or isinstance(value, list | dict | bytes) or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(id_text(value))


def in_agreement(facts: dict[str, str], more: dict[str, str]) -> dict[str, str]:
    """Merge the facts of two rows about one image. One on which they differ is not about the image, and is blanked."""
    return facts | {name: text if facts.get(name, text) == text else "" for name, text in more.items()}


def without_blanks(facts: dict[str, str] | None) -> dict[str, str]:
    if facts and "" in facts.values():
        return {name: text for name, text in facts.items() if text}
    return facts or {}


def check_named_facts(files: Iterable[AnnotationFile], wanted: Sequence[str] | None) -> None:
    """Refuse a name that no record has. Records may differ in their keys, so this waits until all are read."""
    columns = list(dict.fromkeys(name for file in files for name in file.other_columns))
    known = set(map(normalise_name, columns))
    if unknown := [name for name in wanted or () if normalise_name(name) not in known]:
        raise InputError(
            f"there is no column {unknown[0]!r} for --facts (in a run, data.facts); besides the images, captions, ids "
            f"and splits, the source has {listed(columns)}"
        )
