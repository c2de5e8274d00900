"""What a task weighting may be handed: a Jacobian, or stacked gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax._base._tasks import per_task, task_mask_vector, without_absent
from fbls_jax._base._trees import widen
from fbls_jax.jacobian._blocks import scaled
from fbls_jax.jacobian._jacobian import Jacobian, Space
from fbls_jax.transforms._penalties import latent_free, named_penalties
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


class Measured(NamedTuple):
    """The tasks' gradients on one step.

    Attributes:
        gramian: their inner products.
        combine: `combine(weights, pull_back) -> gradient`.
        present: which tasks are neither masked nor a mean over no rows.
        finite: whether those tasks' losses and gradients are.
    """

    gramian: jax.Array
    combine: Callable[..., chex.ArrayTree]
    present: jax.Array
    finite: jax.Array

    @property
    def norms(self) -> jax.Array:
        return jnp.sqrt(_gram.diagonal(self.gramian))


class Tasks(NamedTuple):
    """The checked arguments of a weighting's `update`.

    Attributes:
        jacobian: `None` for stacked gradients.
        stacked: those gradients.
        named: the losses in the user's structure, which gives the tasks' names, or `None`.
        losses: the same as a vector.
        mask: `task_mask` as a vector, or `None`.
        penalty: which losses are not balanced.
        guarded: whether a masked task's NaN is kept out at any cost, as a selection after products.
    """

    jacobian: Jacobian | None
    stacked: Any
    named: Any
    losses: jax.Array | None
    mask: jax.Array | None
    penalty: np.ndarray
    guarded: bool

    @classmethod
    def read(
        cls,
        updates: Any,
        params: optax.Params | None,
        num_tasks: int,
        penalties: Any,
        task_mask: Any,
        losses: Any,
        space: Space = "latent",
    ) -> Tasks:
        jacobian = as_jacobian(updates)
        if jacobian is None:
            _check_stacked(updates, params, num_tasks)
            named = losses
            losses = None if losses is None else per_task("losses", losses, num_tasks)
        else:
            jacobian.check_num_tasks(num_tasks)
            named, losses = jacobian.losses, jacobian.values
        mask = task_mask_vector(task_mask, num_tasks, named)
        penalty = named_penalties(penalties, num_tasks, named)
        if jacobian is not None and space == "latent":
            penalty |= latent_free(jacobian)
        return cls(jacobian, updates, named, losses, mask, penalty, mask is not None)

    def without(self, out: jax.Array, thoroughly: bool) -> Tasks:
        """With more tasks masked."""
        mask = ~out if self.mask is None else self.mask & ~out
        return self._replace(mask=mask, guarded=self.guarded or thoroughly)

    def attendance(self, idle: jax.Array | bool = True) -> tuple[jax.Array, jax.Array]:
        """Which tasks are present, and whether their losses are finite.

        A task is absent if its loss is NaN and it is `idle`, that is, has no gradient.
        """
        present = jnp.ones(len(self.penalty), bool) if self.mask is None else self.mask
        if self.losses is None:
            return present, jnp.array(True)
        present, sound = without_absent(present, jnp.isnan(self.losses) & idle & ~self.penalty)
        return present, sound & jnp.isfinite(self.losses).all(where=present)

    def measure(self, space: Space, turn: jax.Array | None, dtype: jnp.dtype) -> Measured:
        """Every task's gradient. `turn` allows sampled cosines, as in `_gram.gramian`."""
        if self.jacobian is not None:
            gramian, combine = self.jacobian.reduce(space, self.mask, turn, self.guarded)
        else:
            stacked = _gram.without_masked(self.stacked, self.mask)
            gramian = _gram.gramian(stacked, turn)

            def combine(weights: jax.Array, pull_back: bool) -> chex.ArrayTree:
                return optax.tree.cast_like(_gram.weighted_sum(weights, stacked), stacked)

        gramian, _ = _gram.as_gramian(gramian.astype(dtype), self.mask)
        squares = _gram.diagonal(gramian)
        present, finite = self.attendance(squares == 0)
        return Measured(gramian, combine, present, finite & jnp.isfinite(squares).all())

    def weighted_gradient(
        self, weights: jax.Array, present: jax.Array, pull_back: bool = True
    ) -> tuple[chex.ArrayTree, jax.Array]:
        """The gradient of the weighted sum from one backward pass, and a factor to multiply it by.

        That pass may run in float16, so it gets weights of at most 1. An absent task gets a weight
        of NaN, which spoils the step unless its gradient is indeed zero.
        """
        largest, absent = abs(weights).max(), ~present & (True if self.mask is None else self.mask)
        weights = jnp.where(absent, jnp.nan, weights / jnp.where(largest > 0, largest, 1))
        if self.jacobian is None:
            return jax.tree.map(lambda rows: _weighted_sum(weights, rows), self.stacked), largest
        return self.jacobian.weighted_gradient(weights, self.guarded, pull_back), largest


def _check_stacked(stacked: chex.ArrayTree, params: optax.Params | None, num_tasks: int) -> None:
    """Requires a leading task axis on every leaf."""
    leaves = jax.tree.leaves_with_path(stacked)
    shapes = [jnp.shape(x)[1:] for _, x in leaves]
    if params is not None:
        shapes = list(map(jnp.shape, jax.tree.leaves(params)))
    for (path, leaf), shape in zip(leaves, shapes, strict=True):
        if jnp.shape(leaf) != (num_tasks, *shape):
            raise ValueError(
                f"updates{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but "
                f"num_tasks={num_tasks} calls for {(num_tasks, *shape)}. A gradient of the summed "
                "loss will not do: use fb.make_step(loss_fn, tx), or pass the Jacobian from "
                "fb.linearize_losses, or gradients stacked on a leading task axis. Put the task "
                "weighting first in the chain."
            )


def _weighted_sum(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """Σₜ weights[t]·rows[t], in which a zero on either side removes a NaN on the other."""
    terms = scaled(jnp.expand_dims(weights, range(1, rows.ndim)), widen(rows))
    return jnp.where(rows == 0, 0, terms).sum(0).astype(rows.dtype)
