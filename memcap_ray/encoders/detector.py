"""Regions and phrases from a Hugging Face detector of the DETR family: the whole image first, then the best boxes.

Shapes: B images, Q queries, C classes, M kept boxes, D width.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert, nms

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.encoders import phrases
from memcap_ray.encoders.backbone import Backbone, loading, weights_digest
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.config import EncoderConfig
from memcap_ray.encoders.regions import pool_boxes, region_features

MAX_OVERLAP = 0.7
"""Below its confident boxes a detector repeats them. A box whose IoU with a better one is above this is dropped."""


class Detections(NamedTuple):
    """One image's boxes, best first."""

    boxes_M4: np.ndarray
    labels: list[str | None]
    states_MD: torch.Tensor


class Detector:
    def __init__(self, config: EncoderConfig, device: str = "cpu") -> None:
        self.config, self.device = config, torch.device(device)
        with loading(config.detector), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # weights that the checkpoint lacks are drawn at random, and are fingerprinted
            model = transformers.AutoModelForObjectDetection.from_pretrained(config.detector, dtype=torch.float32)
            processor = transformers.AutoImageProcessor.from_pretrained(config.detector)
        scaling = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        self.mean, self.std = (np.array(values, np.float32) for values in scaling)
        self.labels = {
            int(index): None if label == "N/A" else label.lower().replace("_", " ")
            for index, label in model.config.id2label.items()
        }
        settings = [config.detector_size, config.max_regions, config.min_score, sorted(self.labels.items())]
        self.fingerprint = digest(weights_digest(model), json.dumps([settings, self.mean.tolist(), self.std.tolist()]))
        self.model = model.eval().to(self.device)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image.Image]) -> list[Detections]:
        # One square for all: padding to the batch's largest image would make an image's boxes depend on its batch.
        side = self.config.detector_size
        pixels_BHW3 = np.stack([np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)) for image in images])
        scaled = torch.from_numpy((pixels_BHW3.astype(np.float32) / 255 - self.mean) / self.std)
        try:
            output = self.model(pixel_values=scaled.permute(0, 3, 1, 2).to(self.device))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.config.detector} cannot be the detector for {side} px images: {error}") from None
        logits_BQC = output.logits
        # DETR and YOLOS add a last class for "nothing here". Their successors score each class on its own.
        has_nothing = logits_BQC.shape[-1] > len(self.labels)
        chances_BQC = logits_BQC.softmax(-1)[..., :-1] if has_nothing else logits_BQC.sigmoid()
        boxes_BQ4 = box_convert(output.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
        states_BQD = output.last_hidden_state[:, -logits_BQC.shape[1] :]  # YOLOS puts its queries after the patches
        return list(map(self._best, chances_BQC.cpu(), boxes_BQ4.cpu(), states_BQD.cpu()))

    def _best(self, chances_QC: torch.Tensor, boxes_Q4: torch.Tensor, states_QD: torch.Tensor) -> Detections:
        scores_Q, classes_Q = chances_QC.max(-1)
        kept_M = nms(boxes_Q4, scores_Q, MAX_OVERLAP)[: self.config.max_regions]
        guesses = zip(classes_Q[kept_M].tolist(), scores_Q[kept_M].tolist(), strict=True)
        labels = [self.labels.get(index) if score >= self.config.min_score else None for index, score in guesses]
        return Detections(boxes_Q4[kept_M].numpy(), labels, states_QD[kept_M])


class DetectorEncoder:
    def __init__(self, config: EncoderConfig, device: str = "cpu") -> None:
        self.detector = Detector(config, device)
        self.backbone = Backbone(config.backbone, config.image_size, device) if config.vectors == "backbone" else None
        vectors = self.backbone.fingerprint if self.backbone else "states"
        self.fingerprint = digest(f"detector {phrases.VERSION}", self.detector.fingerprint, vectors)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        detections = self.detector(images)
        if self.backbone:
            maps_BDHW, whole_BD = self.backbone(images)
            vectors = [pool_boxes(map_DHW, one.boxes_M4) for map_DHW, one in zip(maps_BDHW, detections, strict=True)]
        else:
            vectors = [one.states_MD for one in detections]
            whole_BD = torch.stack([states_MD.mean(0) for states_MD in vectors])
        return [
            region_features(whole_D, vectors_MD, one.boxes_M4, phrases.describe_boxes(image, one.boxes_M4, one.labels))
            for image, one, whole_D, vectors_MD in zip(images, detections, whole_BD, vectors, strict=True)
        ]
