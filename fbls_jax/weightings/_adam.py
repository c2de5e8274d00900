"""One Adam for each task's own variable, so that a masked task's stands still.

Its state is kept unnamed, or `optax.tree.get(state, "mu")` would be ambiguous in a chain with the
model's Adam.
"""

import jax
import jax.numpy as jnp
import optax

Moments = tuple[jax.Array, ...]


def init_moments(num_tasks: int) -> Moments:
    """The count and the two moments of each task."""
    return tuple(jax.vmap(optax.scale_by_adam().init)(jnp.zeros(num_tasks)))


def adam_direction(
    gradient: jax.Array, moments: Moments, mask: jax.Array, eps: float = 1e-8
) -> tuple[jax.Array, Moments]:
    """Adam's direction, which points uphill and is zero where masked, and the new moments."""
    update = jax.vmap(optax.scale_by_adam(eps=eps).update)
    direction, new = update(gradient, optax.ScaleByAdamState(*moments))
    return jnp.where(mask & (new.nu > 0), direction, 0), optax.tree.where(mask, tuple(new), moments)
