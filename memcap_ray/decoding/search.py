"""Batched beam search and sampling over any decoder, and the decoding loop that they share.

Shapes: B images, K beams, S slots (an image's beams or samples, image by image), R rows being decoded, T tokens so far,
F finished hypotheses, V vocabulary (which a memory can widen between steps).
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import Constraints
from memcap_ray.decoding.rules import apply_rules
from memcap_ray.models.decoder import Decoder, Regions
from memcap_ray.text.lexicon import END, START

_MAX_PENDING_STEPS = 4


@dataclass
class Trace:
    """One step's attention and retrieved neighbours for all rows, from which evidence is built."""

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


class NextTokens(NamedTuple):
    """Each slot's parent row, next token and score. A score of minus infinity leaves the slot empty."""

    parent_S: Tensor
    token_S: Tensor
    score_S: Tensor


Choose = Callable[[Tensor, Tensor, Tensor, Tensor], NextTokens]
"""Takes the rows' slots, their scores so far, `scores_RV` for their next tokens, and their tokens so far."""


def keeps_finished_rows(decoder: Decoder, device: torch.device) -> bool:
    """Return whether to mask finished rows rather than drop them. Dropping them would synchronise with a GPU."""
    return device.type == "cuda" and not getattr(decoder, "waits_for_host", False)


class _AsyncStopCheck:
    """Detects that every row has finished, a few steps late, without synchronising with the GPU."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def all_finished(self, live_S: Tensor) -> bool:
        if not live_S.is_cuda:
            return not live_S.any()
        stream = torch.cuda.current_stream(live_S.device)  # the copy runs there, whichever GPU is the current one
        self.pending.append((live_S.any().to("cpu", non_blocking=True), stream.record_event()))
        while self.pending and (len(self.pending) > _MAX_PENDING_STEPS or self.pending[0][1].query()):
            any_live, copied = self.pending.popleft()
            copied.synchronize()
            if not any_live:
                return True
        return False


def decode_rows(
    decoder: Decoder, state: Any, slot_R: Tensor, config: DecodeConfig, choose: Choose, constraints: Constraints | None
) -> list[tuple[int, Hypothesis]]:
    """Decode until every row ends, and return (slot, hypothesis) pairs in the order of finishing.

    `slot_R` is the slot of each of `state`'s rows.
    """
    keeps, stop_check = keeps_finished_rows(decoder, slot_R.device), _AsyncStopCheck()
    last_R, history_RT = torch.full_like(slot_R, START), slot_R.new_zeros(len(slot_R), 0)
    score_R = torch.zeros(len(slot_R), device=slot_R.device)
    traces, record = [], []
    for length in range(1, config.max_tokens + 1):
        step = decoder.step(state, last_R)
        scores_RV = apply_rules(step.log_probs_RV, history_RT, config)
        scores_RV = constraints.apply(scores_RV, history_RT) if constraints else scores_RV
        parent_S, token_S, score_S = choose(slot_R, score_R, scores_RV, history_RT)
        traces.append(Trace(step.attention_RM, step.recall))
        record.append((parent_S, slot_R[parent_S], token_S, score_S, step.log_probs_RV[parent_S, token_S]))
        live_S = (score_S > -torch.inf) & (token_S != END)
        if length == config.max_tokens or (stop_check.all_finished(live_S) if keeps else not live_S.any()):
            break
        slot_R = torch.arange(len(live_S), device=live_S.device) if keeps else live_S.nonzero()[:, 0]
        last_R = token_S.where(live_S, END)[slot_R]
        score_R = score_S.where(live_S, -torch.inf)[slot_R]
        history_RT = torch.column_stack([history_RT[parent_S[slot_R]], last_R])
        state = decoder.reorder(step.state, parent_S[slot_R])
    return _backtrack([torch.stack(column).cpu().numpy() for column in zip(*record, strict=True)], traces, config)


def _backtrack(record: list[np.ndarray], traces: list[Trace], config: DecodeConfig) -> list[tuple[int, Hypothesis]]:
    """Follow the back-pointers from each finished slot to recover its tokens."""
    row_TS, from_slot_TS, token_TS, score_TS, log_prob_TS = record
    cut_off_T1 = np.arange(1, len(token_TS) + 1)[:, None] == config.max_tokens
    last_F, slot_F = np.nonzero((score_TS > -np.inf) & ((token_TS == END) | cut_off_T1))
    slots_FT, at_F = np.zeros((len(last_F), len(token_TS)), np.int64), slot_F
    for place in reversed(range(len(token_TS))):
        slots_FT[:, place] = at_F
        at_F = np.where(place <= last_F, from_slot_TS[place, at_F], slot_F)
    paths = (values[np.arange(len(token_TS)), slots_FT].tolist() for values in (token_TS, row_TS, log_prob_TS))
    scores = (score_TS[last_F, slot_F] / (last_F + 1) ** config.length_penalty).tolist()
    return [
        (slot, Hypothesis(tokens[:length], score, rows[:length], log_probs[:length], traces[:length]))
        for slot, length, score, tokens, rows, log_probs in zip(
            slot_F.tolist(), (last_F + 1).tolist(), scores, *paths, strict=True
        )
    ]


def search(
    decoder: Decoder, regions: Regions, config: DecodeConfig, constraints: Constraints | None
) -> list[list[Hypothesis]]:
    """Return each image's hypotheses, best first: its beams or, with `config.sample`, one that is drawn."""
    if config.sample:
        return [[hypothesis] for hypothesis in sample(decoder, regions, config, constraints=constraints)]
    return ranked_beams(decoder, regions, config, constraints)


def beam_search(decoder: Decoder, regions: Regions, config: DecodeConfig) -> list[Hypothesis]:
    """Return each image's best hypothesis."""
    return [beams[0] for beams in ranked_beams(decoder, regions, config)]


@torch.no_grad()
def ranked_beams(
    decoder: Decoder, regions: Regions, config: DecodeConfig, constraints: Constraints | None = None
) -> list[list[Hypothesis]]:
    """Return each image's hypotheses, best first. Each finished hypothesis narrows its image's beam by one."""
    images, beam, device = len(regions), config.beam, regions.mask_BM.device
    first_slot_B = torch.arange(images, device=device) * beam
    rank_K = torch.arange(beam, device=device)
    open_beams_B = torch.full_like(first_slot_B, beam)

    def choose(slot_R: Tensor, score_R: Tensor, scores_RV: Tensor, history_RT: Tensor) -> NextTokens:
        if constraints and constraints.required:
            best_RK, tokens_RK, progress_RK = constraints.candidates(scores_RV, history_RT, min(beam, len(scores_RV.T)))
        else:
            best_RK, tokens_RK = scores_RV.topk(min(beam, scores_RV.shape[1]))
        candidates_SK = best_RK.new_full((images * beam, width := best_RK.shape[1]), -torch.inf)
        candidates_SK[slot_R] = score_R[:, None] + best_RK
        row_S = slot_R.new_zeros(images * beam).index_copy_(0, slot_R, torch.arange(len(slot_R), device=device))
        if constraints and constraints.required:
            progress_SK = progress_RK.new_zeros(candidates_SK.shape).index_copy_(0, slot_R, progress_RK)
            choice_BK = constraints.allocate(candidates_SK.view(images, -1), progress_SK.view(images, -1), beam)
            score_BK = candidates_SK.view(images, -1).gather(1, choice_BK)
        else:
            score_BK, choice_BK = candidates_SK.view(images, -1).topk(beam)
        score_BK = score_BK.masked_fill(rank_K >= open_beams_B[:, None], -torch.inf)
        parent_BK = row_S[first_slot_B[:, None] + choice_BK // width]
        token_BK = tokens_RK[parent_BK, choice_BK % width]
        open_beams_B.sub_(((token_BK == END) & (score_BK > -torch.inf)).sum(1))
        return NextTokens(parent_BK.flatten(), token_BK.flatten(), score_BK.flatten())

    finished: list[list[Hypothesis]] = [[] for _ in range(images)]
    for slot, hypothesis in decode_rows(decoder, decoder.start(regions), first_slot_B, config, choose, constraints):
        finished[slot // beam].append(hypothesis)
    # A caption that ended beats one that was cut off, whose loop may be very probable.
    whole = [
        [hypothesis for hypothesis in hypotheses if hypothesis.tokens[-1] == END] or hypotheses
        for hypotheses in finished
    ]
    if constraints and constraints.required:
        # Every score is divided by the shortest length. With its own length, a caption could ramble on to dilute the
        # cost of an unlikely required word.
        for of_image in whole:
            shortest = min((len(hypothesis.tokens) for hypothesis in of_image), default=1)
            for ended in of_image:
                ended.score *= (len(ended.tokens) / shortest) ** config.length_penalty
    return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in whole]


@torch.no_grad()
def sample(
    decoder: Decoder,
    regions: Regions,
    config: DecodeConfig,
    per_image: int = 1,
    greedy_first: bool = False,
    constraints: Constraints | None = None,
) -> list[Hypothesis]:
    """Draw `per_image` captions for each image in turn. With `greedy_first`, the first of them is greedy."""
    device = regions.mask_BM.device
    slot_S = torch.arange(len(regions) * per_image, device=device)
    generator = None if config.seed is None else torch.Generator(device).manual_seed(config.seed)

    def choose(slot_R: Tensor, score_R: Tensor, scores_RV: Tensor, history_RT: Tensor) -> NextTokens:
        # By inverse CDF: one random number for a row, where torch.multinomial draws one for each word.
        cumulative_RV = (scores_RV / config.temperature).softmax(1).cumsum(1)
        draws_R1 = (1 - torch.rand(len(slot_R), 1, generator=generator, device=device)) * cumulative_RV[:, -1:]
        token_R = torch.searchsorted(cumulative_RV, draws_R1)[:, 0]
        if greedy_first:
            token_R = scores_RV.argmax(1).where(slot_R % per_image == 0, token_R)
        row_R = torch.arange(len(slot_R), device=device)
        chosen = row_R, token_R, score_R + scores_RV[row_R, token_R]
        return NextTokens(
            *(
                values.new_full(slot_S.shape, empty).index_copy_(0, slot_R, values)
                for values, empty in zip(chosen, (0, END, -torch.inf), strict=True)
            )
        )

    state = decoder.reorder(decoder.start(regions), slot_S // per_image)
    finished = decode_rows(decoder, state, slot_S, config, choose, constraints)
    return [hypothesis for _, hypothesis in sorted(finished, key=lambda pair: pair[0])]
