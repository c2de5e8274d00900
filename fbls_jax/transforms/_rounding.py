"""Letting steps add up that are too small for half-precision parameters to hold."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base._trees import widen


def init_remainders(params: Any) -> dict[str, jax.Array]:
    """Zeros for each half-precision leaf, by its position. bfloat16 has the range for them."""
    leaves = enumerate(map(jnp.asarray, jax.tree.leaves(params)))
    return {str(i): jnp.zeros_like(p, jnp.bfloat16) for i, p in leaves if p.dtype != widen(p).dtype}


def carry_remainders(
    updates: Any, remainders: dict[str, jax.Array], params: Any
) -> tuple[Any, dict[str, jax.Array]]:
    """Kahan summation: updates in the parameters' types, and what adding them will round away."""
    leaves, structure = jax.tree.flatten(updates)
    left = {}
    for i, p in enumerate(map(jnp.asarray, jax.tree.leaves(params))):
        if str(i) in remainders:
            idle, kept = leaves[i] == 0, remainders[str(i)]
            wanted = widen(leaves[i]) + widen(kept)
            step = _rounded(wanted, p.dtype)
            applied = _rounded(widen(p) + step, p.dtype) - widen(p)
            left[str(i)] = jnp.where(idle, kept, (wanted - applied).astype(kept.dtype))
            leaves[i] = jnp.where(idle, leaves[i], step)
        leaves[i] = leaves[i].astype(p.dtype)
    return jax.tree.unflatten(structure, leaves), left


def _rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """A cast there and back, which XLA may not drop."""
    return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
