"""Learning from held-back images how far to trust each word and each caption, and how far off an unfamiliar image is.

Shapes: B images, G whole-image width.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from memcap_ray.choosing import Choice
from memcap_ray.core.batches import batched
from memcap_ray.data.dataset import Example
from memcap_ray.evaluation.truth import true_terms
from memcap_ray.evaluation.tuning import Tuner
from memcap_ray.finishing import finish, raters_of
from memcap_ray.memory import confidence
from memcap_ray.memory.retrieval.neighbours import unit
from memcap_ray.memory.settings import Calibration, MethodSettings
from memcap_ray.rating import Rater
from memcap_ray.text.omission import are_titles
from memcap_ray.text.splitting import terms

_LEAST_CAPTIONS = 2
"""With fewer different captions than this, no caption could have been wrong."""
_RATED_TOGETHER = 64


def calibrate(tuner: Tuner, settings: MethodSettings) -> Calibration:
    manifest, by_split = tuner.memory.bank.manifest, tuner.choices(settings)
    has_images = manifest.counts.searched > manifest.counts.texts
    calibration = Calibration(familiar_from=min(map(_familiar_from, by_split)) if has_images else None)

    choices = list(chain(*by_split))
    examples = [example for split in tuner.originals for example in split.examples]
    images = len(np.unique(unit(_image_vectors(choices)), axis=0))
    if images < confidence.FEW_IMAGES or len({tuple(example.captions) for example in examples}) < _LEAST_CAPTIONS:
        return calibration
    if not all(choice.ballot.electorate() for choice in choices):
        return calibration

    def rated() -> Iterator[tuple[Rater, Example]]:
        for batch in batched(zip(choices, examples, strict=True), _RATED_TOGETHER):
            raters = raters_of(tuner.model, tuner.memory, [choice for choice, _ in batch], tuner.decode)
            yield from ((rater, example) for rater, (_, example) in zip(raters, batch, strict=True) if rater)

    word_rows, rights = [], []
    for rater, example in rated():
        if words := rater.own_words(candidate for candidate, _ in rater.finalists):
            true = true_terms(example, manifest.facts, manifest.tag_separator)
            word_rows.append(rater.signals(words))
            rights += [true.issuperset(terms(word, manifest.tag_separator)) for word in words]
    calibration = calibration.model_copy(
        update={
            "word_coefficients": _fit(word_rows, rights) if rights else None,
            "titles": are_titles([caption for example in examples for caption in example.captions]),
            "ceiling": round((images + 1) / (images + 2), 3),  # Laplace's rule, for when every caption was right
        }
    )

    caption_rows, overlaps = [], []
    for rater, example in rated():
        for mode in ("omit", "keep") if manifest.omits_unsure else ("keep",):
            caption, signals = finish(rater, calibration, mode, evidence=False)
            if caption.caption:
                caption_rows.append(signals)
                overlaps.append(confidence.word_overlap(caption.caption, example.captions, manifest.tag_separator))
    return calibration.model_copy(update={"coefficients": _fit(caption_rows, overlaps) if overlaps else None})


def _fit(rows: Sequence[dict], targets: Sequence[float]) -> dict[str, float]:
    columns = {name: np.hstack([row[name] for row in rows]) for name in rows[0]}
    return confidence.fit_logistic(columns, np.array(targets, np.float64))


def _image_vectors(choices: Sequence[Choice]) -> np.ndarray:
    return np.stack([choice.ballot.query.features.image_G for choice in choices])


def _familiar_from(choices: Sequence[Choice]) -> float:
    nearest = (choice.ballot.query.lookalikes for choice in choices)
    nearest_B = np.array([images[0].similarity for images in nearest if images])
    return confidence.familiarity_threshold(_image_vectors(choices), nearest_B)
