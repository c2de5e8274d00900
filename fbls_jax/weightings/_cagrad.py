"""Conflict-averse gradient descent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_range
from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import (
    SolverInfo,
    as_preference,
    divide,
    make_definite,
    split_norms,
)
from fbls_jax.weightings._gram import as_gramian
from fbls_jax.weightings._qp import solve_nonnegative_qp

_MAX_ROUNDS = 30


class _Round(NamedTuple):
    level: jax.Array
    shift: jax.Array
    rounds: jax.Array
    iterations: jax.Array
    converged: jax.Array


def cagrad(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, c: float = 0.5
) -> tuple[jax.Array, SolverInfo]:
    """The direction near the mean gradient g₀ that does most for the worst-off task.

    d maximises minₜ gₜ·d subject to ‖d − g₀‖ ≤ c‖g₀‖. The minimum leaves out zero gradients, which
    no direction can help.

    The distance from g₀ to {d : gₜ·d ≥ level for every task} is a quadratic programme, and is
    convex in the level. Newton's method lowers the level until that distance is c‖g₀‖.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        c: the radius. Zero gives the mean; below 1, d descends on the mean loss.

    Returns:
        The weights, and a `SolverInfo`.

    Examples:
        >>> grads = jnp.array([[3.0, 0.0], [0.0, 4.0]])
        >>> weights, _ = jax.jit(cagrad)(grads @ grads.T, c=0.4)
        >>> print(jnp.array_str(weights @ grads, precision=3))
        [2.5 2. ]

    References:
        Liu et al., "Conflict-Averse Gradient Descent for Multi-task Learning", 2021.
    """
    check_range("c", c, 0)
    gramian, mask = as_gramian(gramian, mask)
    mean = as_preference(None, gramian, mask)
    cosines, norms = split_norms(gramian)
    norms, active = divide(norms, norms.max()), norms > 0
    # Along the unit gradients: the components of g₀, and below, the weights of d − g₀.
    components = matmul(cosines, mean * norms)
    radius = c * jnp.sqrt(jnp.maximum(matmul(mean * norms, components), 0))
    definite = make_definite(cosines)
    tolerance = jnp.sqrt(jnp.finfo(gramian.dtype).eps)

    def lower_level(state: _Round) -> _Round:
        shortfall = divide(state.level, norms) - components
        shift, iterations, solved = solve_nonnegative_qp(definite, shortfall, mask=active)
        distance = jnp.sqrt(matmul(shift, matmul(definite, shift)))
        total = divide(shift, norms).sum()
        level = state.level - divide((distance - radius) * distance, total)
        # A level that is owed to the ridge means that gradients cancel: not every task can gain.
        hollow = state.level * total < 2 * matmul(jnp.diag(definite - cosines), shift**2)
        hollow &= state.level > 0
        settled = (distance <= (1 + tolerance) * radius) | (level >= state.level)
        return _Round(
            jnp.where(hollow, 0, level),  # Newton's step from a hollow level is mostly rounding.
            shift * jnp.minimum(divide(radius, distance), 1),
            state.rounds + 1,
            state.iterations + iterations,
            solved & settled & ~hollow,
        )

    # No task can get more than it would if d − g₀ pointed along its own gradient.
    ceiling = jnp.min(norms * (components + radius), where=active, initial=1 + c)
    zero = jnp.zeros((), jnp.int32)
    result = jax.lax.while_loop(
        lambda state: ~state.converged & (state.rounds < _MAX_ROUNDS) & jnp.isfinite(state.level),
        lower_level,
        _Round(ceiling, jnp.zeros_like(mean), zero, zero, radius == 0),
    )
    return mean + divide(result.shift, norms), SolverInfo(result.iterations, result.converged)
