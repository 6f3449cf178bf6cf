"""Adding a caption to a person's text. Each function returns the new text, and where in it the addition lies."""

import regex

from memcap_ray.text.tags import distinct_tags, split_tags, tag_separator
from memcap_ray.text.words import fold

_ENDS_IN_PUNCTUATION = regex.compile(r"""[\p{Terminal_Punctuation}…]["'\p{Pf}\p{Pe}]*$""")


def appended(theirs: str, caption: str, separator: str | None) -> tuple[str, int, int]:
    """Add the caption to the first line, which is the one that trainers read, leaving out what that line has already.

    `separator` is the bank's, if it holds lists of tags. Without one, the caption itself shows whether it is a list.
    """
    theirs = theirs.strip()
    first_line = theirs.partition("\n")[0].rstrip()
    if not first_line:
        return caption, 0, len(caption)
    if separator := separator or tag_separator([caption]):
        their_tags = [*split_tags(first_line), *split_tags(first_line, separator)]
        caption = separator.join(_new_tags(their_tags, caption, separator))
    elif _ends_with_words(first_line, caption):
        caption = ""
    addition = _joint(first_line, separator or ", ") + caption if caption else ""
    start = len(first_line)
    return first_line + addition + theirs[start:], start, start + len(addition)


def with_keywords(theirs: str, caption: str, separator: str | None) -> tuple[str, int, int]:
    """Add a list's tags to keywords, which are one to a line."""
    text = "\n".join([*theirs.splitlines(), *_new_tags(theirs.splitlines(), caption, separator)])
    return text, len(theirs), len(text)


def _ends_with_words(text: str, ending: str) -> bool:
    return f" {' '.join(text.split())}".endswith(f" {' '.join(ending.split())}")


def _joint(text: str, separator: str) -> str:
    """Return what to put between the text and an addition, so that no punctuation is doubled."""
    if text.endswith(mark := separator.rstrip()):
        return separator.removeprefix(mark)
    return " " if _ENDS_IN_PUNCTUATION.search(text) else separator


def _new_tags(known: list[str], caption: str, separator: str | None) -> list[str]:
    seen = set(map(_comparable, known))
    return [tag for tag in distinct_tags(split_tags(caption, separator)) if _comparable(tag) not in seen]


def _comparable(tag: str) -> str:
    """Return a form in which long_hair and Long Hair are equal, since taggers write one tag in both ways."""
    return " ".join(fold(tag).replace("_", " ").split())
