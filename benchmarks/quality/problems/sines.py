"""A network of sines that stores a picture.

Reference: Sitzmann et al., Implicit Neural Representations with Periodic Activation Functions
(SIREN), 2020.
"""

import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.data import cifar10

_SIZES, _FREQUENCY, _BATCH = (2, 64, 64, 64, 64, 3), 30, 128


class Picture(Setup):
    """Four CIFAR-10 images side by side. Each colour is a task, scored on all of the pixels."""

    num_tasks = 3

    def __init__(self, folder: Path) -> None:
        tiles = cifar10.load(folder)[0].inputs[:4].reshape(2, 2, 32, 32, 3)
        places = np.indices((64, 64), np.float32).reshape(2, -1).T / 32 - 1
        self.data = places, tiles.swapaxes(1, 2).reshape(-1, 3)
        self.validation = self.test = [self.data]

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        layers = []
        for i, shape in enumerate(itertools.pairwise(_SIZES)):
            bound = (6 / shape[0]) ** 0.5 / _FREQUENCY if i else 1 / shape[0]
            kernel = bound * jax.random.uniform(jax.random.fold_in(key, i), shape, minval=-1)
            layers.append({"kernel": kernel, "bias": jnp.zeros(shape[1])})
        return {"layers": layers[:-1], "outputs": layers[-1]}, {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        rows = jax.random.randint(key, (_BATCH,), 0, len(data[0]))
        return data[0][rows], data[1][rows]

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        z = batch[0]
        for layer in params["layers"]:
            z = jnp.sin(_FREQUENCY * (z @ layer["kernel"] + layer["bias"]))
        return z, {}

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return ((z @ params["outputs"]["kernel"] + params["outputs"]["bias"] - batch[1]) ** 2).mean(
            0
        )
