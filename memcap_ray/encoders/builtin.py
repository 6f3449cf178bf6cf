"""An encoder with no weights: the colour, outline, size and place of whatever stands out in each cell of a 3x3 grid.

It is made for flat shapes on a plain ground. It accepts photos, but sees little more in them than their colours.
Shapes: M cells, P pixels of a cell, C named colours, K harmonics, D region width, G whole-image width.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from memcap_ray.core.storage import digest
from memcap_ray.encoders.base import Features, grid_boxes

GRID, CELL = 3, 48
COLOURS = {
    "red": (0.85, 0.15, 0.15),
    "orange": (1.0, 0.55, 0.1),
    "yellow": (0.95, 0.85, 0.15),
    "green": (0.2, 0.6, 0.25),
    "blue": (0.2, 0.4, 0.85),
    "purple": (0.55, 0.25, 0.7),
    "brown": (0.45, 0.3, 0.15),
    "black": (0.05, 0.05, 0.05),
    "grey": (0.5, 0.5, 0.5),
    "white": (0.95, 0.95, 0.95),
}
RADII = (0.08, 0.14, 0.235, 0.4)
"""Size classes: the root-mean-square radius, as a fraction of a cell's side."""


class BuiltinEncoder:
    def __init__(self) -> None:
        # Stored features and models carry this, so any change to the numbers below needs a new one.
        self.fingerprint = digest("builtin 1")
        steps = (np.arange(CELL, dtype=np.float32) + 0.5) / CELL - 0.5
        self.points_P = (steps[None, :] + 1j * steps[:, None]).ravel()

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        return [self._encode(image) for image in images]

    def _encode(self, image: Image.Image) -> Features:
        square = image.resize((GRID * CELL, GRID * CELL), Image.Resampling.BICUBIC)
        pixels = np.asarray(square, np.float32) / 255
        cells_MP3 = pixels.reshape(GRID, CELL, GRID, CELL, 3).swapaxes(1, 2).reshape(GRID**2, -1, 3)
        background_3 = np.median(pixels[::4, ::4], axis=(0, 1))
        contrast_MP = np.linalg.norm(cells_MP3 - background_3, axis=-1)
        # The ramp keeps JPEG noise out, and makes the features change smoothly as an edge blurs.
        mask_MP = np.clip((contrast_MP - 0.25) / 0.3, 0, 1)
        present_M1 = np.clip((mask_MP.mean(1, keepdims=True) - 0.01) / 0.03, 0, 1)

        colour_MC = _named_colours(cells_MP3, mask_MP * contrast_MP**2)
        centre_M2, size_M4, outline_MK = self._geometry(mask_MP)
        things = present_M1 * np.hstack([colour_MC, outline_MK, 0.7 * size_M4])
        places = np.eye(GRID**2)
        # The second copy of the place is on only where something stands, so a pooled vector says which cells are full.
        vectors_MD = np.hstack([things, places, present_M1 * places, present_M1, cells_MP3.mean(1) - background_3])

        # What is where, what is anywhere, and then the detail that tells a copy from a scene that is merely alike.
        layout = np.asarray(square.reduce(CELL // 2), np.float32) / 255 - background_3
        parts = [things, 0.7 * things.sum(0), present_M1, 2 * present_M1 * centre_M2, layout, background_3 - 0.5, [0.1]]
        image_G = _unit(np.concatenate([np.ravel(part) for part in parts]))

        names = list(COLOURS)
        phrases = [
            f"{names[colour]} patch" if present > 0.5 else "background"
            for colour, present in zip(colour_MC.argmax(1), present_M1[:, 0], strict=True)
        ]
        return Features.of(vectors_MD, image_G, grid_boxes(GRID), phrases)

    def _geometry(self, mask_MP: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each mask's centre, size class and outline. The outline depends on neither the centre nor the size."""
        weights_MP = _sum_to_one(mask_MP)
        centre_M = (weights_MP * self.points_P).sum(1)
        offsets_MP = self.points_P - centre_M[:, None]
        distances_MP = np.abs(offsets_MP) + 1e-6
        radius_M = np.sqrt((weights_MP * distances_MP**2).sum(1)) + 1e-6
        size_M4 = _softmax(-((np.log(radius_M[:, None] / RADII) / 0.25) ** 2))

        # An outline with k corners has a strong k-th circular harmonic, whose phase says which way they point.
        directions_MP = offsets_MP / distances_MP
        term_MP, harmonics = _sum_to_one(mask_MP * distances_MP) * directions_MP, []
        for _ in range(2, 7):
            term_MP = term_MP * directions_MP
            harmonics.append(term_MP.sum(1))
        # How much further the mass lies than a disc's would: 0 for a disc, and most for a hollow shape.
        spread_M = np.tanh(2 * np.pi * radius_M**2 / (mask_MP.mean(1) + 1e-6) - 1)
        # A disc has no harmonics and no spread, so the constant is what is left of it after normalising.
        outline = [np.full_like(spread_M, 0.12), 0.5 * spread_M, *np.real(harmonics), *np.imag(harmonics)]
        return np.stack([centre_M.real, centre_M.imag], 1), size_M4, _unit(np.stack(outline, 1))


def _named_colours(cells_MP3: np.ndarray, weights_MP: np.ndarray) -> np.ndarray:
    mean_M13 = _sum_to_one(weights_MP)[:, None] @ cells_MP3
    return _softmax(-np.square(mean_M13 - np.array(list(COLOURS.values()))).sum(-1) / 0.02)


def _sum_to_one(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum(-1, keepdims=True) + 1e-6)


def _softmax(scores: np.ndarray) -> np.ndarray:
    return _sum_to_one(np.exp(scores - scores.max(-1, keepdims=True)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
