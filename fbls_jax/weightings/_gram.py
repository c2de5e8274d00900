"""Gram matrices, and the interface of the weightings that read them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import widen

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

    def update(gramian: jax.Array, state: Any, *, mask: Any, losses: Any) -> Any:
        weights, info = weighting(gramian) if mask is None else weighting(gramian, mask=mask)
        return weights, info, state

    return StatefulWeighting(lambda num_tasks: (), update)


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


def gramian(stacked: chex.ArrayTree, whole: jax.Array | None = None) -> jax.Array:
    """The inner products of vectors given as a pytree whose leaves have a leading task axis.

    Complex entries count as pairs of reals. The result is at least float32. If `whole` is given
    and false, only the diagonal is computed, and the rest is zero.
    """

    def total(fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return functools.reduce(jnp.add, map(fn, jax.tree.leaves(stacked)))

    if whole is None:
        return total(_inner_products)
    return jax.lax.cond(
        whole, lambda: total(_inner_products), lambda: jnp.diag(total(_squared_norms))
    )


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
            "products, `grads @ grads.T`, and use jax.vmap for a batch of them."
        )
    if jnp.iscomplexobj(gramian):
        raise TypeError(f"gramian has dtype {gramian.dtype}: pass `(grads.conj() @ grads.T).real`.")
    if mask is None:
        return gramian, jnp.ones(len(gramian), bool)
    mask = jnp.asarray(mask, bool)
    if mask.shape != gramian.shape[:1]:
        raise ValueError(f"mask has shape {mask.shape}: pass one flag per task, {len(gramian)}.")
    return jnp.where(mask & mask[:, None], gramian, 0), mask
