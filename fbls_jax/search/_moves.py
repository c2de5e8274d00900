"""How far a step moves a network's features, as a fraction of their spread."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base._trees import add_scaled, squared_norm, widen
from fbls_jax.jacobian._jacobian import Jacobian, Latent
from fbls_jax.jacobian._products import product_outputs

_LAYERS = 4


def _spread(jacobian: Jacobian, x: jax.Array) -> jax.Array:
    """The squared distance of `x` from its mean, since an offset carries no information."""
    total, count = jacobian.psum((widen(x).sum(), x.size))
    return jacobian.psum(squared_norm(widen(x) - total / count if count > 1 else x))


def _spreads(jacobian: Jacobian, changes: Latent, arrays: Latent, least: jax.Array) -> jax.Array:
    """Of the changes, and of the arrays, whose entries count as at least `least` apart."""
    still = [
        jnp.maximum(_spread(jacobian, x), least**2 * float(x.size * jacobian.psum(1)))
        for x in arrays
    ]
    return jnp.array([[_spread(jacobian, x) for x in changes], still])


def latent_move(jacobian: Jacobian, change: Latent, least: jax.Array) -> jax.Array:
    """An array that stands still is left out, so that a large one hides nothing."""
    spreads = _spreads(jacobian, change, jacobian.latent or [], least)
    moving, still = spreads.sum(1, where=spreads[0] != 0)
    return jnp.where(moving == 0, 0, jnp.sqrt(moving / still))


def layer_move(jacobian: Jacobian, size: jax.Array, updates: Any, least: jax.Array) -> jax.Array:
    """With no latent: the most over the largest layers, or else the parameters' move."""

    @jax.jit
    def layers(params: Any) -> list[jax.Array]:
        found = product_outputs(jacobian.evaluate_whole, params)
        return [x for x in found if 2 * x.size > max(map(jnp.size, found))][-_LAYERS:]

    if not (before := layers(jacobian.params)):
        return size * jnp.sqrt(squared_norm(updates) / squared_norm(jacobian.params))
    after = layers(add_scaled(jacobian.params, size, updates))
    changes = [widen(b) - widen(a) for a, b in zip(before, after, strict=True)]
    moving, still = _spreads(jacobian, changes, before, least)
    # A layer that was not finite before the step belongs to a masked task.
    return jnp.where(moving == 0, 0, jnp.sqrt(moving / still)).max(
        where=jnp.isfinite(still), initial=0
    )
