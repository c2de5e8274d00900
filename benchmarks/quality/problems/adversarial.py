"""Adapting a digit classifier to another look, through a reversed gradient.

Reference: Ganin et al., Domain-Adversarial Training of Neural Networks, 2016.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.problems.base import Setup
from benchmarks.quality.problems.datasets import images
from benchmarks.quality.problems.supervised import cross_entropy
from examples.data import cifar10
from examples.networks.towers import Net, relu_layers

_BATCH = 64


def _halved(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32)


def _reversed(z: jax.Array, strength: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient((1 + strength) * z) - strength * z


class Domains(Setup):
    """Labelled MNIST digits, and unlabelled ones on grey photographs, which it is scored on."""

    num_tasks = 2

    def __init__(self, data: Path) -> None:
        train, test = images(data / "mnist")
        photos = _halved(cifar10.load(data / "cifar-10")[0].inputs[:, 2:30, 2:30].mean(-1) + 1) / 2

        def on_photos(digits: np.ndarray) -> np.ndarray:
            return np.maximum(np.resize(photos, (len(digits), 14, 14)) / 3, _halved(digits) / 255)

        plain, rest = np.split(train.inputs, 2)
        self.model: Any = Net(relu_layers(128, 64), [(10,), (64, 1)])
        self.data = _halved(plain) / 255, train.targets[: len(plain)], on_photos(rest)
        halves = zip(np.split(on_photos(test.inputs), 2), np.split(test.targets, 2), strict=True)
        self.validation, self.test = ([half] for half in halves)

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self.model.init(key, data[0][:1])["params"], {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        plain, other = jax.random.randint(key, (2, _BATCH), 0, len(data[0]))
        x = jnp.concatenate([data[0][plain], data[2][other]])
        return x, data[1][plain], jnp.tanh(5 * progress)  # The paper's ramp of the reversal.

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        return self.model.apply({"params": params}, batch[0], method="encode"), {}

    def _heads(self, params: Any, z: jax.Array) -> list[jax.Array]:
        return self.model.apply({"params": params}, z, method="heads")

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        _, labels, strength = batch
        digit = cross_entropy(self._heads(params, z[:_BATCH])[0], labels)
        guess = self._heads(params, _reversed(z, strength))[1][:, 0]
        domain = optax.sigmoid_binary_cross_entropy(guess, jnp.arange(2 * _BATCH) >= _BATCH)
        return jnp.stack([digit.mean(), domain.mean()])

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.mean(self._heads(params, z)[0].argmax(-1) != batch[1], keepdims=True)
