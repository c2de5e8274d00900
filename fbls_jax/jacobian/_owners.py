"""Who owns each entry of an equation's result, given who owns each entry of its operand.

An owner array holds integers and broadcasts to the value that it describes. `NOBODY` marks zeros.
"""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend import core

from fbls_jax.jacobian._programs import shape

NOBODY = -1
_LARGEST = 2**22  # Entries of an owner array.
ELEMENTWISE = {
    *("neg", "mul", "div", "add", "sub", "select_n", "complex", "conj", "real", "imag"),
    *("convert_element_type", "copy", "name", "sharding_constraint", "reshard", "pvary"),
}


def varying(owner: np.ndarray) -> list[int]:
    """The axes along which the owner changes."""
    return [axis for axis, size in enumerate(owner.shape) if size > 1]


def compact(owner: np.ndarray, fill: bool = False) -> np.ndarray:
    """Shrinks the axes that have one owner throughout; with `fill`, one owner and some zeros."""
    for axis in varying(owner):
        top = owner.max(axis, keepdims=True)
        if ((owner == top) | (fill & (owner == NOBODY))).all():
            owner = top
    return owner


def union(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """The owner of a sum, unless some entry would have two."""
    if math.prod(np.broadcast_shapes(a.shape, b.shape)) > _LARGEST:
        return None
    return np.maximum(a, b) if ((a == b) | (a == NOBODY) | (b == NOBODY)).all() else None


def joined(eqn: core.JaxprEqn, owners: Sequence[np.ndarray]) -> np.ndarray:
    """The owner of a `concatenate` or a `stack`."""
    if eqn.primitive.name == "stack":
        common = np.broadcast_shapes(*(owner.shape for owner in owners))
        return np.stack([np.broadcast_to(o, common) for o in owners], eqn.params["axis"])
    axis = eqn.params["dimension"]
    common = np.broadcast_shapes(*(_resized(o.shape, axis, 1) for o in owners))
    shapes = [_resized(common, axis, shape(var)[axis]) for var in eqn.invars]
    return np.concatenate(list(map(np.broadcast_to, owners, shapes, strict=True)), axis)


def moved(eqn: core.JaxprEqn, operand: int, owner: np.ndarray) -> list[np.ndarray] | None:
    """The owner of each output of a linear equation, unless it may mix two owners' entries."""
    name, params = eqn.primitive.name, eqn.params
    before, after = shape(eqn.invars[operand]), shape(eqn.outvars[0])

    def along(axis: int) -> np.ndarray:
        return np.broadcast_to(owner, _resized(owner.shape, axis, before[axis]))

    if name == "pad" and operand == 0 and (padded := _padded(owner, eqn)) is not None:
        return [padded]
    if owner.size == 1:
        return [owner.reshape([1] * len(shape(var))) for var in eqn.outvars]
    match name:
        case "split":
            return np.split(along(params["axis"]), np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack":
            return list(map(np.asarray, np.moveaxis(along(params["axis"]), params["axis"], 0)))
        case "rev":
            return [np.flip(owner, params["dimensions"])]
        case "slice":
            steps = params["strides"] or [1] * len(before)
            cuts = map(slice, params["start_indices"], params["limit_indices"], steps, strict=True)
            return [owner[tuple(c if owner.shape[a] > 1 else np.s_[:] for a, c in enumerate(cuts))]]
    axes = [a for axis in varying(owner) if (a := _moved_axis(eqn, operand, axis)) is not None]
    if len(axes) == len(varying(owner)):
        sizes = [size if axis in axes else 1 for axis, size in enumerate(after)]
        return [owner.squeeze().transpose(*np.argsort(axes)).reshape(sizes)]
    if name == "reshape" and params["dimensions"] is None:
        return _reshaped(owner, before, after)
    return None


def _resized(sizes: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _padded(owner: np.ndarray, eqn: core.JaxprEqn) -> np.ndarray | None:
    before, after = shape(eqn.invars[0]), shape(eqn.outvars[0])
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if low or high or interior:
            if owner.size * after[axis] > _LARGEST * owner.shape[axis]:
                return None
            source, gap = np.divmod(np.arange(after[axis]) - low, interior + 1)
            filled = (gap == 0) & (source >= 0) & (source < before[axis])
            filled = filled.reshape(_resized([1] * owner.ndim, axis, -1))
            owner = np.where(filled, owner.take(source, axis, mode="clip"), NOBODY)
    return owner


def _reshaped(
    owner: np.ndarray, before: Sequence[int], after: Sequence[int]
) -> list[np.ndarray] | None:
    """A reshape that merges or splits the owner's axes."""
    leading = before[: varying(owner)[-1] + 1]
    rank = next(r for r in range(len(after) + 1) if math.prod(after[:r]) % math.prod(leading) == 0)
    if math.prod(after[:rank]) > _LARGEST:
        return None
    flat = np.broadcast_to(owner.reshape(owner.shape[: len(leading)]), leading).ravel()
    flat = flat.repeat(math.prod(after[:rank]) // flat.size)
    return [flat.reshape(*after[:rank], *[1] * (len(after) - rank))]


def _moved_axis(eqn: core.JaxprEqn, operand: int, axis: int) -> int | None:
    """The output axis whose slices each depend on one slice of `axis` alone, if there is one."""
    name, params = eqn.primitive.name, eqn.params
    before, after = shape(eqn.invars[operand]), shape(eqn.outvars[0])

    def without(removed: Sequence[int], rank: int = len(before)) -> list[int]:
        return [a for a in range(rank) if a not in removed]

    match name:
        case _ if name in ELEMENTWISE:
            return axis
        case "psum" | "psum_invariant" if before == after:  # Else `vmap` has made it a sum.
            return axis
        case "cumsum" if axis != params["axis"]:
            return axis
        case "reduce_window_sum" | "select_and_scatter_add":
            alone = params["window_dimensions"][axis] == params["window_strides"][axis] == 1
            alone &= not any(params["padding"][axis]) and before[axis] == after[axis]
            return axis if alone else None
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "squeeze":
            return without(params["dimensions"]).index(axis)
        case "reduce_sum" if axis not in params["axes"]:
            return without(params["axes"]).index(axis)
        case "reshape" if params["dimensions"] is None:
            place = before[axis], math.prod(before[:axis])
            places = [(size, math.prod(after[:a])) for a, size in enumerate(after)]
            return places.index(place) if place in places else None
        case "dot_general":
            contracted, batch = (list(pair[operand]) for pair in params["dimension_numbers"])
            free = without(contracted + batch)
            if axis in free:
                return free.index(axis) + (len(after) - len(free) if operand else len(batch))
            return batch.index(axis) if axis in batch else None
        case "conv_general_dilated" if operand == 0 and params["batch_group_count"] == 1:
            dims = params["dimension_numbers"]
            return dims.out_spec[0] if axis == dims.lhs_spec[0] else None
        case "scatter-add" if operand == 2:
            dims = params["dimension_numbers"]
            if axis in dims.update_window_dims:
                window = without(dims.inserted_window_dims + dims.operand_batching_dims, len(after))
                target = window[dims.update_window_dims.index(axis)]
                fixed = target not in dims.scatter_dims_to_operand_dims
                return target if fixed and after[target] == before[axis] else None
            pairs = zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True)
            return dict(pairs).get(without(dims.update_window_dims).index(axis))
    return None
