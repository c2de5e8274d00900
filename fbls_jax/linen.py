"""Steps with Flax Linen's `TrainState`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.train_state import TrainState

from fbls_jax._make_step import HasAux, TrainStep, find_cycle, linearize_batch
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._restrict import restrict

_State = TypeVar("_State", bound=TrainState)


def apply_jacobian(
    state: _State,
    jacobian: Jacobian,
    *,
    task_mask: Any = None,
    search: bool | None = None,
    **fields: Any,
) -> _State:
    """The counterpart of `state.apply_gradients`, for a Jacobian.

    Args:
        state: a `TrainState`, or an instance of a subclass.
        jacobian: from `fb.linearize` at `state.params`.
        task_mask: false for each task to leave out of this step.
        search: as for `multitask`.
        **fields: other fields to replace, such as `batch_stats`.

    Returns:
        The state after one step.
    """
    fp8 = isinstance(state.params, Mapping) and OVERWRITE_WITH_GRADIENT in state.params
    params: Any = state.params
    if fp8:  # These variables take their own gradients as new values, and are not optimised.
        ones = jax.numpy.ones_like(jacobian.values)
        _, pullback = jax.vjp(lambda p: jacobian.evaluate(p, *jacobian.encode(p)), params)
        overwritten = pullback(ones)[0][OVERWRITE_WITH_GRADIENT]
        jacobian, params = restrict(jacobian, "params"), params["params"]
    updates, opt_state = optax.with_extra_args_support(state.tx).update(
        jacobian, state.opt_state, params, jacobian=jacobian, task_mask=task_mask, search=search
    )
    params = optax.apply_updates(params, updates)
    if fp8:
        params = {"params": params, OVERWRITE_WITH_GRADIENT: overwritten}
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state, **fields)


def make_step(
    encoder_fn: Callable[..., Any] | None,
    heads_fn: Callable[..., Any],
    *,
    has_aux: HasAux = False,
    task_mask_fn: Callable[..., Any] | None = None,
    donate: bool = True,
    **jit_options: Any,
) -> TrainStep:
    """`fb.make_step` for a `TrainState`, whose `params` the functions are given.

    Returns:
        `step(state, *batch) -> (state, losses)`, and then `aux` with `has_aux`.
    """

    def step(state: TrainState, *batch: Any, search: bool | None) -> tuple[Any, ...]:
        losses, jac, *aux = linearize_batch(
            encoder_fn, heads_fn, state.params, batch, has_aux=has_aux
        )
        mask = task_mask_fn(*batch) if task_mask_fn else None
        return apply_jacobian(state, jac, task_mask=mask, search=search), losses, *aux

    options = {"donate_argnums": (0,) if donate else (), **jit_options}
    return TrainStep(step, lambda args: find_cycle(args[0].opt_state), **options)
