"""The `priorities` argument: a number or a schedule for each task."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base._checks import check_range
from fbls_jax._base._tasks import per_task


def check_priorities(priorities: Any) -> None:
    """Requires that each is a positive number, or a schedule that starts at zero or more."""
    for priority in jax.tree.leaves(priorities):
        values = priority(jnp.int32(0)) if callable(priority) else priority
        for value in values if jnp.ndim(values) else [values]:
            check_range("priorities", value, 0, open_low=not callable(priority))


def is_scheduled(priorities: Any) -> bool:
    """Whether any of them changes during the run."""
    return any(map(callable, jax.tree.leaves(priorities)))


def priorities_at(step: Any, priorities: Any, like: jax.Array, losses: Any) -> jax.Array:
    """A vector `like` that one. A negative value becomes NaN, so that the step is refused."""
    if priorities is None:
        return jnp.ones_like(like)
    values = jax.tree.map(lambda p: p(step) if callable(p) else p, priorities)
    vector = per_task("priorities", values, len(like), losses).astype(like.dtype)
    return jnp.where(vector >= 0, vector, jnp.nan)
