"""The two objectives. Each is a module whose forward pass gives one batch's loss, which is what DDP wraps.

Shapes: B images, S captions drawn for each, C captions, T tokens, N real tokens, V vocabulary.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from memcap_ray.decoding.rules import apply_rules, histories
from memcap_ray.decoding.search import sample
from memcap_ray.metrics.cider import CiderD
from memcap_ray.metrics.diagnostics import is_dangling
from memcap_ray.models.decoder import Captions, Regions, TrainableDecoder
from memcap_ray.models.imap.model import Imap
from memcap_ray.text.lexicon import BREAK, END, Piece, Vocabulary
from memcap_ray.text.splitting import stored_token
from memcap_ray.text.words import is_punctuation
from memcap_ray.training.feed import Batch
from memcap_ray.training.job import TrainingJob


class Objective(nn.Module):
    def __init__(self, decoder: TrainableDecoder, job: TrainingJob) -> None:
        super().__init__()
        self.decoder, self.vocabulary, self.settings = decoder, job.vocabulary, job.settings

    def regions(self, batch: Batch) -> Regions:
        return Regions.collate(batch.features, self.vocabulary, next(self.parameters()).device)


class SentenceBalance:
    """Weights each token by how rare its sentence is in training, so that stock sentences do not drown the others."""

    def __init__(self, paragraphs: Iterable[Sequence[int]], power: float) -> None:
        counts = Counter(sentence for tokens in paragraphs for sentence in _sentences(tokens))
        tokens = {sentence: count * (len(sentence) + 1) for sentence, count in counts.items()}
        mean = sum(counts[sentence] ** -power * tokens[sentence] for sentence in counts) / sum(tokens.values())
        self.weights = {sentence: count**-power / mean for sentence, count in counts.items()}
        """Their mean over the training tokens is 1."""

    def __call__(self, paragraphs: Iterable[Sequence[int]]) -> Tensor:
        """Return `weights_N`. A sentence's ending has its weight too."""
        sentences = (sentence for tokens in paragraphs for sentence in _sentences(tokens))
        return torch.tensor([self.weights[sentence] for sentence in sentences for _ in range(len(sentence) + 1)])


def _sentences(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    """Split a paragraph at its endings, and leave those out."""
    endings = [place for place, token in enumerate(tokens) if token in (BREAK, END)]
    return [tuple(tokens[before + 1 : ending]) for before, ending in pairwise([-1, *endings])]


class CrossEntropy(Objective):
    def __init__(self, decoder: TrainableDecoder, job: TrainingJob) -> None:
        super().__init__(decoder, job)
        self.balance = None
        if isinstance(decoder, Imap) and decoder.config.sentence_balance:
            paragraphs = chain.from_iterable(self._tokens(job.training.captions.to_pylist()))
            self.balance = SentenceBalance(paragraphs, decoder.config.sentence_balance)

    def _tokens(self, captions: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        limits = self.settings.model.max_sentences, self.settings.model.max_words
        return [[self.vocabulary.encode(text, *limits) for text in texts] for texts in captions]

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """Return the loss, and the numbers of tokens and captions, each summed over the batch."""
        tokens, regions = self._tokens(batch.captions), self.regions(batch)
        captions = Captions.collate(tokens, regions.mask_BM.device)
        weights = {"weights_N": self.balance(chain(*tokens)).to(regions.mask_BM.device)} if self.balance else {}
        loss = self.decoder.loss(regions, captions, self.settings.train.label_smoothing, **weights)
        return loss, {"tokens": len(captions.targets_N), "captions": len(captions.image_C)}


class Reward:
    """CIDEr-D with the training split's document frequencies.

    The end of a sentence counts as a word. Otherwise "... in front of a" outscores any finished sentence.
    """

    def __init__(self, vocabulary: Vocabulary, references: Sequence[Sequence[str]]) -> None:
        self.vocabulary = vocabulary
        self.cider = CiderD(map(self._references, references))

    def _references(self, texts: Sequence[str]) -> list[list[int]]:
        return [_reward_tokens(self.vocabulary.pieces(text)) for text in texts]

    def __call__(self, drawn: Sequence[Sequence[int]], references: Sequence[Sequence[str]]) -> np.ndarray:
        """Return `rewards_BS`. Every image must have the same number of sampled captions."""
        words, per_image = self.vocabulary.words, len(drawn) // len(references)
        hypotheses = [_reward_tokens([Piece(token, words[token]) for token in tokens]) for tokens in drawn]
        repeated = [of_image for of_image in map(self._references, references) for _ in range(per_image)]
        return self.cider.score(hypotheses, repeated).reshape(len(references), per_image)


def _reward_tokens(pieces: Sequence[Piece]) -> list[int]:
    return [stored_token(piece) for piece in pieces if not is_punctuation(piece.spelling)]


def advantages(rewards_BS: np.ndarray, greedy_first: bool) -> np.ndarray:
    """Each sample's reward less its baseline. A greedy caption in the first column is the baseline, and is dropped."""
    if greedy_first:
        return rewards_BS[:, 1:] - rewards_BS[:, :1]
    return rewards_BS - (rewards_BS.sum(1, keepdims=True) - rewards_BS) / (rewards_BS.shape[1] - 1)


class SelfCritical(Objective):
    """SCST (IMAP's Eq. 18-19): sample captions without gradients, then score them in one teacher-forced pass."""

    def __init__(self, decoder: TrainableDecoder, job: TrainingJob) -> None:
        super().__init__(decoder, job)
        self.reward = Reward(job.vocabulary, job.training.captions.to_pylist())
        changes: dict[str, object] = {"seed": None, "temperature": 1.0}
        if job.settings.scst.trigram_penalty is not None:
            changes["trigram_penalty"] = job.settings.scst.trigram_penalty
        self.rules = job.settings.decode.model_copy(update=changes)
        self.eval()  # with dropout, the second pass would not be of the policy that drew the captions

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        config, regions = self.settings.scst, self.regions(batch)
        greedy = config.baseline == "greedy"
        first_sample = 1 if greedy else 0  # the greedy caption comes first
        per_image = first_sample + config.samples
        drawn = [hypothesis.tokens for hypothesis in sample(self.decoder, regions, self.rules, per_image, greedy)]
        # Autocast keeps the weights that it cast for sampling, and those copies have no graph.
        torch.clear_autocast_cache()
        rewards_BS = self.reward(drawn, batch.captions)
        advantage_C = advantages(rewards_BS, greedy).flatten()
        by_image = [drawn[start + first_sample : start + per_image] for start in range(0, len(drawn), per_image)]

        captions = Captions.collate(by_image, regions.mask_BM.device)
        scores_NV = apply_rules(self.decoder.log_probs(regions, captions), histories(captions.tokens_CT), self.rules)
        nll_N = nn.functional.cross_entropy(scores_NV, captions.targets_N, reduction="none")
        advantage_N = torch.from_numpy(advantage_C).to(nll_N).repeat_interleave(captions.mask_CT.sum(1))
        return (advantage_N * nll_N).sum(), {
            "tokens": len(nll_N),
            "captions": len(advantage_C),
            "reward": 100 * rewards_BS[:, first_sample:].sum(),
            "advantage": 100 * np.abs(advantage_C).sum(),
            "length": len(nll_N) - len(advantage_C),
            "dangling": sum(
                is_dangling(self.vocabulary.decode(tokens)) for of_image in by_image for tokens in of_image
            ),
        }
