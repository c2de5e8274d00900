"""An ordinary backward pass through the heads, from which some tasks may drop out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fbls_jax.jacobian import _zeros
from fbls_jax.jacobian._programs import CALLS, bind, body, interpret

_Value = tuple[Any, bool]  # An array, and whether it depends on the weights.


def pull_weights(pullback: Callable[[jax.Array], Any], weights: jax.Array, masked: bool) -> Any:
    """`pullback(weights)`, in which a mean over no rows has no gradient, whatever its weight.

    If `masked`, a weight of zero also removes a NaN, for one more selection after each product.
    """

    def apply(eqn: core.JaxprEqn, args: list[_Value]) -> list[_Value]:
        name, values = eqn.primitive.name, [x for x, _ in args]
        live = [i for i, (_, flag) in enumerate(args) if flag]
        # A mean divides while the cotangent is still short. Later calls stay whole, and so keep
        # the memory that a `jax.checkpoint` saves.
        short = any(jnp.ndim(values[i]) <= 1 for i in live)
        if name in CALLS and (short or (masked and live)):
            return run(body(eqn), args)
        outputs = _zeros.guarded(eqn, live)(*values) if masked and live else bind(eqn, *values)
        divides = name == "div" and live == [0] and isinstance(values[1], jax.Array)
        if divides and values[1].ndim <= 1:
            outputs = [jnp.where(values[1] == 0, 0, outputs[0])]
        return [(x, bool(live)) for x in outputs]

    def run(program: Any, args: list[_Value]) -> list[_Value]:
        return interpret(program, args, apply, lambda x: (x, False))

    program, shapes = jax.make_jaxpr(pullback, return_shape=True)(weights)
    leaves = [jnp.asarray(x) for x, _ in run(program, [(weights, True)])]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
