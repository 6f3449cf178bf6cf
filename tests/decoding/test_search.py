import math
import zlib
from collections import Counter
from itertools import pairwise, product

import pytest
import torch

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.rules import apply_rules, histories
from memcap_ray.decoding.search import beam_search, sample
from memcap_ray.models.decoder import Regions, Step
from memcap_ray.text.lexicon import BREAK, END, START, UNKNOWN

WORDS = (4, 5)


def next_words(image, said):
    generator = torch.Generator().manual_seed(zlib.crc32(repr((image, said)).encode()))
    return torch.randn(6, generator=generator).log_softmax(0)


class Table:
    """A decoder whose every prefix has its own arbitrary distribution."""

    def start(self, regions):
        return [(int(image), ()) for image in regions.image_BG[:, 0]]

    def step(self, state, tokens_R):
        state = [(image, (*said, token)) for (image, said), token in zip(state, tokens_R.tolist(), strict=True)]
        log_probs = torch.stack([next_words(image, said[1:]) for image, said in state])
        return Step(log_probs, log_probs, log_probs, state)

    def reorder(self, state, rows_R):
        return [state[row] for row in rows_R.tolist()]


def images(*numbers):
    return Regions(
        torch.zeros(len(numbers), 1, 1), torch.ones(len(numbers), 1, dtype=bool), torch.tensor(numbers)[:, None]
    )


def every_caption(most):
    for length in range(1, most):
        for body in product((*WORDS, BREAK), repeat=length):
            if body[0] != BREAK != body[-1] and (BREAK, BREAK) not in pairwise(body):
                yield (*body, END)


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    def score(image, tokens):
        return sum(next_words(image, tokens[:at])[token] for at, token in enumerate(tokens)) / len(tokens) ** penalty

    config = DecodeConfig(beam=64, max_tokens=4, length_penalty=penalty)
    for image, hypothesis in enumerate(beam_search(Table(), images(*range(6)), config)):
        best = max(every_caption(4), key=lambda tokens: score(image, tokens))
        assert tuple(hypothesis.tokens) == best
        assert hypothesis.score == pytest.approx(score(image, best).item(), abs=1e-5)


def test_a_batch_equals_its_images_one_at_a_time_and_traces_lead_to_each_word():
    config = DecodeConfig(beam=3, max_tokens=12, trigram_penalty=2)
    for image, hypothesis in enumerate(beam_search(Table(), images(*range(8)), config)):
        assert hypothesis.tokens == beam_search(Table(), images(image), config)[0].tokens
        for at, (trace, row) in enumerate(zip(hypothesis.traces, hypothesis.rows, strict=False)):
            assert torch.equal(trace.attention_RM[row], next_words(image, tuple(hypothesis.tokens[:at])))


def test_one_beam_is_greedy():
    config = DecodeConfig(beam=1, max_tokens=12)
    greedy = sample(Table(), images(*range(8)), config, per_image=2, greedy_first=True)[::2]
    assert [hypothesis.tokens for hypothesis in greedy] == [
        hypothesis.tokens for hypothesis in beam_search(Table(), images(*range(8)), config)
    ]


def test_samples_follow_the_distribution_and_the_seed():
    config = DecodeConfig(max_tokens=1, seed=1, temperature=0.5)
    drawn = [hypothesis.tokens[0] for hypothesis in sample(Table(), images(0), config, 3000)]
    expected = (next_words(0, ())[list(WORDS)] / 0.5).softmax(0)
    assert set(drawn) == set(WORDS)
    assert Counter(drawn)[WORDS[0]] / 3000 == pytest.approx(expected[0].item(), abs=0.03)
    assert drawn[:50] == [hypothesis.tokens[0] for hypothesis in sample(Table(), images(0), config, 50)]


def test_the_rules_on_known_captions_equal_a_plain_count():
    captions = [[4, 5, 4, 5, 4, 5, BREAK, 4, 5, END], [5, 5, 5, 5, END, *[START] * 5]]
    scores = apply_rules(torch.zeros(15, 6), histories(torch.tensor(captions)), DecodeConfig(trigram_penalty=2))
    said = [caption[:at] for caption in captions for at, token in enumerate(caption) if token != START]
    for row, before in zip(scores.tolist(), said, strict=True):
        trigrams = Counter(zip(before, before[1:], before[2:], strict=False))
        assert [row[word] for word in WORDS] == [-2 * trigrams[(*before[-2:], word)] for word in WORDS]
        assert row[START] == row[UNKNOWN] == -math.inf
        assert row[END] == row[BREAK] == (0 if before and before[-1] != BREAK else -math.inf)


def test_the_last_sentence_allowed_ends_the_caption():
    log_probs = torch.tensor([[0, 0.1, 0.5, 0, 0.2, 0.2]] * 2).log()
    scores = apply_rules(log_probs, torch.tensor([[START, 4, 5], [4, BREAK, 5]]), DecodeConfig(max_sentences=2)).exp()
    torch.testing.assert_close(scores[:, [END, BREAK]], torch.tensor([[0.1, 0.5], [0.6, 0]]))
