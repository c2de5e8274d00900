"""The point of smallest norm in the convex hull of the task gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_count
from fbls_jax._base._trees import matmul
from fbls_jax.weightings._gram import as_gramian
from fbls_jax.weightings._qp import solve_nonnegative_qp


class FrankWolfeInfo(NamedTuple):
    """How `frank_wolfe` ended.

    Attributes:
        duality_gap: αᵀGα − minₜ (Gα)ₜ. The squared norm is within twice this of its minimum.
        iterations: the linear systems solved. One or two tasks need none.
        converged: whether the weights are optimal up to rounding.
    """

    duality_gap: jax.Array
    iterations: jax.Array
    converged: jax.Array


def frank_wolfe(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, max_iterations: int | None = None
) -> tuple[jax.Array, FrankWolfeInfo]:
    """Minimises αᵀGα over the simplex, by fully corrective Frank–Wolfe.

    Each round adds the vertices that improve on the current point, then minimises exactly over
    all those held. The direction d = Σ αₜgₜ has gₜ·d ≥ ‖d‖² for every task.

    Args:
        gramian: G, the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        max_iterations: by default, 20 plus 4 per task.

    Returns:
        The weights α, and a `FrankWolfeInfo`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> weights, info = frank_wolfe(grads @ grads.T)
        >>> print(weights, info.converged)
        [0.8 0.2] True

    References:
        Wolfe, "Finding the nearest point in a polytope", 1976.
    """
    gramian, mask = as_gramian(gramian, mask)
    if max_iterations is not None:
        check_count("max_iterations", max_iterations)
    diagonal = jnp.diag(gramian)
    if len(gramian) <= 2:
        # Each end of a segment is weighted by how far the other end lies beyond the foot.
        weights = jnp.where(mask.all(), jnp.maximum(diagonal[::-1] - gramian[0, -1], 0), 0)
        iterations, converged = jnp.zeros((), jnp.int32), jnp.asarray(True)
    else:
        # A constant added to G is a constant on the simplex. With it, min ½vᵀGv − Σv over v ≥ 0 is
        # bounded even when the hull holds the origin, and its solution is a multiple of α.
        smallest = jnp.min(diagonal, where=mask, initial=jnp.inf)
        weights, iterations, converged = solve_nonnegative_qp(
            gramian / smallest + 1,
            jnp.ones_like(diagonal),
            mask=mask & (smallest > 0),
            max_iterations=max_iterations,
        )
    # Left without weights by equal or zero gradients, or by the cap: take the shortest gradients.
    shortest = mask & ~(diagonal > jnp.min(diagonal, where=mask, initial=jnp.inf))
    finite = jnp.isfinite(gramian).all()
    weights = jnp.where(finite & (weights.sum() > 0), weights, shortest)
    weights = weights / jnp.where(mask.any(), weights.sum(), 1)

    slopes = matmul(gramian, weights)
    squared_norm = matmul(weights, slopes)
    gap = squared_norm - jnp.min(slopes, where=mask, initial=squared_norm)
    return weights, FrankWolfeInfo(gap, iterations, converged & finite)
