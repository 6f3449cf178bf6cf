"""IMAP as a decoder: a paragraph is one row of tokens, whose BREAK and END carry the stop decision.

Shapes: B images, C captions, R rows, N real tokens, T tokens of a caption, L sentences, V vocabulary, S memories,
M regions, P words of a phrase, E embedding, H hidden width, G = 4 H gates, U topic width,
D slot, region or whole-image width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, logsigmoid

from memcap_ray.core.errors import InputError
from memcap_ray.models.config import ImapConfig
from memcap_ray.models.decoder import Captions, Regions, Step, TrainableDecoder
from memcap_ray.models.imap.words import LstmCell, LstmState, WordLSTMs, WordOutput, WordState, can_branch, time_penalty
from memcap_ray.text.lexicon import BREAK, END, START

ENDING_COPIES = 4
"""A context repeats p(END) and p(BREAK) this often, because FAISS is fastest on widths that divide by 8."""
IMAGE_DROPOUT = 0.3


class ImapState(NamedTuple):
    image_RG: Tensor
    """What the pooled image adds to the sentence LSTM's gates."""
    sentence: LstmState
    topic_RG: Tensor
    """What the current sentence's topic adds to the first word LSTM's gates."""
    stop_R: Tensor
    """The logit that the current sentence is the last."""
    words: WordState


class WholeImage(nn.Module):
    """Projects what sets an image apart from the training images.

    The vectors of one kind of picture, such as X-rays, are nearly parallel. Given them as they are, the model learns
    to ignore the image, and writes one paragraph for all.
    """

    mean_D: Tensor
    deviation_D: Tensor

    def __init__(self, image_width: int, topic_width: int) -> None:
        super().__init__()
        self.register_buffer("mean_D", torch.zeros(image_width))
        self.register_buffer("deviation_D", torch.ones(image_width))
        self.dropout = nn.Dropout(IMAGE_DROPOUT)
        self.projection = nn.Linear(image_width, topic_width, bias=False)

    def standardise_by(self, images_BD: Tensor) -> None:
        deviation_D = images_BD.std(0, correction=0)
        self.mean_D.copy_(images_BD.mean(0))
        # A value that hardly varies in training must not be blown up in a new image.
        self.deviation_D.copy_(deviation_D.clamp(min=max(deviation_D.mean().item() / 2, 1e-3)))

    def forward(self, images_BD: Tensor) -> Tensor:
        return self.projection(self.dropout((images_BD - self.mean_D) / self.deviation_D))


class Imap(TrainableDecoder):
    def __init__(self, config: ImapConfig, vocabulary_size: int, region_width: int, image_width: int = 0) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_width
        self.context_width = width + 2 * ENDING_COPIES
        self.dropout = nn.Dropout(config.dropout)
        self.embedding = nn.Embedding(vocabulary_size, config.embedding_width)
        self.pool = nn.Linear(region_width, config.topic_width)
        self.visual_slot = nn.Linear(region_width, config.slot_width)
        self.language_slot = nn.Linear(config.embedding_width, config.slot_width) if config.language else None
        self.sentence = LstmCell(0, width)
        self.sentence_from_image = nn.Linear(config.topic_width, 4 * width)
        self.topic = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, config.topic_width))
        self.stop = nn.Linear(width, 1)
        self.words = WordLSTMs(config)
        # END's row stands for the end of any sentence. BREAK's is unused, and keeps the rows in step with the tokens.
        self.output = nn.Linear(width, vocabulary_size)
        # Larger than torch's defaults, so that what a region holds reaches the words, and is learnt, from the start.
        nn.init.normal_(self.visual_slot.weight, std=region_width**-0.5)
        nn.init.normal_(self.output.weight, std=2 * width**-0.5)
        self.whole_image = WholeImage(image_width, config.topic_width) if config.whole_image else None

    def start(self, regions: Regions) -> ImapState:
        image_BG, words = self._encode(regions)
        sentence = self.sentence(image_BG, words.first)  # any zero state will do
        return ImapState(image_BG, sentence, *self._topic_and_stop(sentence.h_RH), words)

    def step(self, state: ImapState, tokens_R: Tensor) -> Step:
        starts_R1 = (tokens_R == BREAK)[:, None]
        if not can_branch(tokens_R) or starts_R1.any():
            sentence = self.sentence(state.image_RG, state.sentence).where(starts_R1, state.sentence)
            state = ImapState(
                state.image_RG, sentence, *self._topic_and_stop(sentence.h_RH), state.words.new_sentence(starts_R1)
            )
        constants = self.words.constants(self.dropout(self.embedding(tokens_R)), state.topic_RG)
        word = self.words(state.words, *constants)
        h_RH = word.state.second.h_RH
        log_probs_RV = _fold_stop(self._word_log_probs(h_RH), state.stop_R)
        return Step(log_probs_RV, _context(h_RH, log_probs_RV), word.attention_RM(), state._replace(words=word.state))

    def reorder(self, state: ImapState, rows_R: Tensor) -> ImapState:
        image_RG, sentence, topic_RG, stop_R, words = state
        return ImapState(image_RG[rows_R], sentence.rows(rows_R), topic_RG[rows_R], stop_R[rows_R], words.rows(rows_R))

    def contexts(self, regions: Regions, captions: Captions) -> Tensor:
        h_NH, stop_N, _ = self._teacher_force(regions, captions)
        return _context(h_NH, _fold_stop(self._word_log_probs(h_NH), stop_N))

    def log_probs(self, regions: Regions, captions: Captions) -> Tensor:
        h_NH, stop_N, _ = self._teacher_force(regions, captions)
        return _fold_stop(self._word_log_probs(h_NH), stop_N)

    def loss(
        self, regions: Regions, captions: Captions, label_smoothing: float = 0.0, weights_N: Tensor | None = None
    ) -> Tensor:
        """Eq. 17, with the time penalty added. Label smoothing and the tokens' weights apply to the words alone."""
        h_NH, stop_N, words = self._teacher_force(regions, captions)
        log_probs_NV, targets_N = self._word_log_probs(h_NH), captions.targets_N
        losses_N = -log_probs_NV.gather(1, targets_N.where(targets_N != BREAK, END)[:, None])[:, 0]
        if label_smoothing:
            total_N = log_probs_NV[:, :BREAK].sum(1) + log_probs_NV[:, BREAK + 1 :].sum(1)
            losses_N = (1 - label_smoothing) * losses_N - label_smoothing * total_N / (log_probs_NV.shape[1] - 1)
        word_loss = (losses_N if weights_N is None else weights_N * losses_N).sum()
        sentence_loss = -logsigmoid(stop_N[targets_N == END]).sum() - logsigmoid(-stop_N[targets_N == BREAK]).sum()
        time = time_penalty(words)
        config = self.config
        return config.word_weight * word_loss + config.sentence_weight * sentence_loss + config.time_weight * time

    def _encode(self, regions: Regions) -> tuple[Tensor, WordState]:
        """Return the pooled image's projection onto the sentence LSTM's gates, and the word LSTMs' first state."""
        dtype = self.pool.weight.dtype  # what accumulates from step to step keeps this type under autocast
        # Standardised, so that one initialisation and one learning rate suit every encoder.
        vectors_BMD = layer_norm(regions.vectors_BMD.to(dtype), regions.vectors_BMD.shape[2:])
        pooled_BU = self.pool(vectors_BMD).masked_fill(~regions.mask_BM[..., None], -torch.inf).amax(1)  # Eq. 1
        if self.whole_image:
            pooled_BU = pooled_BU + self.whole_image(regions.image_BG.to(dtype))
        values = [self.visual_slot(vectors_BMD)]
        if self.language_slot:
            values.append(self.language_slot(self._pool_phrases(regions.phrases_BMP)))
        values_SBMD = self.dropout(torch.stack(values).to(dtype))
        return self.sentence_from_image(self.dropout(pooled_BU)), self.words.start(values_SBMD, regions.mask_BM)

    def _pool_phrases(self, phrases_BMP: Tensor | None) -> Tensor:
        """Eq. 9. A phrase with no words pools to zero."""
        if phrases_BMP is None:
            raise InputError(
                "IMAP attends to region phrases, and these features have none: use an encoder that gives them, "
                "such as encoder.kind=detector, or train with model.imap.language=false"
            )
        padding_BMP1 = (phrases_BMP == START)[..., None]
        pooled_BME = self.embedding(phrases_BMP).masked_fill(padding_BMP1, -torch.inf).amax(2)
        return pooled_BME.masked_fill(padding_BMP1.all(2), 0)

    def _topic_and_stop(self, sentence_RH: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sentence's topic, projected onto the first word LSTM's gates, and the logit that it is the last."""
        stop_R = self.stop(sentence_RH).squeeze(-1).to(sentence_RH.dtype)
        return self.words.first_from_topic(self.topic(sentence_RH)), stop_R

    def _word_log_probs(self, h_RH: Tensor) -> Tensor:
        """Eq. 10, with the end of a sentence in END's column."""
        logits_RV = self.output(self.dropout(h_RH)).to(h_RH.dtype)
        logits_RV[:, BREAK] = -torch.inf
        return logits_RV.log_softmax(1)

    def _teacher_force(self, regions: Regions, captions: Captions) -> tuple[Tensor, Tensor, list[WordOutput]]:
        """Return each real token's Eq. 7 state and stop logit, ordered as `targets_N`, and each position's output."""
        image_BG, state = self._encode(regions)
        # Longest caption first, so that the rows still running at any position are the first few.
        order_C = captions.mask_CT.sum(1).argsort(descending=True, stable=True)
        mask_TC, inputs_TC = captions.mask_CT[order_C].T, captions.inputs_CT[order_C].T
        image_C = captions.image_C[order_C]
        position_N, row_N = mask_TC.nonzero(as_tuple=True)
        starts_TC = (inputs_TC == BREAK) & mask_TC
        sentence_N = starts_TC.cumsum(0)[mask_TC]

        # The sentence LSTM reads no words, so all its steps come first and an image's captions share them.
        sentences = [self.sentence(image_BG, state.first)]
        for _ in range(int(sentence_N.max())):
            sentences.append(self.sentence(image_BG, sentences[-1]))
        topic_XG, stop_X = self._topic_and_stop(torch.cat([sentence.h_RH for sentence in sentences]))  # X = L B
        topic_row_N = sentence_N * len(regions) + image_C[row_N]
        embedding_NE = self.dropout(self.embedding(inputs_TC[mask_TC]))
        first_NG, query_NG = self.words.constants(embedding_NE, topic_XG.index_select(0, topic_row_N))

        counts = [count for count in mask_TC.sum(1).tolist() if count]
        any_starts = starts_TC.any(1).tolist()
        state, words = state.rows(image_C), []
        for position, constants in enumerate(zip(first_NG.split(counts), query_NG.split(counts), strict=True)):
            if counts[position] < len(state.first.h_RH):
                state = state.rows(slice(counts[position]))
            if any_starts[position]:
                state = state.new_sentence(starts_TC[position, : counts[position], None])
            words.append(self.words(state, *constants))
            state = words[-1].state

        restore_N = (order_C[row_N] * len(mask_TC) + position_N).argsort()
        h_NH = torch.cat([word.state.second.h_RH for word in words]).index_select(0, restore_N)
        return h_NH, stop_X[topic_row_N[restore_N]], words


def _fold_stop(log_probs_RV: Tensor, stop_R: Tensor) -> Tensor:
    """Split the end of a sentence into two tokens: p(END) = p(eos) p(stop), and p(BREAK) = p(eos) p(continue)."""
    folded_RV = log_probs_RV.clone()
    folded_RV[:, END] = log_probs_RV[:, END] + logsigmoid(stop_R)
    folded_RV[:, BREAK] = log_probs_RV[:, END] + logsigmoid(-stop_R)
    return folded_RV


def _context(h_RH: Tensor, log_probs_RV: Tensor) -> Tensor:
    """Return the word index's key: the vector that enters Eq. 10, then p(END) and p(BREAK) times its length.

    The decision to stop does not go through Eq. 10, so the vector alone cannot tell END from BREAK. With the two
    probabilities added, a sure END is as far from a sure BREAK as two orthogonal states are. Within a sentence both are
    near zero, and change nothing.
    """
    endings_R2 = log_probs_RV[:, END : BREAK + 1].exp() * h_RH.norm(dim=1, keepdim=True)
    return torch.cat([h_RH, endings_R2.repeat(1, ENDING_COPIES) / ENDING_COPIES**0.5], 1)
