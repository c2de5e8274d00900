"""Conflict-free inverse gradients."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import (
    add_ridge,
    as_preference,
    cholesky,
    divide,
    is_independent,
    resolution,
    split_norms,
)
from fbls_jax.weightings._gram import as_gramian


def _least_squares(cosines: jax.Array, target: jax.Array) -> jax.Array:
    """Applies the pseudo-inverse. Independent gradients need no eigenvectors."""
    cutoff = resolution(cosines)

    def dependent() -> jax.Array:
        values, vectors = jnp.linalg.eigh(cosines, symmetrize_input=False)
        along = matmul(target, vectors)
        # A target in the null space must give zero, not rounding error blown up to unit length.
        keep = (values > cutoff) & (jnp.abs(along) > cutoff * target.max())
        return matmul(vectors, jnp.where(keep, along / values, 0))

    return jax.lax.cond(
        is_independent(cosines),
        lambda: cho_solve((cholesky(add_ridge(cosines, 0)), True), target),
        dependent,
    )


def config(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, preference: ArrayLike | None = None
) -> tuple[jax.Array, None]:
    """The direction at the same angle to every gradient, as long as their projections together.

    With the unit gradients as the rows of U, let u be the unit vector along U⁺p. Then
    d = (Σ gₜ·u)·u. It conflicts with no task if the gradients are independent; otherwise the
    angles are equal only in the least-squares sense.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        preference: p, the ratios of the cosines between d and the gradients. By default, equal.

    Returns:
        The weights, and `None`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> weights, _ = jax.jit(config)(grads @ grads.T)
        >>> print(jnp.array_str(weights @ grads, precision=3))
        [2. 2.]

    References:
        Liu, Chu and Thuerey, "ConFIG: Towards Conflict-free Training of Physics Informed Neural
        Networks", 2024.
    """
    gramian, mask = as_gramian(gramian, mask)
    cosines, norms = split_norms(gramian)
    target = as_preference(preference, gramian, mask) * jnp.sign(norms)
    weights = _least_squares(cosines, target)
    projections = matmul(cosines, weights)
    length = divide(matmul(norms, projections), matmul(weights, projections))
    return divide(length * weights, norms), None
