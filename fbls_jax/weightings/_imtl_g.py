"""Impartial multi-task learning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from fbls_jax.weightings._common import cholesky, divide, make_definite, split_norms
from fbls_jax.weightings._gram import as_gramian


class IMTLGInfo(NamedTuple):
    """What `imtl_g` found.

    Attributes:
        projection: gₜ·d/‖gₜ‖, the same for every task. If it is negative, d raises every loss.
    """

    projection: jax.Array


def imtl_g(gramian: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[jax.Array, IMTLGInfo]:
    """The direction that has the same projection on every gradient, with weights that sum to 1.

    gₜ·d/‖gₜ‖ is equal over the tasks. Zero gradients get weight zero. Beyond two tasks, weights
    can be negative, and so can the projection; `config` has the same line and always descends.
    Dependent gradients may leave d = 0 as the only solution.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.

    Returns:
        The weights, and an `IMTLGInfo`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> weights, _ = jax.jit(imtl_g)(grads @ grads.T)
        >>> print(jnp.array_str(weights, precision=3))
        [0.75 0.25]

    References:
        Liu et al., "Towards Impartial Multi-task Learning", 2021.
    """
    cosines, norms = split_norms(as_gramian(gramian, mask)[0])
    factor = cholesky(make_definite(cosines))
    weights = divide(cho_solve((factor, True), jnp.sign(norms)), norms)
    projection = divide(1, weights.sum())
    return weights * projection, IMTLGInfo(projection)
