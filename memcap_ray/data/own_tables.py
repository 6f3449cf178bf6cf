"""What a table that memcap wrote holds, so that it can be read again after someone has edited it.

    checksum          "k" and the CRC-32 of the caption in UTF-8, after NFC, with single spaces between its words
    image_checksum    "k" and the CRC-32 of the image file's bytes

Each CRC is 8 hex digits in lower case, and the letter keeps a spreadsheet from reading it as a number. The review page
writes the same columns, and a CRC is what a browser can compute even when the page is served without TLS.
"""

import re
import unicodedata
import zlib

CHECKSUM = re.compile(r"k[0-9a-f]{8}")
_CLOSING_QUOTE = re.compile(r"'(?!\w)")


def caption_checksum(caption: str) -> str:
    """Return the checksum that shows whether a caption was edited."""
    return _checksum(" ".join(unicodedata.normalize("NFC", caption).split()).encode())


def image_checksum(data: bytes) -> str:
    """Return the checksum that shows whether an image file is still the one that was captioned."""
    return _checksum(data)


def _checksum(data: bytes) -> str:
    return f"k{zlib.crc32(data):08x}"


def with_guard(cell: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell


def without_guard(cell: str, in_own_table: bool) -> str:
    """Undo `with_guard`.

    Other programs guard their cells too. In their tables, a quote that is closed later in the cell is part of the text.
    """
    if not (cell.startswith("'") and _is_formula(cell[1:])):
        return cell
    is_quotation = not in_own_table and _CLOSING_QUOTE.search(cell, 1)
    return cell if is_quotation else cell[1:]


def _is_formula(cell: str) -> bool:
    """Return whether a spreadsheet might run this text. Some trim a cell first, and some read full-width signs."""
    return unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
