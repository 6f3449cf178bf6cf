"""A caption as the words that were typed, which can be taken out or replaced while the rest stays as it was."""

from collections.abc import Mapping
from itertools import pairwise

from memcap_ray.text.tags import split_tags
from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS, is_punctuation, typed_spans

STOPS = FULL_STOPS + EXCLAMATIONS
PAUSES = (",", ";", ":", "，", "；", "：", "、", "،", "؛")


class TypedCaption:
    """A caption's `words`, marks included, and the `spaces` before each. In a list of tags, each tag is one word."""

    def __init__(self, text: str, tag_separator: str | None = None) -> None:
        self.text, self.tag_separator = text, tag_separator
        if tag_separator:
            self.words = split_tags(text, tag_separator)
            self.spaces = [tag_separator] * len(self.words)
        else:
            self.words, self.spaces = typed_spans(text)

    def sentences(self) -> list[range]:
        """Return each sentence's places, its stop included."""
        pairs = enumerate(pairwise(self.words), 1)
        starts = [place for place, (before, word) in pairs if before in STOPS and not is_punctuation(word)]
        return [range(start, stop) for start, stop in pairwise([0, *starts, len(self.words)])]

    def text_of(self, span: range) -> str:
        return "".join((self.spaces[place] if place > span.start else "") + self.words[place] for place in span)

    def edited(self, changes: Mapping[range, str]) -> tuple[str, dict[range, range]]:
        """Replace runs of words. Return the new text, and the characters that each replacement has in it.

        An empty run inserts, and an empty replacement deletes.
        """
        text, places, place, pending = "", {}, 0, sorted(changes, key=lambda span: (span.start, span.stop))
        space_owed = ""
        while place < len(self.words) or pending:
            space = self.spaces[place] if place < len(self.words) else self._usual_space
            span = pending.pop(0) if pending and pending[0].start == place else None
            word = self.words[place] if span is None else changes[span]
            if span is not None and not span:  # an inserted word is spaced on both sides, unless it begins with a mark
                space = "" if word[:1] in PAUSES else self._usual_space
            if text and word:
                text += space or space_owed
            text += word
            if span is not None:
                places[span] = range(len(text) - len(word), len(text))
            space_owed = self._usual_space if span == range(0) and place == 0 else ""
            place = place + 1 if span is None else span.stop
        return text, places

    @property
    def _usual_space(self) -> str:
        if self.tag_separator:
            return self.tag_separator
        has_no_spaces = len(self.words) >= 2 and not any(self.spaces)  # as in Chinese
        return "" if has_no_spaces else " "
