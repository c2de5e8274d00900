"""Every task's gradient from one backward pass through the heads.

`jax.jacrev` sends T cotangents through all T heads. But nearly all of that is zeros: task t's
cotangent reaches only head t. This module runs the backward program once and tracks which task
each value, or each slice of it, belongs to. Where an operation mixes tasks in a way that no rule
here covers, it runs under `vmap` as it would for `jacrev`: slower, with the same result.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fbls_jax.jacobian._rows import Layout, Rows

_CALLS = {"jit", "checkpoint", "remat2"}
_ELEMENTWISE = {
    *("neg", "mul", "div", "select_n", "convert_element_type", "conj", "real", "imag", "copy"),
    *("sharding_constraint", "reshard", "pvary", "psum", "psum_invariant"),
}


def task_rows(pullback: Callable[[jax.Array], Any], losses: jax.Array) -> list[Rows]:
    """For each leaf that `pullback` returns, its value at every unit cotangent of `losses`."""
    seed = jnp.ones_like(losses)
    program = jax.make_jaxpr(pullback)(seed)
    outputs = _run(program.jaxpr, program.consts, [Rows.of(seed, range(len(seed)), 0)])
    return [output if isinstance(output, Rows) else Rows({}) for output in outputs]


def reached_outputs(pullback: Callable[[Any], Any], cotangent: Any) -> list[bool]:
    """For each leaf that `pullback` returns, whether it depends on the cotangent."""
    jaxpr = jax.make_jaxpr(pullback)(cotangent).jaxpr
    reached = set(map(id, jaxpr.invars))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return [id(var) in reached for var in jaxpr.outvars]


def _run(jaxpr: core.Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else env[var]

    for eqn in jaxpr.eqns:
        bind = functools.partial(_bind, jaxpr, eqn)
        outputs = _apply(eqn, bind, [read(var) for var in eqn.invars])
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _bind(jaxpr: core.Jaxpr, eqn: core.JaxprEqn, *args: Any) -> list[jax.Array]:
    inputs = {v: x for v, x in zip(eqn.invars, args, strict=True) if isinstance(v, core.Var)}
    alone = core.Jaxpr([], list(inputs), eqn.outvars, [eqn], eqn.effects, jaxpr.debug_info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*inputs.values())


def _apply(eqn: core.JaxprEqn, bind: Callable[..., list[jax.Array]], args: list[Any]) -> list[Any]:
    """Runs one equation on arguments that are `Rows`, or constants common to all tasks."""
    name = eqn.primitive.name
    live = [i for i, arg in enumerate(args) if isinstance(arg, Rows)]
    if not live:
        return bind(*args)
    if name == "add_any":  # The program is linear, so a constant summand is zero.
        return [functools.reduce(operator.add, (args[i] for i in live))]

    args = [arg.merge_slots() if isinstance(arg, Rows) else arg for arg in args]
    layouts = {layout._replace(slot=None) for i in live for layout in args[i].blocks}
    layout = next(iter(layouts))
    uniform = len(layouts) == 1 and all(len(args[i].blocks) == 1 for i in live)
    values = [next(iter(a.blocks.values())) if isinstance(a, Rows) else a for a in args]

    if uniform and layout.axis is None:
        layout = layout._replace(slot=_padded_slot(eqn) if name == "pad" else None)
        return [Rows({layout: output}) for output in bind(*values)]
    if name == "stack" and len(layouts) == len(live) == len(args):  # Backward form of `list(x)`.
        owners = [part for arg in args for part in arg.blocks]
        if len(owners) == len(args) and all(part.axis is None for part in owners):
            tasks = [part.tasks[0] for part in owners]
            return [Rows.of(bind(*values)[0], tasks, eqn.params["axis"])]
    if name in _CALLS:
        body = eqn.params["jaxpr"]
        return _run(getattr(body, "jaxpr", body), getattr(body, "consts", ()), args)
    if uniform and not layout.stacked:
        outputs = _apply_to_slices(eqn, bind, values, live, layout)
        if outputs is not None:
            return outputs

    tasks = sorted({task for layout in layouts for task in layout.tasks})
    values = [arg.stack(tasks) if isinstance(arg, Rows) else arg for arg in args]
    in_axes = [0 if i in live else None for i in range(len(args))]
    return [Rows.of(out, tasks, 0, stacked=True) for out in jax.vmap(bind, in_axes)(*values)]


def _padded_slot(eqn: core.JaxprEqn) -> tuple[int, int] | None:
    """Where a padding puts a slice of width one: the backward form of `x[..., index, ...]`."""
    padded = [(axis, p) for axis, p in enumerate(eqn.params["padding_config"]) if any(p)]
    if len(padded) == 1 and _shape(eqn.invars[0])[padded[0][0]] == 1:
        return padded[0][0], int(padded[0][1][0])
    return None


def _apply_to_slices(
    eqn: core.JaxprEqn,
    bind: Callable[..., list[jax.Array]],
    values: list[Any],
    live: list[int],
    layout: Layout,
) -> list[Rows] | None:
    """Runs an equation on values whose slices along an axis belong to different tasks."""
    name, params, tasks, axis = eqn.primitive.name, eqn.params, layout.tasks, layout.axis
    assert axis is not None

    if name in ("split", "unstack") and params["axis"] == axis:
        sizes = params.get("sizes", [1] * len(tasks))
        owners = iter(tasks)
        parts = [[next(owners) for _ in range(size)] for size in sizes]
        return [Rows.of(x, part, axis) for x, part in zip(bind(*values), parts, strict=True)]

    summed: list[int] = []
    if name == "reduce_sum" and axis in params["axes"]:
        summed = [axis]
    elif name == "dot_general" and len(live) == 1:
        contracted = params["dimension_numbers"][0]
        if axis in contracted[live[0]]:
            summed = [side[list(contracted[live[0]]).index(axis)] for side in contracted]
    if summed:  # Keep the terms of the sum over tasks apart.
        terms = jax.vmap(lambda *xs: bind(*map(jnp.expand_dims, xs, summed)), summed)(*values)
        return [Rows.of(terms[0], tasks, 0, stacked=True)]

    moved = _moved_axis(eqn, live, axis)
    return None if moved is None else [Rows.of(x, tasks, moved) for x in bind(*values)]


def _moved_axis(eqn: core.JaxprEqn, live: list[int], axis: int) -> int | None:
    """The output axis whose slices each depend on one slice of `axis` alone, if there is one."""
    name, params = eqn.primitive.name, eqn.params
    before, after = _shape(eqn.invars[live[0]]), _shape(eqn.outvars[0])

    def without(removed: Sequence[int], rank: int = len(before)) -> list[int]:
        return [a for a in range(rank) if a not in removed]

    match name:
        case _ if name in _ELEMENTWISE:
            return axis
        case "add" | "sub" | "complex" if len(live) == 2:
            return axis
        case "split":
            return axis
        case "concatenate" if params["dimension"] != axis:
            return axis
        case "pad" if live == [0] and not any(params["padding_config"][axis]):
            return axis
        case "slice" if before[axis] == after[axis]:
            return axis
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "squeeze":
            return without(params["dimensions"]).index(axis)
        case "reduce_sum":
            return without(params["axes"]).index(axis)
        case "reshape" if params["dimensions"] is None:
            place = before[axis], math.prod(before[:axis])
            places = [(size, math.prod(after[:a])) for a, size in enumerate(after)]
            return places.index(place) if place in places else None
        case "dot_general" if len(live) == 1:
            contracted, batch = (list(pair[live[0]]) for pair in params["dimension_numbers"])
            if axis in batch:
                return batch.index(axis)
            free = without(contracted + batch)
            return free.index(axis) + (len(after) - len(free) if live[0] else len(batch))
        case "scatter-add" if live == [2]:
            dims = params["dimension_numbers"]
            if axis in dims.update_window_dims:
                window = without(dims.inserted_window_dims + dims.operand_batching_dims, len(after))
                moved = window[dims.update_window_dims.index(axis)]
                whole = after[moved] == before[axis]
                return moved if whole and moved not in dims.scatter_dims_to_operand_dims else None
            pairs = zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True)
            return dict(pairs).get(without(dims.update_window_dims).index(axis))
    return None


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape
