"""Synthetic street scenes, written in Cityscapes' official formats.

They exercise the reader, the model and the metrics. Scores on them say nothing about Cityscapes.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from examples.data.cityscapes import official_files

SIZE = (64, 128)
# Cityscapes' label IDs.
_EGO_VEHICLE, _ROAD, _BUILDING, _VEGETATION, _SKY, _PERSON, _CAR = 1, 7, 11, 21, 23, 24, 26
_COLORS = np.zeros((_CAR + 1, 3))
_COLORS[[_ROAD, _BUILDING, _VEGETATION, _SKY, _PERSON, _CAR]] = [
    *([90, 90, 95], [150, 120, 100], [70, 130, 60]),
    *([150, 190, 230], [190, 90, 80], [70, 80, 170]),
]


def draw_scene(rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the image, label IDs, instance IDs and raw disparity of a random scene."""
    height, width = SIZE
    rows, columns = np.indices(SIZE)
    horizon = rng.uniform(0.35, 0.5) * height
    labels = np.where(rows > horizon, _ROAD, _SKY)
    instances, colors = labels.copy(), _COLORS[labels]
    disparity = np.maximum(rows - horizon, 0) * 2

    def stand(label: int, instance: int, foot: float, tall: float, wide: float) -> None:
        """Draws a box that stands on the road at the row `foot`."""
        box = (rows <= foot) & (rows > foot - tall)
        box &= np.abs(columns - rng.uniform(0, width)) < wide / 2
        labels[box], instances[box], disparity[box] = label, instance, (foot - horizon) * 2
        colors[box] = _COLORS[label] + rng.normal(0, 25, 3)

    for label in rng.choice([_BUILDING, _VEGETATION], 4).tolist():
        stand(label, label, horizon + 1, rng.uniform(0.3, 1) * horizon, rng.uniform(15, 45))
    for number, nearness in enumerate(np.sort(rng.uniform(8, 28, rng.integers(1, 6)))):
        label, tall, wide = [(_CAR, 0.7, 1.3), (_PERSON, 1.0, 0.4)][rng.integers(2)]
        stand(label, 1000 * label + number, horizon + nearness, tall * nearness, wide * nearness)

    bonnet = rows >= height - 3
    labels[bonnet], instances[bonnet], colors[bonnet] = _EGO_VEHICLE, _EGO_VEHICLE, 0
    # Stereo matching fails on the sky and at scattered pixels.
    unmatched = (labels == _SKY) | bonnet | (rng.random(SIZE) < 0.1)
    return [
        np.clip(colors + rng.normal(0, 20, colors.shape), 0, 255).astype(np.uint8),
        labels.astype(np.uint8),
        instances.astype(np.uint16),
        np.where(unmatched, 0, disparity * 256 + 1).astype(np.uint16),
    ]


def write(root: Path, scenes: int, seed: int = 0) -> None:
    """Writes `scenes` training scenes, and a quarter as many for validation."""
    rng = np.random.default_rng(seed)
    for split, count in (("train", scenes), ("val", max(scenes // 4, 1))):
        for number in range(count):
            paths = official_files(root, split, f"synthetic_000000_{number:06}")
            for path, pixels in zip(paths, draw_scene(rng), strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
