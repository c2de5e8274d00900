"""The Gram matrix of the tasks' gradients, from the blocks in which they are kept."""

import collections
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base._trees import is_small, matmul, widen
from fbls_jax.jacobian._blocks import Owned, Stack, Tasks, scaled
from fbls_jax.jacobian._factors import Product, factored
from fbls_jax.jacobian._rows import Rows, add_up, by_task
from fbls_jax.weightings import _gram

_CHUNK = 64  # Small arrays are joined, this many at a time, so as to share their kernels.


def prepared(rows: Rows, like: jax.Array) -> Rows:
    """The gradients of a shared array, in the form whose Gram matrix costs the least."""
    if _is_sparse(rows):
        return rows
    return factored(rows, like) or Rows((Stack(rows.stack(rows.tasks), rows.tasks),))


def _is_sparse(rows: Rows) -> bool:
    """Whether the blocks' inner products, pair by pair, cost less than a stack of gradients."""
    owners = [block.owner for block in rows.blocks if isinstance(block, Owned)]
    if len(owners) < len(rows.blocks) or len(owners) ** 2 > len(rows.tasks):
        return False
    size = math.prod(np.broadcast_shapes(*(owner.shape for owner in owners)))
    return all(owner.size in (1, size) for owner in owners)


def gramian(leaves: Sequence[Rows], present: jax.Array, turn: jax.Array | None) -> jax.Array:
    """The inner products of the tasks whose entry of `present` is one; zero for the others."""
    parts: dict[Tasks, dict[Tasks, list[jax.Array]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    squares: list[Owned] = []
    stacks = collections.defaultdict(list)
    for rows in leaves:
        if len(rows.blocks) == 1 and isinstance(rows.blocks[0], Product):
            parts[rows.tasks][rows.tasks].append(rows.blocks[0].gramian(present))
        elif _is_sparse(rows):
            blocks = [block for block in rows.blocks if isinstance(block, Owned)]
            for a, b in itertools.product(blocks, blocks):
                if a is b and not a.mixture:
                    squares.append(a.dots(a.value.conj()))
                else:
                    parts[a.tasks][b.tasks].append(_inner_products(a, b))
        else:
            stacks[rows.tasks].append(rows.stack(rows.tasks))
    for tasks, stacked in stacks.items():
        small = [x.reshape(len(x), -1) for x in stacked if is_small(x)]
        chunks = [jnp.concatenate(small[i : i + _CHUNK], 1) for i in range(0, len(small), _CHUNK)]
        large = [x for x in stacked if not is_small(x)]
        parts[tasks][tasks] += [_gram.gramian(x, turn) for x in (*chunks, *large)]

    result = jnp.where(
        np.eye(len(present), dtype=bool), by_task(squares, jnp.zeros_like(present)), 0
    )
    for a_tasks, row in parts.items():
        for b_tasks, terms in row.items():
            term = add_up(terms).astype(result.dtype)
            if a_tasks == b_tasks == tuple(range(len(present))):
                result += term
            else:
                result = result.at[np.ix_(a_tasks, b_tasks)].add(term)
    return scaled(present * present[:, None], result)


def _inner_products(a: Owned, b: Owned) -> jax.Array:
    shape = np.broadcast_shapes(a.owner.shape, b.owner.shape)
    dots = Owned(a.value, np.broadcast_to(a.owner, shape)).dots(b.value.conj()).value
    left, right = (widen(x.shares()).reshape(len(x.tasks), -1) for x in (a, b))
    # A NaN must spoil only the pairs of tasks that both have a share of its entry.
    finite = jnp.isfinite(dots)
    products = matmul(
        left * jnp.where(finite, dots, 0), jnp.broadcast_to(right, (len(right), len(dots))).T
    )
    spoilt = [((x != 0) & ~finite).any(1) for x in (left, right)]
    return jnp.where(spoilt[0][:, None] & spoilt[1], jnp.nan, products)
