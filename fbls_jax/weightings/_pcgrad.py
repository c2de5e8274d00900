"""Projecting conflicting gradients."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import divide
from fbls_jax.weightings._gram import as_gramian


def pcgrad(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, key: jax.Array | None = None
) -> tuple[jax.Array, None]:
    """The sum of the gradients, each projected in turn off those it conflicts with.

    Starting from v = gₜ, every other task s applies v ← v − min(v·gₛ, 0)·gₛ/‖gₛ‖². Beyond two
    tasks, the result depends on their order and can still conflict with some.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        key: draws an order for each task, as in the paper; `with_key(pcgrad)` gives a new key on
            every step. Without one, the tasks are met in index order.

    Returns:
        The weights, and `None`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [-1.0, 1.0]])
        >>> print(jax.jit(pcgrad)(grads @ grads.T)[0])
        [2.  1.5]

    References:
        Yu et al., "Gradient Surgery for Multi-Task Learning", 2020.
    """
    gramian, mask = as_gramian(gramian, mask)
    tasks = jnp.arange(len(gramian))
    orders = jnp.tile(tasks, (len(tasks), 1))
    if key is not None:
        orders = jax.random.permutation(key, orders, axis=1, independent=True)

    def operate(task: jax.Array, order: jax.Array) -> jax.Array:
        def project(weights: jax.Array, other: jax.Array) -> tuple[jax.Array, None]:
            conflict = jnp.where(other == task, 0, jnp.minimum(matmul(gramian[other], weights), 0))
            return weights.at[other].add(-divide(conflict, gramian[other, other])), None

        return jax.lax.scan(project, (mask & (tasks == task)).astype(gramian.dtype), order)[0]

    return jax.vmap(operate)(tasks, orders).sum(0), None
