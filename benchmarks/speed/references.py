"""The two models as research code writes them: word by word on padded batches, one equation at a time.

They borrow our models' weights, and `steps` checks that they give our losses.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from memcap_ray.models.decoder import Captions, Regions
from memcap_ray.models.imap.model import Imap
from memcap_ray.models.imap.words import LstmCell
from memcap_ray.models.lstm import AttentionLstm
from memcap_ray.text.lexicon import BREAK, END, START

Pair = tuple[Tensor, Tensor]


def lstm_loss(model: AttentionLstm, regions: Regions, captions: Captions) -> Tensor:
    """Each caption is a row with its own copy of the image. Regions and their keys are projected once, as is usual."""
    values, mask = model.regions(regions.vectors_BMD[captions.image_C]), regions.mask_BM[captions.image_C]
    mean = (values * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) + model.whole(
        regions.image_BG[captions.image_C]
    )
    keys, state = model.key(values), (torch.zeros_like(mean), torch.zeros_like(mean))
    weights = torch.cat([model.word_gates.weight, model.image_gates.weight], 1), model.hidden_gates.weight
    biases, outputs = (model.word_gates.bias, torch.zeros_like(model.word_gates.bias)), []
    for words in captions.inputs_CT.T:
        inputs = torch.cat([model.dropout(model.embedding(words)), mean], 1)
        state = torch.lstm_cell(inputs, state, *weights, *biases)
        scores = model.score((keys + model.query(state[0])[:, None]).tanh())[..., 0]
        attended = (scores.masked_fill(~mask, -torch.inf).softmax(1)[:, None] @ values)[:, 0]
        outputs.append(model.output(model.dropout(torch.cat([state[0], attended], 1))))
    logits = torch.stack(outputs, 1).flatten(0, 1)
    return F.cross_entropy(logits, captions.tokens_CT.flatten(), ignore_index=START, reduction="sum")


class _Lstm:
    def __init__(self, cell: LstmCell, other_weights: list[Tensor], bias: Tensor) -> None:
        order = torch.arange(4 * cell.width, device=bias.device).view(4, -1)[[0, 1, 3, 2]].flatten()
        inputs = torch.cat([cell.weight[: -cell.width].T, *other_weights], 1)
        self.weights = inputs[order], cell.weight[-cell.width :].T[order], bias[order], torch.zeros_like(bias)

    def __call__(self, inputs: list[Tensor], state: Pair, live: Tensor) -> Pair:
        new = torch.lstm_cell(torch.cat(inputs, 1), state, *self.weights)
        return new[0].where(live, state[0]), new[1].where(live, state[1])


class _Memory:
    def __init__(self, model: Imap, index: int, slots: Tensor, mask: Tensor) -> None:
        names = "query_SHA", "key_SDA", "bias_S1A", "score_S1A", "gates_SHG", "gates_bias_S1G"
        self.weights = [getattr(model.words.attention, name)[index] for name in names]
        self.keys, self.values, self.mask = slots, slots, mask

    def address(self, query: Tensor) -> Tensor:  # Eq. 12 and 15
        from_query, from_key, bias, score, *_ = self.weights
        scores = ((query @ from_query)[:, None] + self.keys @ from_key + bias).tanh() @ score[0]
        return scores.masked_fill(~self.mask, -torch.inf).softmax(1)

    def read(self, alpha: Tensor) -> Tensor:  # Eq. 13
        return (alpha[..., None] * self.values).sum(1)

    def update(self, state: Tensor, live: Tensor) -> None:
        omega = (self.address(state) * live)[..., None]
        erase, add = (state @ self.weights[4] + self.weights[5]).sigmoid()[:, None].chunk(2, 2)
        self.keys = self.keys * (1 - omega * erase)  # Eq. 14
        self.keys = self.keys + omega * add  # Eq. 16


def imap_loss(model: Imap, regions: Regions, captions: Captions) -> Tensor:
    """Paragraphs are padded as whole rows of tokens, which wastes less than padding each sentence would."""
    config, words, rows = model.config, model.words, captions.image_C
    word_weights, word_bias = (part.split(4 * config.hidden_width) for part in words.from_word.parameters())
    sentence_lstm = _Lstm(model.sentence, [model.sentence_from_image.weight], model.sentence_from_image.bias)
    first_lstm = _Lstm(words.first, [words.first_from_topic.weight, word_weights[0]], word_bias[0])
    query_lstm = _Lstm(words.query, [word_weights[1]], word_bias[1])
    second_lstm = _Lstm(words.second, [], words.second_bias_G)

    vectors, mask = F.layer_norm(regions.vectors_BMD[rows], regions.vectors_BMD.shape[2:]), regions.mask_BM[rows]
    pooled = model.dropout(model.pool(vectors).masked_fill(~mask[..., None], -torch.inf).amax(1))  # Eq. 1
    phrases = regions.phrases_BMP[rows]
    language = model.embedding(phrases).masked_fill((phrases == START)[..., None], -torch.inf).amax(2)  # Eq. 9
    slots = model.visual_slot(vectors), model.language_slot(language.nan_to_num(neginf=0))
    visual, language = (
        _Memory(model, index, model.dropout(stream).float(), mask) for index, stream in enumerate(slots)
    )
    sentence = first = second = query = (vectors.new_zeros(len(rows), config.hidden_width),) * 2

    loss = 0
    for previous, target, real in zip(captions.inputs_CT.T, captions.tokens_CT.T, captions.mask_CT.T, strict=True):
        fresh = (((previous == START) | (previous == BREAK)) & real)[:, None]
        if fresh.any():
            sentence = sentence_lstm([pooled], sentence, fresh)
            topic, stop = model.topic(sentence[0]), model.stop(sentence[0])[:, 0]
            first, second, query = (tuple(part * ~fresh for part in state) for state in (first, second, query))
        word, live, rest, betas, seconds = model.dropout(model.embedding(previous)), real[:, None], 1.0, [], []
        for steps in range(1, config.max_attention_steps + 1):
            first = first_lstm([second[0], topic, word], first, live)  # Eq. 2 and 3
            query = query_lstm([first[0], word], query, live)  # Eq. 11
            alpha = visual.address(query[0])
            product = alpha * language.address(query[0])
            contexts = [visual.read(alpha), language.read(product / product.sum(1, keepdim=True))]
            second = second_lstm([*contexts, first[0]], second, live)  # Eq. 4
            visual.update(second[0], live)
            language.update(second[0], live)
            confidence = words.confidence(second[0]).float().sigmoid()  # Eq. 5
            betas.append(confidence * rest * live)  # Eq. 8
            seconds.append(second)
            loss = loss + config.time_weight * (steps * (1 - confidence) * live).sum()
            rest = rest * (1 - confidence)
            live = live & (rest >= config.epsilon)  # Eq. 6
            if not live.any():
                break
        beta = F.normalize(torch.stack(betas), p=1, dim=0)
        second = tuple((beta * torch.stack(parts)).sum(0) for parts in zip(*seconds, strict=True))  # Eq. 7
        logits = model.output(model.dropout(second[0])).float()  # Eq. 10
        logits[:, BREAK] = -torch.inf
        word_loss = F.cross_entropy(logits, target.where(target != BREAK, END), ignore_index=START, reduction="sum")
        stop_loss = -(F.logsigmoid(stop) * (target == END) + F.logsigmoid(-stop) * (target == BREAK)).sum()
        loss = loss + config.word_weight * word_loss + config.sentence_weight * stop_loss  # Eq. 17
    return loss
