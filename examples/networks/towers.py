"""Any encoder under separate heads, and small encoders for it."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.networks.mlp import MLP


class Net(nn.Module):
    """An encoder, and a head for each task with the given layer widths."""

    encoder: nn.Module
    towers: Sequence[Sequence[int]]

    def setup(self) -> None:
        self.tower = [MLP(features) for features in self.towers]

    def encode(self, x: jax.Array) -> jax.Array:
        return self.encoder(x.reshape(len(x), -1))

    def heads(self, z: jax.Array) -> list[jax.Array]:
        return [tower(z) for tower in self.tower]

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        return self.heads(self.encode(x))


class Regularized(nn.Module):
    """Dense layers with BatchNorm and dropout, which train when `batch_stats` is mutable."""

    features: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        train = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        for features in self.features:
            x = nn.BatchNorm(not train, momentum=0.9)(nn.Dense(features, use_bias=False)(x))
            x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        return x


def relu_layers(*features: int) -> nn.Module:
    return MLP(features, activate_final=True)


def tanh_layers(*features: int) -> nn.Module:
    return nn.Sequential([layer for size in features for layer in (nn.Dense(size), jnp.tanh)])


def q_network(width: int, actions: int) -> Net:
    """Two ReLU layers, and one linear head that gives each action's value whatever the task."""
    return Net(relu_layers(width, width), [(actions,)])


class Lookup(nn.Module):
    """Looks ids `(batch, fields)` up in one table, and mixes their rows in a ReLU layer."""

    rows: int
    width: int

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(self.rows, self.width, embedding_init=nn.initializers.normal(0.02))(ids)
        return nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
