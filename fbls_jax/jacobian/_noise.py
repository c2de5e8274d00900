"""Gives each micro-batch its own random numbers, wherever the encoder got its keys."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fbls_jax.jacobian._programs import bind, body, interpret, shape


def is_key(x: Any) -> bool:
    """Whether `x` holds random keys, typed or raw."""
    raw = x.dtype == jnp.uint32 and x.shape[-1:] == (2,)
    return raw or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def with_own_noise(fn: Callable[[Any], Any], part: Any, index: jax.Array, whole: Any) -> Any:
    """`fn(part)`, with `index` folded into the key of each draw that is made for every example.

    Those are the draws that have another shape in `fn(whole)`. The others, such as random features
    or noise on the weights, stay common to the batch. Keys that come from `part` stay as they are.
    """
    program, result = jax.make_jaxpr(fn, return_shape=True)(part)
    own = list(_draws(program))
    if not own:
        return jax.tree.unflatten(
            jax.tree.structure(result), core.jaxpr_as_fun(program)(*jax.tree.leaves(part))
        )
    wider = list(_draws(jax.make_jaxpr(fn)(whole)))
    grows = (len(own) != len(wider) or draw != wider[i] for i, draw in enumerate(own))

    def apply(eqn: core.JaxprEqn, args: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        per_example = []
        if _draws_of(eqn):
            if eqn.primitive.name == "jit":
                return interpret(body(eqn), args, apply, lambda x: (x, False))
            per_example = [next(grows) for _ in _draws_of(eqn)]
        values = [
            _fold(x, index) if any(per_example) and not varies and is_key(var.aval) else x
            for var, (x, varies) in zip(eqn.invars, args, strict=True)
        ]
        return [(x, any(varies for _, varies in args)) for x in bind(eqn, *values)]

    args = [(x, True) for x in jax.tree.leaves(part)]
    outputs = interpret(program, args, apply, lambda x: (x, False))
    return jax.tree.unflatten(jax.tree.structure(result), [x for x, _ in outputs])


def _draws(program: Any) -> Iterator[tuple[int, ...]]:
    for eqn in getattr(getattr(program, "jaxpr", program), "eqns", ()):
        yield from _draws_of(eqn)


def _draws_of(eqn: core.JaxprEqn) -> list[tuple[int, ...]]:
    """The shapes of the random arrays that an equation makes, at any depth."""
    if eqn.primitive.name in ("random_bits", "random_gamma"):
        return [shape(eqn.outvars[0])]
    inner = (x for p in eqn.params.values() for x in (p if isinstance(p, tuple) else (p,)))
    return [draw for program in inner for draw in _draws(program)]


def _fold(keys: jax.Array, index: jax.Array) -> jax.Array:
    if keys.dtype == jnp.uint32:
        return jax.random.key_data(_fold(jax.random.wrap_key_data(keys), index))
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), index).reshape(keys.shape)
