"""Newton's method for several objectives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_count, check_range
from fbls_jax._base._tasks import per_task, task_mask_vector
from fbls_jax._base._trees import matmul, scalar_dtype, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.pareto._steepest_descent import MinMaxInfo
from fbls_jax.search._linesearch import scale_by_latent_linesearch
from fbls_jax.weightings._gram import weighted_sum
from fbls_jax.weightings._qp import solve_nonnegative_qp

_MAX_DUAL_STEPS = 100


class _Dual(NamedTuple):
    """The dual problem at some weights: its value, Newton's next weights and the relative gap."""

    weights: jax.Array
    direction: jax.Array
    value: jax.Array
    proposal: jax.Array
    gap: jax.Array


def _convexify(hessians: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Reflects negative eigenvalues and lifts those lost in rounding. Also returns the largest."""
    values, vectors = jnp.linalg.eigh(hessians)
    largest = jnp.abs(values).max(1, keepdims=True)
    # A linear loss has no curvature of its own to compare with.
    flat = jnp.where(largest.any(), largest.max(), 1)
    largest = jnp.where(largest == 0, flat, largest)
    floor = 8 * jnp.finfo(values.dtype).eps * values.shape[1] ** 0.5 * largest
    values = jnp.where(values.any(), jnp.maximum(jnp.abs(values), floor), 1)
    return matmul(vectors * values[:, None], vectors.mT), largest[:, 0]


def _dual(gradients: jax.Array, hessians: jax.Array, mask: jax.Array, weights: jax.Array) -> _Dual:
    weights = weights / weights.sum()
    factor = jnp.linalg.cholesky(weighted_sum(weights, hessians))
    gradient = matmul(weights, gradients)
    direction = -cho_solve((factor, True), gradient)
    value = matmul(gradient, direction) / 2
    bends = matmul(hessians, direction)
    # The dual's gradient along the simplex is `excess`, and its Hessian is −`curvature`.
    excess = matmul(gradients + bends / 2, direction) - value
    whitened = solve_triangular(factor, (gradients + bends).T, lower=True)
    curvature = matmul(whitened.T, whitened)
    norms = jnp.sqrt(jnp.diag(curvature))
    size = matmul(weights, norms)
    # A penalty stands in for Σ weights = 1. The dual is homogeneous, so normalising repairs it.
    penalty = size**2 - value
    proposal = solve_nonnegative_qp(curvature + penalty, excess + penalty, mask=mask)[0]
    gap = jnp.max(excess / (norms * size - value), where=mask & ~(excess <= 0), initial=0)
    return _Dual(weights, direction, value, proposal, gap)


def newton_direction(
    gradients: ArrayLike, hessians: ArrayLike, *, mask: ArrayLike | None = None
) -> tuple[jax.Array, MinMaxInfo]:
    """The d that minimises maxₜ gₜ·d + ½dᵀHₜd.

    A Hessian's negative eigenvalues are replaced by their magnitudes, so that d descends on every
    task. The problem is solved by a damped Newton method on its dual, over the task weights.

    Args:
        gradients: of shape (tasks, n).
        hessians: of shape (tasks, n, n).
        mask: tasks for which this is false are ignored.

    Returns:
        The direction, which is to be added to the parameters, and a `MinMaxInfo`.

    Examples:
        >>> gradients, hessians = jnp.array([[2.0], [6.0]]), jnp.full((2, 1, 1), 4.0)
        >>> direction, info = jax.jit(newton_direction)(gradients, hessians)
        >>> print(direction, info.criticality)
        [-0.5] -0.5

    References:
        Fliege, Graña Drummond and Svaiter, "Newton's Method for Multiobjective Optimization", 2009.
    """
    gradients, hessians = widen(gradients), widen(hessians)
    if gradients.ndim != 2 or hessians.shape != (*gradients.shape, gradients.shape[1]):
        raise ValueError(
            f"gradients has shape {gradients.shape} and hessians has shape {hessians.shape}: pass "
            "(tasks, n) and (tasks, n, n), as from jax.jacrev and jax.hessian."
        )
    num_tasks = len(gradients)
    mask = per_task("mask", [True] * num_tasks if mask is None else mask, num_tasks).astype(bool)
    hessians, largest = _convexify(jnp.where(mask[:, None, None], hessians, 0))
    dual = functools.partial(_dual, jnp.where(mask[:, None], gradients, 0), hessians, mask)
    eps = jnp.finfo(gradients.dtype).eps

    def step(carry: tuple[_Dual, jax.Array, jax.Array]) -> tuple[_Dual, jax.Array, jax.Array]:
        best, length, count = carry
        trial = dual(best.weights + length * (best.proposal - best.weights))
        # Near its top the dual is too flat to compare values, and the gap judges instead.
        near = best.gap < jnp.sqrt(eps)
        better = jnp.where(
            near, trial.gap < best.gap, (trial.value > best.value) | (trial.gap < jnp.sqrt(eps))
        )
        length = jnp.where(better, 1, jnp.where(near, 0, length / 2))
        return optax.tree.where(better, trial, best), length, count + 1

    best, _, _ = jax.lax.while_loop(
        lambda carry: (carry[0].gap > eps) & (carry[1] > eps) & (carry[2] < _MAX_DUAL_STEPS),
        step,
        (dual(mask / largest), jnp.ones((), gradients.dtype), jnp.zeros((), jnp.int32)),
    )
    direction, value, weights = (
        jnp.where(mask.any(), x, 0) for x in (best.direction, best.value, best.weights)
    )
    return direction, MinMaxInfo(value, weights, best.gap < jnp.sqrt(eps))


class NewtonState(NamedTuple):
    """State of `newton`.

    Attributes:
        info: the last direction's `MinMaxInfo`.
        search: the state of the line search, which `fbls_jax.diagnostics` reads.
    """

    info: MinMaxInfo
    search: optax.OptState


def newton(
    num_tasks: int, *, slope_rtol: float = 0.1, max_size: int = 2000, **search_options: Any
) -> optax.GradientTransformationExtraArgs:
    """Multi-objective Newton with classical backtracking, for small deterministic problems.

    Each step follows `newton_direction`, backtracking from a step size of 1 until every loss falls.
    It reaches the Pareto set of convex quadratics in one step, and converges superlinearly on
    strongly convex problems. `update` takes the Jacobian from `linearize` or `linearize_losses`,
    and optionally `task_mask`. Heads get no special treatment: all parameters form one vector.

    Args:
        num_tasks: the number of losses.
        slope_rtol: the loss with the steepest slope must fall by this share of the step size times
            |θ|, and the others in proportion to their slopes.
        max_size: the most parameters to accept. The Hessians are dense: for n parameters, each
            task takes memory of order n² and time of order n³.
        **search_options: passed to `scale_by_latent_linesearch`.

    Returns:
        A transformation whose state is a `NewtonState`.

    Examples:
        >>> from fbls_jax.pareto import run_to_stationarity
        >>> x, info = run_to_stationarity(lambda x: [x**2, (x - 1) ** 2], 3.0, newton(2))
        >>> print(f"{x:.3f} after {info.num_steps} step")
        1.000 after 1 step
    """
    check_count("num_tasks", num_tasks)
    check_count("max_size", max_size)
    check_range("slope_rtol", slope_rtol, 0, 1, open_low=True, open_high=True)
    search: Callable[..., optax.GradientTransformationExtraArgs] = functools.partial(
        scale_by_latent_linesearch, num_tasks, latent_model="exact", **search_options
    )

    def init_fn(params: optax.Params) -> NewtonState:
        if (size := optax.tree.size(params)) > max_size:
            raise ValueError(
                f"params has {size} entries but max_size={max_size}: newton forms dense Hessians. "
                "Use fb.mgda_backtracking, or raise max_size."
            )
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise TypeError("params is complex: give newton the real and imaginary parts apart.")
        zeros = jnp.zeros(num_tasks, scalar_dtype(params))
        return NewtonState(MinMaxInfo(zeros[0], zeros, jnp.array(False)), search().init(params))

    def update_fn(
        updates: Any,
        state: NewtonState,
        params: optax.Params | None = None,
        *,
        task_mask: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, NewtonState]:
        jacobian = updates
        if not isinstance(jacobian, Jacobian) or jacobian.axis_name is not None:
            raise TypeError(
                "newton needs second derivatives: pass the Jacobian from fb.linearize or "
                "fb.linearize_losses as `updates`, made without an axis_name."
            )
        jacobian.check_num_tasks(num_tasks)
        mask = task_mask_vector(task_mask, num_tasks, jacobian.losses)
        flat, unravel = ravel_pytree(jacobian.params)

        def losses_fn(flat: jax.Array) -> jax.Array:
            return jacobian.evaluate(unravel(flat), *jacobian.encode(unravel(flat)))

        gradients = widen(jax.jacrev(losses_fn)(flat))
        direction, info = newton_direction(gradients, jax.hessian(losses_fn)(flat), mask=mask)
        # The search asks for a share of each slope. A quadratic delivers only θ, which can be any
        # fraction of its slope, so the share is cut to fit.
        steepest = jnp.min(matmul(gradients, direction), where=mask, initial=0)
        fraction = info.criticality / steepest
        share = slope_rtol * jnp.where((fraction > 0) & (fraction < 1), fraction, 1)
        updates, search_state = search(slope_rtol=share).update(
            unravel(direction.astype(flat.dtype)),
            state.search,
            jacobian.params,
            jacobian=jacobian,
            task_mask=task_mask,
        )
        return updates, NewtonState(info, search_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
