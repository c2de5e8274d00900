"""Runs a linear equation on one block, for all of its tasks at once."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax.jacobian import _owners
from fbls_jax.jacobian._blocks import Block, Deferred, Mixture, Owned, Stack, is_split, mixed
from fbls_jax.jacobian._factors import factors_of
from fbls_jax.jacobian._programs import bind, shape
from fbls_jax.jacobian._zeros import COLLECTIVES, COPIES, guarded

_SUMS = {"reduce_sum", "dot_general", "conv_general_dilated", "scatter-add"}
_SELECTIONS = {"pad", "select_n", "scatter", "scatter-add", "dynamic_update_slice"}


def apply(eqn: core.JaxprEqn, args: list[Any], operand: int, block: Block) -> list[Block]:
    """A block for each output, when `block` takes the place of `args[operand]`."""
    name = eqn.primitive.name
    plain, safe = functools.partial(bind, eqn), guarded(eqn, [operand])

    def at(value: Any) -> list[Any]:
        return [*args[:operand], value, *args[operand + 1 :]]

    same_order = name in ("convert_element_type", "reshape") and not eqn.params.get("dimensions")
    factors = block.factors if same_order else None
    if isinstance(block, Deferred) and name in COPIES | {"reduce_sum"} and len(eqn.outvars) == 1:
        inner = block.fn
        return [Deferred(block.block, lambda x: plain(*at(inner(x)))[0], factors)]
    # A mixture differs from device to device.
    if isinstance(block, Owned) and not (block.mixture and name in COLLECTIVES):
        has_zeros = block.mixture or block.owner.min() == _owners.NOBODY
        run = plain if block.unselected or (name == "dot_general" and not has_zeros) else safe
        unselected = block.unselected and name not in _SELECTIONS
        filled = block.filled()
        factors = factors or factors_of(eqn, operand, filled, args[operand - 1])
        owners = _owners.moved(eqn, operand, block.owner)
        if owners := owners or _owners.moved(eqn, operand, filled.owner):
            pairs = zip(run(*at(block.value)), map(_owners.compact, owners), strict=True)
            return [Owned(x, owner, block.mixture, factors, unselected) for x, owner in pairs]
        if name == "gather" and not any(map(is_split, at(block.value))):
            return [_gathered(eqn, filled, args[1])]
        if (terms := _terms(eqn, at(block.value), operand, filled)) is not None:
            return [dataclasses.replace(terms.simplified(), factors=factors)]
        if name in _SUMS:
            return [Deferred(filled, lambda x: plain(*at(x))[0], factors)]
    run = plain if name == "dot_general" and not eqn.params["dimension_numbers"][1][0] else safe
    outputs = jax.vmap(lambda x: run(*at(x)))(block.stack())
    return [Stack(x, block.tasks, factors) for x in outputs]


def combine(eqn: core.JaxprEqn, args: list[Any], blocks: dict[int, Owned]) -> Owned | None:
    """The output when several inputs are blocks, if each of its entries has one owner."""
    name, (operand, first) = eqn.primitive.name, next(iter(blocks.items()))
    if any(block.mixture is not first.mixture for block in blocks.values()):
        return None
    if name in ("concatenate", "stack"):
        nobody = np.full([1] * first.owner.ndim, _owners.NOBODY)
        parts = [blocks[i].owner if i in blocks else nobody for i in range(len(args))]
        owners = [_owners.joined(eqn, parts)]
    elif name in _owners.ELEMENTWISE and len({block.key for block in blocks.values()}) == 1:
        owners = _owners.moved(eqn, operand, first.owner) or []
    else:
        return None
    (value,) = bind(eqn, *(blocks[i].value if i in blocks else x for i, x in enumerate(args)))
    unselected = len(blocks) == len(args) and all(b.unselected for b in blocks.values())
    return Owned(value, _owners.compact(owners[0]), first.mixture, unselected=unselected)


def _gathered(eqn: core.JaxprEqn, block: Owned, indices: jax.Array) -> Owned:
    """A gather, the backward form of `segment_sum`, takes each entry's owner along with it."""
    dims, after = eqn.params["dimension_numbers"], shape(eqn.outvars[0])
    dropped = dims.collapsed_slice_dims + dims.operand_batching_dims
    window = [size for axis, size in enumerate(block.owner.shape) if axis not in dropped]
    same = [axis for axis, size in zip(dims.offset_dims, window, strict=True) if size == 1]
    (found,) = bind(eqn, jnp.zeros_like(block.value, int) + block.owner + 1, indices)
    found = found[tuple(slice(1 if axis in same else None) for axis in range(len(after)))]
    if block.mixture:
        matrix = jnp.pad(block.mixture.matrix, ((0, 0), (1, 0)))[:, found.ravel()]
    else:
        matrix = found.ravel() == np.array(block.tasks)[:, None] + 1
    owner = np.arange(math.prod(found.shape)).reshape(found.shape)
    return Owned(bind(eqn, block.value, indices)[0], owner, Mixture(block.tasks, matrix))


def _terms(eqn: core.JaxprEqn, args: list[Any], operand: int, block: Owned) -> Stack | None:
    """Keeps apart the terms of a sum over an axis that has one entry for each task."""
    name, axes = eqn.primitive.name, _owners.varying(block.owner)
    if len(axes) != 1 or block.owner.size > len(block.tasks):
        return None
    if name == "dot_general":
        contracted = eqn.params["dimension_numbers"][0]
        axes = [side[list(contracted[operand]).index(axes[0])] for side in contracted]
    elif name != "reduce_sum":
        return None
    each = jax.vmap(lambda *xs: bind(eqn, *map(jnp.expand_dims, xs, axes, strict=True)), axes)
    (terms,) = each(*args)
    if not block.mixture:
        return Stack(terms, tuple(block.owner.ravel().tolist()))
    shares = block.shares().reshape(len(block.tasks), -1)
    return Stack(mixed(shares, terms).astype(terms.dtype), block.tasks)
