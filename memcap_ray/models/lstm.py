"""The sentence captioner: the attention LSTM of Fei's Eq. 1-4.

Shapes: B images, M regions, C captions, T tokens, N real tokens, R rows being decoded, H hidden, A attention width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from memcap_ray.models.config import LstmConfig
from memcap_ray.models.decoder import (
    Captions,
    Regions,
    Step,
    TrainableDecoder,
    apply_word_dropout,
    log_softmax_float,
    projection,
)


@dataclass
class _EncodedImages:
    """The tensors that depend on the images alone, and so are computed once."""

    values_BMH: Tensor
    keys_BMA: Tensor
    mask_BM: Tensor
    gates_B4H: Tensor


@dataclass
class AttentionLstmState:
    image: _EncodedImages
    image_R: Tensor
    hidden_RH: Tensor
    cell_RH: Tensor


class AttentionLstm(TrainableDecoder):
    def __init__(self, config: LstmConfig, vocabulary_size: int, region_width: int, image_width: int) -> None:
        super().__init__()
        hidden = config.hidden
        self.context_width = 2 * hidden
        sizes = hidden, config.feature_dropout, nn.Dropout(config.dropout / 2)
        self.regions = projection(region_width, *sizes)
        self.whole = projection(image_width, *sizes) if config.whole_image else None
        self.embedding = nn.Embedding(vocabulary_size, config.embedding)
        nn.init.normal_(self.embedding.weight, std=0.3)
        # Eq. 1's LSTM as three matrices, so that the image's part is computed once and the words' part at once.
        self.word_gates = nn.Linear(config.embedding, 4 * hidden)
        self.image_gates = nn.Linear(hidden, 4 * hidden, bias=False)
        self.hidden_gates = nn.Linear(hidden, 4 * hidden, bias=False)
        self.query = nn.Linear(hidden, config.attention, bias=False)
        self.key = nn.Linear(hidden, config.attention)
        self.score = nn.Linear(config.attention, 1, bias=False)
        self.output = nn.Linear(self.context_width, vocabulary_size)
        self.dropout = nn.Dropout(config.dropout)
        self.word_dropout = nn.Dropout(config.word_dropout)

    def _encode(self, regions: Regions) -> _EncodedImages:
        values_BMH = self.regions(regions.vectors_BMD) * regions.mask_BM[..., None]
        mean_BH = values_BMH.sum(1) / regions.mask_BM.sum(1, keepdim=True)
        if self.whole is not None:
            mean_BH = mean_BH + self.whole(regions.image_BG)
        return _EncodedImages(values_BMH, self.key(values_BMH), regions.mask_BM, self.image_gates(mean_BH))

    def _input_gates(self, image: _EncodedImages, image_R: Tensor, tokens_R: Tensor) -> Tensor:
        return self.word_gates(self.dropout(self.embedding(tokens_R))) + image.gates_B4H.index_select(0, image_R)

    def _lstm_cell(self, gates_R4H: Tensor, hidden_RH: Tensor, cell_RH: Tensor) -> tuple[Tensor, Tensor]:
        # Eq. 1
        input_gate, forget_gate, cell_gate, output_gate = (gates_R4H + self.hidden_gates(hidden_RH)).chunk(4, 1)
        cell_RH = forget_gate.sigmoid() * cell_RH + input_gate.sigmoid() * cell_gate.tanh()
        return output_gate.sigmoid() * cell_RH.tanh(), cell_RH

    def _attend(self, image: _EncodedImages, image_R: Tensor, hidden_RH: Tensor) -> Tensor:
        # Eq. 2
        scores_RM = self.score((image.keys_BMA.index_select(0, image_R) + self.query(hidden_RH)[:, None]).tanh())
        return scores_RM.squeeze(2).masked_fill(~image.mask_BM[image_R], -torch.inf).softmax(1)

    def _predict(self, context_RH: Tensor) -> Tensor:
        # Eq. 4
        return log_softmax_float(self.output(self.dropout(context_RH)))

    def start(self, regions: Regions) -> AttentionLstmState:
        image = self._encode(regions)
        zeros_BH = torch.zeros_like(image.values_BMH[:, 0])
        return AttentionLstmState(image, torch.arange(len(regions), device=zeros_BH.device), zeros_BH, zeros_BH)

    def step(self, state: AttentionLstmState, tokens_R: Tensor) -> Step:
        image, image_R = state.image, state.image_R
        hidden_RH, cell_RH = self._lstm_cell(
            self._input_gates(image, image_R, tokens_R), state.hidden_RH, state.cell_RH
        )
        attention_RM = self._attend(image, image_R, hidden_RH)
        attended_RH = (attention_RM[:, None] @ image.values_BMH.index_select(0, image_R)).squeeze(1)  # Eq. 3
        context_RH = torch.cat([hidden_RH, attended_RH], 1)
        return Step(
            self._predict(context_RH), context_RH, attention_RM, AttentionLstmState(image, image_R, hidden_RH, cell_RH)
        )

    def reorder(self, state: AttentionLstmState, rows_R: Tensor) -> AttentionLstmState:
        return AttentionLstmState(state.image, state.image_R[rows_R], state.hidden_RH[rows_R], state.cell_RH[rows_R])

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        image, mask_CT = self._encode(regions), captions.mask_CT
        image_N = captions.image_C[:, None].expand_as(mask_CT)[mask_CT]
        inputs_N = apply_word_dropout(captions.inputs_CT[mask_CT], self.word_dropout)

        # Attention does not feed the LSTM, so only Eq. 1 needs a loop, over the captions that are still going.
        index_CT = mask_CT.flatten().cumsum(0).view_as(mask_CT) - 1
        packed = pack_padded_sequence(index_CT, mask_CT.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        gates_N4H = self._input_gates(image, image_N[packed.data], inputs_N[packed.data])
        hidden_RH = cell_RH = gates_N4H.new_zeros(len(mask_CT), self.context_width // 2)
        states = []
        for gates_R4H in gates_N4H.split(packed.batch_sizes.tolist()):
            hidden_RH, cell_RH = self._lstm_cell(gates_R4H, hidden_RH[: len(gates_R4H)], cell_RH[: len(gates_R4H)])
            states.append(hidden_RH)
        hidden_NH = torch.cat(states).index_select(0, packed.data.argsort())

        attention_NM = self._attend(image, image_N, hidden_NH)
        attention_CTM = attention_NM.new_zeros(*mask_CT.shape, attention_NM.shape[1]).index_put(
            (mask_CT,), attention_NM
        )
        attended_CTH = attention_CTM @ image.values_BMH.index_select(0, captions.image_C)  # Eq. 3
        return torch.cat([hidden_NH, attended_CTH.flatten(0, 1).index_select(0, mask_CT.flatten().nonzero()[:, 0])], 1)

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        return self._predict(self.contexts(regions, captions))

    def loss(self, regions: Regions, captions: Captions, label_smoothing: float = 0.0) -> Tensor:
        logits_NV = self.output(self.dropout(self.contexts(regions, captions)))
        return F.cross_entropy(logits_NV, captions.targets_N, reduction="sum", label_smoothing=label_smoothing)
