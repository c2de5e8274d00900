"""A ResNet-18 that was trained on ImageNet, under wide new heads."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from benchmarks.quality.problems.supervised import classes
from examples.data import cifar10
from examples.networks import hub
from examples.networks.mlp import MLP

_MODEL, _BATCH = "timm/resnet18.tv_in1k", 32
# For each class: itself, whether it is a vehicle, and whether it moves by air, land or water.
_LABELS = np.array([range(10), [1, 1, 0, 0, 0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1, 2, 1, 2, 1]]).T


def _convolve(p: Any, conv: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
    """With BatchNorm, which uses the batch's own statistics in testing too."""
    kernel = p[f"{conv}.weight"]
    padding, axes = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=axes)
    return jax.nn.standardize(x, (0, 1, 2)) * p[f"{norm}.weight"] + p[f"{norm}.bias"]


class Transfer(Setup):
    """Three tasks on CIFAR-10 at its own size. Scored by the error on the ten classes."""

    num_tasks = 3

    def __init__(self, folder: Path) -> None:
        from safetensors.numpy import load_file

        base = {
            name: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
            for name, x in load_file(hub.fetch(_MODEL, "model.safetensors")).items()
            if name.endswith(("weight", "bias")) and not name.startswith("fc")
        }
        train, test = cifar10.load(folder)
        self.heads = [MLP((1024, 1024, n + 1)) for n in _LABELS.max(0)]
        self.data = base, 2 * train.inputs[1000:], _LABELS[train.targets[1000:]]
        self.validation, self.test = (
            [(2 * s.inputs[i], _LABELS[s.targets[i]]) for i in np.arange(1000).reshape(4, -1)]
            for s in (train, test)
        )

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        pairs = zip(self.heads, jax.random.split(key, 3), strict=True)
        return {"base": data[0], "outputs": [h.init(k, jnp.ones(512)) for h, k in pairs]}, {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        rows = jax.random.randint(key, (_BATCH,), 0, len(data[1]))
        return data[1][rows], data[2][rows]

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        p = params["base"]
        x = jax.nn.relu(_convolve(p, "conv1", "bn1", batch[0], 2))
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for stage, block in np.ndindex(4, 2):
            at, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            y = jax.nn.relu(_convolve(p, f"{at}.conv1", f"{at}.bn1", x, stride))
            if stride == 2:
                x = _convolve(p, f"{at}.downsample.0", f"{at}.downsample.1", x, stride)
            x = jax.nn.relu(x + _convolve(p, f"{at}.conv2", f"{at}.bn2", y))
        return x.mean((1, 2)), {}

    def _logits(self, params: Any, z: jax.Array) -> list[Any]:
        return [head.apply(p, z) for head, p in zip(self.heads, params["outputs"], strict=True)]

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return classes(self._logits(params, z), batch[1])

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.mean(self._logits(params, z)[0].argmax(-1) != batch[1][:, 0], keepdims=True)
