"""From an image's chosen candidate to what the user gets: unsure words left out or marked, a confidence, evidence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress, groupby, takewhile

import numpy as np

from memcap_ray.choosing import Choice
from memcap_ray.core.errors import InputError, NoCaption
from memcap_ray.data.placeholders import GAP_MARK
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory import confidence
from memcap_ray.memory.bank.manifest import BankManifest
from memcap_ray.memory.evidence import Caption, Gap, Word, whole_image, with_evidence
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Calibration
from memcap_ray.memory.word_vectors import word_vectors
from memcap_ray.methods.base import Candidate
from memcap_ray.models.store import Model
from memcap_ray.rating import Rater
from memcap_ray.text.lexicon import SPECIAL_TOKENS
from memcap_ray.text.splitting import word_number
from memcap_ray.text.typed import PAUSES, STOPS, TypedCaption
from memcap_ray.text.words import fold, has_phrase, is_punctuation
from memcap_ray.weighing import WeighedCaption, best_caption

FILLERS = 5
_FILLERS_FROM_EXAMPLES = 32


def unsure_mode(config: DecodeConfig, bank: BankManifest | None) -> str:
    """Return omit, mark or keep."""
    can_rate = bool(bank and bank.calibration and bank.calibration.word_coefficients)
    if config.unsure in ("omit", "mark") and not can_rate:
        raise InputError(
            f"unsure words can be told only with a bank that has been tuned on at least {confidence.FEW_IMAGES} "
            "images: run `memcap memory tune`"
        )
    return config.unsure or ("omit" if bank and can_rate and bank.omits_unsure else "keep")


def raters_of(model: Model, memory: Memory, choices: Sequence[Choice], config: DecodeConfig) -> list[Rater | None]:
    """Return a rater for each image that has similar examples. They share one table of the words' vectors."""
    judges = [choice.ballot.electorate() for choice in choices]
    raters = [
        Rater(choice, electorate, memory, config) if electorate else None
        for choice, electorate in zip(choices, judges, strict=True)
    ]
    if memory.bank.manifest.has_word_vectors and model.has_text_tower and (present := list(filter(None, raters))):
        examples = [example for rater in present for example in rater.electorate.similar]
        words = chain.from_iterable(rater.own_words(candidate for candidate, _ in rater.finalists) for rater in present)
        vectors = word_vectors(model, memory, examples, list(words))
        for rater in present:
            rater.vectors = vectors
    return raters


def unrated(choice: Choice, config: DecodeConfig, evidence: bool, sure: float) -> Caption:
    """Return the winner as it is, for an image with no examples to judge it."""
    winner = _checked_winner(choice, config)
    caption = Caption(winner.text, confidence=round(sure, 3), truncated=winner.truncated)
    return with_remaining_words(caption, winner.explain()) if evidence else caption


def finish(
    rater: Rater, calibration: Calibration | None, mode: str, evidence: bool
) -> tuple[Caption, dict[str, float]]:
    """Return the caption, with no confidence yet, and the signals for that."""
    _checked_winner(rater.choice, rater.config)
    weighed = best_caption(rater, calibration, omits=mode != "keep")
    if mode == "omit" and weighed.needs_marks:
        mode = "mark"
    said = weighed.allowed if mode == "keep" else weighed.kept
    text, gaps = _text_and_gaps(weighed, mode)
    if mode == "mark":
        gaps = {span: replace(gap, fillers=_fillers(rater, weighed, span, calibration)) for span, gap in gaps.items()}
    truncated = weighed.candidate.truncated and said[-1]
    caption = Caption(text, truncated=truncated, unsure=list(gaps.values()) or None)
    if evidence:
        caption = replace(_with_ratings(caption, rater, weighed, said), consensus=rater.choice.vote(weighed.candidate))

    unmarked = _without(weighed.typed, _runs(said), "")[0] if mode == "mark" else text
    chances = [chance for chance in compress(weighed.probabilities, said) if chance is not None]
    nearest = rater.choice.ballot.query.lookalikes or rater.electorate.similar
    return caption, confidence.signals(unmarked, weighed.candidate.log_probs, chances, rater.electorate, nearest)


def _checked_winner(choice: Choice, config: DecodeConfig) -> Candidate:
    if not choice.winner.text and config.has_rules:
        raise NoCaption("the banned words leave nothing to say of this image")
    return choice.winner


def _runs(stays: Sequence[bool]) -> list[range]:
    """Return each run of places that do not stay."""
    groups = (list(group) for kept, group in groupby(range(len(stays)), key=stays.__getitem__) if not kept)
    return [range(places[0], places[-1] + 1) for places in groups]


def _without(typed: TypedCaption, runs: Sequence[range], mark: str) -> tuple[str, dict[range, range]]:
    if not runs:
        return typed.text, {}
    text, places = typed.edited(dict.fromkeys(runs, mark))
    if typed.text[:1].isupper() and not typed.tag_separator and text.split(" ", 1)[0].islower():
        text = text[0].title()[0] + text[1:]
    return text, places


def _text_and_gaps(weighed: WeighedCaption, mode: str) -> tuple[str, dict[range, Gap]]:
    typed, runs = weighed.typed, _runs(weighed.kept)
    if mode == "keep":
        text, _ = _without(typed, _runs(weighed.allowed), "")
        runs = _runs([kept or not allowed for kept, allowed in zip(weighed.kept, weighed.allowed, strict=True)])
        changes = dict.fromkeys(_runs(weighed.allowed), "") | {span: typed.text_of(span) for span in runs}
        places = typed.edited(changes)[1] if runs else {}
    elif mode == "mark":
        runs = [span[1:] if len(span) > 1 and typed.words[span.start] in PAUSES else span for span in runs]
        text, places = _without(typed, runs, GAP_MARK)
    else:
        text, places = _without(typed, runs, "")
    gaps = {}
    for span in runs:
        if chances := [chance for place in span if (chance := weighed.probabilities[place]) is not None]:
            sure = round(sum(chances) / len(chances), 3)
            gaps[span] = Gap(places[span].start, places[span].stop, typed.text_of(span), sure, [])
    return text, gaps


def _fillers(rater: Rater, weighed: WeighedCaption, gap: range, calibration: Calibration | None) -> list[str]:
    """Collect what the other candidates and the examples say at the gap's place, and return the likeliest."""
    facts, typed = rater.facts, weighed.typed
    examples = rater.electorate.similar[:_FILLERS_FROM_EXAMPLES]
    written = [facts.put_in_place(example.captions[0]) for example in examples]
    said = {word_number(word) for word in compress(typed.words, weighed.kept) if not is_punctuation(word)}
    options = Counter([typed.text_of(gap)] * all(weighed.allowed[place] for place in gap))
    for text in [*(candidate.text for candidate in rater.choice.candidates), *written]:
        other, slots, _ = facts.read(text)
        if not (span := _same_place(typed, gap, other)) or facts.contradictions(text):
            continue
        repeats_a_fact = any(place in span for slot in slots.values() for place in slot)
        # A candidate may join the halves of two names, so only words that an example has in a row are offered.
        if not repeats_a_fact and any(has_phrase(caption, other.text_of(span)) for caption in written):
            options[other.text_of(span)] += 1
    words_of = {
        option: [word for word in TypedCaption(option, typed.tag_separator).words if not is_punctuation(word)]
        for option in {fold(option): option for option in reversed(options)}.values()
    }
    words_of = {option: words for option, words in words_of.items() if not said.issuperset(map(word_number, words))}
    chances = rater.probabilities(list(chain(*words_of.values())), calibration)
    sureness = {option: np.mean([chances[word_number(word)] for word in words]) for option, words in words_of.items()}
    return sorted(sureness, key=lambda option: -sureness[option])[:FILLERS]


def _same_place(typed: TypedCaption, gap: range, other: TypedCaption) -> range | None:
    """Return the words of another caption that lie between the gap's two neighbours, or its ends."""
    numbers = list(map(word_number, other.words))
    start, stop = 0, len(numbers)
    if gap.start:
        if (before := word_number(typed.words[gap.start - 1])) not in numbers:
            return None
        start = numbers.index(before) + 1
    if gap.stop < len(typed.words) and typed.words[gap.stop - 1] not in STOPS:
        if (after := word_number(typed.words[gap.stop])) not in numbers[start:]:
            return None
        stop = numbers.index(after, start)
    elif typed.words[gap.stop - 1] in STOPS:  # whole sentences are missing, and one is offered
        stop = next((span.stop for span in other.sentences() if span.stop > start), start)
    return range(start, stop)


def _with_ratings(caption: Caption, rater: Rater, weighed: WeighedCaption, said: Sequence[bool]) -> Caption:
    """Attach the method's evidence for the words that remain, each with its confidence and its reason."""
    notes: dict[str, tuple[float | None, str | None, str | None]] = {}
    for place in compress(range(len(said)), said):
        text, chance = weighed.typed.words[place], weighed.probabilities[place]
        if not is_punctuation(text):
            if fact := weighed.facts.get(place):
                reason = f"a fact that you gave ({fact})"
            else:
                reason = "you asked for it" if place in weighed.given else rater.reason(text)
            notes.setdefault(text, (None if chance is None else round(chance, 3), reason, fact))

    words = [word for word in weighed.candidate.explain() if _remains(word, caption)]
    for span in rater.facts.read(weighed.candidate.text).slots.values():
        value = weighed.typed.text_of(span)
        if not any(has_phrase(value, word.word) for word in words if not is_punctuation(word.word)):  # it was put in
            earlier = weighed.typed.text_of(range(span.start))
            place = sum(takewhile(bool, (word.word in earlier for word in words)))
            words.insert(place, Word(value, words[place - 1].sentence if place else 0, whole_image(), []))
    for word in words:
        if not is_punctuation(word.word) and word.word not in SPECIAL_TOKENS:
            overlapping = (typed for typed in notes if has_phrase(word.word, typed) or has_phrase(typed, word.word))
            if note := notes.get(word.word) or notes.get(next(overlapping, "")):
                word.confidence, word.reason, word.fact = note
    return with_evidence(caption, words)


def with_remaining_words(caption: Caption, words: Sequence[Word]) -> Caption:
    """Attach the evidence of the words that the caption still has after any editing."""
    return with_evidence(caption, [word for word in words if _remains(word, caption)])


def _remains(word: Word, caption: Caption) -> bool:
    if word.word in SPECIAL_TOKENS:
        return True
    return word.word in caption.caption if is_punctuation(word.word) else has_phrase(caption.caption, word.word)
