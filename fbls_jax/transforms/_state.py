"""The state of a task weighting, and how a step that is not finite leaves it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._trees import once, squared_norm, widen
from fbls_jax.jacobian._jacobian import Jacobian, LatentUpdate
from fbls_jax.weightings._normalization import GradientHistory


class Review(NamedTuple):
    """What a running normalisation works out only on the steps that search.

    Attributes:
        solution: the min-norm weights of all the tasks, which later steps use.
        noise: for each loss, the searches to go until it no longer counts as rounding noise.
    """

    solution: jax.Array
    noise: jax.Array


class CombineTasksState(NamedTuple):
    """State of a task weighting. Steps that are not finite change only their count.

    Attributes:
        weights: the last weights of the normalised gradients; zero for a penalty.
        stationarity: the norm of the last combined gradient, heads included.
        active: which losses were tasks on the last step: neither masked, absent nor penalties.
        history: the statistics of `balance_tasks` and `normalization="running"`; otherwise `None`.
        review: likewise.
        nonfinite_count: the number of steps with a loss or a gradient that was not finite.
        weighting_info: the weighting's last report.
        weighting_state: a `StatefulWeighting`'s own state.
    """

    weights: jax.Array
    stationarity: jax.Array
    active: jax.Array
    history: GradientHistory | None
    review: Review | None
    nonfinite_count: jax.Array
    weighting_info: Any
    weighting_state: Any


def initial_state(like: jax.Array, own: Any, outputs: tuple[Any, Any, Any]) -> CombineTasksState:
    """The first state, with weights `like` that vector. `outputs` is what an update returns."""
    weights, info, own_like = outputs
    if weights.shape != like.shape:
        raise ValueError(
            f"weighting returned weights of shape {weights.shape} for num_tasks={len(like)}: "
            "return (weights, info) with one weight per task."
        )
    return CombineTasksState(
        weights=jnp.zeros_like(like),
        stationarity=jnp.zeros((), like.dtype),
        active=jnp.ones(len(like), bool),
        history=None,
        review=None,
        nonfinite_count=jnp.zeros((), jnp.int32),
        weighting_info=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), info),
        weighting_state=jax.tree.map(lambda x, like: x.astype(like.dtype), own, own_like),
    )


def conclude(
    gradient: Any,
    stepped: CombineTasksState,
    state: CombineTasksState,
    finite: jax.Array,
    jacobian: Jacobian | None = None,
    pull_back: bool = True,
    zero_nonfinite: bool = True,
    scale: jax.Array | None = None,
) -> tuple[optax.Updates, CombineTasksState]:
    """The gradient and `stepped`, if all is finite. If not, no gradient, and `state` counts it.

    The gradient is multiplied by `scale` after it is measured, which saves a pass over memory.
    """
    if isinstance(gradient, LatentUpdate):
        assert jacobian is not None
        size = jacobian.psum(squared_norm(gradient.latent)) + squared_norm(gradient.heads)
    else:
        size = squared_norm(gradient)
        gradient = gradient if pull_back else LatentUpdate([], gradient)
    if scale is not None:
        size = (scale * jnp.sqrt(size)) ** 2
        largest = min(float(jnp.finfo(g.dtype).max) for g in jax.tree.leaves(gradient))
        finite &= jnp.sqrt(size) <= largest
        gradient = jax.tree.map(lambda g: (scale * widen(g)).astype(g.dtype), gradient)
    finite = once(finite & jnp.isfinite(size))
    fill = 0 if zero_nonfinite else jnp.nan
    gradient = jax.tree.map(lambda g: jnp.where(finite, g, fill), gradient)

    stepped = stepped._replace(stationarity=jnp.sqrt(size).astype(state.stationarity.dtype))
    skipped = state._replace(nonfinite_count=optax.safe_increment(state.nonfinite_count))
    return gradient, optax.tree.where(finite, stepped, skipped)
