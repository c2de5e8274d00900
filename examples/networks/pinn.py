"""Physics-informed networks: a loss for the equation, and one for each condition on it."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.data.pdes import EQUATIONS


class PINN(nn.Module):
    """A tanh network with `depth` hidden layers, for one of `examples.data.pdes.EQUATIONS`."""

    equation: str
    width: int = 32
    depth: int = 3

    def setup(self) -> None:
        sizes = (2, *[self.width] * self.depth, EQUATIONS[self.equation].outputs)
        self.layers = [
            (
                self.param(f"kernel_{i}", nn.initializers.glorot_normal(), shape),
                self.param(f"bias_{i}", nn.initializers.zeros, shape[1:]),
            )
            for i, shape in enumerate(itertools.pairwise(sizes))
        ]

    def field(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The network's solution at these coordinates: `(points,)` or `(outputs, points)`."""
        h = jnp.stack([a, b], axis=-1)
        for i, (kernel, bias) in enumerate(self.layers):
            h = (jnp.tanh(h) if i else h) @ kernel + bias
        return h[:, 0] if h.shape[1] == 1 else h.T

    def __call__(self, points: jax.Array) -> dict[str, jax.Array]:
        """Returns the losses at `points`, of shape `(batch, 2)` and uniform in [0, 1]."""
        return EQUATIONS[self.equation].losses(self.field, points)
