"""The word LSTMs, and the adaptive number of attention steps that they take for each word (Eq. 2 to 8, and 11).

Shapes: R rows, N rows of all words, K attention steps, S memories, M regions, H hidden width, G = 4 H gates,
E embedding, U topic.
"""

import math
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from memcap_ray.models.config import ImapConfig
from memcap_ray.models.imap.attention import ATTENTIONS, Slots


class LstmState(NamedTuple):
    """An LSTM's hidden state and cell state."""

    h_RH: Tensor
    c_RH: Tensor

    def where(self, chosen_R1: Tensor, other: "LstmState") -> "LstmState":
        """This state in the chosen rows, and the other in the rest."""
        return LstmState(self.h_RH.where(chosen_R1, other.h_RH), self.c_RH.where(chosen_R1, other.c_RH))

    def rows(self, rows: Tensor | slice) -> "LstmState":
        return LstmState(self.h_RH[rows], self.c_RH[rows])


class LstmCell(nn.Module):
    """An LSTM cell whose caller projects the constant part of the input, once and outside the loop.

    The gates are ordered input, forget, output, candidate, so that one sigmoid serves the first three.
    """

    def __init__(self, varying_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.empty(varying_width + width, 4 * width))
        nn.init.normal_(self.weight, std=len(self.weight) ** -0.5)

    def forward(self, constant_RG: Tensor, state: LstmState, *varying: Tensor) -> LstmState:
        """`constant_RG` is the bias plus the projection of every input that is not in `varying`, or a bias alone."""
        gates_RG = torch.addmm(constant_RG, torch.cat([*varying, state.h_RH], 1), self.weight)
        sigmoid_gates, candidate_RH = gates_RG.split_with_sizes([3 * self.width, self.width], 1)
        input_RH, forget_RH, output_RH = sigmoid_gates.sigmoid().chunk(3, 1)
        # tanh is vectorised only over contiguous memory, and the copy costs less than it saves.
        c_RH = (forget_RH * state.c_RH).addcmul_(input_RH, candidate_RH.contiguous().tanh())
        return LstmState(output_RH * c_RH.tanh(), c_RH)


class WordState(NamedTuple):
    first: LstmState
    second: LstmState
    query: LstmState
    """Stays zero in the variants that have no query LSTM."""
    slots: Slots

    def rows(self, rows: Tensor | slice) -> "WordState":
        return WordState(self.first.rows(rows), self.second.rows(rows), self.query.rows(rows), self.slots.rows(rows))

    def new_sentence(self, chosen_R1: Tensor) -> "WordState":
        """Reset the chosen rows' LSTMs. Their keys carry on, which is how a paragraph avoids repeating itself."""
        kept_R1 = (~chosen_R1).to(self.first.c_RH.dtype)
        first, second, query = (LstmState(*(part * kept_R1 for part in lstm)) for lstm in self[:3])
        return WordState(first, second, query, self.slots)


class WordOutput(NamedTuple):
    """The result of one word's attention steps."""

    state: WordState
    """`state.second.h_RH` is Eq. 7's average, from which the word is predicted."""
    halts_R1: list[Tensor]
    """Each step's logits of Eq. 5. They are infinite once a row has halted, so Eq. 17 adds no penalty for it."""
    beta_KR1: Tensor
    alphas_SRM1: list[Tensor]

    def attention_RM(self) -> Tensor:
        visual_KRM = torch.stack(self.alphas_SRM1)[:, 0, :, :, 0]
        return (self.beta_KR1 * visual_KRM).sum(0)


def time_penalty(words: list[WordOutput]) -> Tensor:
    """Eq. 17's n (1 - a), summed over the attention steps, the rows and the words."""
    by_step = zip_longest(*(word.halts_R1 for word in words))
    steps = (torch.cat([halt_R1 for halt_R1 in halts if halt_R1 is not None]) for halts in by_step)
    return torch.stack([n * (-halts_N1).sigmoid().sum() for n, halts_N1 in enumerate(steps, 1)]).sum()


class WordLSTMs(nn.Module):
    def __init__(self, config: ImapConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_width
        self.attention = ATTENTIONS[config.attention](config)
        self.first = LstmCell(width, width)
        self.first_from_topic = nn.Linear(config.topic_width, 4 * width, bias=False)
        self.second = LstmCell(self.attention.memories * config.slot_width + width, width)
        self.second_bias_G = nn.Parameter(torch.zeros(4 * width))
        # The query LSTM is part of the key-value module; without that, the first LSTM asks, as in Top-Down attention.
        self.query = LstmCell(width, width) if config.attention == "key_value" else None
        self.from_word = nn.Linear(config.embedding_width, (8 if self.query else 4) * width)
        self.confidence = nn.Sequential(
            nn.Linear(width, config.attention_width), nn.ReLU(), nn.Linear(config.attention_width, 1)
        )

    def start(self, values_SRMD: Tensor, mask_RM: Tensor) -> WordState:
        zeros_RH = values_SRMD.new_zeros(len(mask_RM), self.config.hidden_width)
        blank = LstmState(zeros_RH, zeros_RH)
        return WordState(blank, blank, blank, self.attention.start(values_SRMD, mask_RM))

    def constants(self, embedding_RE: Tensor, topic_RG: Tensor) -> tuple[Tensor, Tensor]:
        """Project the previous word and the topic onto the gates of the first LSTM and of the query LSTM."""
        gates = topic_RG.shape[1]
        first_RG, query_RG = self.from_word(embedding_RE).split([gates, self.from_word.out_features - gates], 1)
        return first_RG + topic_RG, query_RG

    def forward(self, state: WordState, first_RG: Tensor, query_RG: Tensor) -> WordOutput:
        """Run all the attention steps of one word, given its `constants`."""
        first, second, query, slots = state
        seconds, halts, log_betas, alphas = [], [], [], []
        live_R1: Tensor | None = None  # None until a row halts, so that the usual case needs no masking
        log_rest_R1: Tensor | None = None  # the logarithm of Eq. 6's product

        for steps in range(1, self.config.max_attention_steps + 1):
            first = _unless_halted(self.first(first_RG, first, second.h_RH), first, live_R1)  # Eq. 2 and 3
            if self.query:
                query = _unless_halted(self.query(query_RG, query, first.h_RH), query, live_R1)  # Eq. 11
            read = self.attention.read(slots, (query if self.query else first).h_RH)
            # Eq. 4. A halted row runs on here, but with a beta of zero.
            second = self.second(self.second_bias_G, second, *read.context_SRD.unbind(), first.h_RH)
            slots = self.attention.write(slots, read, second.h_RH, live_R1)

            halt_R1 = self.confidence(second.h_RH).to(second.c_RH.dtype)  # Eq. 5
            log_beta_R1 = logsigmoid(halt_R1) if log_rest_R1 is None else logsigmoid(halt_R1) + log_rest_R1  # Eq. 8
            log_rest_R1 = log_beta_R1 - halt_R1  # since log (1 - a) = log a - logit
            if live_R1 is not None:
                halt_R1 = halt_R1.where(live_R1, torch.inf)
                log_beta_R1 = log_beta_R1.where(live_R1, -torch.inf)
            seconds.append(second)
            halts.append(halt_R1)
            log_betas.append(log_beta_R1)
            alphas.append(read.alpha_SRM1)

            if steps < self.config.max_attention_steps:
                going_R1 = log_rest_R1 >= math.log(self.config.epsilon)  # Eq. 6
                going = int(going_R1.sum()) if can_branch(going_R1) else None
                if going == 0:
                    break
                live_R1 = None if going == len(going_R1) else going_R1

        beta_KR1 = torch.stack(log_betas).softmax(0)  # normalised: Eq. 8 alone does not sum to 1
        second = LstmState(*((beta_KR1 * torch.stack(parts)).sum(0) for parts in zip(*seconds, strict=True)))  # Eq. 7
        return WordOutput(WordState(first, second, query, slots), halts, beta_KR1, alphas)


def can_branch(tensor: Tensor) -> bool:
    """Return whether work may be skipped by looking at a tensor's values.

    On a GPU that would force a synchronisation, so there all the work is done and then masked.
    """
    return not tensor.is_cuda


def _unless_halted(new: LstmState, old: LstmState, live_R1: Tensor | None) -> LstmState:
    return new if live_R1 is None else new.where(live_R1, old)
