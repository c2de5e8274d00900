"""Projections onto the dual cone: the directions that conflict with no task."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import SolverInfo, as_preference
from fbls_jax.weightings._gram import as_gramian
from fbls_jax.weightings._qp import solve_nonnegative_qp


def _project(gramian: jax.Array, weights: jax.Array) -> tuple[jax.Array, SolverInfo]:
    """The weights of the projection of Σ weights[t]·gₜ: the v ≥ weights that minimises vᵀGv."""
    extra, iterations, converged = solve_nonnegative_qp(gramian, -matmul(gramian, weights))
    return weights + extra, SolverInfo(iterations, converged)


def dualproj(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, preference: ArrayLike | None = None
) -> tuple[jax.Array, SolverInfo]:
    """The direction nearest to the mean gradient that conflicts with no task.

    d minimises ‖d − Σ pₜgₜ‖ subject to gₜ·d ≥ 0 for every task.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        preference: p, one non-negative number per task. By default, the mean.

    Returns:
        The weights, and a `SolverInfo`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [-3.0, 1.0]])
        >>> weights, _ = jax.jit(dualproj)(grads @ grads.T)
        >>> print(jnp.array_str(weights, precision=3))
        [1.5 0.5]

    References:
        Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", 2017.
    """
    gramian, mask = as_gramian(gramian, mask)
    return _project(gramian, as_preference(preference, gramian, mask))


def upgrad(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, preference: ArrayLike | None = None
) -> tuple[jax.Array, SolverInfo]:
    """The mean of the gradients, each first moved the least that ends its conflicts.

    d = Σ pₜπ(gₜ), where π projects onto the cone {d : gₜ·d ≥ 0 for every task}. So d conflicts
    with no task, and scaling one loss scales only that task's share of d.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        preference: p, one non-negative number per task. By default, the mean.

    Returns:
        The weights, and a `SolverInfo` for the slowest of the projections.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [-1.0, 1.0]])
        >>> weights, _ = jax.jit(upgrad)(grads @ grads.T)
        >>> print(jnp.array_str(weights, precision=3))
        [1.   0.75]

    References:
        Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", 2024.
    """
    gramian, mask = as_gramian(gramian, mask)
    shares = jnp.diag(as_preference(preference, gramian, mask))
    weights, info = jax.lax.map(lambda share: _project(gramian, share), shares)
    return weights.sum(0), SolverInfo(info.iterations.max(), info.converged.all())
