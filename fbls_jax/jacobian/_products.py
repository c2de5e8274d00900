"""The layers of a model with no split, found as the matrix products in its program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax._base._programs import products, within
from fbls_jax.jacobian._programs import CALLS, bind, body, interpret


def _multiplies(eqn: core.JaxprEqn) -> bool:
    """Whether this is a product, or a loop or a custom rule that holds one."""
    return any(map(products, within(eqn)))


def product_features(fn: Callable[[Any], Any], params: Any) -> list[jax.Array]:
    """In their order, what each product in `fn(params)` reads of earlier ones, and its result."""
    found: list[jax.Array] = []
    Value = tuple[jax.Array, bool]  # An array, and whether a product leads to it.

    def apply(eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        if eqn.primitive.name in CALLS:
            return interpret(body(eqn), args, apply, lambda x: (x, False))
        outputs, read = bind(eqn, *(x for x, _ in args)), [x for x, deep in args if deep]
        for arrays in (read, outputs) if _multiplies(eqn) else ():
            floats = (x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact))
            found.extend(sorted(floats, key=jnp.size)[-1:])
        return [(x, bool(read) or _multiplies(eqn)) for x in outputs]

    args = [(x, False) for x in jax.tree.leaves(params)]
    interpret(jax.make_jaxpr(fn)(params), args, apply, lambda x: (x, False))
    return found


def product_depths(fn: Callable[[Any], Any], params: Any) -> np.ndarray:
    """For each leaf, the most products in a row before the first one that reads it, or else 0."""
    depths: dict[int, int] = {}
    Fact = tuple[int, frozenset[int]]  # The products so far, and the leaves since the last.

    def apply(eqn: core.JaxprEqn, args: list[Fact]) -> list[Fact]:
        if eqn.primitive.name in CALLS:
            return interpret(body(eqn), args, apply, lambda _: (0, frozenset()))
        depth = max((depth for depth, _ in args), default=0)
        leaves = frozenset[int]().union(*(leaves for _, leaves in args))
        if _multiplies(eqn):
            depths.update({i: depth for i in leaves if i not in depths})
            depth, leaves = depth + 1, frozenset()
        return [(depth, leaves)] * len(eqn.outvars)

    positions = range(len(jax.tree.leaves(params)))
    facts = [(0, frozenset([i])) for i in positions]
    interpret(jax.make_jaxpr(fn)(params), facts, apply, lambda _: (0, frozenset()))
    return np.array([depths.get(i, 0) for i in positions])
