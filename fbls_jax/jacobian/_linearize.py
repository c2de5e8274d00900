"""From a user's encoder and heads to the losses and their Jacobian."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_choice
from fbls_jax._base._tasks import stack_losses
from fbls_jax._base._trees import squared_norm, widen
from fbls_jax.jacobian._backward import stacked_rows, task_rows
from fbls_jax.jacobian._gramian import prepared
from fbls_jax.jacobian._jacobian import Jacobian, Latent
from fbls_jax.jacobian._marks import halves
from fbls_jax.jacobian._reads import dependent_entries
from fbls_jax.jacobian._rows import Rows
from fbls_jax.jacobian._scaling import scaled_pullback, stretched_pullback
from fbls_jax.jacobian._weighted import pull_weights


class Constant(NamedTuple):
    """A part of the latent that reaches the heads as it is, and has no gradient."""

    value: Any


def linearize(
    encoder_fn: Callable[[Any], Any],
    heads_fn: Callable[[Any, Any], Any],
    params: chex.ArrayTree,
    *,
    has_aux: bool | Literal["encoder", "heads"] = False,
    axis_name: Hashable | None = None,
    loss_scale: ArrayLike | None = None,
    jacrev: bool = False,
) -> tuple[Any, ...]:
    """Evaluates every task's loss with one encoder pass, and keeps what its derivatives need.

    Args:
        encoder_fn: `encoder_fn(params) -> z`, where the latent z is any pytree of arrays. The
            parameters that it reads are the shared ones.
        heads_fn: `heads_fn(params, z) -> losses`, one scalar per task in a list, a dict or a
            vector. The tasks of a dict are ordered by their sorted keys.
        params: all the parameters.
        has_aux: `"encoder"` or `"heads"` if that function returns `(output, aux)`; `True` if both
            do, and `aux` is then the pair. A search's trials do not affect it.
        axis_name: under `shard_map`, the axis over which the batch is split. The losses are then
            averaged over it, and `params` must be the same on each of its devices.
        loss_scale: for float16. Both backward passes run on gradients as large as those of the
            losses times this, and the optimiser sees none of it. Keep `params` in float32.
        jacrev: take the tasks' gradients through the heads by plain `jax.jacrev`, which repeats
            that pass for each task. The NaN of a masked or absent task then spoils the step,
            and a loss that reads only parameters must be named in `penalties`.

    Returns:
        `(losses, jacobian)`, or `(losses, jacobian, aux)`.

    Examples:
        >>> losses, jacobian = linearize(
        ...     lambda p: 2 * p, lambda p, z: {"a": z**2, "b": (z - 1) ** 2}, jnp.array(1.0)
        ... )
        >>> print(losses["a"], jacobian.task_gradients("parameter"))
        4.0 [8. 4.]
    """
    check_choice("has_aux", has_aux, (False, True, "encoder", "heads"))
    jacobian, aux = _linearize(
        with_aux("encoder_fn", encoder_fn, has_aux in (True, "encoder")),
        with_aux("heads_fn", heads_fn, has_aux in (True, "heads")),
        "heads_fn",
        _as_arrays(params),
        axis_name,
        loss_scale,
        jacrev,
    )
    if not jacobian.latent:
        raise ValueError(
            "encoder_fn returned no floating-point array. Return the latent, or use "
            "fb.linearize_losses for a model with no encoder."
        )
    if not has_aux:
        return jacobian.losses, jacobian
    return jacobian.losses, jacobian, {"encoder": aux[0], "heads": aux[1], True: aux}[has_aux]


def linearize_losses(
    losses_fn: Callable[[Any], Any],
    params: chex.ArrayTree,
    *,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    loss_scale: ArrayLike | None = None,
    jacrev: bool = False,
) -> tuple[Any, ...]:
    """`linearize` for one function, cut where it calls `shared`. With no mark, all of it is shared.

    Args:
        losses_fn: `losses_fn(params) -> losses`, or `(losses, aux)` with `has_aux`.
        params: the parameters.
        has_aux: whether `losses_fn` returns an auxiliary output.
        axis_name: as for `linearize`.
        loss_scale: likewise.
        jacrev: likewise.

    Returns:
        `(losses, jacobian)`, or `(losses, jacobian, aux)`.
    """
    check_choice("has_aux", has_aux, (False, True))
    params, whole = _as_arrays(params), jax.jit(with_aux("losses_fn", losses_fn, has_aux))
    unsplit = (lambda p: (None, None)), (lambda p, z: whole(p)), (lambda _, aux: aux)
    encoder_fn, heads_fn, join = halves(whole, _local(params, axis_name)) or unsplit
    options = axis_name, loss_scale, jacrev
    jacobian, aux = _linearize(encoder_fn, heads_fn, "losses_fn", params, *options)
    return (jacobian.losses, jacobian, join(*aux)) if has_aux else (jacobian.losses, jacobian)


def with_aux(name: str, fn: Callable[..., Any], has_aux: bool) -> Callable[..., tuple[Any, Any]]:
    def wrapped(*args: Any) -> tuple[Any, Any]:
        output = fn(*args)
        if not has_aux:
            return output, None
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError(
                f"has_aux is set, but {name} returned {jax.tree.structure(output)} and not a pair "
                '(output, aux). Use has_aux="encoder" or "heads" if only one has an aux output.'
            )
        return output[0], output[1]

    return wrapped


def _inexact(x: Any) -> bool:
    return not isinstance(x, Constant) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _as_arrays(params: Any) -> Any:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, float)) or not _inexact(leaf):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {getattr(leaf, 'dtype', repr(leaf))}, "
                "which has no gradient. Keep only float arrays in params; close over the rest. "
                "For a TrainState, use fb.linen.make_step."
            )
    return jax.tree.map(jnp.asarray, params)


def _local(tree: Any, axis_name: Hashable | None) -> Any:
    """Gradients stay per device until they are summed by hand, whatever `check_vma` says."""
    return tree if axis_name is None else jax.lax.pcast(tree, axis_name, to="varying")


def _linearize(
    encoder_fn: Callable[..., tuple[Any, Any]],
    heads_fn: Callable[..., tuple[Any, Any]],
    name: str,
    params: chex.ArrayTree,
    axis_name: Hashable | None,
    loss_scale: ArrayLike | None,
    jacrev: bool,
) -> tuple[Jacobian, tuple[Any, Any]]:
    local = functools.partial(_local, axis_name=axis_name)

    def total(tree: Any) -> Any:
        return tree if axis_name is None else jax.lax.psum(tree, axis_name)

    share = 1.0 if axis_name is None else local(1 / jax.lax.axis_size(axis_name))

    # `jit` traces each function once, so that every trial repeats the same computation.
    @jax.jit
    def encode(params: Any) -> tuple[Latent, tuple[Any, Any]]:
        z, aux = encoder_fn(params)
        leaves, structure = jax.tree.flatten(z, is_leaf=lambda x: isinstance(x, Constant))
        holes = [_Hole([jnp.result_type(x)]) if _inexact(x) else x for x in leaves]
        latent = [x if loss_scale is None else widen(x) for x in leaves if _inexact(x)]
        return latent, (jax.tree.unflatten(structure, holes), aux)

    @jax.jit
    def heads(params: Any, latent: Latent, constants: Any) -> tuple[jax.Array, tuple[Any, Any]]:
        floats = iter(latent)

        def fill(x: Any) -> Any:
            return next(floats).astype(*x) if _is_hole(x) else x

        losses, aux = heads_fn(params, jax.tree.map(fill, constants, is_leaf=_is_hole))
        losses = jax.tree.map(jnp.asarray, losses)
        return widen(stack_losses(name, losses)) * share, (losses, aux)

    def encode_again(params: Any) -> tuple[Latent, Any]:
        latent, (constants, _) = encode(local(params))
        return latent, constants

    own = local(params)
    latent, encoder_vjp, (constants, encoder_aux) = jax.vjp(encode, own, has_aux=True)
    values, heads_vjp, (losses, heads_aux) = jax.vjp(
        lambda z, p: heads(p, z, constants), latent, own, has_aux=True
    )
    if loss_scale is not None:
        heads_vjp = scaled_pullback(heads_vjp, loss_scale)

    def pull(weights: jax.Array, masked: bool) -> Any:
        return heads_vjp(weights) if jacrev else pull_weights(heads_vjp, weights, masked)

    if loss_scale is not None and latent:
        summed, _ = pull(jnp.isfinite(values).astype(values.dtype), True)
        length = loss_scale * jnp.sqrt(squared_norm(summed))
        encoder_vjp = stretched_pullback(encoder_vjp, latent, length)
    find_rows = stacked_rows if jacrev else task_rows
    rows: list[Rows] = []
    reads_latent = np.ones(len(values), bool)
    if latent:
        may_read = dependent_entries(lambda z: heads(own, z, constants)[0], latent)
        rows, reads_latent = find_rows(heads_vjp, values, len(latent), may_read)

    def head_rows() -> list[Rows]:
        if latent:
            return rows[len(latent) :]
        whole, _ = find_rows(heads_vjp, values, 0, reads_latent)
        return list(map(prepared, whole, jax.tree.leaves(params), strict=True))

    jacobian = Jacobian(
        losses=losses if axis_name is None else total(jax.tree.map(lambda x: x * share, losses)),
        values=total(values),
        latent=latent or None,
        params=params,
        axis_name=axis_name,
        encode=encode_again,
        evaluate=lambda params, z, constants: total(heads(local(params), z, constants)[0]),
        constants=constants,
        encoder_vjp=encoder_vjp,
        heads_vjp=lambda weights, masked: pull(local(weights), masked),
        latent_rows=list(map(prepared, rows[: len(latent)], latent, strict=True)),
        head_rows=head_rows,
        reads_latent=reads_latent,
    )
    return jacobian, (encoder_aux, heads_aux)


@jax.tree_util.register_static
class _Hole(tuple[Any]):
    """Marks the place of a floating-point leaf among the latent's constants. Holds its dtype."""


def _is_hole(x: Any) -> bool:
    return isinstance(x, _Hole)
