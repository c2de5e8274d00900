"""Which equations are linear or keep zeros, and how to keep 0·NaN from spoiling a zero."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax.jacobian._programs import CALLS, bind, body, interpret

# Each entry of the result is one entry of the operand, or a zero.
COPIES = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "split", "unstack", "rev"),
    *("convert_element_type", "copy", "name", "pad", "sharding_constraint", "reshard", "pvary"),
}
COLLECTIVES = {
    *("psum", "psum_invariant", "all_gather", "all_gather_invariant", "reduce_scatter"),
    *("all_to_all", "ppermute"),
}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# The operands in which each primitive is jointly linear.
_OPERANDS = {
    **dict.fromkeys(COPIES | COLLECTIVES, slice(None)),
    **dict.fromkeys(("add_any", "add", "sub", "neg", "concatenate", "stack"), slice(None)),
    **dict.fromkeys(("complex", "conj", "real", "imag", "fft", "device_put"), slice(None)),
    **dict.fromkeys(("reduce_sum", "cumsum", "reduce_window_sum", "tile"), slice(None)),
    **dict.fromkeys(("div", "gather", "dynamic_slice", "select_and_scatter_add"), slice(1)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), slice(0, 3, 2)),
    **dict.fromkeys(("select_n", "triangular_solve"), slice(1, None)),
    "dynamic_update_slice": slice(2),
}


def is_zero(constant: Any) -> bool:
    """Whether a jaxpr's constant is a scalar that is known to be zero."""
    if isinstance(constant, jax.Array):
        return False
    return np.ndim(constant) == 0 and not np.asarray(constant).any()


def keeps_zero(eqn: core.JaxprEqn, zero: list[bool]) -> list[bool]:
    """For each output, whether it is sure to be zero when the flagged inputs are."""
    name = eqn.primitive.name
    if name in CALLS or name == "shard_map":
        return interpret(body(eqn), zero, keeps_zero, is_zero)
    if name == "cond":
        branches = [interpret(b, zero[1:], keeps_zero, is_zero) for b in eqn.params["branches"]]
        return list(map(all, zip(*branches, strict=True)))
    if name == "scan":  # If every output of one turn is zero, the next turn's carry is too.
        kept = eqn.params["length"] > 0 and all(interpret(body(eqn), zero, keeps_zero, is_zero))
    elif name in _PRODUCTS:
        kept = any(zero)
    elif name == "gather" and eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        kept = zero[0] and eqn.params["fill_value"] == 0
    else:
        kept = name in _OPERANDS and all(zero[_OPERANDS[name]])
    return [kept and _is_inexact(var) for var in eqn.outvars]


def _is_inexact(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def is_linear(eqn: core.JaxprEqn, live: Sequence[int]) -> bool:
    """Whether an equation that keeps zeros is linear in the inputs at the positions `live`."""
    name = eqn.primitive.name
    if name in _PRODUCTS:
        return len(live) == 1
    return name in _OPERANDS and set(live) <= set(range(len(eqn.invars))[_OPERANDS[name]])


def guarded(eqn: core.JaxprEqn, live: Sequence[int]) -> Callable[..., list[jax.Array]]:
    """Runs an equation so that a zero in the inputs at `live`, times anything, is zero.

    A task's cotangent is zero at the other tasks' labels, which may be NaN.
    """
    name = eqn.primitive.name
    if name in ("scan", "cond") and not eqn.effects:
        flags = [i in live for i in range(name == "cond", len(eqn.invars))]
        params = dict(eqn.params)
        if name == "scan":
            params["jaxpr"] = _retrace(body(eqn), flags)
        else:
            params["branches"] = tuple(_retrace(branch, flags) for branch in params["branches"])
        return functools.partial(bind, eqn.replace(params=params))
    is_product = name in ("mul", "dot_general") or (name == "div" and 0 in live)
    if not is_product or len(live) != 1 or isinstance(eqn.invars[1 - live[0]], core.Literal):
        return functools.partial(bind, eqn)

    def product(*args: Any) -> list[jax.Array]:
        dims = eqn.params.get("dimension_numbers")
        sides = dims and tuple(tuple(pair[live[0]]) for pair in dims)
        return [_restore_zeros(bind(eqn, *args)[0], args[live[0]], live[0], sides)]

    return product


@functools.partial(jax.jit, static_argnums=(2, 3))
def _restore_zeros(result: jax.Array, factor: jax.Array, side: int, axes: Any) -> jax.Array:
    """`axes` are the factor's contracted and batch axes, if the product is a `dot_general`."""
    zero = factor == 0
    if axes:
        contracted, batch = axes
        free = [axis for axis in range(zero.ndim) if axis not in contracted + batch]
        zero = zero.transpose(*batch, *free, *contracted).all(range(-len(contracted), 0))
        start = len(batch) if side else zero.ndim
        zero = jnp.expand_dims(zero, range(start, start + result.ndim - zero.ndim))
    return jnp.where(zero & jnp.isnan(result), 0, result)


def _retrace(program: Any, flags: list[bool]) -> core.ClosedJaxpr:
    def apply(eqn: core.JaxprEqn, args: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        live = [i for i, (_, flag) in enumerate(args) if flag]
        if live and eqn.primitive.name in CALLS:
            return run(body(eqn), args)
        return [(x, bool(live)) for x in guarded(eqn, live)(*(x for x, _ in args))]

    def run(program: Any, args: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        return interpret(program, args, apply, lambda x: (x, False))

    traced = jax.make_jaxpr(
        lambda *xs: [x for x, _ in run(program, [*zip(xs, flags, strict=True)])]
    )
    return traced(*program.in_avals)
