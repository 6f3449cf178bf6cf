"""Whether one sentence says again what another has said, in the same words or in others.

"There is no pleural effusion or pneumothorax" restates "No pneumothorax or large effusions". Sentences are compared by
their content words, in any order. Only English function words and plurals are known, so in another language every word
counts, and a repeat must be closer to be seen.
"""

from collections.abc import Iterable, Sequence, Set

from memcap_ray.text.words import fold, is_punctuation

_FUNCTION_WORDS = {
    "determiners": "a an the this that these those some any each both all its their his her no",
    "pronouns": "it they he she there which who",
    "prepositions": "of in on at to with without within for from by as into",
    "conjunctions": "and or but nor also not",
    "auxiliaries": "is are was were be been has have had can may",
    "verbs that only present": "appear appears seem seems seen noted visible present shown identified",
}
FUNCTION_WORDS = frozenset(word for group in _FUNCTION_WORDS.values() for word in group.split())
SHARED_FROM = 2 / 3
"""The share of the shorter sentence's content words that the other must have."""


def content_words(words: Iterable[str]) -> frozenset[str]:
    """Return a sentence's words without its marks and function words, in lower case and with no plural ending."""
    folded = (fold(word) for word in words if not is_punctuation(word))
    return frozenset(word.removesuffix("s") or word for word in folded if word not in FUNCTION_WORDS)


def restates(earlier: Set[str], later: Set[str]) -> bool:
    """Compare two sentences' content words. One shared word is too little, unless the later one has no other."""
    shared = len(earlier & later)
    if shared < 2:
        return shared == len(later) == 1
    return shared >= SHARED_FROM * min(len(earlier), len(later))


def restated(sentences: Sequence[Sequence[str]]) -> list[bool]:
    """Return whether each of a paragraph's sentences, given as its plain words, repeats an earlier one."""
    contents = list(map(content_words, sentences))
    return [
        words in sentences[:place] or any(restates(earlier, contents[place]) for earlier in contents[:place])
        for place, words in enumerate(sentences)
    ]
