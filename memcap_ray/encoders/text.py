"""SigLIP's text tower, which puts a word or a caption in the same space as its whole-image vectors.

Shapes: C captions, G whole-image width.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import transformers

from memcap_ray.core.batches import batched
from memcap_ray.core.progress import Progress
from memcap_ray.encoders.backbone import hub_errors
from memcap_ray.encoders.precision import AUTO, autocast, convert_encoder, resolve_precision


class TextTower:
    def __init__(self, name: str, device: str = "cpu", precision: str | None = None) -> None:
        self.device = torch.device(device)
        self.precision = resolve_precision(precision, self.device, AUTO.get(name, ()))
        with hub_errors(name):
            self.model = transformers.SiglipTextModel.from_pretrained(name, dtype=torch.float32).eval()
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        convert_encoder(self.model, self.precision)
        self.model.to(self.device)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return `vectors_CG`, each of length 1."""
        # It was trained on lower case, padded to its full length with no mask, and pools the last position.
        options = {"padding": "max_length", "truncation": True, "max_length": self.model.config.max_position_embeddings}
        found, progress = [], Progress("Encoded words and captions", len(texts))
        for batch in batched(texts, 12 if self.device.type == "cpu" else 256):
            tokens = self.tokenizer([text.lower() for text in batch], return_tensors="pt", **options)["input_ids"]
            with autocast(self.precision, self.device):
                found.append(self.model(input_ids=tokens.to(self.device)).pooler_output.float())
            progress.advance(len(batch))
        return torch.nn.functional.normalize(torch.cat(found)).cpu().numpy()


load_text_tower = lru_cache(1)(TextTower)
