"""The training and held-back examples of the small supervised problems."""

from pathlib import Path

import numpy as np

from examples.data.dataset import Arrays


def _split(inputs: np.ndarray, targets: np.ndarray) -> tuple[Arrays, Arrays]:
    return Arrays(inputs[8192:], targets[8192:]), Arrays(inputs[:8192], targets[:8192])


def images(folder: Path) -> tuple[Arrays, ...]:
    """The training and test images of IDX files."""
    from examples.data import idx  # It needs mlxtend, which no large problem does.

    return idx.load(folder)


def overlaid(folder: Path) -> tuple[Arrays, ...]:
    """Two images on one canvas, and the class of each."""
    from examples.data import multimnist  # As for `idx`.

    return multimnist.load(folder)


def top_half(folder: Path) -> tuple[Arrays, ...]:
    """From an image's top half: its class, and its bottom half at half the resolution."""

    def convert(split: Arrays) -> Arrays:
        images = split.inputs.astype(np.float32) / 255
        bottom = images[:, 14:].reshape(-1, 7, 2, 14, 2).mean((2, 4)).reshape(len(images), -1)
        return Arrays(images[:, :14], np.column_stack([split.targets, bottom]).astype(np.float32))

    return tuple(map(convert, images(folder)))


def one_against_rest(folder: Path) -> tuple[Arrays, ...]:
    return tuple(
        Arrays(
            split.inputs.reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32) / 255,
            np.eye(10, dtype=np.float32)[split.targets],
        )
        for split in images(folder)
    )


def teacher(noise: np.ndarray) -> tuple[Arrays, Arrays]:
    """A random two-layer network's standardised outputs, plus each task's level of noise."""
    rng = np.random.default_rng(len(noise))
    x = rng.normal(size=(100_000, 16))
    hidden = np.tanh(np.tanh(x @ rng.normal(size=(16, 32)) / 4) @ rng.normal(size=(32, 32)) / 3)
    y = hidden @ rng.normal(size=(32, len(noise)))
    y = y / y.std(0) + noise * rng.normal(size=y.shape)
    return _split(x.astype(np.float32), y.astype(np.float32))


def sequences() -> tuple[Arrays, Arrays]:
    """Eight tokens: the successor of the largest, the most common, and the count of rises.

    One label in ten is replaced at random.
    """
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 8, (100_000, 8))
    after_largest = tokens[np.arange(len(tokens)), (tokens.argmax(1) + 1) % 8]
    most_common = np.eye(8)[tokens].sum(1).argmax(1)
    labels = np.stack([after_largest, most_common, (np.diff(tokens) > 0).sum(1)], axis=1)
    labels = np.where(rng.random(labels.shape) < 0.1, rng.integers(0, 8, labels.shape), labels)
    return _split(tokens.astype(np.int32), labels.astype(np.int32))


def conflicting() -> tuple[Arrays, ...]:
    """Three noisy targets for one prediction, which pull away from their common part."""
    rng, mix = np.random.default_rng(0), np.array([[1, 1, 1], [0.6, -0.2, -0.3], [0, 0.3, -0.3]])

    def convert(split: Arrays) -> Arrays:
        targets = split.targets @ mix + 0.3 * rng.normal(size=split.targets.shape)
        return Arrays(split.inputs, targets.astype(np.float32))

    return tuple(map(convert, teacher(np.zeros(3))))


def clicks(rows: int, size: int) -> tuple[Arrays, Arrays]:
    """Four ids with Zipf frequencies, and three binary labels from the ids' hidden factors."""
    rng = np.random.default_rng(0)
    ranks = (rows / 4) ** rng.random((size, 4))
    ids = (4 * (ranks // 1 - 1) + np.arange(4)).astype(np.int32)
    factors = rng.standard_normal((rows, 4), np.float32)[ids].reshape(size, -1)
    logits = np.tanh(factors @ rng.normal(size=(16, 16)) / 4) @ rng.normal(size=(16, 3))
    labels = logits + rng.logistic(size=logits.shape) > np.array([0, 2, 4])
    return _split(ids, labels.astype(np.float32))


def few_digits(folder: Path, size: int, redrawn: float) -> tuple[Arrays, Arrays]:
    """`size` small digits. One task is the digit, and one its quartile of ink.

    The part `redrawn` of the training labels is replaced at random.
    """
    rng, splits = np.random.default_rng(0), []
    for split, rows, noise in zip(images(folder), (size, None), (redrawn, 0), strict=True):
        x = split.inputs[:rows].reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32) / 255
        ink = x.sum((1, 2)).argsort().argsort() * 4 // len(x)
        y = np.stack([split.targets[:rows], ink], axis=1)
        y = np.where(rng.random(y.shape) < noise, rng.integers((10, 4), size=y.shape), y)
        splits.append(Arrays(x, y.astype(np.int32)))
    return splits[0], splits[1]
