"""`combine_tasks` for a `LossWeighting`: the gradient of a weighted sum of the losses."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_range
from fbls_jax._base._tasks import per_task
from fbls_jax._base._trees import scalar_dtype
from fbls_jax.transforms._inputs import Tasks, refuse_masking
from fbls_jax.transforms._penalties import plain_coefficient
from fbls_jax.transforms._state import CombineTasksState, conclude, initial_state
from fbls_jax.weightings._loss_weighting import LossWeighting


def weigh_losses(
    num_tasks: int, weighting: LossWeighting, penalties: Any, pull_back: bool, zero_nonfinite: bool
) -> optax.GradientTransformationExtraArgs:
    """The arguments are those of `combine_tasks`."""

    def init_fn(params: optax.Params) -> CombineTasksState:
        refuse_masking(params)
        ones, own = jnp.ones(num_tasks, scalar_dtype(params)), weighting.init(num_tasks)
        return initial_state(ones, own, jax.eval_shape(weighting.update, ones, own, mask=ones > 0))

    def weigh(
        losses: jax.Array, state: CombineTasksState, named: Any, after: Any
    ) -> tuple[jax.Array, CombineTasksState]:
        """The weights of the active tasks, and the one that the other losses get."""
        bounds, mask, extra = jnp.zeros_like(losses), state.active, {}
        if weighting.min_losses is not None:
            bounds = _bounds(weighting.min_losses, num_tasks, named).astype(losses.dtype)
            mask &= losses > bounds
        if after is not None:
            after = per_task("losses_after", after, num_tasks, named).astype(losses.dtype)
            extra["losses_after"] = after - bounds
        excess = jnp.where(mask, losses - bounds, 1)
        weights, info, own = weighting.update(excess, state.weighting_state, mask=mask, **extra)
        weights = jnp.where(mask, weights, 0).astype(losses.dtype)
        plain = plain_coefficient(weights, jnp.where(mask, abs(excess), 0))
        weights = jnp.where(state.active & ~mask, plain, weights)
        return plain, state._replace(weights=weights, weighting_info=info, weighting_state=own)

    def update_fn(
        updates: Any,
        state: CombineTasksState,
        params: optax.Params | None = None,
        *,
        task_mask: Any = None,
        losses: Any = None,
        losses_after: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, CombineTasksState]:
        tasks = Tasks.read(updates, params, num_tasks, penalties, task_mask, losses)
        if tasks.losses is None:
            raise ValueError(
                "losses=None, but this weighting reads the losses: pass the Jacobian from "
                "fb.linearize, or call update(stacked_grads, state, params, losses=losses)."
            )
        present, finite = tasks.attendance()
        stepped = state._replace(active=present & ~tasks.penalty)
        values = tasks.losses.astype(state.weights.dtype)
        plain, stepped = weigh(values, stepped, tasks.named, losses_after)
        weights = jnp.where(present & tasks.penalty, plain, stepped.weights)
        finite &= jnp.isfinite(weights).all(where=present)
        gradient, scale = tasks.weighted_gradient(weights, present, pull_back)
        return conclude(
            gradient, stepped, state, finite, tasks.jacobian, pull_back, zero_nonfinite, scale
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _bounds(min_losses: Any, num_tasks: int, named: Any) -> jax.Array:
    if isinstance(min_losses, Mapping | list | tuple) or jnp.ndim(min_losses):
        return per_task("min_losses", min_losses, num_tasks, named)
    check_range("min_losses", min_losses, -math.inf, open_low=True)
    return jnp.asarray(min_losses)
