"""Telling trained weights from random ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base import _constants
from fbls_jax._base._matrices import Layout, layouts, on_any_mesh
from fbls_jax._base._trees import once, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._products import product_depths

_POWER_STEPS = 16
_BITS = 1 << np.arange(31, dtype=np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _is_spiky(layout: Layout, x: jax.Array) -> jax.Array:
    """Whether the largest singular value exceeds that of independent entries of this variance."""
    matrix = layout.stack(widen(x))[0]
    matrix = (matrix - matrix.mean()) / matrix.std()

    def power_step(_: int, v: jax.Array) -> jax.Array:
        return (matrix @ (v / jnp.linalg.norm(v))) @ matrix.conj()

    v = jax.lax.fori_loop(0, _POWER_STEPS, power_step, matrix[:, 0] @ matrix.conj())
    ratio = jnp.sqrt(jnp.linalg.norm(v)) / (layout.short**0.5 + layout.long**0.5)
    return ratio > 1 + _constants.SPIKINESS_MARGIN * layout.short ** (-2 / 3)


def _judged(params: Any) -> np.ndarray:
    return np.array([layout.short >= _constants.JUDGED_SIDE for layout in layouts(params)], bool)


def look_trained(params: Any) -> jax.Array:
    """For each leaf, whether it is a matrix with the outstanding directions of training."""
    each = zip(layouts(params), jax.tree.leaves(params), _judged(params), strict=True)
    flags = [
        judged and on_any_mesh(functools.partial(_is_spiky, layout), jnp.asarray(x), like=False)
        for layout, x, judged in each
    ]
    return jnp.array(flags, bool)


def as_bits(flags: jax.Array) -> list[jax.Array]:
    """In scalars, which `multitask` stores with its counts, and not as one more array."""
    words = jnp.pad(flags, (0, -len(flags) % len(_BITS))).reshape(-1, len(_BITS))
    return list((words * _BITS).sum(1, dtype=jnp.int32))


def treated_as_trained(
    bits: list[jax.Array], jacobian: Jacobian, pretrained: bool | None
) -> tuple[jax.Array, jax.Array]:
    """The trained share of the shared parameters; and for each leaf, whether it is a new head.

    A vector or a narrow matrix cannot be judged, and follows the rest of its part. With no split,
    the heads are the matrices that come after all those that look trained, if any of
    those is past the first layer.
    """
    shared, judged = np.array(jacobian.shared, bool), _judged(jacobian.params)
    looks = (jnp.stack(bits)[:, None] & _BITS).ravel()[: len(shared)] != 0
    sizes = np.array([x.size for x in jax.tree.leaves(jacobian.params)], float) * shared

    def share(trained: jax.Array) -> jax.Array:
        return (trained * (sizes / max(sizes.sum(), 1))).sum()

    if jacobian.latent is None:
        depths = product_depths(jacobian.evaluate_whole, jacobian.params)
        last = jnp.where(looks, depths, -1).max()
        is_matrix = np.array([not layout.is_vector for layout in layouts(jacobian.params)])
        # One table of positions at the start looks trained too, and shields no later layer.
        heads = looks.any() & (last > 0) & is_matrix & (depths > last)
        return share(~heads & (looks.any() | bool(pretrained))), heads
    follows = jnp.where(shared, (looks & shared).any(), (looks & ~shared).any())
    trained = jnp.where(judged, looks, follows) | (shared & bool(pretrained))
    return share(trained), ~trained & ~shared


def scale_heads(updates: Any, heads: jax.Array | None, jacobian: Jacobian, gain: Any) -> Any:
    """Multiplies the new heads' updates by `gain`."""
    if heads is None:
        return updates
    leaves, structure = jax.tree.flatten(updates)
    for i, layout in enumerate(layouts(updates)):
        if not (layout.is_vector if jacobian.latent is None else jacobian.shared[i]):
            leaves[i] = (once(jnp.where(heads[i], gain, 1)) * leaves[i]).astype(leaves[i].dtype)
    return jax.tree.unflatten(structure, leaves)
