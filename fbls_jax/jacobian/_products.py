"""The layers of a model with no split, found as the matrix products in its program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax._base._programs import PRODUCTS, equations
from fbls_jax.jacobian._programs import CALLS, bind, body, interpret


def _multiplies(eqn: core.JaxprEqn) -> bool:
    """Whether this is a product, or a loop or a custom rule that holds one."""
    inner = (e for p in jax.tree.leaves(list(eqn.params.values())) for e, _ in equations(p))
    return any(e.primitive.name in PRODUCTS for e in (eqn, *inner))


def product_outputs(fn: Callable[[Any], Any], params: Any) -> list[jax.Array]:
    """The result of each product in `fn(params)`, in their order."""
    found = []

    def apply(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in CALLS:
            return interpret(body(eqn), args, apply, lambda x: x)
        outputs = bind(eqn, *args)
        if _multiplies(eqn):
            floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact))
            found.extend(sorted(floats, key=jnp.size)[-1:])
        return outputs

    interpret(jax.make_jaxpr(fn)(params), jax.tree.leaves(params), apply, lambda x: x)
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
