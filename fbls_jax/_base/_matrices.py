"""Reading an array of any shape as matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax._base import _constants


class Layout(NamedTuple):
    """An array as a stack of matrices.

    Attributes:
        order: its axes: those of the stack, then of the rows, then of the columns.
        shape: `(count, rows, columns)`. A vector is one row.
    """

    order: tuple[int, ...]
    shape: tuple[int, int, int]

    @classmethod
    def guess(cls, shape: Sequence[int]) -> Layout:
        """A short first axis of three is a stack. Any other array gives the squarest matrix.

        That joins the axes that belong together in attention and convolution kernels.
        """
        order = tuple(range(len(shape)))
        if len(shape) == 3 and shape[0] < min(shape[1:]):
            return cls(order, (shape[0], shape[1], shape[2]))
        cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
        return cls(order, (1, *max(cuts, key=min)))

    @classmethod
    def stated(cls, shape: Sequence[int], axes: Any, name: str) -> Layout:
        """From `optax.contrib.MuonDimensionNumbers`. `None` makes the array a vector."""
        if axes is None:
            return cls(tuple(range(len(shape))), (1, 1, math.prod(shape)))
        try:
            sides = [np.arange(len(shape))[np.ravel(side)].tolist() for side in axes]
            groups = [i for i in range(len(shape)) if i not in sides[0] + sides[1]], *sides
            order = tuple(i for group in groups for i in group)
            np.empty([0] * len(shape)).transpose(order)
        except IndexError, ValueError:
            raise ValueError(
                f"weight_dimension_numbers gives {axes} for params{name}, of shape {tuple(shape)}: "
                "name distinct axes that it has, or pass None for a vector."
            ) from None
        count, rows, columns = (math.prod(shape[i] for i in group) for group in groups)
        return cls(order, (count, rows, columns))

    @property
    def short(self) -> int:
        return min(self.shape[1:]) if self.shape[0] else 0

    @property
    def long(self) -> int:
        return max(self.shape[1:])

    @property
    def is_vector(self) -> bool:
        return self.short <= 1

    @property
    def is_table(self) -> bool:
        """Whether it is a long list of rows, such as embeddings, which are not to be mixed."""
        return self.long > _constants.LONGEST_ASPECT * max(self.short, _constants.BLOCK)

    @property
    def blocks(self) -> tuple[int, ...]:
        """For each axis of `shape`, the blocks into which a rotation would cut it."""
        return tuple(-(-n // _constants.BLOCK) for n in self.shape)

    @property
    def usual_size(self) -> float:
        """The deviation of the entries after a usual start."""
        return max(self.short if self.is_table else self.long, 1) ** -0.5

    def stack(self, x: jax.Array) -> jax.Array:
        return x.transpose(self.order).reshape(self.shape)

    def unstack(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        return stack.reshape([shape[i] for i in self.order]).transpose(np.argsort(self.order))


def layouts(params: Any, dimension_numbers: Any = None) -> list[Layout]:
    """Each leaf's layout. `dimension_numbers` is as for `optax.contrib.muon`."""
    if dimension_numbers is None:
        return [Layout.guess(jnp.shape(x)) for x in jax.tree.leaves(params)]

    def is_axes(x: Any) -> bool:
        return x is None or isinstance(x, optax.contrib.MuonDimensionNumbers)

    def of_part(path: Any, axes: Any, part: Any) -> list[Layout]:
        if not is_axes(axes):
            raise TypeError(
                f"weight_dimension_numbers holds {axes!r}: pass a tree prefix of params, of "
                "optax.contrib.MuonDimensionNumbers and None."
            )
        named = jax.tree.leaves_with_path(part)
        return [Layout.stated(x.shape, axes, jax.tree_util.keystr(path + at)) for at, x in named]

    given = called(dimension_numbers, params)
    parts = jax.tree.map_with_path(of_part, given, params, is_leaf=is_axes)
    return jax.tree.leaves(parts, is_leaf=lambda x: isinstance(x, Layout))


def called(option: Any, params: Any) -> Any:
    """An option that is a tree, or a function that returns one. A tree may be callable too."""
    return option(params) if callable(option) and jax.tree_util.all_leaves([option]) else option


def split(x: jax.Array, axis: int, most: int) -> jax.Array:
    """Cuts the rows (1) or the columns (2) of a stack into equal blocks, and stacks those."""
    blocks = -(-x.shape[axis] // most)
    x = jnp.pad(x, [(0, -n % blocks if i == axis else 0) for i, n in enumerate(x.shape)])
    x = x.reshape(*x.shape[:axis], blocks, -1, *x.shape[axis + 1 :])
    return jax.lax.collapse(jnp.moveaxis(x, axis, 1), 0, 2)


def merge(blocks: jax.Array, axis: int, shape: Sequence[int]) -> jax.Array:
    """The inverse of `split`, for a stack of this shape."""
    x = jnp.moveaxis(blocks.reshape(shape[0], -1, *blocks.shape[1:]), 1, axis)
    return jax.lax.collapse(x, axis, axis + 2)[:, : shape[1], : shape[2]]


def on_any_mesh(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`fn(*args)`, sharded as `like`. Explicit mesh axes refuse most reshapes and products."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(args))
    if not any(any(sharding.spec) for sharding in shardings):
        return fn(*args)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    return jax.sharding.auto_axes(fn, out_sharding=specs)(*args)
