"""Measuring Pareto stationarity, and running an optimiser until it holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fbls_jax._aliases import mgda_backtracking
from fbls_jax._base._checks import check_range
from fbls_jax._base._tasks import per_task
from fbls_jax._base._trees import matmul, squared_norm
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._linearize import linearize, linearize_losses
from fbls_jax.weightings._frank_wolfe import frank_wolfe

# One idle step is allowed, since a warm-up schedule starts from zero.
_MAX_IDLE_STEPS = 2


def _measure(jacobian: Jacobian, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The stationarity measure, and Σ αₜ‖gₜ‖: the size of the shared part before it cancels."""
    gramian, combine = jacobian.reduce("parameter", mask)
    weights, _ = frank_wolfe(gramian, mask=mask)
    residual = combine(weights)
    finite = jnp.isfinite(jnp.diag(gramian)) & jnp.isfinite(jacobian.values)
    measure = jnp.where(finite.all(where=mask), jnp.sqrt(squared_norm(residual)), jnp.nan)
    return measure, matmul(weights, jnp.sqrt(jnp.diag(gramian)))


def stationarity(jacobian: Jacobian, *, task_mask: Any = None) -> jax.Array:
    """How far the parameters are from Pareto stationarity.

    With θ the shared parameters and θₜ task t's own, this is the square root of
    min_α ‖Σ αₜ∇_θ Lₜ‖² + Σ ‖∇_θₜ Lₜ‖², with α on the simplex. It is zero exactly at the
    Pareto-stationary points, and NaN if a loss or a gradient is not finite. It costs one encoder
    backward pass per task.

    Args:
        jacobian: from `linearize`, or from `linearize_losses` if every parameter is shared.
        task_mask: false for each task to leave out, structured like the losses.

    Examples:
        >>> losses_fn = lambda x: [x**2, (x - 1) ** 2]
        >>> print([stationarity(linearize_losses(losses_fn, x)[1]).item() for x in (0.5, 2.0)])
        [0.0, 2.0]
    """
    if not isinstance(jacobian, Jacobian):
        raise TypeError(
            f"jacobian is a {type(jacobian).__name__}: pass the second result of fb.linearize. For "
            "stacked gradients, use steepest_descent_direction."
        )
    mask = jnp.ones(jacobian.num_tasks)
    if task_mask is not None:
        mask = per_task("task_mask", task_mask, jacobian.num_tasks, jacobian.losses)
    return _measure(jacobian, mask.astype(bool))[0]


class RunInfo(NamedTuple):
    """How `run_to_stationarity` ended.

    Attributes:
        losses: the losses at the returned parameters.
        stationarity: the measure there.
        num_steps: the number of updates applied.
        converged: whether the measure is within the tolerance.
        opt_state: the optimiser's last state.
    """

    losses: Any
    stationarity: jax.Array
    num_steps: jax.Array
    converged: jax.Array
    opt_state: optax.OptState


class _Carry(NamedTuple):
    params: chex.ArrayTree
    info: RunInfo
    scale: jax.Array
    idle_steps: jax.Array
    done: jax.Array


def run_to_stationarity(
    problem: Callable[[Any], Any] | tuple[Callable[[Any], Any], Callable[[Any, Any], Any]],
    params: chex.ArrayTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    rtol: float = 1e-3,
    atol: float = 0.0,
    max_steps: ArrayLike = 1000,
) -> tuple[chex.ArrayTree, RunInfo]:
    """Optimises a deterministic problem to Pareto stationarity, under `jit` and `vmap` too.

    The run converges when `stationarity` is at most `atol + rtol * scale`. The scale is the largest
    value so far of the measure or of Σ αₜ‖∇_θ Lₜ‖, so it has the units of the gradients. The run
    gives up after `max_steps`, when the parameters stop changing, or when a loss is not finite.

    Args:
        problem: `losses_fn` as for `linearize_losses`, or `(encoder_fn, heads_fn)` as for
            `linearize`.
        params: where to start.
        optimizer: a transformation that takes a Jacobian. By default, `mgda_backtracking`.
        rtol: the relative tolerance. A line search in float32 cannot go far below the default.
        atol: the absolute tolerance.
        max_steps: the most updates to apply.

    Returns:
        The final parameters, and a `RunInfo`.

    Examples:
        >>> solve = lambda x: run_to_stationarity(lambda x: [x**2, (x - 1) ** 2], x)
        >>> x, info = jax.vmap(solve)(jnp.array([-3.0, 0.25, 5.0]))
        >>> print(x, info.converged)
        [0.   0.25 1.  ] [ True  True  True]
    """
    for name, value in ("rtol", rtol), ("atol", atol), ("max_steps", max_steps):
        check_range(name, value, 0)

    def derive(params: chex.ArrayTree) -> tuple[Any, ...]:
        if callable(problem):
            return linearize_losses(problem, params)
        return linearize(*problem, params)

    def values(params: chex.ArrayTree) -> tuple[Any, jax.Array]:
        losses, jacobian = derive(params)
        return losses, jacobian.values

    losses, vector = optax.tree.zeros_like(jax.eval_shape(values, params))
    mask = jnp.ones(len(vector), bool)
    tx = optax.with_extra_args_support(
        mgda_backtracking(len(vector)) if optimizer is None else optimizer
    )

    def step(carry: _Carry) -> _Carry:
        params, count, opt_state = carry.params, carry.info.num_steps, carry.info.opt_state
        losses, jacobian = derive(params)
        measure, size = (x.astype(vector.dtype) for x in _measure(jacobian, mask))
        scale = jnp.maximum(carry.scale, jnp.maximum(measure, size))
        converged = jnp.isfinite(measure) & (measure <= atol + rtol * scale)
        stuck = ~jnp.isfinite(measure) | (carry.idle_steps >= _MAX_IDLE_STEPS)
        done = converged | stuck | (count >= max_steps)

        def advance() -> tuple[chex.ArrayTree, optax.OptState]:
            updates, new_state = tx.update(jacobian, opt_state, params, jacobian=jacobian)
            return optax.apply_updates(params, updates), new_state

        moved, opt_state = jax.lax.cond(done, lambda: (params, opt_state), advance)
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, moved, params))
        idle_steps = jnp.where(jnp.stack(same).all(), carry.idle_steps + 1, 0)
        info = RunInfo(losses, measure, count + ~done, converged, opt_state)
        return _Carry(moved, info, scale, idle_steps, done)

    zero, count, no = vector[0], jnp.zeros((), jnp.int32), jnp.array(False)
    start = _Carry(params, RunInfo(losses, zero, count, no, tx.init(params)), zero, count, no)
    result = jax.lax.while_loop(lambda carry: ~carry.done, step, start)
    return result.params, result.info
