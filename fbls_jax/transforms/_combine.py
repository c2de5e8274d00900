"""The chain element that turns a Jacobian into one gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_choice, check_count, check_range
from fbls_jax._base._tasks import per_task, task_mask_vector
from fbls_jax._base._trees import scalar_dtype, squared_norm
from fbls_jax.jacobian._jacobian import Jacobian, LatentUpdate, Space
from fbls_jax.weightings import _gram
from fbls_jax.weightings._frank_wolfe import frank_wolfe
from fbls_jax.weightings._gram import StatefulWeighting, Weighting
from fbls_jax.weightings._normalization import (
    GradientHistory,
    Normalization,
    instant_scales,
    reciprocal,
    rescale,
)


class CombineTasksState(NamedTuple):
    """State of `combine_tasks` and `min_norm`. Steps that are not finite change only their count.

    Attributes:
        weights: the last weights of the normalised gradients.
        stationarity: the norm of the last combined gradient, heads included.
        history: the statistics of `normalization="running"`; otherwise `None`.
        nonfinite_count: the number of steps with a loss or a gradient that was not finite.
        weighting_info: the weighting's last report.
        weighting_state: a `StatefulWeighting`'s own state.
    """

    weights: jax.Array
    stationarity: jax.Array
    history: GradientHistory | None
    nonfinite_count: jax.Array
    weighting_info: Any
    weighting_state: Any


def combine_tasks(
    num_tasks: int,
    weighting: Weighting | StatefulWeighting,
    *,
    space: Space = "latent",
    normalization: Normalization = "none",
    pull_back: bool = True,
    zero_nonfinite: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Combines the task gradients with weights computed from their Gram matrix. First in a chain.

    With gₜ the normalised gradients and w the weights, the shared parameters get Σ wₜgₜ. The heads'
    parameters get their tasks' own gradients, neither weighted nor normalised.

    `update` takes a `Jacobian`, or gradients stacked on a leading task axis, all of which count as
    shared. Its extra arguments are `task_mask`, false for each task to leave out of this step, and
    `losses`, which stacked gradients need for the options that read the losses.

    Args:
        num_tasks: the number of losses.
        weighting: `weighting(gramian) -> (weights, info)`, or a `StatefulWeighting`. With a
            `task_mask` or a normalisation it is also given `mask=`.
        space: weigh the gradients of the `"latent"`, for one encoder backward pass in all, or those
            of the shared `"parameter"`s, for one per task.
        normalization: divide each task's gradient by nothing (`"none"`), its norm (`"l2"`), the
            loss's magnitude (`"loss"`), or both (`"loss+"`). `"running"` is for mini-batches: it
            divides by a running mean of the norm, gives the weighting the running correlations,
            and lowers a task's weight as its norm falls. Under any normalisation, a task whose
            gradient is zero gets no weight.
        pull_back: if false, return the encoder's part in latent coordinates, for a search with
            `latent_model="identity"` to pull back.
        zero_nonfinite: return zeros when a loss or a gradient is not finite. If false, return NaN,
            for `optax.apply_if_finite` to see.

    Returns:
        A transformation whose state is a `CombineTasksState`.
    """
    return _combine(num_tasks, weighting, space, normalization, pull_back, zero_nonfinite, None)


def min_norm(
    num_tasks: int,
    *,
    space: Space = "latent",
    normalization: Normalization = "none",
    priorities: Any = None,
    pull_back: bool = True,
    zero_nonfinite: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`combine_tasks` with `frank_wolfe`: MGDA-UB in latent space, MGDA in parameter space.

    Args:
        num_tasks: the number of losses.
        space: as for `combine_tasks`.
        normalization: as for `combine_tasks`.
        priorities: a positive number per task, structured like the losses. The direction then
            maximises minₜ gₜ·d / priorityₜ: twice the priority asks for twice the rate of descent.
        pull_back: as for `combine_tasks`.
        zero_nonfinite: as for `combine_tasks`.

    Returns:
        A transformation whose state is a `CombineTasksState`.

    Examples:
        >>> tx = min_norm(2)
        >>> stacked = jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> gradient, state = tx.update(stacked, tx.init(jnp.zeros(2)))
        >>> print(gradient)
        [0.8 0.4]

    References:
        Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization",
        2012. Sener and Koltun, "Multi-task learning as multi-objective optimization", 2018.
    """
    return _combine(
        num_tasks, frank_wolfe, space, normalization, pull_back, zero_nonfinite, priorities
    )


def running_min_norm(num_tasks: int, priorities: Any) -> optax.GradientTransformationExtraArgs:
    """`min_norm` for a chain that reads `Jacobian.finite`, and so needs no fault overwritten."""
    return _combine(num_tasks, frank_wolfe, "latent", "running", True, None, priorities)


def _combine(
    num_tasks: int,
    weighting: Weighting | StatefulWeighting,
    space: Space,
    normalization: Normalization,
    pull_back: bool,
    zero_nonfinite: bool | None,
    priorities: Any,
) -> optax.GradientTransformationExtraArgs:
    """`combine_tasks` with `priorities`, which mean what they say only for a min-norm weighting."""
    check_count("num_tasks", num_tasks)
    check_choice("space", space, ("latent", "parameter"))
    check_choice("normalization", normalization, ("none", "l2", "running", "loss", "loss+"))
    if not pull_back and space != "latent":
        raise ValueError(f'pull_back=False needs space="latent", not space={space!r}.')
    for priority in jax.tree.leaves(priorities):
        for value in priority if jnp.ndim(priority) else [priority]:
            check_range("priorities", value, 0, open_low=True)
    solver = _gram.as_stateful(weighting)

    def init_fn(params: optax.Params) -> CombineTasksState:
        _refuse_masking(params)
        zeros = jnp.zeros(num_tasks, scalar_dtype(params))
        own = solver.init(num_tasks)
        solve = functools.partial(solver.update, mask=None, losses=zeros)
        weights, info, own_like = jax.eval_shape(solve, jnp.diag(zeros), own)
        if weights.shape != (num_tasks,):
            raise ValueError(
                f"weighting returned weights of shape {weights.shape} for num_tasks={num_tasks}: "
                "return (weights, info) with one weight per task."
            )
        return CombineTasksState(
            weights=zeros,
            stationarity=jnp.zeros((), zeros.dtype),
            history=GradientHistory.init(num_tasks, zeros.dtype)
            if normalization == "running"
            else None,
            nonfinite_count=jnp.zeros((), jnp.int32),
            weighting_info=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), info),
            weighting_state=jax.tree.map(lambda x, like: x.astype(like.dtype), own, own_like),
        )

    def update_fn(
        updates: Any,
        state: CombineTasksState,
        params: optax.Params | None = None,
        *,
        task_mask: Any = None,
        losses: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, CombineTasksState]:
        jacobian, dtype = _as_jacobian(updates), state.weights.dtype
        named = losses if jacobian is None else jacobian.losses
        if jacobian is not None:
            jacobian.check_num_tasks(num_tasks)
        mask = task_mask_vector(task_mask, num_tasks, named)
        history = state.history
        whole = None if history is None else history.phase
        if jacobian is not None:
            losses, (gramian, combine) = jacobian.values, jacobian.reduce(space, mask, whole)
        else:
            losses = None if losses is None else per_task("losses", losses, num_tasks)
            gramian, combine = _reduce_stacked(updates, params, num_tasks, mask, whole)
        gramian, present = _gram.as_gramian(gramian.astype(dtype), mask)
        finite = jnp.isfinite(gramian).all()
        if losses is not None:
            losses = jnp.where(present, losses, 0).astype(dtype)
            finite &= jnp.isfinite(losses).all()

        norms = jnp.sqrt(jnp.diag(gramian))
        if history is None:
            scales = instant_scales(normalization, norms, losses)
            gramian = rescale(gramian, scales)
        else:
            history, scales = history.observe(gramian)
            gramian = history.correlations()
        if normalization != "none":
            mask = present = (scales > 0) & (norms > 0)

        if priorities is not None:
            inverse = 1 / per_task("priorities", priorities, num_tasks, named).astype(dtype)
            gramian = rescale(gramian, inverse)
        weights, info, own = solver.update(gramian, state.weighting_state, mask=mask, losses=losses)
        weights = jnp.where(present, weights, 0).astype(dtype)
        if priorities is not None:
            weights = weights * inverse * reciprocal((weights * inverse).sum())
        if history is not None:
            weights = history.fade(weights)

        gradient = combine(weights * scales, pull_back)
        if isinstance(gradient, LatentUpdate):
            assert jacobian is not None
            size = jacobian.psum(squared_norm(gradient.latent)) + squared_norm(gradient.heads)
        else:
            size = squared_norm(gradient)
            gradient = gradient if pull_back else LatentUpdate([], gradient)
        finite &= jnp.isfinite(size)
        if zero_nonfinite is not None:
            fill = 0 if zero_nonfinite else jnp.nan
            gradient = jax.tree.map(lambda g: jnp.where(finite, g, fill), gradient)

        count = state.nonfinite_count
        stepped = CombineTasksState(
            weights, jnp.sqrt(size).astype(dtype), history, count, info, own
        )
        skipped = state._replace(nonfinite_count=optax.safe_increment(count))
        return gradient, optax.tree.where(finite, stepped, skipped)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _as_jacobian(updates: Any) -> Jacobian | None:
    """The Jacobian in `updates`, which a framework may have wrapped in containers of its own."""
    leaves = jax.tree.leaves(updates)
    return leaves[0] if leaves and isinstance(leaves[0], Jacobian) else None


def _refuse_masking(params: optax.Params) -> None:
    masked = lambda x: isinstance(x, optax.MaskedNode)  # noqa: E731
    if any(map(masked, jax.tree.leaves(params, is_leaf=masked))):
        raise ValueError(
            "params holds a MaskedNode: optax.masked or optax.partition is wrapped around the task "
            "weighting, which must see every parameter. Write optax.chain(fb.min_norm(...), "
            "optax.partition(...)), or freeze with jax.lax.stop_gradient."
        )


def _reduce_stacked(
    stacked: chex.ArrayTree,
    params: optax.Params | None,
    num_tasks: int,
    mask: jax.Array | None,
    whole: jax.Array | None,
) -> tuple[jax.Array, Callable[..., chex.ArrayTree]]:
    """`Jacobian.reduce` for stacked gradients."""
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

    stacked = _gram.without_masked(stacked, mask)

    def combine(weights: jax.Array, pull_back: bool) -> chex.ArrayTree:
        return optax.tree.cast_like(_gram.weighted_sum(weights, stacked), stacked)

    return _gram.gramian(stacked, whole), combine
