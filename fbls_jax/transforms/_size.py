"""Measuring each array's step against the array's own size."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._matrices import is_small_network, matrix_shape
from fbls_jax._base._trees import widen

_MOST_STACKED = 40


class ScaleByInitialSizeState(NamedTuple):
    """State of `scale_by_initial_size`.

    Attributes:
        sizes: a row for each array, of its size and the share of it that is in use. Up to 40 rows
            are stacked, and more are a list.
        idle: the steps since these were last revised.
    """

    sizes: jax.Array | list[jax.Array]
    idle: jax.Array


def _is_vector(x: jax.Array) -> bool:
    return min(matrix_shape(x.shape)[1:]) <= 1


def _vector_size(x: jax.Array, before: Any) -> jax.Array:
    rms = jnp.sqrt((abs(widen(x)) ** 2).sum() / max(x.size, 1))
    return jnp.maximum(jnp.minimum(before, _constants.VECTOR_SIZE), _constants.VECTOR_SHARE * rms)


@jax.jit
def _measure(x: jax.Array, small: bool = False) -> jax.Array:
    if _is_vector(x):
        # A scalar that does not start at zero is a coefficient, whose first guess gives its scale.
        size = _vector_size(x, jnp.where(x != 0, abs(x), jnp.inf) if x.ndim == 0 else jnp.inf)
    else:
        sides = matrix_shape(x.shape)[1:]
        floor = _constants.SMALLEST_GAIN / math.prod(sides) ** 0.25
        size = jnp.maximum(widen(x).std(), jnp.maximum(floor, small / max(sides) ** 0.5))
    return jnp.array([size, 1], jnp.float32)


@jax.jit
def _revise(sizes: jax.Array, update: jax.Array, x: jax.Array, steps: jax.Array) -> jax.Array:
    """The share falls while the array stands still, and rises while it moves."""
    size = _vector_size(x, sizes[0]) if _is_vector(x) else sizes[0]
    share = sizes[1] + jnp.where((update != 0).any(), steps, -steps) / _constants.RELEASE_STEPS
    return jnp.array([size, jnp.clip(share, 1 / _constants.RELEASE_STEPS, 1)], jnp.float32)


def _stored(rows: list[jax.Array]) -> jax.Array | list[jax.Array]:
    """One array is quicker to pass to a device, but then equal layers cannot share a kernel."""
    return jnp.stack(rows) if 0 < len(rows) <= _MOST_STACKED else rows


def scale_by_initial_size() -> optax.GradientTransformationExtraArgs:
    """Multiplies each array's update by the array's size at the start, so one rate suits them all.

    A matrix's size is its standard deviation, and at least 0.3/⁴√(rows × columns). In a network of
    up to 2¹⁸ parameters it is also at least 1/√(longer side), as after a usual start. A vector's is
    0.1, or an eighth of its present root mean square if that is more, so that it can travel far.
    A scalar that starts at less than 0.1, and not at zero, has its magnitude in place of the 0.1.
    An array whose update is zero for a while, such as a frozen one, warms up once it moves.

    Returns:
        A transformation whose state is a `ScaleByInitialSizeState`.

    Examples:
        >>> tx, params = scale_by_initial_size(), [jnp.array([[2.0, -2], [-2, 2]]), jnp.zeros(1)]
        >>> updates, _ = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
        >>> print(updates[0][0], updates[1])
        [2. 2.] [0.1]
    """

    def init_fn(params: optax.Params) -> ScaleByInitialSizeState:
        small = is_small_network(params)
        sizes = _stored([_measure(x, small) for x in jax.tree.leaves(params)])
        return ScaleByInitialSizeState(sizes, jnp.zeros((), jnp.int32))

    def update_fn(
        updates: optax.Updates,
        state: ScaleByInitialSizeState,
        params: optax.Params | None = None,
        *,
        search: bool | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByInitialSizeState]:
        leaves, structure = jax.tree.flatten(updates)
        if search is False:
            rows, state = list(state.sizes), state._replace(idle=state.idle + 1)
        elif params is None:
            raise ValueError("params=None: scale_by_initial_size needs the parameters in `update`.")
        else:  # First, so that a search tests the sizes that the next steps will take.
            each = zip(state.sizes, leaves, jax.tree.leaves(params), strict=True)
            rows = [_revise(*arrays, state.idle + 1) for arrays in each]
            state = ScaleByInitialSizeState(_stored(rows), jnp.zeros_like(state.idle))
        scaled = (u * (s[0] * s[1]).astype(u.real.dtype) for u, s in zip(leaves, rows, strict=True))
        return jax.tree.unflatten(structure, scaled), state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
