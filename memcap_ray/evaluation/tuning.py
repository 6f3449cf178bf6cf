"""Choosing a bank's mixing, and its key, by the CIDEr of decoded validation captions.

Likelihood misleads here: it favours a weight and temperature that decode worse. It only shapes the gate, whose use
decoded captions then decide.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from memcap_ray.core.progress import log
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.evaluation.config import TuneConfig
from memcap_ray.evaluation.remembering import Found, RememberingDecoder, Started
from memcap_ray.evaluation.split import Split
from memcap_ray.memory.captioning import Candidate, candidates, chosen, widened
from memcap_ray.memory.encoding import read_captions, teacher_batches
from memcap_ray.memory.gate import fit_gate, signals
from memcap_ray.memory.mixing import model_probabilities, neighbour_shares
from memcap_ray.memory.neighbours import SimilarImage
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import SIGNALS, Consensus, Mixing, Signal
from memcap_ray.metrics.cider import Cider
from memcap_ray.models.store import Model

GATE_IMAGES = 128
GATE_SHIFTS = (0.0, 1.0, 2.5)
"""Added to the gate's fitted bias. Decoding tends to want more of the memory than likelihood does."""
USUAL_VOTES = (Consensus(likelihood=0.3), Consensus(likelihood=0.1), Consensus(), Consensus(quotes=5))
_BATCH_IMAGES = 128


@dataclass
class Trial:
    mixing: Mixing
    ciders: list[float]
    """One for each dataset."""

    @property
    def score(self) -> float:
        """The geometric mean, so that a domain with high scores does not drown one with low."""
        return math.exp(np.mean(np.log1p(self.ciders))) - 1

    def to_dict(self) -> dict[str, Any]:
        return {**self.mixing.model_dump(), "CIDEr": self.score, "by_dataset": self.ciders}


@dataclass
class _Batch:
    """Some images, and the work on them that one trial can leave for the next."""

    features: list[Features]
    decoder: Started
    searched: Found = field(default_factory=dict)
    last_search: object = None
    found: list[list[Candidate]] = field(default_factory=list)
    similar: dict[int, list[list[SimilarImage]]] = field(default_factory=dict)


class Tuner:
    def __init__(self, model: Model, memory: Memory, splits: Sequence[Split], config: TuneConfig) -> None:
        self.model, self.memory, self.splits, self.config = model, memory, splits, config
        self.decode = DecodeConfig(**model.manifest.decode)
        self.most = max((*config.ks, memory.mixing.k))
        self.scorers = [Cider(split.references) for split in splits]
        self.batches = [
            [_Batch(features, Started(model.decoder)) for features in split.features(_BATCH_IMAGES)] for split in splits
        ]
        self.trials: dict[str, Trial] = {}

    def trial(self, mixing: Mixing) -> Trial:
        name = mixing.model_dump_json() if mixing.weight else "none"
        if name not in self.trials:
            captions = [[text for batch in split for text in self._captions(batch, mixing)] for split in self.batches]
            ciders = [float(scorer.score(texts).mean()) for scorer, texts in zip(self.scorers, captions, strict=True)]
            self.trials[name] = Trial(mixing, ciders)
            log.info("  %s: CIDEr %s", describe(mixing), " and ".join(f"{cider:.1f}" for cider in ciders))
        return self.trials[name]

    def _captions(self, batch: _Batch, mixing: Mixing) -> list[str]:
        model, memory, consensus = self.model, self.memory, mixing.consensus
        config = widened(self.decode, consensus)
        search = mixing.model_copy(update={"consensus": None}).model_dump_json(), config.beam, consensus is not None
        if batch.last_search != search:  # votes that are tried one after another share their candidates
            mixed = RememberingDecoder(batch.decoder, model.vocabulary, memory.search, memory.transform, mixing)
            mixed.remember(batch.searched, self.most)
            decoder = mixed if mixing.weight else batch.decoder
            batch.found = candidates(model, decoder, batch.features, config, memory, consensus is not None)
            batch.last_search = search
        if consensus is None:
            return [some[0].text for some in batch.found]
        if (voters := consensus.images) not in batch.similar:
            batch.similar[voters] = memory.similar_images(batch.features, voters)
        pairs = zip(batch.found, batch.similar[voters], strict=True)
        return [chosen(model, *pair, consensus, config)[0] for pair in pairs]

    def _best(self, start: Mixing, setting: str, values: Iterable[Any]) -> Mixing:
        tried = [start, *(start.model_copy(update={setting: value}) for value in values)]
        return max(map(self.trial, tried), key=lambda trial: trial.score).mixing

    def tune(self) -> Trial:
        """One setting at a time. Of equal scores the first tried wins, and no memory is tried first."""
        config, start = self.config, self.memory.mixing.model_copy(update={"consensus": None})
        self.trial(start.model_copy(update={"weight": 0.0, "gate": None}))
        best = start.model_copy(
            update={"weight": start.weight if start.weight and not start.gate else 0.4, "gate": None}
        )
        weights = [weight for weight in config.weights if weight]
        if weights:
            best = self._best(
                best.model_copy(update={"weight": min(weights, key=lambda w: abs(w - best.weight))}), "weight", weights
            )
            for setting, values in (("temperature", config.temperatures), ("k", config.ks), ("weight", weights)):
                best = self._best(best, setting, values)
        if config.gate:
            gate = self._fit_gate(best)
            for shift in GATE_SHIFTS:
                self.trial(best.model_copy(update={"weight": 1.0, "gate": gate | {"bias": gate["bias"] + shift}}))
        if mixed := [trial for trial in self.trials.values() if trial.mixing.weight]:
            votes = USUAL_VOTES * config.gate if config.consensus is None else config.consensus
            self._best(max(mixed, key=lambda trial: trial.score).mixing, "consensus", votes)
        return max(self.trials.values(), key=lambda trial: trial.score)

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
        found = self.memory.search.search(reading.keys(transform), mixing.k)
        distances_NK, tokens_NK = torch.tensor(found.distances_QK / transform.scale), torch.tensor(found.tokens_QK)
        shares_NK, truth_N1 = (
            neighbour_shares(distances_NK, mixing.temperature),
            torch.tensor(reading.tokens_N[:, None]),
        )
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
    if vote := mixing.consensus:
        text += f", a vote on {vote.beams} beams (likelihood {vote.likelihood:g}, quotes {vote.quotes})"
    return text
