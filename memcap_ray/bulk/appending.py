"""Adding a caption to a person's text. Each function returns the new text, and where in it the addition lies."""

import regex

from memcap_ray.text.tags import distinct_tags, split_tags, tag_separator
from memcap_ray.text.words import fold

_ENDS_IN_PUNCTUATION = regex.compile(r"""[\p{Terminal_Punctuation}…]["'\p{Pf}\p{Pe}]*$""")


def appended(theirs: str, caption: str, separator: str | None) -> tuple[str, int, int]:
    """Add to the first line, which is the one that trainers read, whatever it does not say already.

    `separator` is the bank's, if it holds lists of tags. Without one, the caption itself shows whether it is a list.
    """
    theirs = theirs.strip()
    first = theirs.partition("\n")[0].rstrip()
    if not first:
        return caption, 0, len(caption)
    if separator := separator or tag_separator([caption]):
        caption = separator.join(_new_tags([*split_tags(first), *split_tags(first, separator)], caption, separator))
    elif f" {' '.join(first.split())}".endswith(f" {' '.join(caption.split())}"):
        caption = ""
    addition = _joint(first, separator or ", ") + caption if caption else ""
    return first + addition + theirs[len(first) :], len(first), len(first) + len(addition)


def with_keywords(theirs: str, caption: str, separator: str | None) -> tuple[str, int, int]:
    """Add a list's tags to keywords, which are one to a line."""
    lines = [*theirs.splitlines(), *_new_tags(theirs.splitlines(), caption, separator)]
    return (text := "\n".join(lines)), len(theirs), len(text)


def _joint(text: str, separator: str) -> str:
    if text.endswith(mark := separator.rstrip()):
        return separator.removeprefix(mark)
    return " " if _ENDS_IN_PUNCTUATION.search(text) else separator


def _new_tags(known: list[str], caption: str, separator: str | None) -> list[str]:
    seen = set(map(_comparable, known))
    return [tag for tag in distinct_tags(split_tags(caption, separator)) if _comparable(tag) not in seen]


def _comparable(tag: str) -> str:
    """Taggers write long_hair and long hair for one tag."""
    return " ".join(fold(tag).replace("_", " ").split())
