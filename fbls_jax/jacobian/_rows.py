"""One array's gradient under every task, stored without its structural zeros."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base._trees import is_small, join, matmul, widen


class Layout(NamedTuple):
    """Says which task each part of a block belongs to.

    Attributes:
        tasks: the tasks present.
        axis: the axis that runs over `tasks`; `None` if the whole block is one task's.
        stacked: whether `axis` is an extra, leading one. If not, it is one of the array's own, as
            for heads stacked with `vmap`, and each task's gradient is zero outside its slice.
        slot: for one task's block, `(axis, index)` if it is known to be zero outside that slice.
    """

    tasks: tuple[int, ...]
    axis: int | None = None
    stacked: bool = False
    slot: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Rows:
    """The sum of `blocks`. A task that no block holds has gradient zero."""

    blocks: dict[Layout, jax.Array]

    @classmethod
    def of(
        cls, value: jax.Array, tasks: Sequence[int], axis: int | None, stacked: bool = False
    ) -> "Rows":
        """A single block."""
        alone = len(tasks) == 1 and not stacked
        return cls({Layout(tuple(tasks), None if alone else axis, stacked): value})

    def __add__(self, other: "Rows") -> "Rows":
        common = self.blocks.keys() & other.blocks.keys()
        summed = {layout: self.blocks[layout] + other.blocks[layout] for layout in common}
        return Rows(self.blocks | other.blocks | summed)

    def merge_slots(self) -> "Rows":
        """Joins blocks that fill the slices of one axis, one task each, into a single block."""
        owners = {layout.slot: layout.tasks[0] for layout in self.blocks}
        first = next(iter(owners))
        if first is None or len(owners) < len(self.blocks):
            return self
        values = list(self.blocks.values())
        slots = [(first[0], index) for index in range(values[0].shape[first[0]])]
        if owners.keys() != set(slots) or len(set(owners.values())) < len(slots):
            return self
        return Rows.of(functools.reduce(jnp.add, values), [owners[s] for s in slots], first[0])

    def stack(self, tasks: Sequence[int], like: jax.Array | None = None) -> jax.Array:
        """The gradients of `tasks` on a leading axis. `like` gives the shape if there are none."""
        rows: dict[int, jax.Array] = {}
        for layout, value in self.blocks.items():
            if layout.axis is None:
                parts = [value]
            else:
                if not layout.stacked:
                    others = [1 + axis for axis in range(value.ndim) if axis != layout.axis]
                    own = jnp.expand_dims(jnp.eye(len(layout.tasks), dtype=bool), others)
                    value = jnp.where(own, value[None], 0)
                if len(self.blocks) == 1 and layout.tasks == tuple(tasks):
                    return value
                parts = list(jnp.unstack(value))
            for task, like in zip(layout.tasks, parts, strict=True):
                rows[task] = rows[task] + like if task in rows else like
        assert like is not None
        return jnp.stack([rows[task] if task in rows else jnp.zeros_like(like) for task in tasks])

    def add_to(self, total: jax.Array, weights: jax.Array | None) -> jax.Array:
        """`total` + Σₜ weights[t]·gradient[t]. A weight of zero removes even a NaN."""
        for layout, value in self.blocks.items():
            value = widen(value)
            if weights is not None:
                others = [axis for axis in range(value.ndim) if axis != layout.axis]
                own = layout.tasks[0] if layout.axis is None else np.array(layout.tasks)
                weight = jnp.expand_dims(weights[own], others)
                value = jnp.where(weight == 0, 0, weight * value)
            total += value.sum(0) if layout.stacked else value
        return total


@functools.partial(jax.jit, static_argnames=("axis", "stacked"))
def _dot(gradient: jax.Array, tangent: jax.Array, axis: int | None, stacked: bool) -> jax.Array:
    gradient, tangent = widen(gradient), widen(tangent)
    if stacked and jax.typeof(gradient).sharding.mesh.empty:  # Three times as fast on a CPU.
        return matmul(gradient.reshape(len(gradient), -1), tangent.ravel()).real
    product = (gradient * (tangent[None] if stacked else tangent)).real
    return product.sum([a for a in range(product.ndim) if a != axis])


def slopes(rows: Sequence[Rows], tangents: Sequence[jax.Array], zeros: jax.Array) -> jax.Array:
    """Each task's derivative along `tangents`, added to the vector `zeros`."""
    sums: dict[Layout, jax.Array] = {}
    blocks, small = [], collections.defaultdict(list)
    for leaf, tangent in zip(rows, tangents, strict=True):
        for layout, value in leaf.blocks.items():
            if layout.axis is None and is_small(value):
                small[Layout(layout.tasks)].append((value, tangent))
            else:
                blocks.append((layout, value, tangent))
    for layout, pairs in small.items():
        blocks.append((layout, join(p[0] for p in pairs), join(p[1] for p in pairs)))
    for layout, value, tangent in blocks:
        key = Layout(layout.tasks, None if layout.axis is None else 0)
        dot = _dot(value, tangent, layout.axis, layout.stacked)
        sums[key] = sums[key] + dot if key in sums else dot
    if not sums:
        return zeros
    tasks = np.concatenate([key.tasks for key in sums])
    return zeros.at[tasks].add(jnp.hstack(list(sums.values())).astype(zeros.dtype))
