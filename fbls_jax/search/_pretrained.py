"""Telling trained weights from random ones."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import matrix_shape, on_any_mesh
from fbls_jax._base._trees import once, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.search._memory import SearchMemory

_MATRICES, _SMALLEST_SIDE, _POWER_STEPS = 8, 16, 16


@jax.jit
def _spikiness(x: jax.Array) -> jax.Array:
    """The largest singular value, over that of independent entries of the same variance."""
    _, rows, columns = shape = matrix_shape(x.shape)
    matrix = widen(x).reshape(shape)[0]
    matrix = (matrix - matrix.mean()) / matrix.std()

    def power_step(_: int, v: jax.Array) -> jax.Array:
        return matrix.conj().T @ (matrix @ (v / jnp.linalg.norm(v)))

    v = jax.lax.fori_loop(0, _POWER_STEPS, power_step, matrix.conj().T @ matrix[:, 0])
    return jnp.sqrt(jnp.linalg.norm(v)) / (rows**0.5 + columns**0.5)


def looks_trained(params: Any, share: float = 0.5) -> jax.Array:
    """Whether over `share` of the largest matrices have the outstanding directions of training."""
    leaves = map(jnp.asarray, jax.tree.leaves(params))
    matrices = [x for x in leaves if min(matrix_shape(x.shape)[1:]) >= _SMALLEST_SIDE]
    matrices = sorted(matrices, key=jnp.size, reverse=True)[:_MATRICES]
    if not matrices:
        return jnp.array(False)
    scores = jnp.stack([on_any_mesh(_spikiness, x, like=0.0) for x in matrices])
    return (scores > _constants.TRAINED_SPIKINESS).sum() > share * len(matrices)


def spare_new_heads(
    updates: Any, memory: SearchMemory, jacobian: Jacobian, first: jax.Array | bool
) -> tuple[Any, SearchMemory]:
    """Undoes the ceiling, which is for the latent, for new heads on a trained encoder.

    Only the `first` step can tell which heads are new. One trained matrix protects them all.
    """
    leaves, structure = jax.tree.flatten(updates)
    if first is not False:
        params = zip(jax.tree.leaves(jacobian.params), jacobian.shared, strict=True)
        heads, new = [x for x, shared in params if not shared], memory.new_heads
        new = jax.lax.cond(first & new, lambda: ~looks_trained(heads, share=0), lambda: new)
        memory = memory._replace(new_heads=new)
    gain = once(jnp.where(memory.new_heads, 1 / memory.ceiling, 1))
    pairs = zip(leaves, jacobian.shared, strict=True)
    scaled = (u if shared else (gain * u).astype(u.dtype) for u, shared in pairs)
    return jax.tree.unflatten(structure, scaled), memory
