"""Batched beam search and sampling over any decoder.

Shapes: B images, K beams, S slots, R rows being decoded, V vocabulary (which a memory can widen between steps).
"""

import torch
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.rows import Choice, Hypothesis, Trace, decode_rows
from memcap_ray.models.batch import Regions
from memcap_ray.models.decoder import Decoder
from memcap_ray.text.lexicon import END, START


def beam_search(decoder: Decoder, regions: Regions, config: DecodeConfig) -> list[Hypothesis]:
    """Return each image's best hypothesis."""
    return [beams[0] for beams in ranked_beams(decoder, regions, config)]


@torch.no_grad()
def ranked_beams(decoder: Decoder, regions: Regions, config: DecodeConfig) -> list[list[Hypothesis]]:
    """Return each image's hypotheses, best first. Each finished hypothesis narrows its image's beam by one."""
    images, beam, device = len(regions), config.beam, regions.mask_BM.device
    first_slot_B, rank_K = torch.arange(images, device=device) * beam, torch.arange(beam, device=device)
    open_beams_B = torch.full_like(first_slot_B, beam)

    def choose(slot_R: Tensor, score_R: Tensor, scores_RV: Tensor) -> Choice:
        best_RK, tokens_RK = scores_RV.topk(width := min(beam, scores_RV.shape[1]))
        candidates_SK = best_RK.new_full((images * beam, width), -torch.inf)
        candidates_SK[slot_R] = score_R[:, None] + best_RK
        row_S = slot_R.new_zeros(images * beam).index_copy_(0, slot_R, torch.arange(len(slot_R), device=device))
        score_BK, choice_BK = candidates_SK.view(images, -1).topk(beam)
        score_BK = score_BK.masked_fill(rank_K >= open_beams_B[:, None], -torch.inf)
        parent_BK = row_S[first_slot_B[:, None] + choice_BK // width]
        token_BK = tokens_RK[parent_BK, choice_BK % width]
        open_beams_B.sub_(((token_BK == END) & (score_BK > -torch.inf)).sum(1))
        return Choice(parent_BK.flatten(), token_BK.flatten(), score_BK.flatten())

    finished: list[list[Hypothesis]] = [[] for _ in range(images)]
    for slot, hypothesis in decode_rows(decoder, decoder.start(regions), first_slot_B, config, choose):
        finished[slot // beam].append(hypothesis)
    # A caption that ended beats one that was cut off, whose loop may be very probable.
    whole = ([one for one in found if one.tokens[-1] == END] or found for found in finished)
    return [sorted(found, key=lambda one: -one.score) for found in whole]


@torch.no_grad()
def sample(
    decoder: Decoder, regions: Regions, config: DecodeConfig, per_image: int = 1, greedy_first: bool = False
) -> list[Hypothesis]:
    """Draw `per_image` captions for each image in turn. With `greedy_first`, the first of them is greedy."""
    device = regions.mask_BM.device
    slot_S = torch.arange(len(regions) * per_image, device=device)
    generator = None if config.seed is None else torch.Generator(device).manual_seed(config.seed)

    def choose(slot_R: Tensor, score_R: Tensor, scores_RV: Tensor) -> Choice:
        # By inverse CDF: one random number for a row, where torch.multinomial draws one for each word.
        cumulative_RV = (scores_RV / config.temperature).softmax(1).cumsum(1)
        draws_R1 = (1 - torch.rand(len(slot_R), 1, generator=generator, device=device)) * cumulative_RV[:, -1:]
        token_R = torch.searchsorted(cumulative_RV, draws_R1)[:, 0]
        if greedy_first:
            token_R = scores_RV.argmax(1).where(slot_R % per_image == 0, token_R)
        row_R = torch.arange(len(slot_R), device=device)
        chosen = row_R, token_R, score_R + scores_RV[row_R, token_R]
        return Choice(
            *(
                values.new_full(slot_S.shape, empty).index_copy_(0, slot_R, values)
                for values, empty in zip(chosen, (0, END, -torch.inf), strict=True)
            )
        )

    state = decoder.reorder(decoder.start(regions), slot_S // per_image)
    return [one for _, one in sorted(decode_rows(decoder, state, slot_S, config, choose), key=lambda pair: pair[0])]


@torch.no_grad()
def follow(decoder: Decoder, regions: Regions, tokens: list[int]) -> Hypothesis:
    """Force-decode one image's given tokens, and return them as a hypothesis with its traces."""
    state, traces, log_probs = decoder.start(regions), [], []
    for last, token in zip([START, *tokens], tokens, strict=False):
        step = decoder.step(state, torch.tensor([last], device=regions.mask_BM.device))
        state = step.state
        traces.append(Trace(step.attention_RM, step.recall))
        log_probs.append(step.log_probs_RV[0, token].item())
    return Hypothesis(tokens, sum(log_probs), [0] * len(tokens), log_probs, traces)
