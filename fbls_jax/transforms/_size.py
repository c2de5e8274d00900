"""Measuring each array's step against the array's own size."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._cycle import periodic
from fbls_jax._base._matrices import Layout, layouts
from fbls_jax._base._trees import load_rows, rms, store_rows, widen


class ScaleByInitialSizeState(NamedTuple):
    """State of `scale_by_initial_size`.

    Attributes:
        sizes: a row for each array, of its size and the share of it that is in use. Up to 40 rows
            are stacked, and more are a list.
        idle: the steps since these were last revised.
    """

    sizes: jax.Array | list[jax.Array]
    idle: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def _measure(layout: Layout, x: jax.Array) -> jax.Array:
    if layout.is_vector:
        # A scalar that does not start at zero is a coefficient, whose first guess gives its scale.
        guess = jnp.where(x != 0, abs(x), jnp.inf) if x.ndim == 0 else jnp.inf
        size = _vector_size(x, guess)
    else:
        size = jnp.maximum(widen(x).std(), layout.usual_size)
    return jnp.array([size, 1], jnp.float32)


def _vector_size(x: jax.Array, before: Any) -> jax.Array:
    return jnp.maximum(
        jnp.minimum(before, _constants.VECTOR_SIZE), _constants.VECTOR_SHARE * rms(x)
    )


@functools.partial(jax.jit, static_argnums=0)
def _revise(layout: Layout, row: jax.Array, update: Any, x: Any, steps: jax.Array) -> jax.Array:
    """The share falls while the array stands still, and rises while it moves."""
    size = _vector_size(x, row[0]) if layout.is_vector else row[0]
    share = row[1] + jnp.where((update != 0).any(), steps, -steps) / _constants.RELEASE_STEPS
    return jnp.array([size, jnp.clip(share, 1 / _constants.RELEASE_STEPS, 1)], jnp.float32)


def scale_by_initial_size(
    weight_dimension_numbers: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each array's update by the array's size at the start, so one rate suits them all.

    A matrix's size is its standard deviation, and at least that of a usual start, 1/√(longer side).
    A vector's is 0.1, or a third of its present root mean square if that is more, so that it can
    travel far. A scalar that starts at less than 0.1, and not at zero, has its magnitude in place
    of the 0.1. An array whose update is zero for a while, such as a frozen one, warms up once it
    moves.

    Args:
        weight_dimension_numbers: as for `scale_by_matrix_adam`.

    Returns:
        A transformation whose state is a `ScaleByInitialSizeState`.

    Examples:
        >>> tx, params = scale_by_initial_size(), [jnp.array([[2.0, -2], [-2, 2]]), jnp.zeros(1)]
        >>> updates, _ = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
        >>> print(updates[0][0], updates[1])
        [2. 2.] [0.1]
    """

    def shapes(params: optax.Params) -> list[Layout]:
        """A matrix that is told to take Adam's step is still sized as a matrix."""
        both = zip(layouts(params, weight_dimension_numbers), layouts(params), strict=True)
        return [guess if stated.is_vector else stated for stated, guess in both]

    def init_fn(params: optax.Params) -> ScaleByInitialSizeState:
        sizes = store_rows(
            list(map(_measure, shapes(params), jax.tree.leaves(params), strict=True))
        )
        return ScaleByInitialSizeState(sizes, jnp.zeros((), jnp.int32))

    def refresh_fn(updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        if params is None:
            raise ValueError("params=None: scale_by_initial_size needs the parameters in `update`.")
        leaves = map(jax.tree.leaves, (updates, params))
        each = zip(shapes(params), load_rows(state.sizes), *leaves, strict=True)
        rows = [_revise(*arrays, state.idle) for arrays in each]
        return ScaleByInitialSizeState(store_rows(rows), jnp.zeros_like(state.idle))

    def update_fn(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(updates)
        each = zip(leaves, load_rows(state.sizes), strict=True)
        scaled = (u * (size * share).astype(u.real.dtype) for u, (size, share) in each)
        return jax.tree.unflatten(structure, scaled), state._replace(idle=state.idle + 1)

    return periodic(optax.GradientTransformation(init_fn, update_fn), refresh_fn)
