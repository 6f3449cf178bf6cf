"""Finding which of a table's columns its captions use, and how much each should steer the choice of examples.

Shapes: I examples, U distinct words, G whole-image width.
"""

import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from memcap_ray.core.progress import log
from memcap_ray.data.dataset import Example, hashed_number
from memcap_ray.data.readers.column_names import listed, normalise_name
from memcap_ray.memory.facts import MAX_VALUE
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import Fact
from memcap_ray.memory.steering import fact_vectors
from memcap_ray.text.slots import find_slots, is_missing, letters
from memcap_ray.text.splitting import split_captions
from memcap_ray.text.tags import separator_of_references
from memcap_ray.text.typed import TypedCaption

SAMPLE = 1000
USED_FROM = 0.2
"""A column is a fact if captions say their own row's value this much more often than they say another row's."""
WEIGHTS = (0.0, 0.05, 0.15, 0.4)
_WHOLE_CAPTION = 0.9
"""A column whose values are this much of their captions is another copy of them."""
_FOLDS, _RIDGE, _KERNEL_WIDTH = 5, 0.1, 3.0
_WORTH_STEERING = 0.995
"""A greater weight must bring the error down to this share of what it was."""


def find_facts(examples: Sequence[Example], images_IG: np.ndarray, are_named: bool) -> list[Fact]:
    """Return the facts in the order in which captions say them. With `are_named`, the user chose the columns."""
    separator = separator_of_references(example.captions for example in examples)
    captions = [TypedCaption(example.captions[0], separator) for example in examples]
    names = list(dict.fromkeys(name for example in examples for name in example.facts))
    uses = [_ColumnUse(name, examples, captions) for name in names]
    used = sorted((use for use in uses if use.rows and (are_named or use.is_fact)), key=lambda use: use.place)
    facts = _with_weights(
        [Fact(name=use.name, share=round(use.share, 3)) for use in used], examples, images_IG, separator
    )
    for use in used:
        log.info("Fact %s: %s", use.name, use.describe())
    if unused := [use.name for use in uses if use not in used]:
        log.info(
            "The captions do not use %s, so the bank does not keep %s", listed(unused), "them" if unused[1:] else "it"
        )
    return facts


def named(facts: dict[str, str], names: Sequence[str]) -> dict[str, str]:
    wanted = set(map(normalise_name, names))
    return {name: value for name, value in facts.items() if normalise_name(name) in wanted}


class _ColumnUse:
    """How the captions use one column."""

    def __init__(self, name: str, examples: Sequence[Example], captions: Sequence[TypedCaption]) -> None:
        self.name, values = name, (example.facts.get(name, "") for example in examples)
        pairs = zip(values, captions, strict=True)
        self.rows = [(value, caption) for value, caption in pairs if not is_missing(value) and len(value) <= MAX_VALUE]
        spans = ((value, caption, find_slots(caption.words, {name: value}).get(name)) for value, caption in self.rows)
        self.mentions = [(value, caption, span) for value, caption, span in spans if span]
        self.share = len(self.mentions) / max(1, len(self.rows))
        self.place = statistics.fmean([span.start / len(caption.words) for _, caption, span in self.mentions] or [1])

    @property
    def is_fact(self) -> bool:
        if len(self.mentions) < 2:
            return False
        if statistics.median(len(span) / len(caption.words) for _, caption, span in self.mentions) >= _WHOLE_CAPTION:
            return False
        half = len(self.rows) // 2
        others = zip(self.rows, self.rows[half:] + self.rows[:half], strict=True)
        by_chance = [
            bool(find_slots(caption.words, {self.name: other}))
            for (value, caption), (other, _) in others
            if letters(other) != letters(value)
        ]
        return self.share - statistics.fmean(by_chance or [0]) >= USED_FROM

    def describe(self) -> str:
        if not self.mentions:
            return "no caption says it, so it only steers which examples are drawn on"
        first = sum(span.start == 0 for *_, span in self.mentions)
        where = (
            "first"
            if 2 * first > len(self.mentions)
            else "in their first half"
            if self.place < 0.5
            else "in their second half"
        )
        spellings = ((value, caption.text_of(span)) for value, caption, span in self.mentions)
        forms = Counter((value, said) for value, said in spellings if said.lower() != value.lower())
        also = "".join(f', "{value}" also as "{said}"' for (value, said), _ in forms.most_common(2))
        return f"{self.share:.0%} of the captions say it, mostly {where}{also}"


def _with_weights(
    facts: list[Fact], examples: Sequence[Example], images_IG: np.ndarray, tag_separator: str | None
) -> list[Fact]:
    """Choose each weight in turn, by how well the captions' other words are then predicted. Variants share a fold."""
    fold_I = np.array([hashed_number(example.group or example.id) // 10 % _FOLDS for example in examples])
    if not facts or len(set(fold_I.tolist())) < 2:
        return facts
    rows = [{fact.name: example.facts.get(fact.name, "") for fact in facts} for example in examples]
    has_IU, cosines_II = _other_words(examples, rows, tag_separator), unit(images_IG) @ unit(images_IG).T
    vectors = (fact_vectors(rows, [fact.model_copy(update={"weight": 1.0})]) for fact in facts)
    agreements = [vectors_IF @ vectors_IF.T for vectors_IF in vectors]

    def error(weights: Sequence[float]) -> float:
        steering_II = sum(weight * agreement_II for weight, agreement_II in zip(weights, agreements, strict=True))
        distances_II = 1 - (cosines_II + steering_II) / (1 + sum(weights))
        kernel_II, total = 1 + np.exp(-distances_II / (_KERNEL_WIDTH * max(distances_II.mean(), 1e-4))), 0.0
        for fold in np.unique(fold_I):
            held_I, rest_I = fold_I == fold, fold_I != fold
            inner = kernel_II[rest_I][:, rest_I] + _RIDGE * np.eye(rest_I.sum())
            shares = np.linalg.solve(inner, kernel_II[rest_I][:, held_I]).T
            total += float(np.square((shares @ has_IU[rest_I]).clip(0, 1) - has_IU[held_I]).sum())
        return total

    chosen = [0.0] * len(facts)
    least = error(chosen)
    for place in range(len(facts)):
        for weight in WEIGHTS[1:]:
            if (tried := error([*chosen[:place], weight, *chosen[place + 1 :]])) >= _WORTH_STEERING * least:
                break
            chosen[place], least = weight, tried
    return [fact.model_copy(update={"weight": weight}) for fact, weight in zip(facts, chosen, strict=True)]


def _other_words(examples: Sequence[Example], rows: Sequence[dict[str, str]], tag_separator: str | None) -> np.ndarray:
    """Return `has_IU` for the words that say no fact, and that more than one example has."""
    splits = (split_captions(example.captions, tag_separator, row) for example, row in zip(examples, rows, strict=True))
    words = [set(split.terms_M[split.term_slots_M == 0].tolist()) for split in splits]
    counts = Counter(word for caption_words in words for word in caption_words)
    shared = [word for word, count in counts.items() if count > 1]
    return np.array([[word in caption_words for word in shared] for caption_words in words], np.float64)
