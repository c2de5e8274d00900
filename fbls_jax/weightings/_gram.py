"""Gram matrices, and the interface of the weightings that read them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import total, widen
from fbls_jax.weightings._loss_weighting import LossWeighting

_SMALLEST_SAMPLE = 1024  # Entries. Fewer would save nothing, and give noisy cosines.

Weighting = Callable[..., tuple[jax.Array, Any]]


class StatefulWeighting(NamedTuple):
    """A weighting that remembers earlier steps.

    Attributes:
        init: `init(num_tasks) -> state`.
        update: `update(gramian, state, *, mask, losses) -> (weights, info, state)`. `mask` and
            `losses` are vectors, or `None` where the caller has none.
    """

    init: Callable[[int], Any]
    update: Callable[..., tuple[jax.Array, Any, Any]]


def as_stateful(weighting: Weighting | StatefulWeighting) -> StatefulWeighting:
    """Gives a plain weighting an empty state. It gets `mask=` only when there is a mask."""
    if isinstance(weighting, StatefulWeighting):
        return weighting
    if isinstance(weighting, LossWeighting):
        raise TypeError(
            "weighting reads the losses, and this wrapper takes only weightings of the Gram "
            "matrix: pass it straight to fb.combine_tasks or fb.fbls."
        )

    def update(gramian: jax.Array, state: Any, *, mask: Any, losses: Any) -> Any:
        result: Any = weighting(gramian) if mask is None else weighting(gramian, mask=mask)
        if isinstance(result, StatefulWeighting | LossWeighting):
            name = getattr(weighting, "__name__", "weighting")
            raise TypeError(f"{name} makes a weighting, and is not one: call it, as in {name}().")
        weights, info = result
        return weights, info, state

    return StatefulWeighting(lambda num_tasks: (), update)


def diagonal(matrix: jax.Array) -> jax.Array:
    """`jnp.diag` as a strided slice, which needs no kernel of its own and no branch by platform."""
    return matrix.ravel()[:: len(matrix) + 1]


def _inner_products(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if sharding.mesh.empty:  # Twice as fast on a CPU. On a mesh, merging axes could gather them.
        x = x.reshape(len(x), -1)
    axes = tuple(range(1, x.ndim))
    return jax.lax.dot_general(
        widen(x).conj(),
        widen(x),
        ((axes, axes), ((), ())),
        precision=jax.lax.Precision.HIGHEST,
        out_sharding=sharding.update(spec=jax.P()) if any(sharding.spec) else None,
    ).real


def _squared_norms(x: jax.Array) -> jax.Array:
    return (widen(x).conj() * widen(x)).real.sum(range(1, x.ndim))


def _sample(x: jax.Array, turn: jax.Array, parts: int) -> jax.Array:
    """One part of each task's entries, scaled to stand for them all."""
    width = -(-math.prod(x.shape[1:]) // parts)
    if width < _SMALLEST_SAMPLE or not jax.typeof(x).sharding.mesh.empty:
        return x
    part = jax.lax.dynamic_slice_in_dim(x.reshape(len(x), -1), turn % parts * width, width, 1)
    return widen(part) * parts**0.5


def gramian(stacked: chex.ArrayTree, turn: jax.Array | None = None) -> jax.Array:
    """The inner products of vectors given as a pytree whose leaves have a leading task axis.

    Complex entries count as pairs of reals. The result is at least float32.

    The matrix costs T² times a vector's size. Given `turn`, a count of steps, the cosines between
    T ≥ 16 long vectors come from 8/T of their entries, a different part on each turn, which keeps
    the cost linear in T. The diagonal is always exact.
    """
    leaves = jax.tree.leaves(stacked)
    parts = len(leaves[0]) // 8
    if turn is None or parts < 2:
        return total(map(_inner_products, leaves))
    sampled = total(_inner_products(_sample(x, turn, parts)) for x in leaves)
    squares, seen = total(map(_squared_norms, leaves)), diagonal(sampled)
    scales = jnp.where(seen > 0, jnp.sqrt(squares / seen), 0)
    return jnp.where(jnp.eye(len(seen), dtype=bool), squares, sampled * scales * scales[:, None])


def weighted_sum(weights: jax.Array, stacked: chex.ArrayTree) -> chex.ArrayTree:
    """Σₜ weights[t]·stacked[t], in at least float32."""
    combine = functools.partial(jnp.tensordot, axes=1, precision=jax.lax.Precision.HIGHEST)
    return jax.tree.map(lambda x: combine(weights, widen(x)), stacked)


def without_masked(stacked: chex.ArrayTree, mask: ArrayLike | None) -> chex.ArrayTree:
    """Zeroes the masked tasks' entries, which may be NaN, so that a weight of zero removes them."""
    if mask is None:
        return stacked
    keep = jnp.asarray(mask, bool)
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(keep, range(1, x.ndim)), x, 0), stacked)


def as_gramian(gramian: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Checks a Gram matrix and a mask, and zeroes the rows and columns of masked tasks."""
    gramian = widen(gramian)
    if gramian.ndim != 2 or gramian.shape[0] != gramian.shape[1] or not gramian.size:
        raise ValueError(
            f"gramian has shape {gramian.shape}: pass the square matrix of the gradients' inner "
            "products, `grads @ grads.T`, and use jax.vmap for a batch of them. Under "
            "optax.inject_hyperparams, list 'weighting' in static_args."
        )
    if jnp.iscomplexobj(gramian):
        raise TypeError(f"gramian has dtype {gramian.dtype}: pass `(grads.conj() @ grads.T).real`.")
    if mask is None:
        return gramian, jnp.ones(len(gramian), bool)
    mask = jnp.asarray(mask, bool)
    if mask.shape != gramian.shape[:1]:
        raise ValueError(f"mask has shape {mask.shape}: pass one flag per task, {len(gramian)}.")
    return jnp.where(mask & mask[:, None], gramian, 0), mask
