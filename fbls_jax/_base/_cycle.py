"""The cycle of a run: every step updates, and the steps that search also refresh."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from fbls_jax._base import _constants
from fbls_jax._base._trees import any_nonzero, as_prefix, keep_if

Due = bool | jax.Array | None  # `None` comes from a chain that has no cycle, and means every step.


def is_due(count: ArrayLike, search_every: ArrayLike) -> Any:
    """Whether the step after `count` others searches. For Python integers, and for arrays."""
    return (count < _constants.FIRST_SEARCHES) | (count % search_every == 0)  # type: ignore[operator]


def when[State](due: Due, refresh: Callable[[State], State], state: State) -> State:
    """`refresh(state)` if it is due, or else `state`. Only a traced `due` costs a branch."""
    if isinstance(due, jax.Array):
        return jax.lax.cond(due, refresh, lambda state: state, state)
    return refresh(state) if due is None or due else state


def periodic(
    inner: optax.GradientTransformation, refresh_fn: Callable[..., optax.OptState]
) -> optax.GradientTransformationExtraArgs:
    """Gives an ordinary transformation work to do only on the steps that search.

    Put there whatever is slow, or needs a branch or a loop. `multitask` says which steps those are,
    and in a bare chain it is every step. A task weighting passes on zeros for a step that is to be
    skipped, and these leave the state as it was.

    Args:
        inner: what every step does.
        refresh_fn: `refresh_fn(updates, state, params, **extra_args) -> state`. It runs before
            `inner`, so that a search tests the steps that will follow it.

    Returns:
        A transformation with the state of `inner`.

    Examples:
        >>> import jax.numpy as jnp
        >>> divide = optax.GradientTransformation(
        ...     lambda params: jnp.ones(()), lambda g, norm, params: (g / norm, norm)
        ... )
        >>> tx = periodic(divide, lambda g, norm, params, **_: optax.tree.norm(g))
        >>> _, norm = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> print(tx.update(jnp.array([5.0, 0.0]), norm, search=False)[0])
        [1. 0.]
    """
    inner = optax.with_extra_args_support(inner)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        search: Due = None,
        screened: bool = False,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        fresh = when(search, lambda state: refresh_fn(updates, state, params, **extra_args), state)
        step, stepped = inner.update(
            updates, fresh, params, search=search, screened=screened, **extra_args
        )
        if screened:
            return step, stepped
        taken = any_nonzero(updates)
        return keep_if(taken, step), optax.tree.where(taken, stepped, state)

    return optax.GradientTransformationExtraArgs(as_prefix(inner.init), update_fn)
