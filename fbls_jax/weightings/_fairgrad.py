"""α-fair directions, of which the Nash bargaining solution is one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_count, check_range
from fbls_jax.weightings._common import SolverInfo, cholesky, divide, make_definite, split_norms
from fbls_jax.weightings._gram import as_gramian


class _Iterate(NamedTuple):
    y: jax.Array
    s: jax.Array
    infeasibility: jax.Array
    iterations: jax.Array
    converged: jax.Array


def _solve(cosines: jax.Array, offset: jax.Array, tilt: float, max_iterations: int) -> _Iterate:
    """Solves Cy = s and log ys = offset + tilt·log(y/s), by a primal-dual interior-point method."""
    eps = jnp.finfo(cosines.dtype).eps

    def shortfall(y: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Once one of a pair is lost in the other's rounding, pushing it on would only underflow.
        ratio = jnp.clip(y / s, eps, 1 / eps)
        error = offset + tilt * jnp.log(ratio) - jnp.log(y) - jnp.log(s)
        return error, jnp.where((eps < ratio) & (ratio < 1 / eps), tilt, 0)

    def iterate(state: _Iterate) -> _Iterate:
        y, s = state.y, state.s
        error, slope = shortfall(y, s)
        # Far from the solution, aiming at a fixed product ys keeps the steps long.
        slope = jnp.where(jnp.abs(error).max() < 1, slope, 0)
        pull = s * jnp.maximum(error, -0.95) / (1 + slope)
        stiffness = s / y * (1 - slope) / (1 + slope)
        dy = cho_solve((cholesky(cosines + jnp.diag(stiffness)), True), state.infeasibility + pull)
        ds = pull - stiffness * dy
        length = 0.9 / jnp.maximum(jnp.maximum(-dy / y, -ds / s).max(), 0.9)
        y, s = y + length * dy, s + length * ds
        converged = (length == 1) & (jnp.abs(shortfall(y, s)[0]).max() < jnp.sqrt(eps))
        # Cy = s is linear, so its residual is known. Measuring it again would only add noise.
        return _Iterate(y, s, (1 - length) * state.infeasibility, state.iterations + 1, converged)

    def unfinished(state: _Iterate) -> jax.Array:
        return ~state.converged & (state.iterations < max_iterations) & jnp.isfinite(state.y).all()

    ones = jnp.ones_like(offset)
    start = _Iterate(ones, ones, 1 - cosines.sum(1), jnp.zeros((), jnp.int32), jnp.array(False))
    return jax.lax.while_loop(unfinished, iterate, start)


def fairgrad(
    gramian: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    alpha: float = 2.0,
    max_iterations: int = 100,
) -> tuple[jax.Array, SolverInfo]:
    """The direction that shares the decrease α-fairly among the tasks.

    Among directions of its length, d maximises Σ (gₜ·d)¹⁻ᵅ/(1 − α). Its weights are the positive
    solution of Gw = w^(−1/α). Zero gradients get weight zero. Where the gradients cancel there is
    no solution, and those that cancel drop out of d.

    Args:
        gramian: G, the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        alpha: α > 0. 1 is `nash_mtl`, 2 is minimum potential delay, and a large value approaches
            the line of `frank_wolfe`. For the paper's α = 0, use `fixed`.
        max_iterations: the most Newton steps to take.

    Returns:
        The weights, and a `SolverInfo`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 8.0]])
        >>> weights, _ = jax.jit(fairgrad)(grads @ grads.T, alpha=0.5)
        >>> print(jnp.array_str(weights, precision=3))
        [1.   0.25]

    References:
        Ban and Ji, "Fair Resource Allocation in Multi-Task Learning", 2024.
    """
    check_range("alpha", alpha, 0, open_low=True)
    check_count("max_iterations", max_iterations)
    cosines, norms = split_norms(as_gramian(gramian, mask)[0])
    # With y = ‖g‖·w and s = Cy, the equations are ys = (y/(s‖g‖²))^tilt. They are homogeneous, so
    # they can be solved at the scale where the largest ‖g‖^−tilt is 1.
    tilt = (alpha - 1) / (alpha + 1)
    sizes = jnp.where(norms == 0, 0, norms**-tilt)
    offset = 2 * jnp.log(jnp.where(norms == 0, 1, sizes / sizes.max()))
    result = _solve(make_definite(cosines), offset, tilt, max_iterations)
    weights = divide(result.y * sizes.max(), norms)
    return weights, SolverInfo(result.iterations, result.converged)


def nash_mtl(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, max_iterations: int = 100
) -> tuple[jax.Array, SolverInfo]:
    """The Nash bargaining solution: `fairgrad` at α = 1.

    Among directions of its length, d maximises Σ log gₜ·d. Its weights solve Gw = 1/w, so ‖d‖² is
    the number of tasks, and scaling a loss leaves d as it is.

    Args:
        gramian: G, the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        max_iterations: the most Newton steps to take.

    Returns:
        The weights, and a `SolverInfo`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 4.0]])
        >>> weights, _ = jax.jit(nash_mtl)(grads @ grads.T)
        >>> print(jnp.array_str(weights, precision=3))
        [1.   0.25]

    References:
        Navon et al., "Multi-Task Learning as a Bargaining Game", 2022.
    """
    return fairgrad(gramian, mask=mask, alpha=1.0, max_iterations=max_iterations)
