"""Which entries of a vector can depend on a function's argument.

The backward program cannot tell this for `losses.at[i].set(...)`, as `i` reaches it as data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from fbls_jax.jacobian._owners import ELEMENTWISE
from fbls_jax.jacobian._programs import CALLS, body, interpret, shape


class _Fact(NamedTuple):
    reads: Any  # One flag, or one for each entry of a vector.
    integer: int | None = None  # The value of every entry, if that is a known integer.


def dependent_entries(fn: Callable[[Any], jax.Array], argument: Any) -> np.ndarray:
    """For each entry of `fn(argument)`, whether it may depend on the argument."""
    program = jax.make_jaxpr(fn)(argument)
    (fact,) = interpret(program, [_Fact(True)] * len(program.in_avals), _apply, _lift)
    return np.broadcast_to(fact.reads, shape(program.jaxpr.outvars[0]))


def _lift(x: Any) -> _Fact:
    known = not isinstance(x, jax.Array) and np.ndim(x) == 0 and np.asarray(x).dtype.kind == "i"
    return _Fact(False, int(x) if known else None)


def _apply(eqn: core.JaxprEqn, args: list[_Fact]) -> list[_Fact]:
    name = eqn.primitive.name
    if name in CALLS:
        return interpret(body(eqn), args, _apply, _lift)
    if name in ("broadcast_in_dim", "convert_element_type") and args[0].integer is not None:
        return args[:1]
    if len(eqn.outvars) == 1 and len(size := shape(eqn.outvars[0])) == 1:
        if name in ELEMENTWISE:
            return [_Fact(np.any(np.broadcast_arrays(*(arg.reads for arg in args)), 0))]
        one_entry = name in ("scatter", "scatter-add") and shape(eqn.invars[2]) == ()
        if one_entry and (index := args[1].integer) is not None and 0 <= index < size[0]:
            reads = np.broadcast_to(args[0].reads, size).copy()
            reads[index] = args[2].reads or (name != "scatter" and reads[index])
            return [_Fact(reads)]
    return [_Fact(any(np.any(arg.reads) for arg in args))] * len(eqn.outvars)
