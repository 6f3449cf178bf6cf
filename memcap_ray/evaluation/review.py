"""What a reviewer wants from a scored split: how good the surest captions are, and which words go wrong.

Shapes: I images.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from memcap_ray.evaluation.truth import Measured, binomial_interval
from memcap_ray.memory.confidence import word_overlap
from memcap_ray.memory.evidence import Caption
from memcap_ray.text.splitting import terms
from memcap_ray.text.tags import separator_of_references

ACCEPTED_SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)
SHOWN_WORDS = 10


def review(
    captions: Sequence[Caption],
    references: Sequence[Sequence[str]],
    measured: Measured,
    facts: Sequence[Mapping[str, str]] = (),
) -> dict[str, Any]:
    """Each threshold has a 95% lower bound on the share of the captions that it accepts which have no false word."""
    confidence_I = np.array([caption.confidence for caption in captions])
    separator = separator_of_references(references)
    overlap_I = np.array(
        [word_overlap(caption.caption, texts, separator) for caption, texts in zip(captions, references, strict=True)]
    )
    thresholds = np.quantile(confidence_I, [1 - share for share in ACCEPTED_SHARES], method="lower").tolist()
    accepted = []
    for threshold in dict.fromkeys(thresholds):
        kept_I = confidence_I >= threshold
        right_I = measured.no_false_word[kept_I]
        means = {
            "share": kept_I,
            "CIDEr": measured.CIDEr[kept_I],
            "word_overlap": overlap_I[kept_I],
            "no_false_word": right_I,
        }
        row = {name: float(values.mean()) for name, values in means.items()}
        at_least, _ = binomial_interval(int(right_I.sum()), len(right_I), tail=0.05)
        accepted.append({"confidence": threshold, **row, "no_false_word_at_least": at_least})
    unfamiliar = sum(caption.unfamiliar for caption in captions)
    return {
        "accepted": accepted,
        "unfamiliar": unfamiliar,
        **word_errors([caption.caption for caption in captions], references, facts),
    }


def word_errors(
    captions: Sequence[str], references: Sequence[Sequence[str]], facts: Sequence[Mapping[str, str]] = ()
) -> dict[str, list[dict[str, Any]]]:
    """List the words most often said though no reference or fact has them, and those most often left out."""
    said, wrong, due, missed = (Counter[str]() for _ in range(4))
    words = partial(terms, tag_separator=separator_of_references(references))
    for (caption, texts), given in zip_longest(zip(captions, references, strict=True), facts):
        ours, theirs = set(words(caption)), Counter(word for text in texts for word in set(words(text)))
        known = {word for value in (given or {}).values() for word in words(value)}
        agreed = {word for word, count in theirs.items() if 2 * count > len(texts)}
        said.update(ours)
        wrong.update(ours - theirs.keys() - known)
        due.update(agreed)
        missed.update(agreed - ours)

    def commonest(errors: Counter[str], chances: Counter[str]) -> list[dict[str, Any]]:
        worst = sorted(errors, key=lambda word: (-errors[word], word))[:SHOWN_WORDS]
        return [{"word": word, "times": errors[word], "of": chances[word]} for word in worst]

    return {"wrong_words": commonest(wrong, said), "missed_words": commonest(missed, due)}
