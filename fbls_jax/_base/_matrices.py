"""Reading an array of any shape as matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from fbls_jax._base import _constants


def matrix_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """`(count, rows, columns)`: a vector is one row, and a short first axis of three is a stack.

    Any other array is cut between two axes, where that gives the squarest matrix. This joins the
    axes that belong together in attention and convolution kernels, whichever side has the inputs.
    """
    if len(shape) == 3 and shape[0] < min(shape[1:]):
        return shape[0], shape[1], shape[2]
    cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
    return 1, *max(cuts, key=min)


def is_small_network(params: Any) -> bool:
    """Whether the default rule treats these parameters as those of a small network."""
    return optax.tree.size(params) <= _constants.SMALL_NETWORK


def on_any_mesh(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`fn(*args)`, sharded as `like`. Explicit mesh axes refuse most reshapes and products."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(args))
    if not any(any(sharding.spec) for sharding in shardings):
        return fn(*args)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    return jax.sharding.auto_axes(fn, out_sharding=specs)(*args)
