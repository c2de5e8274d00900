"""What the direction measures of each array on the steps that search."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import Layout, on_any_mesh
from fbls_jax._base._trees import rms


class Traits(NamedTuple):
    """The entries of an array's row in the state.

    Attributes:
        narrowness: from 0, for a gradient that spreads over many directions, to 1, for a few.
        start: the root mean square of its start, or of a usual start if that is more.
        pull: the share of the array that is added to its step, to bound its norm.
        floor: the square of a gradient so small that it is only rounding.
    """

    narrowness: jax.Array
    start: jax.Array
    pull: jax.Array
    floor: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def first_traits(layout: Layout, x: jax.Array) -> jax.Array:
    return jnp.array([0, jnp.maximum(rms(x), layout.usual_size), 0, 0], jnp.float32)


def noise_floor(second_moments: list[jax.Array]) -> jax.Array:
    """From those of the shared arrays."""
    means = [v.mean().astype(jnp.float32) for v in second_moments if v.size]
    return _constants.NOISE_FLOOR**2 * jnp.median(jnp.array(means or [0.0]))


def _decades(x: jax.Array) -> jax.Array:
    """By how many the arithmetic mean of the positive entries exceeds their geometric mean."""
    return -jnp.log10(x / x.mean(where=x > 0) + jnp.finfo("f").eps).mean(where=x > 0)


def _flatter_side(layout: Layout, v: jax.Array) -> jax.Array:
    """One side alone may be uneven for another reason, as the rows of rare tokens are."""
    axes = [a for a in (1, 2) if layout.shape[a] >= min(_constants.JUDGED_SIDE, layout.long)]
    return jnp.stack([_decades(layout.stack(v).mean(3 - axis)) for axis in axes]).min()


@functools.partial(jax.jit, static_argnums=0)
def revise(
    layout: Layout, old: Traits, g: jax.Array, v: Any, x: Any, floor: jax.Array
) -> jax.Array:
    """The new row. `v` is the rotated second moment and `x` the array to bound, if any."""
    narrowness, pull = jnp.zeros(2)
    if v is not None:
        decades = on_any_mesh(functools.partial(_flatter_side, layout), v, like=0.0)
        low, high = _constants.NARROW
        narrowness = jnp.clip((jnp.nan_to_num(decades) - low) / (high - low), 0, 1)
    if x is not None:
        excess = jnp.clip(rms(x) / old.start - _constants.NORM_BOUND, 0, 1) * (g != 0).any()
        pull = _constants.PULL * (1 - narrowness) * excess / jnp.maximum(rms(x), old.start)
    return jnp.array([narrowness, old.start, pull, floor], jnp.float32)
