"""Racing methods on the same held-back images. Each is tuned first, since a poor start says little of a method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memcap_ray.evaluation.calibration import calibrate
from memcap_ray.evaluation.controls import best_copying, nearest_images
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.tuning import Trial, Tuner
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import Calibration, Consensus, MethodSettings, TuneConfig
from memcap_ray.methods import default_method, method_named
from memcap_ray.methods.ngram import NgramSettings
from memcap_ray.metrics.cider import bounded
from memcap_ray.metrics.coco import paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.text.omission import are_titles

LEADS = (0.1, 0.03, 0.0, -0.03)
_FAR_HIGHER = 2


@dataclass(frozen=True)
class Entrant:
    settings: MethodSettings
    is_tuned: bool = False


@dataclass(frozen=True)
class Result:
    settings: MethodSettings
    record: dict[str, Any]
    """How it was chosen. It holds no caption."""
    calibration: Calibration


def race(
    splits: Sequence[Split], entrants: Sequence[Entrant], config: TuneConfig, model: Model, memory: Memory | None
) -> Result:
    """Tune each entrant, try pooling the best two, and calibrate the winner. With one entrant, this is tuning."""
    assert memory
    tuner, finishers = Tuner(model, memory, splits), []
    for entrant in entrants:
        steps = () if entrant.is_tuned else method_named(entrant.settings.METHOD).steps(memory, config)
        finishers.append(tuner.tune(entrant.settings, steps))
    if len(finishers) > 1 and config.consensus != ():
        finishers += _pooled(tuner, sorted(finishers, key=lambda trial: -trial.score))
    winner = winner_of(finishers)

    scored = list(zip(splits, tuner.scorers, strict=False))  # those after them are the same splits with no facts
    alone = [scorer.score(caption_split(model, split, None)) for split, scorer in scored if model.speaks]
    record = {
        "CIDEr": winner.cider,
        "CIDEr_no_memory": Trial(winner.settings, alone).cider if alone else None,
        "copying_images": {
            split.dataset.name: best_copying(nearest_images(split, memory), scorer.score)[0] for split, scorer in scored
        },
        "race": [_finisher(trial, won=trial is winner) for trial in finishers],
        "trials": [trial.to_dict() for trial in tuner.trials.values()],
    }
    return Result(winner.settings, record, calibrate(tuner, winner.settings))


def _finisher(trial: Trial, won: bool) -> dict[str, Any]:
    settings = trial.settings
    return trial.to_dict() | {"won": won, "method": settings.METHOD, "fields": settings.model_dump(mode="json")}


def winner_of(finishers: Sequence[Trial]) -> Trial:
    """Return the best scorer among the methods that no other rules out by its plain CIDEr."""
    unbeaten = [trial for trial in finishers if not any(_loses(trial, other) for other in finishers)]
    return max(unbeaten or finishers, key=lambda trial: trial.score)


def _pooled(tuner: Tuner, ranked: Sequence[Trial]) -> list[Trial]:
    """Pool the best two, with the model's own method as the host, since it may need a word index."""
    own = default_method(tuner.model).Settings.METHOD
    best_two = (trial.settings for trial in ranked[:2])
    host, guest = sorted(best_two, key=lambda settings: (own != settings.METHOD, bool(settings.pooled)))
    is_prose = not are_titles([text for split in tuner.splits for texts in split.references for text in texts])
    # The vote cannot see grammar, so the n-gram method's sentences would displace a decoder's well-formed ones.
    if host.pooled or (is_prose and tuner.model.speaks and guest.METHOD == NgramSettings.METHOD):
        return []
    vote = host.consensus or Consensus(likelihood=1)
    start = host.model_copy(update={"consensus": vote, "pooled": {guest.METHOD: guest.model_dump(exclude={"pooled"})}})
    return [tuner.tune(start, [[{"consensus": {"lead": lead}} for lead in LEADS]])]


def _loses(trial: Trial, other: Trial) -> bool:
    return any(_is_ruled_out(*pair) for pair in zip(trial.by_image, other.by_image, strict=True))


def _is_ruled_out(ours_I: np.ndarray, theirs_I: np.ndarray) -> bool:
    """Return whether their CIDEr is significantly higher, or far higher.

    A few exact matches can make a CIDEr far higher. So that alone is not enough if our bounded score, which such
    matches hardly move, is significantly better than theirs.
    """
    is_far_lower = _FAR_HIGHER * ours_I.mean() < theirs_I.mean()
    if is_far_lower and not _is_significantly_lower(bounded(theirs_I), bounded(ours_I)):
        return True
    return _is_significantly_lower(ours_I, theirs_I)


def _is_significantly_lower(ours_I: np.ndarray, theirs_I: np.ndarray) -> bool:
    return ours_I.mean() < theirs_I.mean() and paired_bootstrap(ours_I, theirs_I, resamples=1000).high < 0
