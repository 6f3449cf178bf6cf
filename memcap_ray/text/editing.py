"""Editing a finished caption so that it keeps to a user's rules, for a method whose search could not."""

from collections.abc import Sequence

import regex

from memcap_ray.text.words import (
    EXCLAMATIONS,
    FULL_STOPS,
    has_phrase,
    is_punctuation,
    join,
    plain_words,
    starts_with,
    words,
)


def with_rules_applied(text: str, prefix: str | None, require: Sequence[str], ban: Sequence[str]) -> str:
    """Take out the banned phrases, put the prefix in front, and add each missing required phrase at the end."""
    while banned := next((phrase for phrase in ban if has_phrase(text, phrase)), None):
        text = _without(text, banned)
    if prefix and not starts_with(text, prefix):
        text = f"{prefix} {text}".strip()
    missing = [phrase for phrase in require if not has_phrase(text, phrase)]
    body = text.rstrip("".join(FULL_STOPS + EXCLAMATIONS))
    return " ".join([body, *missing]).strip() + text[len(body) :]


def _without(text: str, phrase: str) -> str:
    parts, banned = words(text), plain_words(phrase)
    places = [place for place, part in enumerate(parts) if not is_punctuation(part)]
    text_words = plain_words(text)
    start = next(start for start in range(len(text_words)) if text_words[start : start + len(banned)] == banned)
    del parts[places[start] : places[start + len(banned) - 1] + 1]
    return regex.sub(r"^[,;:. ]+|[,;:](?=[,;:.]|$)", "", join(parts))
