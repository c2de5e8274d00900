"""Networks on molecules. Atoms are rows of the atomic number, or 0 for padding, and the place."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from examples.data.qm9 import ELEMENTS

_BUMPS = np.linspace(0.8, 5.0, 16, dtype=np.float32)  # In Å.


def _elements(atoms: jax.Array) -> jax.Array:
    return (atoms[..., :1] == np.array(list(ELEMENTS.values()))).astype(jnp.float32)


def _bumps(atoms: jax.Array) -> jax.Array:
    """Each pair's distance, spread over 16 Gaussians. Zero for an atom with itself or padding."""
    real, places = atoms[..., 0] > 0, atoms[..., 1:]
    distances = jnp.linalg.norm(places[:, :, None] - places[:, None], axis=-1, keepdims=True)
    pairs = real[:, :, None] & real[:, None] & ~np.eye(real.shape[1], dtype=bool)
    return pairs[..., None] * jnp.exp(-(((distances - _BUMPS) / (_BUMPS[1] - _BUMPS[0])) ** 2))


@jax.jit
def describe(atoms: jax.Array) -> jax.Array:
    """Each atom's element, and its distances to the neighbours of each element: 85 numbers."""
    elements = _elements(atoms)
    around = jnp.einsum("mijb,mje->mieb", _bumps(atoms), elements)
    return jnp.concatenate([elements, around.reshape(*atoms.shape[:2], -1)], axis=-1)


class AtomSum(nn.Module):
    """Two layers on each atom's `describe`, a sum over the atoms, a layer and a linear head."""

    num_tasks: int
    width: int = 96

    def setup(self) -> None:
        self.layers = [nn.Dense(self.width) for _ in range(3)]
        self.outputs = nn.Dense(self.num_tasks)

    def encode(self, x: jax.Array) -> jax.Array:
        h = nn.silu(self.layers[1](nn.silu(self.layers[0](x))))
        real = x[..., : len(ELEMENTS)].sum(-1, keepdims=True)
        return nn.silu(self.layers[2]((real * h).sum(1)))

    def heads(self, z: jax.Array) -> list[jax.Array]:
        return [self.outputs(z)]

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        return self.heads(self.encode(x))


class Potential(nn.Module):
    """The energy from a molecule's inverse distances, and the forces as its slope downhill."""

    features: Sequence[int] = (64, 64, 64)

    @nn.compact
    def __call__(self, places: jax.Array) -> list[jax.Array]:
        first, second = np.triu_indices(places.shape[1], 1)

        def energy(module: nn.Module, places: jax.Array) -> jax.Array:
            h = 1 / jnp.linalg.norm(places[:, first] - places[:, second], axis=-1)
            for features in self.features:
                h = nn.silu(nn.Dense(features, parent=module)(h))
            return nn.Dense(1, parent=module)(h)

        energies, pullback = nn.vjp(energy, self, places)
        return [energies, -pullback(jnp.ones_like(energies))[1].reshape(len(places), -1)]
