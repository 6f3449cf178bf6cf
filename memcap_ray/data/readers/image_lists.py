"""A cell that lists several photos, as shops' and museums' exports have them."""

import re

from memcap_ray.data.readers.column_names import names_an_image
from memcap_ray.data.readers.texts import cell_value

_MAY_BE_LIST = re.compile(r"[,;|\[\s]")
_BAR_OR_LINE = re.compile(r"[|\r\n]+")
_COMMA = re.compile(r"([,;]\s*|\s+(?=https?://))")
_ADDRESS = ("http://", "https://")


def images_in(cell: str) -> list[str]:
    """Return the names in a cell. A comma separates two only after a whole name, so "red, round.jpg" is one."""
    if not _MAY_BE_LIST.search(cell):
        return [cell]
    if isinstance(items := cell_value(cell), list) and items and all(isinstance(item, str) for item in items):
        return items
    parts = [part for part in _BAR_OR_LINE.split(cell) if part.strip()]
    if len(parts) > 1 and not any(map(names_an_image, parts[:-1])) and names_an_image(parts[-1]):
        parts = [cell]  # the bar is within one name
    names = (name.strip().strip('"') for part in parts for name in _between_commas(part.strip()))
    return list(dict.fromkeys(filter(None, names))) or [""]


def _between_commas(text: str) -> list[str]:
    first, *rest = _COMMA.split(text)
    names = [first]
    for comma, piece in zip(rest[::2], rest[1::2], strict=True):
        is_in_query = "?" in names[-1] and comma in (",", ";") and not names_an_image(piece)  # as in a.jpg?fit=90,60
        ends_here = names_an_image(names[-1]) or (names[-1].startswith(_ADDRESS) and piece.startswith(_ADDRESS))
        if ends_here and (piece.startswith(_ADDRESS) or not is_in_query):
            names.append(piece)
        else:
            names[-1] += comma + piece
    return names
