"""Losses that are not balanced, and keep their own coefficients as in a plain sum."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base import _constants
from fbls_jax._base._tasks import task_names
from fbls_jax._base._trees import squared_norm, widen
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.weightings._normalization import reciprocal


def named_penalties(penalties: Any, num_tasks: int, losses: Any) -> np.ndarray:
    """The `penalties` argument as a flag for each loss."""
    flags, names = np.zeros(num_tasks, bool), task_names(losses)
    if penalties is None:
        return flags
    for key in [penalties] if isinstance(penalties, str | numbers.Integral) else penalties:
        if names is not None and key in names:
            flags[names.index(key)] = True
        elif names is None and _is_position(key, num_tasks):
            flags[int(key)] = True
        else:
            choices = f"positions below {num_tasks}" if names is None else f"names among {names}"
            raise ValueError(f"penalties holds {key!r}, which is not a loss: pass {choices}.")
    if flags.all():
        raise ValueError(f"penalties={penalties!r} leaves no task: name only the extra terms.")
    return flags


def latent_free(jacobian: Jacobian) -> np.ndarray:
    """The losses that do not read the latent, and so are penalties, unless that is all of them."""
    return ~jacobian.reads_latent & jacobian.reads_latent.any()


def _is_position(key: Any, size: int) -> bool:
    return not isinstance(key, bool) and key in range(-size, size)


def plain_coefficient(coefficients: jax.Array, norms: jax.Array) -> jax.Array:
    """The one coefficient that would give these gradients the same total length as their own do."""
    length = (abs(coefficients) * norms).sum()
    return jnp.where(length > 0, length * reciprocal(norms.sum()), 1)


def recount_noise(noise: jax.Array, jacobian: Jacobian | None, norms: jax.Array) -> jax.Array:
    """For each loss, the searches to go until it no longer counts as rounding noise."""
    if jacobian is None:
        return noise
    found = _only_rounding(jacobian, norms)
    return jnp.where(found, _constants.NOISE_MEMORY, jnp.maximum(noise - 1, 0))


def _only_rounding(jacobian: Jacobian, norms: jax.Array) -> jax.Array:
    """Which losses are rounding noise, which normalising would make as loud as a real task.

    Under a tiny change of the latent, noise jumps by more than its gradient allows. So does a real
    loss at its minimum. But that one changes in proportion at least, and noise jumps no further
    under a change many times as large.
    """
    point = jacobian.params if jacobian.latent is None else jacobian.latent
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(point))
    small = max(_constants.NOISE_PROBE, eps)

    def jump(change: float) -> jax.Array:
        moved = jax.tree.map(lambda x: (widen(x) * (1 + change)).astype(x.dtype), point)
        params, z = (moved, []) if jacobian.latent is None else (jacobian.params, moved)
        return abs(jacobian.evaluate(params, z, jacobian.constants) - jacobian.values)

    size = squared_norm(point) if jacobian.latent is None else jacobian.psum(squared_norm(point))
    allowed = small * norms * jnp.sqrt(size) + eps * abs(jacobian.values)
    first, wider = jump(small), _constants.WIDER_PROBE
    suspect = (norms > 0) & (first > _constants.SLACK * allowed)
    return jax.lax.cond(
        suspect.any(), lambda: suspect & (jump(wider * small) < wider / 2 * first), lambda: suspect
    )
