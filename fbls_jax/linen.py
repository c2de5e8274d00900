"""Steps with Flax Linen's `TrainState`."""

from typing import Any, TypeVar

import optax
from flax.training.train_state import TrainState

from fbls_jax.jacobian._jacobian import Jacobian

_State = TypeVar("_State", bound=TrainState)


def apply_jacobian(
    state: _State, jacobian: Jacobian, *, task_mask: Any = None, **fields: Any
) -> _State:
    """The counterpart of `state.apply_gradients`, which cannot pass a Jacobian on to `state.tx`.

    Args:
        state: a `TrainState`, or an instance of a subclass.
        jacobian: from `fb.linearize` at `state.params`.
        task_mask: false for each task to leave out of this step.
        **fields: other fields to replace, such as `batch_stats`.

    Returns:
        The state after one step.
    """
    updates, opt_state = optax.with_extra_args_support(state.tx).update(
        jacobian, state.opt_state, state.params, jacobian=jacobian, task_mask=task_mask
    )
    params = optax.apply_updates(state.params, updates)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state, **fields)
