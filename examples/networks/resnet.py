"""ResNet-18 with BatchNorm (He et al., Deep Residual Learning for Image Recognition, 2016)."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.networks.mlp import MLP


class Trunk(nn.Module):
    """The convolutions of ResNet-18: a 3×3 stem, then four stages of two residual blocks.

    BatchNorm is in training mode exactly when `apply` is given `mutable="batch_stats"`.

    Attributes:
      width: channels of the first stage. Each later stage doubles them.
      strides: of the stem and of the four stages.
      dilations: of the four stages.
      dtype: of the computation. Parameters are float32.
    """

    width: int
    strides: Sequence[int] = (1, 1, 2, 2, 2)
    dilations: Sequence[int] = (1, 1, 1, 1)
    dtype: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        train = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        norm = functools.partial(
            nn.BatchNorm, use_running_average=not train, momentum=0.9, dtype=self.dtype
        )
        conv = functools.partial(
            nn.Conv, use_bias=False, kernel_init=nn.initializers.he_normal(), dtype=self.dtype
        )

        x = nn.relu(norm()(conv(self.width, (3, 3), self.strides[0])(x)))
        for stage, dilation in enumerate(self.dilations):
            channels = self.width * 2**stage
            for stride in (self.strides[stage + 1], 1):
                y = nn.relu(norm()(conv(channels, (3, 3), stride, kernel_dilation=dilation)(x)))
                y = norm()(conv(channels, (3, 3), kernel_dilation=dilation)(y))
                if x.shape != y.shape:
                    x = norm()(conv(channels, (1, 1), stride)(x))
                x = nn.relu(x + y)
        return x


class ResNet18(nn.Module):
    """ResNet-18 for 32×32 images, with a binary head for each task, stacked by `vmap`.

    At the standard `width` of 64 the heads are 512–256–1. They shrink with it. `dtype` is that
    of the trunk's computation.
    """

    num_tasks: int = 10
    width: int = 64
    dtype: Any = None

    def setup(self) -> None:
        self.trunk = Trunk(self.width, dtype=self.dtype)
        self.towers = nn.vmap(
            MLP,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=None,
            axis_size=self.num_tasks,
        )((4 * self.width, 1))

    def encode(self, x: jax.Array) -> jax.Array:
        """Maps images to a latent `(batch, 8 * width)`."""
        return self.trunk(x).mean(axis=(1, 2), dtype=jnp.float32)

    def heads(self, z: jax.Array) -> jax.Array:
        """Returns the logits, `(num_tasks, batch)`."""
        return self.towers(z)[..., 0]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.heads(self.encode(x))
