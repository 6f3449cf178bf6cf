"""The evidence that one word is right for an image. A logistic regression turns it into a probability.

    estimate    the kernel regression's estimate that the image's caption has the word
    prevalence  the share of the similar examples that have it
    candidates  the share of the method's candidates that have it

A bank with the text tower's vectors adds what the image itself shows:

    match       the word's cosine with the image, less that of the examples' best-matching word
    lead        its match, less its best rival's. Rivals are alike but seldom used together, like "red" and "blue"
    lookalikes  the share that have it, among the examples like the image in this respect (for "red", in colour)

Shapes: C rated words, I similar examples, U their distinct words, G SigLIP's width.
"""

from collections.abc import Sequence

import numpy as np

from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.word_vectors import WordVectors
from memcap_ray.memory.wording import Wording

_RIVALS_ALIKE_FROM = 0.2
_RIVALS_TOGETHER_UP_TO = 0.3
_RESPECT_SHARPNESS, _IMAGE_SHARPNESS = 3.0, 0.5
"""Inverse temperatures for `lookalikes`: of the distance in the word's respect, and of the images' similarity."""


def logit(shares: np.ndarray, margin: float = 0.03) -> np.ndarray:
    shares = np.clip(shares, 0, 1)
    return np.log((shares + margin) / (1 - shares + margin))


def word_signals(
    tokens_C: np.ndarray,
    candidates_C: np.ndarray,
    image_G: np.ndarray,
    similar: Sequence[SimilarImage],
    weights_I: np.ndarray,
    wording: Wording,
    vectors: WordVectors | None,
) -> dict[str, np.ndarray]:
    has_CI = wording.has_UI[wording.rows_of(tokens_C)]
    estimate_C = has_CI @ weights_I
    signals = {
        "bias": np.ones(len(tokens_C)),
        "estimate": estimate_C.clip(-0.1, 1.1),
        "estimate_logit": logit(estimate_C),
        "prevalence": logit(has_CI.mean(1)),
        "candidates": candidates_C,
    }
    return signals | (_seen(tokens_C, has_CI, unit(image_G), similar, wording, vectors) if vectors else {})


def _seen(
    tokens_C: np.ndarray,
    has_CI: np.ndarray,
    image_G: np.ndarray,
    similar: Sequence[SimilarImage],
    wording: Wording,
    vectors: WordVectors,
) -> dict[str, np.ndarray]:
    """Return the signals that need the words' vectors: `match`, `lead` and `lookalikes`."""
    words_UG, is_word_U = vectors.of(wording.tokens_U)
    words_UG, has_UI = words_UG[is_word_U], wording.has_UI[:-1][is_word_U]
    if not len(words_UG):  # the captions hold nothing but facts
        return dict.fromkeys(("match", "lead", "lookalikes"), np.zeros(len(tokens_C)))
    centre_G = words_UG.mean(0)
    words_UG, rated_CG = unit(words_UG - centre_G), unit(vectors.of(tokens_C)[0] - centre_G)
    images_IG = np.stack([example.vector for example in similar])

    # A word's match says little by itself. It is measured from the word's usual match, in standard deviations.
    matches_UI = words_UG @ images_IG.T
    match_U = words_UG @ image_G
    match_C = rated_CG @ image_G
    usual_U = matches_UI.mean(1)
    spread = max(float((matches_UI - usual_U[:, None]).std()), 1e-3)
    scores_UI = (matches_UI - usual_U[:, None]) / spread
    score_U = (match_U - usual_U) / spread
    score_C = (match_C - rated_CG @ images_IG.mean(0)) / spread

    alike_CU, together_CU = rated_CG @ words_UG.T, has_CI @ has_UI.T
    seldom_CU = together_CU <= _RIVALS_TOGETHER_UP_TO * np.minimum.outer(has_CI.sum(1), has_UI.sum(1))
    best_rival_C = np.where((alike_CU > _RIVALS_ALIKE_FROM) & seldom_CU, score_U, -1).max(1)

    # A word's respect is the words that are like it: for "red", the colours.
    respect_CU = np.maximum(alike_CU, 0) ** 2
    distances_CI = respect_CU @ (scores_UI - score_U[:, None]) ** 2 / (respect_CU.sum(1, keepdims=True) + 1e-9)
    similarities_I = np.array([example.similarity for example in similar])
    logits_CI = _IMAGE_SHARPNESS * similarities_I / max(similarities_I.std(), 1e-4) - _RESPECT_SHARPNESS * distances_CI
    kernel_CI = np.exp(logits_CI - logits_CI.max(1, keepdims=True))
    return {
        "match": 10 * (match_C - match_U.max()),
        "lead": (score_C - best_rival_C).clip(-6, 6),
        "lookalikes": logit((kernel_CI * has_CI).sum(1) / kernel_CI.sum(1)),
    }
