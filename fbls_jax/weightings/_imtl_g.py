"""Impartial multi-task learning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import divide, resolution, split_norms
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
    Dependent gradients may leave d = 0 as the only solution, or many solutions: then the weights
    of the unit gradients are as even as they can be, whatever the order of the tasks.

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
    values, vectors = jnp.linalg.eigh(cosines)
    target, spanned = matmul(jnp.sign(norms), vectors), values > resolution(cosines)
    solution, rest = jnp.where(spanned, divide(target, values), 0), jnp.where(spanned, 0, target)
    # If more of the target is out of reach than rounding explains, that part gives d = 0.
    solved = jnp.linalg.norm(rest) <= resolution(cosines) * jnp.linalg.norm(solution)
    weights = divide(matmul(vectors, jnp.where(solved, solution, rest)), norms)
    scale = divide(1, weights.sum())
    return weights * scale, IMTLGInfo(jnp.where(solved, scale, 0))
