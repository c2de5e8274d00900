"""What can be read from a function's program while tracing: its constants and its rough cost."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax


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


def products(eqn: Any) -> int:
    """The multiplications in one equation, if it is a matrix product or a convolution."""
    match eqn.primitive.name:
        case "dot_general":
            summed = eqn.params["dimension_numbers"][0][1]
        case "ragged_dot_general":
            summed = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1]
        case "conv_general_dilated":
            summed = eqn.params["dimension_numbers"].rhs_spec[1:]
        case _:
            return 0
    return eqn.outvars[0].aval.size * math.prod(eqn.invars[1].aval.shape[axis] for axis in summed)


def multiplications(fn: Callable[..., Any], *args: Any) -> int:
    """The multiplications in all the products of `fn`."""
    return sum(n * products(eqn) for eqn, n in equations(jax.make_jaxpr(fn)(*args)))


def uses(fn: Callable[[Any], Any], params: Any) -> list[float]:
    """For each leaf, about how many rows of a batch `fn` multiplies by it."""
    sizes = [max(x.size, 1) for x in jax.tree.leaves(params)]
    counts = [0.0] * len(sizes)

    def visit(program: Any, origins: list[int | None], repeats: int) -> None:
        """An origin is the leaf that a value is a cast, a slice or another form of."""
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(origins), strict=False))
        for eqn in jaxpr.eqns:
            origins = [known.get(id(var)) for var in eqn.invars]
            for inner in jax.tree.leaves(list(eqn.params.values())):
                if hasattr(inner, "eqns"):
                    visit(inner, origins, repeats * eqn.params.get("length", 1))
            leaves = [i for i in origins if i is not None]
            if products(eqn):
                for i in leaves:
                    counts[i] += repeats * products(eqn) / sizes[i]
            elif leaves and not any(products(e) or _looks_up(e) for e in within(eqn)):
                i = max(leaves, key=sizes.__getitem__)
                known |= {id(v): i for v in eqn.outvars if getattr(v.aval, "size", 0) <= sizes[i]}

    visit(jax.make_jaxpr(fn)(params), list(range(len(sizes))), 1)
    return counts


def within(eqn: Any) -> list[Any]:
    """An equation, and all those that it holds."""
    inner = jax.tree.leaves(list(eqn.params.values()))
    return [eqn, *(e for program in inner for e, _ in equations(program))]


def _looks_up(eqn: Any) -> bool:
    return eqn.primitive.name == "gather"
