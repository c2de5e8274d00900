"""One array's gradient under every task, stored without its structural zeros."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base._trees import is_small, join, total
from fbls_jax.jacobian import _owners
from fbls_jax.jacobian._blocks import Block, Deferred, Owned, Stack, Tasks, scaled


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The sum of `blocks`. A task that no block holds has gradient zero."""

    blocks: tuple[Block, ...] = ()

    @functools.cached_property
    def tasks(self) -> Tasks:
        """The tasks that may have a gradient."""
        if len(self.blocks) == 1:
            return self.blocks[0].tasks
        return tuple(sorted({task for block in self.blocks for task in block.tasks}))

    def merged(self) -> Rows:
        """Adds up the blocks that have the same owners, or that fill each other's zeros."""
        if len(self.blocks) < 2:
            return self
        full: list[Block] = [block for block in self.blocks if isinstance(block, Deferred)]
        alike = collections.defaultdict(list)
        for block in self.blocks:
            if not isinstance(block, Deferred):
                alike[block.key].append(block)
        layers: list[Owned] = []
        for block in map(_added, alike.values()):
            if not isinstance(block, Owned) or block.owner.min() != _owners.NOBODY:
                full.append(block)
                continue
            for i, layer in enumerate(layers):
                owner = _owners.union(layer.owner, block.owner)
                if layer.mixture is block.mixture and owner is not None:
                    layers[i] = Owned(layer.value + block.value, owner, block.mixture)
                    break
            else:
                layers.append(block)
        compacted = (dataclasses.replace(b, owner=_owners.compact(b.owner)) for b in layers)
        return Rows((*full, *compacted))

    def stack(self, tasks: Sequence[int], like: jax.Array | None = None) -> jax.Array:
        """The gradients of `tasks` on a leading axis. `like` gives the shape if there are none."""
        if len(self.blocks) == 1 and self.tasks == tuple(tasks):
            return self.blocks[0].stack()
        parts = collections.defaultdict(list)
        for block in self.blocks:
            if isinstance(block, Owned) and block.is_whole:
                values: Sequence[jax.Array] = [block.value]
            else:
                values = jnp.unstack(block.stack())
            for task, like in zip(block.tasks, values, strict=True):
                parts[task].append(like)
        assert like is not None
        zeros = jnp.zeros_like(like)
        return jnp.stack([total(parts[task]) if task in parts else zeros for task in tasks])

    def masked(self, present: jax.Array) -> Rows:
        """Makes sure that a weight of zero for an absent task removes even a NaN."""
        return Rows(tuple(b.masked(present) if isinstance(b, Stack) else b for b in self.blocks))

    def weighted(self, weights: jax.Array) -> jax.Array:
        """Σₜ weights[t]·gradient[t], in at least float32."""
        return total(block.weighted(weights) for block in self.blocks)


def _added(blocks: list[Any]) -> Block:
    """The sum of blocks that have the same key."""
    first, value = blocks[0], total(block.value for block in blocks)
    if len(blocks) == 1:
        return first
    if isinstance(first, Stack):
        return Stack(value, first.tasks)
    return Owned(value, first.owner, first.mixture, unselected=all(b.unselected for b in blocks))


def by_task(vectors: Iterable[Owned], zeros: jax.Array) -> jax.Array:
    """Adds each task's entries of `vectors` to its place in `zeros`."""
    alike = collections.defaultdict(list)
    for vector in vectors:
        alike[vector.key].append(vector)
    values, tasks = [], []
    for group in alike.values():
        first, value = group[0], add_up([vector.value for vector in group])
        values.append(scaled(first.shares(), value).sum(1) if first.mixture else value)
        tasks.append(first.tasks if first.mixture else np.maximum(first.owner, 0))
    if not values:
        return zeros
    return zeros.at[np.concatenate(tasks)].add(jnp.concatenate(values).astype(zeros.dtype))


def add_up(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of small arrays, in a form that XLA does not copy into each kernel that reads it."""
    return (
        total(arrays) if len(arrays) < 8 else jax.lax.optimization_barrier(jnp.stack(arrays)).sum(0)
    )


def slopes(rows: Sequence[Rows], tangents: Sequence[jax.Array], zeros: jax.Array) -> jax.Array:
    """Each task's derivative along `tangents`, added to the vector `zeros`."""
    dots, small = [], collections.defaultdict(list)
    for leaf, tangent in zip(rows, tangents, strict=True):
        for block in leaf.blocks:
            if isinstance(block, Owned) and block.is_whole and is_small(block.value):
                small[block.tasks].append((block.value, tangent))
            else:
                dots.append(block.dots(tangent))
    for task, pairs in small.items():
        dots.append(
            Owned(join(p[0] for p in pairs), np.array(task)).dots(join(p[1] for p in pairs))
        )
    return by_task(dots, zeros)
