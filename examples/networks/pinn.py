"""Networks that stand for the solution of a PDE in two variables."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp


class PINN(nn.Module):
    """A tanh network with `depth` hidden layers.

    With `fourier`, it reads `width` fixed random Fourier features of that deviation, and has
    period 2 in the second coordinate.
    """

    outputs: int = 1
    width: int = 32
    depth: int = 3
    fourier: float = 0.0

    @nn.compact
    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The solution at these coordinates: `(points,)` or `(outputs, points)`."""
        h = jnp.stack([a, b], axis=-1)
        if self.fourier:
            waves = self.fourier * jax.random.normal(jax.random.key(0), (3, self.width // 2))
            angles = jnp.stack([a, jnp.cos(jnp.pi * b), jnp.sin(jnp.pi * b)], axis=-1) @ waves
            h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        sizes = (h.shape[-1], *[self.width] * self.depth, self.outputs)
        for i, shape in enumerate(itertools.pairwise(sizes)):
            kernel = self.param(f"kernel_{i}", nn.initializers.glorot_normal(), shape)
            bias = self.param(f"bias_{i}", nn.initializers.zeros, shape[1:])
            h = (jnp.tanh(h) if i else h) @ kernel + bias
        return h[:, 0] if self.outputs == 1 else h.T
