"""Choosing a bank's mixing by the CIDEr of decoded validation captions, and calibrating their confidence.

Likelihood misleads here: it favours a weight and temperature that decode worse. It only shapes the gate, whose use
decoded captions then decide.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from memcap_ray.core.progress import log
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.evaluation.config import TuneConfig
from memcap_ray.evaluation.split import Split
from memcap_ray.inference import Batch, Candidate, Choice, decode_config, images_that_fit
from memcap_ray.memory import confidence
from memcap_ray.memory.keys import read_captions, teacher_batches
from memcap_ray.memory.mixing import (
    fit_gate,
    model_probabilities,
    neighbour_shares,
    signals,
)
from memcap_ray.memory.reader import WHOLE_SMALL_BANK, Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.retrieval.retrievers import Neighbours, Queries, Search
from memcap_ray.memory.settings import NGRAM_MIXING, SIGNALS, Calibration, Consensus, Mixing, Ngram, Signal
from memcap_ray.metrics.cider import Cider
from memcap_ray.models.decoder import Decoder, Regions
from memcap_ray.models.store import Model

GATE_IMAGES = 128
GATE_SHIFTS = (0.0, 1.0, 2.5)
"""Added to the gate's fitted bias. Decoding tends to want more of the memory than likelihood does."""
USUAL_VOTES = (
    Consensus(likelihood=1),
    Consensus(likelihood=0.3),
    Consensus(likelihood=0.1),
    Consensus(),
    Consensus(quotes=5),
)
USUAL_NEAREST_IMAGES = (16, 64)
NGRAM_STARTS = (Ngram(), Ngram(image_match=0, synonyms=0, context=1.5))
"""One composes freely, as titles want. The other keeps to the examples' phrases, as formulaic sentences want."""
NGRAM_GRID: dict[str, tuple[float, ...]] = {"context": (0.3, 1.5), "image_match": (5,), "synonyms": (1,)}
NGRAM_VOTES = ({"likelihood": 0.1}, {"quotes": 5})
_BATCH_IMAGES = 128


@dataclass
class Trial:
    mixing: Mixing
    by_image: list[np.ndarray]
    """Each dataset's CIDEr for each of its images."""

    @property
    def ciders(self) -> list[float]:
        return [float(one.mean()) for one in self.by_image]

    def clearly_beats(self, other: "Trial", errors: float = 1) -> bool:
        """Return whether it is ahead by more than this many standard errors of the paired differences."""
        pairs = zip(self.by_image, other.by_image, strict=True)
        gains = np.concatenate([(ours - theirs) / (1 + theirs.mean()) for ours, theirs in pairs])
        return bool(gains.mean() > errors * gains.std() / math.sqrt(len(gains)))

    @property
    def score(self) -> float:
        """The geometric mean, so that a domain with high scores does not drown one with low."""
        return math.exp(np.mean(np.log1p(self.ciders))) - 1

    def to_dict(self) -> dict[str, Any]:
        return {**self.mixing.model_dump(), "CIDEr": self.score, "by_dataset": self.ciders}


class _CachedStart:
    """A decoder that reads its one batch of images once, which is most of a pretrained model's work."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.step, self.reorder = decoder, decoder.step, decoder.reorder
        self.waits_for_host = getattr(decoder, "waits_for_host", False)
        self.first: Any = None

    def start(self, regions: Regions) -> Any:
        if self.first is None:
            self.first = self.decoder.start(regions)
        return self.first


class _CachedSearch:
    """Searches once for each image and words so far, since trials mostly go down the same paths."""

    waits_for_host = True

    def __init__(self, search: Search, largest_k: int) -> None:
        self.search, self.vocabulary, self.largest_k = search, search.vocabulary, largest_k
        self.found: dict[bytes, tuple[np.ndarray, ...]] = {}

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        paths = [row.tobytes() for row in torch.column_stack([queries.image_R, queries.said_RT]).cpu().numpy()]
        if missing := [row for row, path in enumerate(paths) if path not in self.found]:
            new = self.search.nearest(Queries(*(column[missing] for column in queries)), self.largest_k)
            rows = zip(*(column.cpu().numpy() for column in new), strict=True)
            self.found.update(zip((paths[row] for row in missing), rows, strict=True))
        columns = zip(*(self.found[path] for path in paths), strict=True)
        return Neighbours(*(torch.tensor(np.stack(one)[:, :k], device=queries.image_R.device) for one in columns))


class _CachedBatch(Batch):
    """A batch that keeps the work which one trial can leave for the next."""

    def __init__(self, model: Model, features: list[Features], memory: Memory, largest_k: int) -> None:
        super().__init__(model, features, memory)
        self.decoder, self.largest_k = _CachedStart(model.decoder), largest_k
        self.last: tuple[object, list[list[Candidate]]] = None, []
        self.similar: dict[int, list[list[SimilarImage]]] = {}
        self.opened: Search | None = None

    def search(self, mixing: Mixing) -> Search:
        """The nearest images' keys are fetched for each trial, since those of all the batches would not fit."""
        if not mixing.nearest_images:
            return super().search(mixing)
        self.opened = self.opened or self.open_retriever(mixing)
        return self.opened

    def choose(self, config: DecodeConfig, mixing: Mixing, evidence: bool = False) -> list[Choice]:
        self.opened = None
        choices = super().choose(config, mixing, evidence)
        self.opened = None
        return choices

    def open_retriever(self, mixing: Mixing) -> Search:
        search = super().open_retriever(mixing)
        return search if mixing.nearest_images else _CachedSearch(search, self.largest_k)

    def candidates(
        self, config: DecodeConfig, mixing: Mixing, evidence: bool, every_beam: bool
    ) -> list[list[Candidate]]:
        """Votes that are tried one after another share their candidates."""
        if (search := (config, mixing.model_dump_json(exclude={"consensus"}), every_beam)) != self.last[0]:
            self.last = search, super().candidates(config, mixing, evidence, every_beam)
        return self.last[1]

    def similar_examples(self, count: int) -> list[list[SimilarImage]]:
        if count not in self.similar:
            self.similar[count] = super().similar_examples(count)
        return self.similar[count]


def _searches(config: TuneConfig, memory: Memory) -> Sequence[int | None]:
    """The values of `nearest_images` to try, the bank's own first. A huge bank is searched whole only on request."""
    bank, own = memory.bank.manifest, memory.mixing.nearest_images
    if config.nearest_images:
        searches = list(config.nearest_images)
    elif memory.mixing.ngram:
        searches = [own]
    else:
        searches = [own, None, *(count for count in USUAL_NEAREST_IMAGES if count < bank.counts.searched)]
        searches = [count for count in searches if count or not (bank.is_huge and any(searches))]
    if memory.leaves_one_out or memory.mixing.ngram:
        searches = [count or WHOLE_SMALL_BANK for count in searches]
    return list(dict.fromkeys(searches if config.gate or config.nearest_images else searches[:1]))


class Tuner:
    def __init__(self, model: Model, memory: Memory, splits: Sequence[Split], config: TuneConfig) -> None:
        self.model, self.memory, self.splits, self.config = model, memory, splits, config
        self.decode = decode_config(model)
        largest_k = max((*config.ks, memory.mixing.k))
        self.scorers = [Cider(split.references) for split in splits]
        self.searches = _searches(config, memory)
        widest = Mixing(nearest_images=max(count or 0 for count in self.searches) or None)
        size = images_that_fit(model, self.decode, memory, widest, _BATCH_IMAGES)
        self.batches = [
            [_CachedBatch(model, features, memory, largest_k) for features in split.features(size)] for split in splits
        ]
        self.trials: dict[str, Trial] = {}

    def trial(self, mixing: Mixing) -> Trial:
        name = mixing.model_dump_json() if mixing.weight else "none"
        if name not in self.trials:
            found = ([one for batch in split for one in batch.choose(self.decode, mixing)] for split in self.batches)
            captions = [[one.text for one in split] for split in found]
            by_image = [scorer.score(texts) for scorer, texts in zip(self.scorers, captions, strict=True)]
            self.trials[name] = Trial(mixing, by_image)
            log.info("  %s: CIDEr %s", describe(mixing), " and ".join(f"{one.mean():.1f}" for one in by_image))
        return self.trials[name]

    def _may_replace(self, tried: Trial, held: Trial) -> bool:
        """On a bank's own few examples the best score is often luck, so only a significant gain moves a setting."""
        return not self.memory.leaves_one_out or tried.clearly_beats(held, errors=2)

    def _best(self, start: Mixing, setting: str, values: Iterable[Any]) -> Mixing:
        first, *others = map(self.trial, [start, *(start.model_copy(update={setting: value}) for value in values)])
        rivals = [one for one in others if self._may_replace(one, first)]
        return max([first, *rivals], key=lambda trial: trial.score).mixing

    def tune(self) -> Trial:
        """One setting at a time. Of equal scores the first tried wins, and no memory is tried first."""
        if self.model.is_ngram:
            return self._tune_ngram()
        config = self.config
        start = self.memory.mixing.model_copy(update={"consensus": None, "nearest_images": self.searches[0]})
        self.trial(start.model_copy(update={"weight": 0.0, "gate": None}))
        best = start.model_copy(
            update={"weight": start.weight if start.weight and not start.gate else 0.4, "gate": None}
        )
        weights = [weight for weight in config.weights if weight]
        if weights:
            best = self._best(
                best.model_copy(update={"weight": min(weights, key=lambda w: abs(w - best.weight))}), "weight", weights
            )
            rest = {
                "temperature": config.temperatures,
                "k": config.ks,
                "nearest_images": self.searches,
                "weight": weights,
            }
            for setting, values in rest.items():
                best = self._best(best, setting, values)
        mixed = [self.trial(best)] if weights else []
        if config.gate:
            gate = self._fit_gate(best)
            gates = [gate | {"bias": gate["bias"] + shift} for shift in GATE_SHIFTS]
            gated = [self.trial(best.model_copy(update={"weight": 1.0, "gate": one})) for one in gates]
            mixed += [one for one in gated if not mixed or self._may_replace(one, mixed[0])]
        if mixed:
            unvoted = max(mixed, key=lambda trial: trial.score).mixing
            votes = USUAL_VOTES * config.gate if config.consensus is None else config.consensus
            mixed += [self.trial(unvoted.model_copy(update={"consensus": vote})) for vote in votes]
        return max([self.trials["none"], *mixed], key=lambda trial: trial.score)

    def _tune_ngram(self) -> Trial:
        """It is tuned on few images, so it always starts from the same place, and takes only a clear gain."""
        log.info("A change is kept only if it gains more than its standard error")
        best = self.trial(NGRAM_MIXING.model_copy(update={"nearest_images": self.searches[0]}))

        def consider(**changes: Any) -> None:
            nonlocal best
            tried = self.trial(best.mixing.model_copy(update=changes))
            best = tried if tried.clearly_beats(best) else best

        for start in NGRAM_STARTS:
            consider(ngram=start)
        for setting, values in NGRAM_GRID.items():
            for value in values:
                assert best.mixing.ngram
                consider(ngram=best.mixing.ngram.model_copy(update={setting: value}))
        for count in self.searches:
            consider(nearest_images=count)
        assert NGRAM_MIXING.consensus
        for vote in self.config.consensus or [NGRAM_MIXING.consensus.model_copy(update=one) for one in NGRAM_VOTES]:
            consider(consensus=vote)
        return best

    def calibrate(self, mixing: Mixing) -> Calibration | None:
        """Fit the confidence to this mixing's captions, and find how far off an unfamiliar image is."""
        rows, overlaps, thresholds = [], list[float](), []
        for split, batches in zip(self.splits, self.batches, strict=True):
            texts, nearest = [], []
            for cached in batches:
                batch = Batch(self.model, cached.features, self.memory)
                choices = batch.choose(self.decode, mixing)
                rows += batch.signals(choices, mixing)
                texts += [choice.text for choice in choices]
                nearest += [one.similarity for some in self.memory.similar_images(batch.features, 1) for one in some]
            overlaps += map(confidence.word_overlap, texts, split.references)
            if len(nearest) == len(texts):
                images_BG = np.stack([one.image_G for batch in batches for one in batch.features])
                thresholds.append(confidence.familiarity_threshold(images_BG, np.array(nearest)))
        if not all(rows):  # an empty bank
            return None
        coefficients = confidence.fit_confidence(rows, np.array(overlaps))
        return Calibration(coefficients=coefficients, familiar_from=min(thresholds, default=None))

    @torch.no_grad()
    def _fit_gate(self, mixing: Mixing) -> dict[Signal, float]:
        """On the reference captions, with the model frozen."""
        rows = []
        for split, batches in zip(self.splits, self.batches, strict=True):
            features = [one for batch in batches for one in batch.features]
            for row in np.unique(np.linspace(0, len(features) - 1, GATE_IMAGES).astype(int)).tolist():
                rows.append(self._observe(split.examples[row].captions, features[row], mixing))
        return fit_gate(*(np.concatenate(column) for column in zip(*rows, strict=True)))

    def _observe(self, captions: list[str], features: Features, mixing: Mixing) -> tuple[np.ndarray, ...]:
        """The gate's signals at each token, and the true token's probability under the model and under the memory."""
        reading, transform = read_captions(self.model, [captions], [features]), self.memory.transform
        log_probs_NV = self.model.decoder.log_probs(*next(teacher_batches(self.model, [captions], [features]))).cpu()
        search = Batch(self.model, [features], self.memory).search(mixing)
        arrays = reading.keys(transform), reading.image_N.astype(np.int64), reading.recent_N3
        found = search.nearest(Queries(*(torch.tensor(one, device=self.model.device) for one in arrays)), mixing.k)
        distances_NK, tokens_NK = found.distances_RK.cpu() / transform.scale, found.tokens_RK.cpu()
        shares_NK = neighbour_shares(distances_NK, mixing.temperature)
        truth_N1 = torch.tensor(search.vocabulary.numbers(reading.tokens_N)[:, None])
        columns = signals(distances_NK, tokens_NK, shares_NK, model_probabilities(log_probs_NV, tokens_NK))
        return (
            np.column_stack([columns[name].double().numpy() for name in SIGNALS]),
            model_probabilities(log_probs_NV, truth_N1)[:, 0].numpy(),
            (shares_NK * (tokens_NK == truth_N1)).sum(1).numpy(),
        )


def describe(mixing: Mixing) -> str:
    if not mixing.weight:
        return "weight 0 (no memory)"
    weight = f"gated weight (bias {mixing.gate.get('bias', 0):.2f})" if mixing.gate else f"weight {mixing.weight:g}"
    text = f"k {mixing.k}, temperature {mixing.temperature:g}, {weight}"
    if ngram := mixing.ngram:
        text = f"image match {ngram.image_match:g}, synonyms {ngram.synonyms:g}, context {ngram.context:g}"
    if mixing.nearest_images:
        text += f", among the {mixing.nearest_images} nearest images"
    if vote := mixing.consensus:
        text += f", a vote on {vote.beams} beams (likelihood {vote.likelihood:g}, quotes {vote.quotes})"
    return text
