"""Faults that n-gram scores miss or even reward: identical captions, repetition and unfinished sentences.

Case and punctuation are ignored. Shares and rates run from 0 to 1, and are 0 when there is nothing to count.
"""

from collections.abc import Hashable, Iterable, Sequence

from memcap_ray.text.restating import content_words, restates
from memcap_ray.text.words import fold, is_punctuation, plain_words, sentences

# English words that need another after them. Those that often end a whole sentence ("looking up", "playing outside",
# "walking by", "next to her") are left out.
_OPEN_ENDS = {
    "articles": "a an the its their my your our every",
    "prepositions": "of in on at to with for from into onto upon toward towards against among between during beside "
    "near under atop without",
    "conjunctions": "and or but nor while as because whose which who that than",
    "others": "his is are has have very",
}
DANGLING_WORDS = frozenset(word for group in _OPEN_ENDS.values() for word in group.split())
_WHOLE_ENDINGS = {(verb, "on") for verb in ("look", "looks", "looking")}


def is_dangling(caption: str) -> bool:
    """Whether a sentence of the caption stops short, as in "a dog runs with a"."""
    return any(words[-1] in DANGLING_WORDS and words[-2:] not in _WHOLE_ENDINGS for words in _sentences(caption))


def dangling_rate(captions: Sequence[str]) -> float:
    return _ratio(sum(map(is_dangling, captions)), len(captions))


def distinct_share(captions: Sequence[str]) -> float:
    return _ratio(len({tuple(plain_words(caption)) for caption in captions}), len(captions))


def repeated_sentence_rate(captions: Sequence[str]) -> float:
    """The share of all sentences that already occurred in their own caption."""
    return _repeats(map(_sentences, captions))


def restated_sentence_rate(captions: Sequence[str]) -> float:
    """The share of all sentences that say again what an earlier one of their caption said, in any words."""
    restated = []
    for caption in captions:
        said = _sentences(caption)
        contents = list(map(content_words, said))
        for place, content in enumerate(contents):
            restated.append(said[place] in said[:place] or any(restates(other, content) for other in contents[:place]))
    return _ratio(sum(restated), len(restated))


def repeated_trigram_rate(captions: Sequence[str]) -> float:
    """The share of all trigrams that already occurred in their own caption. None spans two sentences."""
    return _repeats(
        [words[start : start + 3] for words in _sentences(caption) for start in range(len(words) - 2)]
        for caption in captions
    )


def diagnose(captions: Sequence[str]) -> dict[str, float]:
    """Every diagnostic, by name."""
    lengths = [len(words) for caption in captions for words in _sentences(caption)]
    return {
        "distinct_captions": distinct_share(captions),
        "repeated_sentences": repeated_sentence_rate(captions),
        "restated_sentences": restated_sentence_rate(captions),
        "repeated_trigrams": repeated_trigram_rate(captions),
        "dangling_endings": dangling_rate(captions),
        "sentences_per_caption": _ratio(len(lengths), len(captions)),
        "words_per_sentence": _ratio(sum(lengths), len(lengths)),
        "words_per_caption": _ratio(sum(lengths), len(captions)),
    }


def _sentences(caption: str) -> list[tuple[str, ...]]:
    return [tuple(fold(word) for word in words if not is_punctuation(word)) for words in sentences(caption)]


def _repeats(groups: Iterable[Sequence[Hashable]]) -> float:
    sizes = [(len(group), len(set(group))) for group in groups]
    return _ratio(sum(total - distinct for total, distinct in sizes), sum(total for total, _ in sizes))


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
