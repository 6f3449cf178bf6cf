"""IMAP as the paper prints it: one caption, one region and one equation at a time, with nothing hoisted or fused.

It borrows the weights of an `Imap` and none of its code. The LSTMs are torch's own.
"""

from dataclasses import dataclass, field

import torch

from memcap_ray.text.lexicon import BREAK, END, START


@dataclass
class Trace:
    """One entry for each token."""

    loss: torch.Tensor | float = 0.0
    log_probs: list = field(default_factory=list)
    states: list = field(default_factory=list)
    attention: list = field(default_factory=list)
    steps: list = field(default_factory=list)


def lstm(cell, inputs, state, other_weights, bias):
    """`cell` has the weights of the first inputs and of the state; `other_weights` has those of the remaining ones."""
    width = len(state[0])
    order = torch.arange(4 * width).view(4, width)[[0, 1, 3, 2]].flatten()  # torch puts the output gate last
    input_weights = torch.cat([cell.weight[:-width].T, *other_weights], 1)
    h, c = torch.lstm_cell(
        torch.cat(inputs)[None],
        [state[0][None], state[1][None]],
        input_weights[order],
        cell.weight[-width:].T[order],
        bias[order],
        torch.zeros_like(bias),
    )
    return h[0], c[0]


class Memory:
    def __init__(self, attention, index, slots):
        self.weights, self.index = attention, index
        self.keys, self.values, self.coverage = list(slots), list(slots), [0.0] * len(slots)

    def g(self, query, j):
        weights, index = self.weights, self.index
        hidden = query @ weights.query_SHA[index] + self.keys[j] @ weights.key_SDA[index] + weights.bias_S1A[index, 0]
        if hasattr(weights, "coverage_S11A"):
            hidden = hidden + self.coverage[j] * weights.coverage_S11A[index, 0, 0]
        return weights.score_S1A[index, 0] @ hidden.tanh()

    def address(self, query):
        """Eq. 12 and Eq. 15."""
        exponentials = torch.stack([self.g(query, j).exp() for j in range(len(self.keys))])
        return exponentials / exponentials.sum()

    def read(self, alpha):
        self.coverage = [before + now for before, now in zip(self.coverage, alpha, strict=True)]
        return sum(weight * value for weight, value in zip(alpha, self.values, strict=True))  # Eq. 13

    def update(self, h2):
        omega = self.address(h2)
        gates = h2 @ self.weights.gates_SHG[self.index] + self.weights.gates_bias_S1G[self.index, 0]
        erase, add = gates.sigmoid().chunk(2)
        for j in range(len(self.keys)):
            erased = self.keys[j] * (1 - omega[j] * erase)  # Eq. 14
            self.keys[j] = erased + omega[j] * add  # Eq. 16


def read_image(model, vectors, phrases):
    vectors = [(v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() for v in vectors]
    pooled = torch.stack([model.pool(v) for v in vectors]).max(0).values  # Eq. 1
    memories = [Memory(model.words.attention, 0, [model.visual_slot(v) for v in vectors])]
    if model.config.language:
        table = model.embedding.weight
        features = [
            table[phrase].max(0).values if phrase else torch.zeros_like(table[0]) for phrase in phrases
        ]  # Eq. 9
        memories.append(Memory(model.words.attention, 1, [model.language_slot(s) for s in features]))
    return pooled, memories


def run(model, vectors, phrases, tokens, label_smoothing=0.0):
    """`vectors` and `phrases` hold an image's real regions only, and `tokens` one caption with no padding."""
    config, words, trace = model.config, model.words, Trace()
    gates = 4 * config.hidden_width
    word_weights, word_bias = words.from_word.weight.split(gates), words.from_word.bias.split(gates)
    zero = (torch.zeros(config.hidden_width, dtype=vectors.dtype),) * 2
    pooled, memories = read_image(model, vectors, phrases)
    sentence = zero

    for previous, target in zip([START, *tokens], tokens, strict=False):
        if previous in (START, BREAK):
            from_image = model.sentence_from_image
            sentence = lstm(model.sentence, [pooled], sentence, [from_image.weight], from_image.bias)
            topic, p_stop = model.topic(sentence[0]), model.stop(sentence[0])[0].sigmoid()
            first = second = query = zero
        e = model.embedding.weight[previous]

        confidences, seconds, alphas = [], [], []
        while len(seconds) < config.max_attention_steps:
            x = [second[0], topic, e]  # Eq. 2
            first = lstm(words.first, x, first, [words.first_from_topic.weight, word_weights[0]], word_bias[0])  # Eq. 3
            if config.attention == "key_value":
                query = lstm(words.query, [first[0], e], query, [word_weights[1]], word_bias[1])  # Eq. 11
            else:
                query = first
            alpha = memories[0].address(query[0])
            context = [memories[0].read(alpha)]
            if config.language:
                product = alpha * memories[1].address(query[0])
                context.append(memories[1].read(product / product.sum()))
            second = lstm(words.second, [*context, first[0]], second, [], words.second_bias_G)  # Eq. 4
            if config.attention == "key_value":
                for memory in memories:
                    memory.update(second[0])
            confidences.append(words.confidence(second[0])[0].sigmoid())  # Eq. 5
            seconds.append(second)
            alphas.append(alpha)
            if (1 - torch.stack(confidences)).prod() < config.epsilon:  # Eq. 6
                break

        a = torch.stack(confidences)
        beta = torch.stack([a[n] * (1 - a[:n]).prod() for n in range(len(a))])  # Eq. 8
        beta = beta / beta.sum()
        second = tuple(beta @ torch.stack(parts) for parts in zip(*seconds, strict=True))  # Eq. 7

        logits = model.output(second[0])
        sayable = [token for token in range(len(logits)) if token != BREAK]
        p_word = dict(zip(sayable, logits[sayable].softmax(0), strict=True))  # Eq. 10
        p_token = {**p_word, END: p_word[END] * p_stop, BREAK: p_word[END] * (1 - p_stop)}

        # Eq. 17
        word_loss = -(1 - label_smoothing) * p_word[END if target == BREAK else target].log()
        word_loss = word_loss - label_smoothing * torch.stack(list(p_word.values())).log().mean()
        sentence_loss = {END: -p_stop.log(), BREAK: -(1 - p_stop).log()}.get(target, 0.0)
        time = sum(n * (1 - a_n) for n, a_n in enumerate(a, 1))
        trace.loss += (
            config.word_weight * word_loss + config.sentence_weight * sentence_loss + config.time_weight * time
        )

        trace.log_probs.append(torch.stack([p_token[token] for token in range(len(logits))]).log())
        trace.states.append(second[0])
        trace.attention.append(beta @ torch.stack(alphas))
        trace.steps.append(len(a))
    return trace
