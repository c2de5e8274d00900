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


def _pairs(atoms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether two atoms are real and distinct, and their distance: `(molecules, i, j, 1)`."""
    real, places = atoms[..., 0] > 0, atoms[..., 1:]
    distances = jnp.linalg.norm(places[:, :, None] - places[:, None], axis=-1, keepdims=True)
    pairs = real[:, :, None] & real[:, None] & ~np.eye(real.shape[1], dtype=bool)
    return pairs[..., None], distances


@jax.jit
def describe(atoms: jax.Array) -> jax.Array:
    """Each atom's element, and its distances to the neighbours of each element: 85 numbers."""
    elements, (pairs, distances) = _elements(atoms), _pairs(atoms)
    bumps = pairs * jnp.exp(-(((distances - _BUMPS) / (_BUMPS[1] - _BUMPS[0])) ** 2))
    around = jnp.einsum("mijb,mje->mieb", bumps, elements)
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


class MessagePassing(nn.Module):
    """Three rounds of messages between all pairs of atoms, and a readout by attention.

    The usual network of the multi-task benchmark, less its bond types and chemical features, which
    the data lack.

    Reference: Gilmer et al., Neural Message Passing for Quantum Chemistry, 2017.
    """

    num_tasks: int
    width: int = 64

    def setup(self) -> None:
        self.embed, self.root, self.message, self.last = (nn.Dense(self.width) for _ in range(4))
        self.edges, self.outputs = nn.Dense(128), nn.Dense(self.num_tasks)
        self.update, self.query = nn.GRUCell(self.width), nn.LSTMCell(self.width)

    def encode(self, atoms: jax.Array) -> jax.Array:
        h, (pairs, distances) = nn.relu(self.embed(_elements(atoms))), _pairs(atoms)
        edges = jnp.concatenate([nn.relu(self.edges(distances)), jnp.ones_like(distances)], -1)
        edges *= pairs / jnp.maximum(pairs.sum(2, keepdims=True), 1)
        for _ in range(3):
            # A pair's matrix is linear in its edge features, so the mean over pairs can come first.
            heard = jnp.einsum("mijk,mjd->mikd", edges, h).reshape(*h.shape[:2], -1)
            h, _ = self.update(h, nn.relu(self.root(h) + self.message(heard)))
        zeros = jnp.zeros_like(h[:, 0])
        carry, read = (zeros, zeros), jnp.hstack([zeros, zeros])
        for _ in range(3):
            carry, query = self.query(carry, read)
            attention = jax.nn.softmax(jnp.einsum("mid,md->mi", h, query), where=atoms[..., 0] > 0)
            read = jnp.hstack([query, jnp.einsum("mi,mid->md", attention, h)])
        return nn.relu(self.last(read))

    def heads(self, z: jax.Array) -> list[jax.Array]:
        return [self.outputs(z)]

    def __call__(self, atoms: jax.Array) -> list[jax.Array]:
        return self.heads(self.encode(atoms))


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
