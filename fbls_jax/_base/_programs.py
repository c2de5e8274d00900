"""What can be read from a function's program while tracing: its constants and its rough cost."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


def equations(program: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Each equation at any depth, and how often it runs."""
    for eqn in getattr(getattr(program, "jaxpr", program), "eqns", ()):
        yield eqn, repeats
        for inner in jax.tree.leaves(list(eqn.params.values())):
            yield from equations(inner, repeats * eqn.params.get("length", 1))


def constants(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """The arrays that `fn` closes over."""
    program = jax.make_jaxpr(fn)(*args)
    inner = jax.tree.leaves([list(eqn.params.values()) for eqn, _ in equations(program)])
    return [x for closed in (program, *inner) for x in getattr(closed, "consts", ())]


def has_reverse_only_rule(fn: Callable[..., Any], *args: Any) -> bool:
    """Whether `fn` holds a `custom_vjp`, which forward mode cannot differentiate."""
    found = equations(jax.make_jaxpr(fn)(*args))
    return any(eqn.primitive.name.startswith("custom_vjp") for eqn, _ in found)


def entries(fn: Callable[..., Any], *args: Any) -> int:
    """The entries of all the arrays that `fn` computes."""
    found = equations(jax.make_jaxpr(fn)(*args))
    return sum(n * getattr(var.aval, "size", 0) for eqn, n in found for var in eqn.outvars)


def multiplications(fn: Callable[..., Any], *args: Any) -> int:
    """The multiplications in the matrix products and convolutions of `fn`."""
    count = 0
    for eqn, repeats in equations(jax.make_jaxpr(fn)(*args)):
        match eqn.primitive.name:
            case "dot_general":
                summed = eqn.params["dimension_numbers"][0][1]
            case "ragged_dot_general":
                summed = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1]
            case "conv_general_dilated":
                summed = eqn.params["dimension_numbers"].rhs_spec[1:]
            case _:
                continue
        terms = math.prod(eqn.invars[1].aval.shape[axis] for axis in summed)
        count += repeats * eqn.outvars[0].aval.size * terms
    return count
