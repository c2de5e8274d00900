"""Every task's gradient from one backward pass through the heads.

`jax.jacrev` sends T cotangents through all T heads. But nearly all of that is zeros: task t's
cotangent reaches only head t, or only its own rows. This module runs the backward program once and
tracks which task each entry belongs to. An equation that is not known to be linear, or to keep the
tasks apart, runs under `vmap` as it would for `jacrev`: slower, with the same result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax._base._trees import total
from fbls_jax.jacobian import _linear, _owners, _zeros
from fbls_jax.jacobian._blocks import Block, Deferred, Mixture, Owned, Stack, Tasks
from fbls_jax.jacobian._programs import CALLS, bind, body, interpret, reached_outputs, shape
from fbls_jax.jacobian._rows import Rows

_MOST_BLOCKS = 4  # More run faster as one stack.


class _Constant(NamedTuple):
    """A value that is the same for every task."""

    value: Any
    is_zero: bool


class _Table(NamedTuple):
    """A value for each of `tasks`, and a last one for all the others, whose cotangent is zero."""

    values: jax.Array
    tasks: Tasks


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The sum of `blocks`, and of the `constants` that every task has."""

    blocks: tuple[Block, ...]
    constants: tuple[jax.Array, ...] = ()

    @functools.cached_property
    def rows(self) -> Rows:
        """The blocks, in the form in which they cost the least to carry further."""
        rows = Rows(self.blocks).merged()
        if len(rows.blocks) == 1:
            return rows
        owned = [block for block in rows.blocks if isinstance(block, Owned)]
        sparse = any(not block.is_whole for block in owned) or Deferred in map(type, rows.blocks)
        if sparse and len(rows.blocks) <= _MOST_BLOCKS:
            return rows
        return Rows((Stack(rows.stack(rows.tasks), rows.tasks).simplified(),))


def task_rows(
    pullback: Callable[[jax.Array], Any], losses: jax.Array, latents: int, may_read: np.ndarray
) -> tuple[list[Rows], np.ndarray]:
    """Each leaf of `pullback` at every unit cotangent of `losses`, and who reads the latent.

    The latent is the first `latents` leaves, and only tasks flagged in `may_read` can read it.
    A custom rule may add a gradient of its own whatever the cotangent. That is split evenly over
    the readers, so that the tasks' gradients add up to `jax.grad`'s.
    """
    seed = jnp.ones_like(losses)
    start = _Sum((Owned(seed, np.arange(len(seed)), unselected=True),))
    outputs = [_as_sum(x) for x in _run(jax.make_jaxpr(pullback)(seed), [start])]
    reached = [task for x in outputs[:latents] for block in x.blocks for task in block.tasks]
    reads = np.isin(np.arange(len(seed)), reached) & may_read
    if not reads.any() and any(x.constants for x in outputs[:latents]):
        reads = np.ones(len(seed), bool)
    tasks = tuple(np.flatnonzero(reads).tolist() or range(len(seed)))
    even = Mixture(tasks, jnp.full((len(tasks), 1), 1 / len(tasks), seed.dtype))

    def finish(x: _Sum) -> Rows:
        extra = (Owned(c, np.zeros([1] * c.ndim, int), even) for c in map(jnp.asarray, x.constants))
        blocks = Rows((*x.blocks, *extra)).merged().blocks
        return Rows(tuple(b.filled() if isinstance(b, Owned) else b for b in blocks))

    return list(map(finish, outputs)), reads


def stacked_rows(
    pullback: Callable[[jax.Array], Any], losses: jax.Array, latents: int, may_read: np.ndarray
) -> tuple[list[Rows], np.ndarray]:
    """The same as `jax.jacrev` computes it."""
    stacks = jax.vmap(pullback)(jnp.diag(jnp.ones_like(losses)))
    tasks = tuple(range(len(losses)))
    each = zip(jax.tree.leaves(stacks), reached_outputs(pullback, losses), strict=True)
    return [Rows((Stack(x, tasks),) if reached else ()) for x, reached in each], may_read


def _run(program: Any, args: list[Any]) -> list[Any]:
    return interpret(program, args, _apply, lambda x: _Constant(x, _zeros.is_zero(x)))


def _apply(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    live = [i for i, arg in enumerate(args) if not isinstance(arg, _Constant)]
    if live and name in CALLS:
        return _run(body(eqn), args)
    if live and name == "add_any":
        a, b = map(_as_sum, args)
        return [_Sum(a.blocks + b.blocks, a.constants + b.constants)]
    zero = [x.is_zero if isinstance(x, _Constant) else _is_homogeneous(x) for x in args]
    kept = _zeros.keeps_zero(eqn, zero)
    values = [arg.value if isinstance(arg, _Constant) else None for arg in args]
    if not live:
        return list(map(_Constant, bind(eqn, *values), kept, strict=True))
    if name == "div" and live == [0] and isinstance(values[1], jax.Array) and values[1].ndim <= 1:
        # A mean over no rows has no gradient. The loss itself shows that it divided by zero.
        values[1] = jnp.where(values[1] == 0, jnp.inf, values[1])
        args = [args[0], _Constant(values[1], False)]
    if not all(kept) or not all(zero[i] for i in live):
        return _for_each_task(eqn, args, live, homogeneous=False)

    outputs = _by_blocks(eqn, values, {i: args[i].rows for i in live})
    if outputs is None:
        return _for_each_task(eqn, args, live, homogeneous=True)
    return list(map(_from_blocks, outputs))


def _by_blocks(
    eqn: core.JaxprEqn, values: list[Any], live: dict[int, Rows]
) -> list[tuple[Block, ...]] | None:
    """Each output's blocks, if an equation that keeps zeros is sure to act on them one by one."""
    positions, first = list(live), next(iter(live.values()))
    if not _zeros.is_linear(eqn, positions) or any(0 in shape(var) for var in eqn.outvars):
        return None
    if len(live) == 1 and eqn.primitive.name not in ("concatenate", "stack"):
        parts = [_linear.apply(eqn, values, positions[0], block) for block in first.blocks]
        return list(zip(*parts, strict=True))

    blocks = {i: b for i, rows in live.items() for b in rows.blocks if isinstance(b, Owned)}
    if len(blocks) < sum(len(rows.blocks) for rows in live.values()):
        return None
    output = _linear.combine(eqn, values, blocks)
    return None if output is None else [(output,)]


def _for_each_task(
    eqn: core.JaxprEqn, args: list[Any], live: list[int], homogeneous: bool
) -> list[Any]:
    """The slow route. Unless zeros are sure to stay zero, it also runs on a zero cotangent."""
    owners = (args[i] if isinstance(args[i], _Table) else args[i].rows for i in live)
    tasks = tuple(sorted({task for x in owners for task in x.tasks}))
    listed = tasks if homogeneous else (*tasks, _owners.NOBODY)

    def listing(x: Any) -> Any:
        if isinstance(x, _Table):
            places = {task: place for place, task in enumerate(x.tasks)}
            return (
                x.values
                if x.tasks == tasks
                else x.values[np.array([places.get(t, -1) for t in listed])]
            )
        return total([x.rows.stack(listed), *x.constants])

    run = _zeros.guarded(eqn, live)
    values = [listing(arg) if i in live else arg.value for i, arg in enumerate(args)]
    if len(listed) == 1:
        outputs = run(*(x[0] if i in live else x for i, x in enumerate(values)))
        return [_from_blocks((Owned(x, np.full([1] * x.ndim, tasks[0])),)) for x in outputs]
    outputs = jax.vmap(run, [0 if i in live else None for i in range(len(args))])(*values)
    if homogeneous:
        return [_from_blocks((Stack(x, tasks).simplified(),)) for x in outputs]
    return [_Table(x, tasks) for x in outputs]


def _is_homogeneous(x: _Sum | _Table) -> bool:
    """Whether `x` is sure to be zero for a task that it does not list."""
    return isinstance(x, _Sum) and not x.constants


def _from_blocks(blocks: tuple[Block, ...]) -> _Sum | _Constant:
    first = blocks[0]
    if isinstance(first, Stack) and not first.value.size:
        return _Constant(first.value[0], True)
    kept = tuple(b for b in blocks if b.tasks and (not isinstance(b, Owned) or b.value.size))
    if not kept and isinstance(first, Owned):
        return _Constant(jnp.zeros_like(first.value), True)
    return _Sum(kept)


def _as_sum(x: _Constant | _Table | _Sum) -> _Sum:
    if isinstance(x, _Constant):
        return _Sum((), () if x.is_zero or not np.size(x.value) else (x.value,))
    if isinstance(x, _Table):  # A rule such as g/‖g‖ is NaN at zero, and adds nothing there.
        constant = jnp.where(jnp.isfinite(x.values[-1]), x.values[-1], 0)
        return _Sum((Stack(x.values[:-1] - constant, x.tasks),), (constant,))
    return x
