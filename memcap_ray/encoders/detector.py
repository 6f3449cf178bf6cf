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
from memcap_ray.encoders.backbone import Backbone, pool_boxes, region_features
from memcap_ray.encoders.base import Features, draft_side
from memcap_ray.encoders.hub import find_checkpoint
from memcap_ray.encoders.networks import load_model, weights_digest
from memcap_ray.encoders.precision import autocast, resolve_precision

NMS_IOU = 0.7
"""Non-maximum suppression drops a box whose IoU with a better one is above this."""


class Detections(NamedTuple):
    """One image's boxes, best first."""

    boxes_M4: np.ndarray
    labels: list[str | None]
    states_MD: np.ndarray


class Detector:
    """Maps images to their best boxes, after non-maximum suppression.

    It always runs on torch: its time goes on convolutions, which the conversion to int8 leaves as they are.
    """

    def __init__(
        self,
        name: str,
        image_size: int,
        max_regions: int,
        min_score: float,
        device: str = "cpu",
        precision: str | None = None,
    ) -> None:
        self.name, self.image_size, self.max_regions, self.min_score = name, image_size, max_regions, min_score
        self.device = torch.device(device)
        self.precision = resolve_precision(precision, self.device)
        checkpoint = find_checkpoint(name)
        model = load_model(checkpoint, transformers.AutoModelForObjectDetection)
        processor = checkpoint.load(transformers.AutoImageProcessor)
        scaling = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        self.mean, self.std = (np.array(values, np.float32) for values in scaling)
        self.labels = {
            int(index): None if label == "N/A" else label.lower().replace("_", " ")
            for index, label in model.config.id2label.items()
        }
        settings = [image_size, max_regions, min_score, sorted(self.labels.items())]
        self.fingerprint = digest(weights_digest(model), json.dumps([settings, self.mean.tolist(), self.std.tolist()]))
        self.model = model.to(self.device)

    @torch.inference_mode()
    def __call__(self, images: Sequence[Image.Image]) -> list[Detections]:
        # One square for all: padding to the batch's largest image would make an image's boxes depend on its batch.
        side = self.image_size
        pixels_BHW3 = np.stack([np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)) for image in images])
        scaled = torch.from_numpy((pixels_BHW3.astype(np.float32) / 255 - self.mean) / self.std)
        try:
            with autocast(self.precision, self.device):
                output = self.model(pixel_values=scaled.permute(0, 3, 1, 2).to(self.device))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} cannot be the detector for {side} px images: {error}") from None
        logits_BQC = output.logits.float()
        # DETR and YOLOS add a last class for "no object". Their successors score each class on its own.
        has_no_object = logits_BQC.shape[-1] > len(self.labels)
        probs_BQC = logits_BQC.softmax(-1)[..., :-1] if has_no_object else logits_BQC.sigmoid()
        boxes_BQ4 = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
        states_BQD = output.last_hidden_state[:, -logits_BQC.shape[1] :]  # YOLOS puts its queries after the patches
        return list(map(self._top_boxes, probs_BQC.cpu(), boxes_BQ4.cpu(), states_BQD.float().cpu()))

    def _top_boxes(self, probs_QC: torch.Tensor, boxes_Q4: torch.Tensor, states_QD: torch.Tensor) -> Detections:
        scores_Q, classes_Q = probs_QC.max(-1)
        kept_M = nms(boxes_Q4, scores_Q, NMS_IOU)[: self.max_regions]
        guesses = zip(classes_Q[kept_M].tolist(), scores_Q[kept_M].tolist(), strict=True)
        labels = [self.labels.get(index) if score >= self.min_score else None for index, score in guesses]
        return Detections(boxes_Q4[kept_M].numpy(), labels, states_QD[kept_M].numpy())


class DetectorEncoder:
    """Takes each box's vector from the backbone's feature map or, with no backbone, from the detector's query."""

    def __init__(self, detector: Detector, backbone: Backbone | None) -> None:
        self.detector, self.backbone = detector, backbone
        self.min_side = draft_side(detector.precision, max(detector.image_size, backbone.image_size if backbone else 0))
        vectors = self.backbone.fingerprint if self.backbone else "states"
        self.fingerprint = digest(f"detector {PHRASES_VERSION}", self.detector.fingerprint, vectors)

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        detections = self.detector(images)
        if self.backbone:
            maps_BHWD, whole_BD = self.backbone(images)
            vectors = [
                pool_boxes(map_HWD, detected.boxes_M4) for map_HWD, detected in zip(maps_BHWD, detections, strict=True)
            ]
        else:
            vectors = [detected.states_MD for detected in detections]
            whole_BD = np.stack([states_MD.mean(0) for states_MD in vectors])
        return [
            region_features(
                whole_D, vectors_MD, detected.boxes_M4, describe_boxes(image, detected.boxes_M4, detected.labels)
            )
            for image, detected, whole_D, vectors_MD in zip(images, detections, whole_BD, vectors, strict=True)
        ]


PHRASES_VERSION = 1
"""Part of the detector's fingerprint: raise it when a change below gives any box another phrase."""

UNNAMED = "area"
SMALL, LARGE = 0.03, 0.25  # shares of the image's area
COLOURS = ("black", "white", "gray", "brown", "pink", "red", "orange", "yellow", "green", "blue", "purple")
PLACES = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the middle", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_SIDE = 96


def describe_boxes(image: Image.Image, boxes_M4: np.ndarray, labels: list[str | None]) -> list[str]:
    """Compose a phrase for each box, such as "large brown couch on the left", from its label, pixels and geometry.

    Boxes are fractions of the image. A box with no label is called an area.
    """
    colours_HW = _colours(image)
    phrases = []
    for (left, top, right, bottom), label in zip(boxes_M4.tolist(), labels, strict=True):
        area = (right - left) * (bottom - top)
        size = "small" if area < SMALL else "large" if area > LARGE else None
        # Before "person" a colour would be read as skin, while the pixels are mostly clothes.
        colour = None if label == "person" else _main_colour(colours_HW[_middle(top, bottom), _middle(left, right)])
        place = PLACES[_third(top, bottom)][_third(left, right)]
        phrases.append(" ".join(filter(None, [size, colour, label or UNNAMED, place])))
    return phrases


def _colours(image: Image.Image) -> np.ndarray:
    """Each pixel of a thumbnail, as an index into `COLOURS`."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("HSV")
    turn, saturation, value = np.moveaxis(np.asarray(thumbnail) / 255, -1, 0)
    hue = 360 * turn
    reddish = (hue < 12) | (hue >= 330)
    rules = {  # the first that holds
        "black": value < 0.18,
        "white": (saturation < 0.18) & (value > 0.75),
        "gray": saturation < 0.18,
        "brown": ~reddish & (hue < 50) & ((value < 0.7) | (saturation < 0.55)),
        "pink": (reddish & (saturation < 0.45) | (hue >= 305) & (hue < 345)) & (value > 0.7),
        "red": reddish,
        "orange": hue < 42,
        "yellow": hue < 68,
        "green": hue < 170,
        "blue": hue < 260,
    }
    return np.select(list(rules.values()), [COLOURS.index(name) for name in rules], COLOURS.index("purple"))


def _middle(start: float, end: float) -> slice:
    """Return the middle three fifths of a box's side, in thumbnail pixels. The rim is mostly background."""
    margin = (end - start) / 5
    first = min(int((start + margin) * _SIDE), _SIDE - 1)
    return slice(first, max(round((end - margin) * _SIDE), first + 1))


def _main_colour(colours_HW: np.ndarray) -> str | None:
    counts = np.bincount(colours_HW.ravel())
    return COLOURS[counts.argmax()] if counts.max() > colours_HW.size / 2 else None


def _third(start: float, end: float) -> int:
    return min(int(3 * (start + end) / 2), 2)
