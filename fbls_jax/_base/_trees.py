"""Pytree arithmetic that keeps each leaf's dtype and reduces in at least float32."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

_MOST_STACKED = 40

# The default precision of a float32 product is bfloat16 on TPU and TF32 on recent GPUs.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def widen(x: ArrayLike) -> jax.Array:
    """Casts to float32, unless the type is wider already."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def scalar_dtype(params: Any) -> jnp.dtype:
    """The real dtype for statistics of `params`."""
    dtypes = {jnp.result_type(leaf) for leaf in jax.tree.leaves(params)}
    return jnp.finfo(jnp.result_type(jnp.float32, *dtypes)).dtype


def is_small(x: jax.Array) -> bool:
    """Whether to join `x` to others before a sum, which costs several kernels for each array."""
    return x.size < 4096 and jax.typeof(x).sharding.mesh.empty


def join(arrays: Iterable[jax.Array]) -> jax.Array:
    """One vector of all the entries."""
    return jnp.concatenate([widen(x).ravel() for x in arrays])


def total(arrays: Iterable[jax.Array]) -> jax.Array:
    """The sum of arrays of one shape."""
    return functools.reduce(jnp.add, arrays)


def rms(x: jax.Array) -> jax.Array:
    """The root mean square, which is zero for no entries."""
    return jnp.sqrt(jnp.square(abs(widen(x))).sum() / max(x.size, 1))


def store_rows(rows: list[jax.Array]) -> jax.Array | list[jax.Array]:
    """One array is quicker to pass to a device, but many rows of it are slow to compile."""
    return jnp.stack(rows) if 0 < len(rows) <= _MOST_STACKED else rows


def load_rows(rows: jax.Array | list[jax.Array]) -> list[jax.Array]:
    """The inverse of `store_rows`. On a CPU, XLA would compile each slice into a kernel apart."""
    if isinstance(rows, list):
        return rows

    def by_sums(rows: jax.Array) -> list[jax.Array]:
        return [jnp.where(own[:, None], rows, 0).sum(0) for own in np.eye(len(rows), dtype=bool)]

    return jax.lax.platform_dependent(rows, cpu=by_sums, default=list)


def map_stacked(fn: Callable[[Any], Any], trees: Sequence[Any]) -> list[Any]:
    """`fn` of each tree of stacks.

    An accelerator pays for each call, so there trees that differ only in length share one. A CPU
    pays for compiling, and equal calls share their kernels while the slices of one result do not.
    """
    joined = functools.partial(_map_joined, fn)
    return jax.lax.platform_dependent(trees, cpu=lambda x: list(map(fn, x)), default=joined)


def _map_joined(fn: Callable[[Any], Any], trees: Sequence[Any]) -> list[Any]:
    groups = collections.defaultdict(list)
    for i, tree in enumerate(trees):
        groups[tuple((x.shape[1:], x.dtype) for x in jax.tree.leaves(tree))].append(i)
    results = {}
    for members in groups.values():
        joined = fn(jax.tree.map(lambda *x: jnp.concatenate(x), *(trees[i] for i in members)))
        start = 0
        for i in members:
            end = start + len(jax.tree.leaves(trees[i])[0])
            results[i], start = jax.tree.map(operator.itemgetter(slice(start, end)), joined), end
    return [results[i] for i in range(len(trees))]


def once(x: jax.Array) -> jax.Array:
    """A scalar that XLA computes once, where it would repeat its arithmetic in every leaf's kernel.

    That slows both compiling and each entry of the loop. XLA never repeats a reduction, while on a
    CPU it ignores `optimization_barrier` for this purpose.
    """
    return jnp.where(np.array([True, False]), x, jnp.zeros_like(x)).sum(dtype=x.dtype)


def squared_norm(tree: Any) -> jax.Array:
    """‖tree‖²."""
    leaves = list(map(widen, jax.tree.leaves(tree)))
    if small := list(filter(is_small, leaves)):
        leaves = [join(small), *itertools.filterfalse(is_small, leaves)]
    parts = [optax.tree.norm(leaf, squared=True) for leaf in leaves]
    # `abs` stops XLA from making this a chain of additions, which it would repeat: see `once`.
    return jnp.abs(jnp.stack(parts)).sum() if parts else jnp.zeros((), jnp.float32)


def any_nonzero(tree: Any) -> jax.Array:
    """Whether any entry differs from zero, as a NaN does."""
    return jnp.array([jnp.any(x != 0) for x in jax.tree.leaves(tree)], bool).any()


def add_scaled(tree: Any, scale: jax.Array, step: Any) -> Any:
    """tree + scale·step, rounded as `optax.apply_updates` would round it."""
    return jax.tree.map(lambda x, u: x + (scale * u).astype(x.dtype), tree, step)


def keep_if(condition: jax.Array, updates: Any) -> Any:
    """`updates`, or else −0, the one number that leaves every float as it was, bit for bit."""
    return jax.tree.map(lambda u: jnp.where(condition, u, -0.0), updates)


def find_states(state: Any, kind: type) -> list[Any]:
    """The states of one kind, wherever they are nested."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def as_prefix(init_fn: Callable[[Any], Any]) -> optax.TransformInitFn:
    """For `optax.tree_map_params`, which needs the state of no parameters to be a tree prefix."""

    def is_empty(x: Any) -> bool:
        return type(x) in (list, dict) and not x

    def init(params: optax.Params) -> optax.OptState:
        state = init_fn(params)
        if jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, optax.MaskedNode)):
            return state
        return jax.tree.map(lambda x: jnp.zeros(0) if is_empty(x) else x, state, is_leaf=is_empty)

    return init
