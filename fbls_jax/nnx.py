"""Steps with Flax NNX modules and `nnx.Optimizer`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

from fbls_jax.jacobian import _linearize
from fbls_jax.jacobian._jacobian import Jacobian


def linearize(
    encoder_fn: Callable[[Any], Any],
    heads_fn: Callable[[Any, Any], Any],
    model: nnx.Module,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> tuple[Any, ...]:
    """`fb.linearize` for a module, whose statistics and RNG counters advance once, in place.

    Args:
        encoder_fn: `encoder_fn(model) -> z`.
        heads_fn: `heads_fn(model, z) -> losses`, or `(losses, aux)` with `has_aux`.
        model: the module.
        wrt: the filter for the variables to train; the same as the optimiser's.
        has_aux: whether `heads_fn` returns an auxiliary output.
        axis_name: as for `fb.linearize`.

    Returns:
        `(losses, jacobian)`, or `(losses, jacobian, aux)`.
    """
    bare, rest, call = _functional(model, wrt)
    heads_with_aux = _linearize.with_aux("heads_fn", heads_fn, has_aux)

    def encode(values: Any) -> Any:
        z, advanced = call(encoder_fn, values, rest)
        return z, _linearize.Constant(advanced)

    def heads(values: Any, latent: Any) -> Any:
        z, advanced = latent
        (losses, aux), final = call(heads_with_aux, values, advanced.value, z)
        return losses, (final, aux)

    losses, jacobian, (final, aux) = _linearize.linearize(
        encode, heads, bare, has_aux="heads", axis_name=axis_name
    )
    nnx.update(model, final)
    return (losses, jacobian, aux) if has_aux else (losses, jacobian)


def linearize_losses(
    losses_fn: Callable[[Any], Any],
    model: nnx.Module,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> tuple[Any, ...]:
    """`fb.linearize_losses` for a module. The arguments are as for `linearize`."""
    bare, rest, call = _functional(model, wrt)
    losses_with_aux = _linearize.with_aux("losses_fn", losses_fn, has_aux)

    def pure(values: Any) -> Any:
        (losses, aux), final = call(losses_with_aux, values, rest)
        return losses, (final, aux)

    losses, jacobian, (final, aux) = _linearize.linearize_losses(
        pure, bare, has_aux=True, axis_name=axis_name
    )
    nnx.update(model, final)
    return (losses, jacobian, aux) if has_aux else (losses, jacobian)


def _functional(model: nnx.Module, wrt: Any) -> tuple[Any, Any, Callable[..., tuple[Any, Any]]]:
    """The trained arrays, the other state, and a way to call a function on a module of both."""
    graph, params, *others = nnx.split(model, wrt, ...)

    def call(fn: Callable[..., Any], values: Any, rest: Any, *args: Any) -> tuple[Any, Any]:
        variables = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(values))
        copy = nnx.merge(graph, variables, rest, copy=True)
        return fn(copy, *args), nnx.state(copy, nnx.Not(wrt))

    # `nnx.Optimizer` hands its transformation bare arrays, so the Jacobian must hold the same.
    return nnx.map_state(lambda _, variable: variable.get_raw_value(), params), others[0], call


def update(
    optimizer: nnx.Optimizer, model: nnx.Module, jacobian: Jacobian, **extra_args: Any
) -> None:
    """`optimizer.update` for a Jacobian. `extra_args`, such as `task_mask`, go to the chain."""
    # The optimiser filters its gradients by variable type, so each variable carries the Jacobian.
    grads = jax.tree.map(lambda _: jacobian, nnx.state(model, optimizer.wrt))
    optimizer.update(model, grads, jacobian=jacobian, **extra_args)
