"""Conversion between a user's per-task values (a list, a dict or a vector) and a vector."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp


def task_names(losses: Any) -> list[Any] | None:
    """The keys of a dict of losses, in the order of the task axis."""
    return sorted(losses) if isinstance(losses, Mapping) else None


def stack_losses(name: str, losses: Any) -> jax.Array:
    """Checks that the function `name` returned one real scalar per task, and stacks them."""
    if isinstance(losses, Mapping | list | tuple):
        keys = task_names(losses) or range(len(losses))
        for key in keys:
            if getattr(losses[key], "shape", None) != ():
                raise ValueError(
                    f"{name} returned {_shapes(losses[key])} as the loss of task {key!r}, which is "
                    "not a scalar. Reduce it, for example with .mean(), or set has_aux if it is an "
                    "auxiliary output."
                )
        losses = jnp.stack([losses[key] for key in keys]) if losses else jnp.zeros(0)
    if jnp.ndim(losses) != 1 or not len(losses):
        raise ValueError(
            f"{name} returned {_shapes(losses)}. Return one scalar loss per task, as a list, a "
            "dict or a vector; for a single task, [loss]."
        )
    if not jnp.issubdtype(losses.dtype, jnp.floating):
        raise TypeError(f"{name} returned losses of dtype {losses.dtype}: return real floats.")
    return losses


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"an array of shape {jnp.shape(x)}", tree)


def per_task(name: str, values: Any, num_tasks: int, losses: Any = None) -> jax.Array:
    """The argument `name` as a vector in task order. `losses` gives the tasks' names, if known."""
    names, expected = task_names(values), task_names(losses)
    if losses is not None and names != expected:
        remedy = "a list or a vector" if expected is None else f"a dict with the keys {expected}"
        raise ValueError(f"{name}={values!r} does not match the losses: pass {remedy}.")
    vector = jnp.asarray(values if names is None else [values[key] for key in names])
    if vector.shape != (num_tasks,):
        raise ValueError(
            f"{name} has shape {vector.shape} but num_tasks={num_tasks}: pass one value per task."
        )
    return vector


def task_mask_vector(task_mask: Any, num_tasks: int, losses: Any) -> jax.Array | None:
    """The `task_mask` argument as a boolean vector, or `None` if there is none."""
    if task_mask is None:
        return None
    return per_task("task_mask", task_mask, num_tasks, losses).astype(bool)


def without_absent(present: jax.Array, absent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tasks that remain, and whether the step is sound: NaN in every loss is no absence."""
    remaining = present & ~absent
    return remaining, remaining.any() | ~present.any()
