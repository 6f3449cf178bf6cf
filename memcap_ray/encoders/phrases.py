"""Regions with phrases and no detector: each cell of a grid retrieves its phrase through SigLIP's text tower.

Shapes: B images, M regions, D width, H x W feature map, P phrases.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, product

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.encoders.backbone import Backbone
from memcap_ray.encoders.base import Features, grid_boxes
from memcap_ray.encoders.precision import autocast
from memcap_ray.encoders.text import load_text_tower
from memcap_ray.text.words import is_punctuation, join, sentences

FUNCTION_SHARE = 0.3
"""A word that this share of the images have in their captions, such as "the" or "there", is in no phrase."""
MIN_IMAGES = 3
"""A rarer phrase would hand a training image its own caption's words, which no other image can get."""
MAX_WORDS = 3


def common_phrases(captions: Iterable[Sequence[str]], count: int) -> tuple[str, ...]:
    """Return the runs of content words that the most images have. `captions` has one item for each image."""
    images = [[sentence for text in texts for sentence in sentences(text.lower())] for texts in captions]
    frequency = Counter(word for image in images for word in {word for sentence in image for word in sentence})

    def is_content(word: str) -> bool:
        return frequency[word] < FUNCTION_SHARE * len(images) and not is_punctuation(word)

    found: Counter[str] = Counter()
    for image in images:
        runs = [list(run) for sentence in image for content, run in groupby(sentence, is_content) if content]
        found.update({join(run[-length:]) for run in runs for length in range(1, MAX_WORDS + 1)})
    kept = sorted((one for one in found if found[one] >= MIN_IMAGES), key=lambda one: (-found[one], one))
    if not kept:
        raise InputError(f"encoder.retrieved_phrases needs phrases that {MIN_IMAGES} training images share: none does")
    return tuple(kept[:count])


class PhraseEncoder:
    """Gives the whole image, then the grid's cells, each pooled by SigLIP's own head and so comparable with text."""

    def __init__(self, backbone: Backbone, grid: int, phrases: Sequence[str]) -> None:
        if not backbone.pooled:
            raise InputError(f"encoder.phrases needs a SigLIP backbone with its pooled vector, not {backbone.name}")
        self.backbone, self.grid, self.phrases, self.min_side = backbone, grid, phrases, backbone.min_side
        self.boxes_M4 = np.concatenate([grid_boxes(1), grid_boxes(grid)])
        self.fingerprint = digest(f"phrases {grid}", json.dumps(list(phrases)), backbone.fingerprint)

    @cached_property
    def _phrases_PD(self) -> torch.Tensor:
        backbone = self.backbone
        tower = load_text_tower(backbone.name, str(backbone.device), backbone.precision)
        vectors_PD = torch.tensor(tower(self.phrases), device=backbone.device)
        return normalize(vectors_PD - vectors_PD.mean(0))  # or a vague phrase would be nearest to everything

    @torch.inference_mode()
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        maps_BDHW, whole_BD = self.backbone(images)
        side, grid = maps_BDHW.shape[2], self.grid
        spans = [slice(place * side // grid, -(-(place + 1) * side // grid)) for place in range(grid)]
        with autocast(self.backbone.precision, self.backbone.device):
            cells = [
                self.backbone.model.head(maps_BDHW[:, :, rows, columns].flatten(2).mT).float()
                for rows, columns in product(spans, spans)
            ]
        regions_BMD, found = torch.stack([whole_BD, *cells], 1), []
        for regions_MD, scores_MP in zip(regions_BMD.cpu().numpy(), regions_BMD @ self._phrases_PD.T, strict=True):
            chosen: list[int] = []
            for scores_P in scores_MP:  # every cell also shows the scene, so each takes a phrase that is still free
                ranked = scores_P.topk(min(len(chosen) + 1, len(scores_P))).indices.tolist()
                chosen.append(next((one for one in ranked if one not in chosen), ranked[0]))
            found.append(Features.of(regions_MD, regions_MD[0], self.boxes_M4, [self.phrases[one] for one in chosen]))
        return found
