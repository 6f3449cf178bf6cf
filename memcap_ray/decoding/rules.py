"""What may be said next, given what has been said. Search and SCST share these rules.

Shapes: R rows, T tokens, V vocabulary.
"""

import torch
from torch import Tensor

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.text.lexicon import BREAK, END, START, UNKNOWN


def apply_rules(log_probs_RV: Tensor, said_RT: Tensor, config: DecodeConfig) -> Tensor:
    """Scores for the next token, no longer normalised. `said_RT` is each row's tokens so far, padded on the left."""
    said_RT = torch.nn.functional.pad(said_RT, (2, 0), value=START)
    marks_RK = log_probs_RV[:, : UNKNOWN + 1]
    end_R, break_R = marks_RK[:, END], marks_RK[:, BREAK]
    if config.max_sentences:
        last_R = (said_RT == BREAK).sum(1) + 1 >= config.max_sentences
        end_R = torch.where(last_R, torch.logaddexp(end_R, break_R), end_R)
        break_R = break_R.masked_fill(last_R, -torch.inf)
    empty_R = (said_RT[:, -1] == START) | (said_RT[:, -1] == BREAK)
    never_R = torch.full_like(end_R, -torch.inf)
    marks = {START: never_R, UNKNOWN: never_R}
    marks |= {END: end_R.masked_fill(empty_R, -torch.inf), BREAK: break_R.masked_fill(empty_R, -torch.inf)}
    scores_RV = torch.cat([torch.stack([marks[t] for t in sorted(marks)], 1), log_probs_RV[:, UNKNOWN + 1 :]], 1)
    if not config.trigram_penalty:
        return scores_RV
    # Melas-Kyriazi et al. 2018. Ending a sentence is never penalised, or a repeat would run on into nonsense.
    repeats_RT = (said_RT[:, :-2] == said_RT[:, -2:-1]) & (said_RT[:, 1:-1] == said_RT[:, -1:])
    repeats_RT &= said_RT[:, 2:] > UNKNOWN
    return scores_RV.scatter_add(1, said_RT[:, 2:], -config.trigram_penalty * repeats_RT.to(scores_RV.dtype))


def histories(tokens_CT: Tensor) -> Tensor:
    """For each real token of padded captions, in order, what was said before it: the `said_RT` of `apply_rules`."""
    length = tokens_CT.shape[1]
    padded = torch.nn.functional.pad(tokens_CT, (length, 0), value=START)
    return padded.unfold(1, length, 1)[:, :length][tokens_CT != START]
