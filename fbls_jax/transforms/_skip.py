"""Undoing a step whose losses or gradients were not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._trees import find_states, keep_if
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.search._linesearch import ScaleByLatentLinesearchState
from fbls_jax.transforms._combine import CombineTasksState
from fbls_jax.transforms._packing import MultitaskState, unpack_all


def undo_unless(taken: jax.Array, status: jax.Array, new_state: Any, state: Any) -> Any:
    """`new_state` if the step was `taken`. If not, `state`, whose searches report `status`."""

    def choose(new: Any, old: Any) -> Any:
        if isinstance(new, CombineTasksState | MultitaskState):  # It has kept its own statistics.
            return new
        if isinstance(new, ScaleByLatentLinesearchState):
            zero = jnp.zeros_like(old.step_size)
            old = old._replace(
                step_size=zero, learning_rate=zero, num_trials=new.num_trials, status=status
            )
        return new if new is old else optax.tree.where(taken, new, old)

    ours = CombineTasksState | MultitaskState | ScaleByLatentLinesearchState
    return jax.tree.map(choose, new_state, state, is_leaf=lambda x: isinstance(x, ours))


def skip_nonfinite(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Leaves the parameters and every statistic of a chain alone on a step that is not finite.

    A task weighting by itself passes zeros down the chain for such a step, which an optimiser with
    momentum takes in. This is `optax.apply_if_finite` for a hand-made chain that takes a Jacobian;
    `multitask` needs none. It has no state of its own: the weighting counts the steps.

    Args:
        inner: a chain that starts with `min_norm` or `combine_tasks`.

    Returns:
        A transformation with the same state as `inner`.
    """
    inner = optax.with_extra_args_support(inner)

    def faults(state: optax.OptState) -> jax.Array:
        weightings = find_states(unpack_all(state), CombineTasksState)
        if not weightings:
            raise ValueError(
                "inner has no task weighting to report a fault: start the chain with fb.min_norm, "
                "or use optax.apply_if_finite."
            )
        return weightings[0].nonfinite_count

    def update_fn(
        updates: Any, state: optax.OptState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = inner.update(updates, state, params, **extra_args)
        finite = faults(new_state) == faults(state)
        new_state = undo_unless(finite, jnp.int32(SearchStatus.NONFINITE), new_state, state)
        return keep_if(finite, updates), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update_fn)
