"""Backward passes on gradients that are large enough for float16, with results as without."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base._trees import squared_norm, widen
from fbls_jax.jacobian._programs import reached_outputs

Pullback = Callable[[Any], Any]


def scaled_pullback(pullback: Pullback, scale: Any) -> Pullback:
    """Runs on `scale` times the cotangent."""

    def times(factor: Any, tree: Any) -> Any:
        return jax.tree.map(lambda x: (widen(x) * factor).astype(x.dtype), tree)

    return lambda cotangent: times(1 / scale, pullback(times(scale, cotangent)))


def stretched_pullback(pullback: Pullback, like: Any, length: Any) -> Pullback:
    """Runs on a cotangent of this length, since a normalised one has lost the losses' units."""
    reached = reached_outputs(pullback, like)

    def stretched(cotangent: Any) -> Any:
        scale = length / jnp.sqrt(squared_norm(cotangent))
        scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1)
        leaves, structure = jax.tree.flatten(scaled_pullback(pullback, scale)(cotangent))
        # The others must not seem to depend on the cotangent, which would make them shared.
        each = zip(leaves, reached, strict=True)
        return jax.tree.unflatten(structure, (x if own else jnp.zeros_like(x) for x, own in each))

    return stretched
