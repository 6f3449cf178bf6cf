"""Batched beam search and sampling over any decoder. Finished rows leave the batch.

Shapes: B images, K beams, R live rows, T tokens so far, V vocabulary (which a memory can widen between steps).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.rules import apply_rules
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder
from memcap_ray.text.lexicon import END, START


@dataclass
class Trace:
    """What one step saw for all of its rows, kept so that evidence is what was used and no reconstruction."""

    attention_RM: Tensor
    recall: Any


@dataclass
class Hypothesis:
    tokens: list[int]
    """Ends with END, unless `max_tokens` ran out."""
    score: float
    rows: list[int]
    """For each token, its row in that step's trace."""
    log_probs: list[float]
    """Each token's log-probability under the decoder, before the rules."""
    traces: list[Trace] = field(repr=False)


class _Rows:
    """The live rows of a search, and the hypotheses that have finished in each group of rows."""

    def __init__(self, decoder: Decoder, regions: Regions, config: DecodeConfig, copies: int = 1) -> None:
        self.decoder, self.config = decoder, config
        device, count = regions.mask_BM.device, len(regions) * copies
        self.group_R = torch.arange(count, device=device)
        self.state = decoder.reorder(decoder.start(regions), self.group_R // copies)
        self.last_R = torch.full_like(self.group_R, START)
        self.said_RT = self.rows_RT = self.group_R.new_zeros(count, 0)
        self.log_probs_RT = torch.zeros(count, 0, device=device)
        self.score_R = torch.zeros(count, device=device)
        self.traces: list[Trace] = []
        self.finished: list[list[Hypothesis]] = [[] for _ in range(count)]

    def __len__(self) -> int:
        return len(self.group_R)

    def scores(self) -> Tensor:
        self.step = self.decoder.step(self.state, self.last_R)
        self.traces.append(Trace(self.step.attention_RM, self.step.recall))
        return apply_rules(self.step.log_probs_RV, self.said_RT, self.config)

    def extend(self, parents_R: Tensor, tokens_R: Tensor, score_R: Tensor) -> Tensor:
        """Replace the rows by these continuations of them. Returns which of those are still going."""
        said_RT = torch.column_stack([self.said_RT[parents_R], tokens_R])
        rows_RT = torch.column_stack([self.rows_RT[parents_R], parents_R])
        log_probs_RT = torch.column_stack([self.log_probs_RT[parents_R], self.step.log_probs_RV[parents_R, tokens_R]])
        group_R, length = self.group_R[parents_R], said_RT.shape[1]
        live_R = (tokens_R != END) & (length < self.config.max_tokens)
        ended = (one[~live_R].tolist() for one in (group_R, said_RT, score_R, rows_RT, log_probs_RT))
        for group, tokens, score, rows, log_probs in zip(*ended, strict=True):
            normalised = score / length**self.config.length_penalty
            self.finished[group].append(Hypothesis(tokens, normalised, rows, log_probs, self.traces[:]))
        self.group_R, self.last_R, self.score_R = group_R[live_R], tokens_R[live_R], score_R[live_R]
        self.said_RT, self.rows_RT, self.log_probs_RT = said_RT[live_R], rows_RT[live_R], log_probs_RT[live_R]
        if len(self):
            self.state = self.decoder.reorder(self.step.state, parents_R[live_R])
        return live_R


def beam_search(decoder: Decoder, regions: Regions, config: DecodeConfig) -> list[Hypothesis]:
    """Each image's best hypothesis."""
    return [beams[0] for beams in ranked_beams(decoder, regions, config)]


@torch.no_grad()
def ranked_beams(decoder: Decoder, regions: Regions, config: DecodeConfig) -> list[list[Hypothesis]]:
    """Each image's hypotheses, best first. A beam that finishes keeps its place, so a search narrows to nothing."""
    rows, beam = _Rows(decoder, regions, config), config.beam
    slot_R = torch.zeros_like(rows.group_R)
    room_B = torch.full_like(rows.group_R, beam)
    rank_K = torch.arange(beam, device=slot_R.device)
    while len(rows):
        scores_RV = rows.scores()
        best_RK, tokens_RK = scores_RV.topk(min(beam, scores_RV.shape[1]))
        width = best_RK.shape[1]
        candidates_BKK = best_RK.new_full((len(regions), beam, width), -torch.inf)
        candidates_BKK[rows.group_R, slot_R] = rows.score_R[:, None] + best_RK
        row_BK = slot_R.new_zeros(len(regions), beam)
        row_BK[rows.group_R, slot_R] = torch.arange(len(rows), device=slot_R.device)

        score_BK, choice_BK = candidates_BKK.flatten(1).topk(beam)
        image_R, slot_R = ((rank_K < room_B[:, None]) & (score_BK > -torch.inf)).nonzero(as_tuple=True)
        choice_R = choice_BK[image_R, slot_R]
        parents_R = row_BK[image_R, choice_R // width]
        live_R = rows.extend(parents_R, tokens_RK[parents_R, choice_R % width], score_BK[image_R, slot_R])
        room_B.index_add_(0, image_R, -(~live_R).long())
        slot_R = slot_R[live_R]
    # A caption that ended beats one that was cut off, whose loop may be very probable.
    whole = ([one for one in found if one.tokens[-1] == END] or found for found in rows.finished)
    return [sorted(found, key=lambda one: -one.score) for found in whole]


@torch.no_grad()
def sample(
    decoder: Decoder, regions: Regions, config: DecodeConfig, per_image: int = 1, greedy_first: bool = False
) -> list[Hypothesis]:
    """`per_image` draws for each image in turn. With `greedy_first`, the first of them takes the best word instead."""
    rows = _Rows(decoder, regions, config, per_image)
    device = rows.group_R.device
    generator = None if config.seed is None else torch.Generator(device).manual_seed(config.seed)
    while len(rows):
        scores_RV = rows.scores()
        # By inverse CDF: one random number for a row, where torch.multinomial draws one for each word.
        cumulative_RV = (scores_RV / config.temperature).softmax(1).cumsum(1)
        draws_R1 = (1 - torch.rand(len(rows), 1, generator=generator, device=device)) * cumulative_RV[:, -1:]
        tokens_R = torch.searchsorted(cumulative_RV, draws_R1)[:, 0]
        if greedy_first:
            greedy_R = rows.group_R % per_image == 0
            tokens_R[greedy_R] = scores_RV[greedy_R].argmax(1)
        parents_R = torch.arange(len(rows), device=device)
        rows.extend(parents_R, tokens_R, rows.score_R + scores_RV[parents_R, tokens_R])
    return [found[0] for found in rows.finished]


@torch.no_grad()
def follow(decoder: Decoder, regions: Regions, tokens: list[int]) -> Hypothesis:
    """One image's given caption, as if a search had found it."""
    state, traces, log_probs = decoder.start(regions), [], []
    for last, token in zip([START, *tokens], tokens, strict=False):
        step = decoder.step(state, torch.tensor([last], device=regions.mask_BM.device))
        state = step.state
        traces.append(Trace(step.attention_RM, step.recall))
        log_probs.append(step.log_probs_RV[0, token].item())
    return Hypothesis(tokens, sum(log_probs), [0] * len(tokens), log_probs, traces)
