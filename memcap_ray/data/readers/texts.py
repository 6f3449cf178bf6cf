"""Getting captions out of a value that is not yet plain text: HTML, a list of words, or a list written into a cell."""

import ast
import html
import json
import re
from collections.abc import Iterable
from typing import Any

from memcap_ray.data.own_tables import caption_checksum, without_guard
from memcap_ray.text.words import is_unspaced, join

_BLOCKS = "p|br|div|li|ul|ol|h[1-6]|tr|td|th|table|hr|blockquote|section|dl|dt|dd"
# An opening tag alone may be a caption's own words, as in "a key marked <a>".
_MARKUP = re.compile(
    rf"</(?:{_BLOCKS}|a|b|i|u|em|strong|span|font|su[bp]|small|style|script)>|<(?:p|br|li|meta|img)(?:[\s/][^<>]*)?>",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"<!--.*?(?:-->|$)|<(script|style)\b.*?(?:</\1\s*>|$)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(rf"</?(?:({_BLOCKS})\b|[a-z])[^<>]*+>", re.IGNORECASE)
_RAISED = re.compile(r"<(su[bp])>(\d+)</\1>", re.IGNORECASE)
_DIGITS = {"sup": str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"), "sub": str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")}
_ENTITY = re.compile(r"&(?:[a-zA-Z]{2,8}\d?\d?|#\d{2,6}|#x[\da-fA-F]{2,5});")
_MARKERS = {"<s>", "</s>", "<start>", "<end>", "<bos>", "<eos>", "<sos>", "<pad>", "[cls]", "[sep]"}
_LONGEST_UNSPACED_WORD = 4

# What spreadsheets, databases, pandas and R write where there is no value.
_NO_VALUE = {"nan", "na", "n/a", "<na>", "null", "none", "\\n", "#n/a", "#name?", "#ref!", "#value!", "#error!"}
_NO_VALUE |= {"#div/0!", "#num!", "#null!"}
_ALSO_WORDS = {"none", "null", "n/a"}
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST = re.compile(rf"\[(?:\s*+(?:{_STRING})\s*+,?)*+\s*\]")
_NESTED = re.compile(r"""\[\s*\[\s*["']|[\[{].*"text"\s*:""", re.DOTALL)


def without_html(text: str) -> str:
    """Return the text that a browser would show. Plain text, such as "a gap < 5 mm", stays as it is."""
    if "<" in text and _MARKUP.search(text):
        text = _RAISED.sub(lambda tag: tag[2].translate(_DIGITS[tag[1].lower()]), text)  # or 10³ would become 103
        text = _TAG.sub(lambda tag: " " if tag[1] else "", _HIDDEN.sub("", text))
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def is_word_list(value: object) -> bool:
    """Return whether most items are single words. A tokenizer may keep a blank, or a name of two words, as one."""
    if not isinstance(value, list) or not all(isinstance(item, str) and len(item.split()) <= 2 for item in value):
        return False
    items = [item for item in value if item.strip()]
    return len(items) > 1 and sum(map(_is_word, items)) > len(items) / 2


def _is_word(item: str) -> bool:
    return len(item.split()) == 1 and (len(item) <= _LONGEST_UNSPACED_WORD or not is_unspaced(item))


def holds_word_lists(values: Iterable[object]) -> bool:
    """Return whether a column's lists are tokenised captions, and not lists of captions."""
    lists = [value for value in values if isinstance(value, list) and len(value) > 1]
    word_lists = [items for items in lists if is_word_list(items)]
    return len(word_lists) > len(lists) / 2 and any(len(words) > 2 for words in word_lists)


def joined_words(words: list[str]) -> str:
    return join(word for word in words if word.strip() and word.lower() not in _MARKERS)


def is_no_value(cell: str) -> bool:
    return len(cell) < 8 and cell.lower() in _NO_VALUE


def own_cell_value(cell: str, checksum: str) -> Any:
    """Read a cell of captions in a table that memcap wrote, where "None" or "[]" may be just what the caption says."""
    unguarded = without_guard(cell, in_own_table=True)
    for text in (cell, unguarded):
        if caption_checksum(text) == checksum:
            return text
    return unguarded if unguarded.lower() in _ALSO_WORDS else cell_value(unguarded)


def cell_value(cell: str) -> Any:
    """Read a table's cell of captions. pandas and numpy write a list as Python prints it, and Label Studio as JSON."""
    if is_no_value(cell):
        return ""
    if not cell.startswith(("[", "{")):
        return cell
    try:
        if _LIST.fullmatch(cell):
            strings = re.findall(_STRING, cell)
            return [json.loads(text, strict=False) if text[0] == '"' else ast.literal_eval(text) for text in strings]
        if _NESTED.match(cell):
            return json.loads(cell, strict=False) if '"text"' in cell else ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return cell
