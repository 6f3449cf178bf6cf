"""Faults that n-gram scores miss or even reward: identical captions, repetition and unfinished sentences.

Case and punctuation are ignored. Shares and rates run from 0 to 1, and are 0 when there is nothing to count.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from memcap_ray.data.placeholders import without_gaps
from memcap_ray.text.restating import restated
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
COLLAPSED_BELOW = 1 / 3
"""Captions have collapsed if they have less than this share of the variety of people's."""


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
    repeats = [is_repeat for caption in captions for is_repeat in restated(_sentences(caption))]
    return _ratio(sum(repeats), len(repeats))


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


def soundness(ours: Mapping[str, float], people: Mapping[str, float]) -> float:
    """Return a factor for a score: 1, unless the captions have collapsed or repeat themselves more than people's.

    On formulaic paragraphs, a half-trained model has the best CIDEr: it says the commonest sentences of every image,
    each in two wordings. The arguments are what `diagnose` gives.
    """
    variety = min(1.0, ours["distinct_captions"] / (COLLAPSED_BELOW * people["distinct_captions"]))
    return variety * (1 - max(0.0, ours["restated_sentences"] - people["restated_sentences"]))


def _sentences(caption: str) -> list[tuple[str, ...]]:
    return [
        tuple(fold(word) for word in words if not is_punctuation(word)) for words in sentences(without_gaps(caption))
    ]


def _repeats(groups: Iterable[Sequence[Hashable]]) -> float:
    sizes = [(len(group), len(set(group))) for group in groups]
    return _ratio(sum(total - distinct for total, distinct in sizes), sum(total for total, _ in sizes))


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
