"""Following the min-norm weights from a warm start, with no loop and no solver."""

import jax
import jax.numpy as jnp

from fbls_jax.weightings._gram import diagonal
from fbls_jax.weightings._normalization import reciprocal

_TURNS = 2


def track(gramian: jax.Array, start: jax.Array, mask: jax.Array) -> jax.Array:
    """Weights on the tasks in `mask` near those of `frank_wolfe`, if `start` was near them.

    Each turn is a step of steepest descent within the simplex, of the best length. Two tasks need
    no start, since one step then spans the simplex.
    """

    def times(v: jax.Array) -> jax.Array:
        return (gramian * v).sum(1)  # Fuses with its neighbours, as a product would not.

    if len(gramian) == 2:
        beyond = jnp.maximum(diagonal(gramian)[::-1] - gramian[0, 1], 0)
        start = jnp.where(mask[0] & mask[1], beyond, 1)
    # The tiny share makes the weights equal when `start` has none on these tasks.
    weights = jnp.where(mask, start + jnp.finfo(start.dtype).eps ** 2, 0)
    weights *= reciprocal(weights.sum())
    for _ in range(_TURNS if len(gramian) > 2 else 0):
        slopes = times(weights)
        slopes -= (weights * slopes).sum()
        free = mask & ((weights > jnp.finfo(start.dtype).eps) | (slopes < 0))
        step = jnp.where(free, jnp.mean(slopes, where=free) - slopes, 0)
        curvature = (step * times(step)).sum()
        moved = jnp.maximum(weights + step * (step * step).sum() * reciprocal(curvature), 0)
        weights = moved * reciprocal(moved.sum())
    return weights
