"""ResNet-18 on CIFAR-10, as ten binary tasks."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.problems.supervised import Supervised
from examples.data import cifar10
from examples.data.dataset import Arrays
from examples.networks.precision import compute_dtype
from examples.networks.resnet import ResNet18


def _losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(labels, 10).T).mean(1)


def _error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(logits.argmax(0) != labels, keepdims=True)


def _crop_and_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    shift_key, flip_key = jax.random.split(key)
    rows, columns = jax.random.randint(shift_key, (2, len(images), 1), 0, 9) + jnp.arange(32)
    columns = jnp.where(
        jax.random.bernoulli(flip_key, shape=(len(images), 1)), columns[:, ::-1], columns
    )
    padded = jnp.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)))
    return padded[jnp.arange(len(images))[:, None, None], rows[:, :, None], columns[:, None]]


class Cifar(Supervised):
    """Scored by the error of the most confident head. 500 training images are for validation."""

    def __init__(self, folder: Path, width: int, batch: int) -> None:
        train, test = cifar10.load(folder)
        fitted = Arrays(train.inputs[500:], train.targets[500:])
        super().__init__(
            (fitted, test), ResNet18(10, width, compute_dtype()), _losses, batch, _error
        )
        self.validation, self.test = (
            [(*split.take(rows), None) for rows in np.arange(size // 250 * 250).reshape(-1, 250)]
            for split, size in ((train, 500), (test, len(test)))
        )

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        images, labels, key = super().draw(data, params, key, progress)
        return _crop_and_flip(key, images), labels, key
