"""Running a jaxpr one equation at a time, on arrays or on facts about them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

CALLS = {"jit", "checkpoint", "remat2", "closed_call"}


def interpret(
    program: Any,
    args: Sequence[Any],
    apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
    lift: Callable[[Any], Any],
) -> list[Any]:
    """Runs `apply(eqn, inputs)` over an open or closed jaxpr. `lift` converts its constants."""
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(lift, consts), *args], strict=True))

    def read(var: Any) -> Any:
        return lift(var.val) if isinstance(var, core.Literal) else env[var]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, apply(eqn, [read(var) for var in eqn.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def body(eqn: core.JaxprEqn) -> Any:
    """The program that a call or a scan runs."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def bind(eqn: core.JaxprEqn, *args: Any) -> list[jax.Array]:
    """Runs one equation."""
    inputs = {v: x for v, x in zip(eqn.invars, args, strict=True) if isinstance(v, core.Var)}
    alone = core.Jaxpr([], list(inputs), eqn.outvars, [eqn], eqn.effects, _debug_info())
    return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*inputs.values())


@functools.cache
def _debug_info() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr.debug_info


def shape(var: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal."""
    return var.aval.shape


def reached_outputs(pullback: Callable[[Any], Any], cotangent: Any) -> list[bool]:
    """For each leaf that `pullback` returns, whether it depends on the cotangent."""
    program = jax.make_jaxpr(pullback)(cotangent)

    def apply(eqn: core.JaxprEqn, reached: list[bool]) -> list[bool]:
        return [any(reached)] * len(eqn.outvars)

    return interpret(program, [True] * len(program.in_avals), apply, lambda _: False)
