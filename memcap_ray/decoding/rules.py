"""Constraints and penalties on the next token (logits processors), which search and SCST share.

Shapes: R rows, T tokens, V vocabulary.
"""

import torch
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.text.lexicon import BREAK, END, START, UNKNOWN


def apply_rules(log_probs_RV: Tensor, history_RT: Tensor, config: DecodeConfig) -> Tensor:
    """Return unnormalised scores for the next token. `history_RT` is each row's tokens so far, padded on the left.

    START, UNKNOWN and empty sentences are banned, the last allowed sentence must end the caption, and repeated trigrams
    are penalised.
    """
    history_RT = torch.nn.functional.pad(history_RT, (2, 0), value=START)
    special_RK = log_probs_RV[:, : UNKNOWN + 1]
    end_R, break_R = special_RK[:, END], special_RK[:, BREAK]
    if config.max_sentences:
        last_R = (history_RT == BREAK).sum(1) + 1 >= config.max_sentences
        end_R = torch.where(last_R, torch.logaddexp(end_R, break_R), end_R)
        break_R = break_R.masked_fill(last_R, -torch.inf)
    empty_R = (history_RT[:, -1] == START) | (history_RT[:, -1] == BREAK)
    banned_R = torch.full_like(end_R, -torch.inf)
    special = {START: banned_R, UNKNOWN: banned_R}
    special |= {END: end_R.masked_fill(empty_R, -torch.inf), BREAK: break_R.masked_fill(empty_R, -torch.inf)}
    scores_RV = torch.cat([torch.stack([special[t] for t in sorted(special)], 1), log_probs_RV[:, UNKNOWN + 1 :]], 1)
    if not config.trigram_penalty:
        return scores_RV
    # Melas-Kyriazi et al. 2018. Ending a sentence is never penalised, or a repeat would run on into nonsense.
    repeats_RT = (history_RT[:, :-2] == history_RT[:, -2:-1]) & (history_RT[:, 1:-1] == history_RT[:, -1:])
    repeats_RT &= history_RT[:, 2:] > UNKNOWN
    return scores_RV.scatter_add(1, history_RT[:, 2:], -config.trigram_penalty * repeats_RT.to(scores_RV.dtype))


def histories(tokens_CT: Tensor) -> Tensor:
    """Return the tokens before each real token of padded captions: the `history_RT` of `apply_rules`."""
    length = tokens_CT.shape[1]
    padded = torch.nn.functional.pad(tokens_CT, (length, 0), value=START)
    return padded.unfold(1, length, 1)[:, :length][tokens_CT != START]
