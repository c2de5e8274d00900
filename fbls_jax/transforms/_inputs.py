"""What a task weighting may be handed: a Jacobian, or stacked gradients."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.weightings import _gram


def as_jacobian(updates: Any) -> Jacobian | None:
    """The Jacobian in `updates`, which a framework may have wrapped in containers of its own."""
    leaves = jax.tree.leaves(updates)
    return leaves[0] if leaves and isinstance(leaves[0], Jacobian) else None


def refuse_masking(params: optax.Params) -> None:
    """Requires that no wrapper has hidden some of the parameters."""
    masked = lambda x: isinstance(x, optax.MaskedNode)  # noqa: E731
    if any(map(masked, jax.tree.leaves(params, is_leaf=masked))):
        raise ValueError(
            "params holds a MaskedNode: optax.masked or optax.partition is wrapped around the task "
            "weighting, which must see every parameter. Pass fbls(multipliers=...) to scale or "
            "freeze parts, or fbls(optimizer=optax.partition(...)). In your own chain, put it "
            "after fb.min_norm."
        )


def check_stacked(stacked: chex.ArrayTree, params: optax.Params | None, num_tasks: int) -> None:
    """Requires a leading task axis on every leaf."""
    leaves = jax.tree.leaves_with_path(stacked)
    shapes = [jnp.shape(x)[1:] for _, x in leaves]
    if params is not None:
        shapes = list(map(jnp.shape, jax.tree.leaves(params)))
    for (path, leaf), shape in zip(leaves, shapes, strict=True):
        if jnp.shape(leaf) != (num_tasks, *shape):
            raise ValueError(
                f"updates{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but "
                f"num_tasks={num_tasks} calls for {(num_tasks, *shape)}. Pass the Jacobian from "
                "fb.linearize, or gradients stacked on a leading task axis, and put the task "
                "weighting first in the chain."
            )


def reduce_stacked(
    stacked: chex.ArrayTree,
    params: optax.Params | None,
    num_tasks: int,
    mask: jax.Array | None,
    turn: jax.Array | None,
) -> tuple[jax.Array, Callable[..., chex.ArrayTree]]:
    """`Jacobian.reduce` for stacked gradients."""
    check_stacked(stacked, params, num_tasks)
    stacked = _gram.without_masked(stacked, mask)

    def combine(weights: jax.Array, pull_back: bool) -> chex.ArrayTree:
        return optax.tree.cast_like(_gram.weighted_sum(weights, stacked), stacked)

    return _gram.gramian(stacked, turn), combine
