"""Telling trained weights from random ones."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import matrix_shape, on_any_mesh
from fbls_jax._base._trees import widen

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


def looks_trained(params: Any) -> jax.Array:
    """Whether most of the largest matrices have directions that stand out, as training leaves."""
    leaves = map(jnp.asarray, jax.tree.leaves(params))
    matrices = [x for x in leaves if min(matrix_shape(x.shape)[1:]) >= _SMALLEST_SIDE]
    matrices = sorted(matrices, key=jnp.size, reverse=True)[:_MATRICES]
    if not matrices:
        return jnp.array(False)
    scores = jnp.stack([on_any_mesh(_spikiness, x, like=0.0) for x in matrices])
    return 2 * (scores > _constants.TRAINED_SPIKINESS).sum() > len(matrices)
