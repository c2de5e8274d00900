"""The warm-up that `fbls` puts in front of the user's schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax.search._memory import FIRST_SEARCHES

_LONGEST = 2000  # In steps. A gentle decay may take far longer to halve than the run lasts.
_PROBES = np.unique(np.geomspace(1, 2**30, 241).astype(np.int32))


def half_life(schedule: optax.Schedule) -> jax.Array:
    """The step at which `schedule` first falls to half its peak, within 10%; 1 if it never does."""
    values = jax.vmap(schedule)(jnp.asarray(_PROBES))
    high = values >= jax.lax.cummax(values) / 2
    return jnp.asarray(_PROBES)[jnp.argmax(high[:-1] & ~high[1:])]


def with_warmup(schedule: optax.Schedule) -> optax.Schedule:
    """Multiplies `schedule` by two cubic ramps.

    The first, over the first searches, lets the search meet its limit from below, before any step
    can do damage. The second rises from 1% over a fifth of the half-life: a long run can afford to
    start slowly, and loses fewer ReLU units that way, while a short one cannot.
    """

    def multiplier(step: jax.Array) -> jax.Array:
        taken = step.astype(jnp.float32) + 1
        first = jnp.minimum(taken / FIRST_SEARCHES, 1) ** 3
        length = jnp.minimum(half_life(schedule) / 5, _LONGEST)
        second = jnp.clip((taken / length) ** 3, 0.01, 1)
        return schedule(step) * first * second

    return multiplier
