"""What the weightings share: preferences, and the geometry of the unit gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_range


class SolverInfo(NamedTuple):
    """How an iterative weighting ended.

    Attributes:
        iterations: the linear systems solved, one after another.
        converged: whether the method's defining conditions hold, up to rounding.
    """

    iterations: jax.Array
    converged: jax.Array


def as_preference(preference: ArrayLike | None, gramian: jax.Array, mask: jax.Array) -> jax.Array:
    """Checks a preference vector and zeroes its masked entries. The default is the mean."""
    if preference is None:
        return divide(mask.astype(gramian.dtype), mask.sum())
    vector = jnp.asarray(preference, gramian.dtype)
    if vector.shape != mask.shape:
        raise ValueError(
            f"preference has shape {vector.shape}: pass one number per task, {len(mask)}."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(preference)):
        for task, value in enumerate(np.asarray(preference).tolist()):
            check_range(f"preference[{task}]", value, 0)
    return jnp.where(mask, vector, 0)


def divide(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """The quotient, or zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, jnp.divide(numerator, denominator))


def split_norms(gramian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosines between the gradients, and their norms. A zero gradient has cosines of zero."""
    norms = jnp.sqrt(jnp.diag(gramian))
    inverse = divide(1, norms)
    return gramian * inverse * inverse[:, None], norms


def resolution(cosines: jax.Array) -> jax.Array:
    """The eigenvalue of a cosine matrix below which rounding hides whether it is zero."""
    return 8 * jnp.finfo(cosines.dtype).eps * jnp.maximum(jnp.linalg.norm(cosines), 1)


def add_ridge(cosines: jax.Array, ridge: ArrayLike) -> jax.Array:
    """Adds `ridge` to the diagonal, and puts ones on the diagonal for zero gradients."""
    return cosines + jnp.diag(jnp.where(jnp.diag(cosines) == 0, 1, ridge))


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower Cholesky factor, which is NaN unless the matrix is positive definite."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _is_definite(matrix: jax.Array) -> jax.Array:
    """Whether a symmetric matrix is positive definite."""
    return cholesky(matrix)[-1, -1] > 0


def is_independent(cosines: jax.Array) -> jax.Array:
    """Whether the non-zero gradients are linearly independent, by more than rounding."""
    return _is_definite(add_ridge(cosines, -resolution(cosines)))


def make_definite(cosines: jax.Array) -> jax.Array:
    """Adds the least ridge that outweighs rounding, so that the gradients become independent."""
    ridge = jax.lax.while_loop(
        lambda ridge: ~_is_definite(add_ridge(cosines, ridge / 2)) & (ridge < 1),
        lambda ridge: 4 * ridge,
        jnp.asarray(8 * jnp.finfo(cosines.dtype).eps),
    )
    return add_ridge(cosines, ridge)
