"""Measuring each array's step against the array's own size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax._base import _constants
from fbls_jax._base._matrices import matrix_shape
from fbls_jax._base._trees import widen


class ScaleByInitialSizeState(NamedTuple):
    """State of `scale_by_initial_size`. The vectors have an entry for each array.

    Attributes:
        sizes: a matrix's size at the start, and a vector's at the last search.
        shares: the share of its size that the array's updates are multiplied by.
        idle: the steps since the shares were last revised.
    """

    sizes: jax.Array
    shares: jax.Array
    idle: jax.Array


def _is_vector(x: jax.Array) -> bool:
    return min(matrix_shape(jnp.shape(x))[1:]) <= 1


@jax.jit
def _size(x: jax.Array) -> jax.Array:
    _, *sides = matrix_shape(x.shape)
    if _is_vector(x):
        rms = jnp.sqrt((abs(widen(x)) ** 2).sum() / max(x.size, 1))
        return jnp.maximum(_constants.VECTOR_SIZE, _constants.VECTOR_SHARE * rms).astype("f4")
    return jnp.maximum(widen(x).std(), _constants.SMALLEST_GAIN / max(sides) ** 0.5).astype("f4")


def scale_by_initial_size() -> optax.GradientTransformationExtraArgs:
    """Multiplies each array's update by the array's size at the start, so one rate suits them all.

    A matrix's size is its standard deviation, and at least 0.3/√(its longer side). A vector's is
    0.1, or an eighth of its present root mean square if that is more, so that it can travel far.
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
        sizes = jnp.array([_size(x) for x in jax.tree.leaves(params)], jnp.float32)
        return ScaleByInitialSizeState(sizes, jnp.ones_like(sizes), jnp.zeros((), jnp.int32))

    def update_fn(
        updates: optax.Updates,
        state: ScaleByInitialSizeState,
        params: optax.Params | None = None,
        *,
        search: bool | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByInitialSizeState]:
        leaves, structure = jax.tree.flatten(updates)
        factors = state.sizes * state.shares
        scaled = [u * factors[i].astype(u.real.dtype) for i, u in enumerate(leaves)]
        sizes, shares, idle = state.sizes, state.shares, state.idle + 1
        if search is not False:
            moving = jnp.array([(u != 0).any() for u in leaves], bool)
            change = jnp.where(moving, idle, -idle) / _constants.RELEASE_STEPS
            shares = jnp.clip(shares + change, 1 / _constants.RELEASE_STEPS, 1).astype(shares.dtype)
            idle = jnp.zeros_like(idle)
            vectors = {i: x for i, x in enumerate(jax.tree.leaves(params)) if _is_vector(x)}
            if vectors:
                sizes = sizes.at[np.array(list(vectors))].set(list(map(_size, vectors.values())))
        return jax.tree.unflatten(structure, scaled), ScaleByInitialSizeState(sizes, shares, idle)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
