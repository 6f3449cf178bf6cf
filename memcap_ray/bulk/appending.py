"""Adding a caption to a person's text. Each function returns the new text, and where in it the addition lies."""

import regex

from memcap_ray.text.words import fold

_ENDS_IN_PUNCTUATION = regex.compile(r"""[\p{Terminal_Punctuation}…]["'\p{Pf}\p{Pe}]*$""")


def split_tags(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def appended(theirs: str, caption: str, tag_separator: str | None) -> tuple[str, int, int]:
    """Add to the first line, which is the one that trainers read, whatever it does not say already."""
    theirs = theirs.strip()
    first = theirs.partition("\n")[0].rstrip()
    if not first:
        return caption, 0, len(caption)
    if tag_separator:
        caption = tag_separator.join(_new_tags(split_tags(theirs.replace("\n", tag_separator)), caption))
    elif f" {' '.join(first.split())}".endswith(f" {' '.join(caption.split())}"):
        caption = ""
    addition = _joint(first, tag_separator or ", ") + caption if caption else ""
    return first + addition + theirs[len(first) :], len(first), len(first) + len(addition)


def with_keywords(theirs: str, caption: str) -> tuple[str, int, int]:
    """Add a list's tags to keywords, which are one to a line."""
    lines = [*theirs.splitlines(), *_new_tags(theirs.splitlines(), caption)]
    return (text := "\n".join(lines)), len(theirs), len(text)


def _joint(text: str, separator: str) -> str:
    if text.endswith(mark := separator.rstrip()):
        return separator.removeprefix(mark)
    return " " if _ENDS_IN_PUNCTUATION.search(text) else separator


def _new_tags(known: list[str], caption: str) -> list[str]:
    seen = set(map(_comparable, known))
    return [tag for tag in split_tags(caption) if _comparable(tag) not in seen]


def _comparable(tag: str) -> str:
    """Taggers write long_hair and long hair for one tag."""
    return " ".join(fold(tag).replace("_", " ").split())
