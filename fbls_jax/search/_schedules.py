"""The shape of the rate over a run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fbls_jax._base import _constants
from fbls_jax._base._checks import check_range

_PROBES = np.unique(np.geomspace(1, 2**30, 961).astype(np.int32)) - 1


def default_decay(step: ArrayLike) -> jax.Array:
    """The decay for a run of unknown length."""
    time = 1 + jnp.asarray(step, jnp.float32) / _constants.DECAY_TIME
    return jnp.maximum(time**-_constants.DECAY_POWER, _constants.DECAY_FLOOR)


def warmup_schedule(
    schedule: optax.Schedule | None = None, warmup_steps: int | None = None
) -> optax.Schedule:
    """`schedule` over its first peak, after a linear warm-up: the multiplier that `fbls` applies.

    Args:
        schedule: only its shape counts. By default, (1 + step/100)^−¾, down to 0.03.
        warmup_steps: by default it grows with the time that the schedule takes to fall to half its
            peak: 5% of a cosine run, from 32 to 2,000 steps, and never over a third of the run.

    Returns:
        A schedule that peaks at about 1, and never exceeds that.

    Examples:
        >>> multiplier = warmup_schedule(optax.constant_schedule(3e-4), warmup_steps=4)
        >>> print(f"{multiplier(0):.2f} {multiplier(10):.2f}")
        0.25 1.00
    """
    if schedule is not None and not callable(schedule):
        raise TypeError(
            f"schedule={schedule!r} is not a function. fbls takes no learning rate: pass a shape, "
            "such as optax.cosine_decay_schedule(1.0, steps). Under optax.inject_hyperparams, list "
            "'schedule' in static_args."
        )
    if warmup_steps is not None:
        check_range("warmup_steps", warmup_steps, 0)
    shape = schedule or default_decay
    with jax.ensure_compile_time_eval():
        values = jnp.asarray(jax.vmap(shape)(jnp.asarray(_PROBES)), jnp.float32)
        # A formula may do anything after the run's end, so the first fall settles the peak.
        highest = jax.lax.cummax(jnp.nan_to_num(values, nan=0.0))
        falling = jnp.cumsum((values < _constants.FIRST_FALL * highest) & (highest > 0)) > 0
        peak = jnp.nanmax(jnp.where(falling, jnp.nan, values))
        check_range("the schedule's peak", peak, 0, open_low=True)
        # How far the schedule has fallen by each probe, as a share of the way to half its peak.
        after = jnp.arange(len(values)) >= jnp.argmax(values == peak)
        fallen = jnp.where(after, jnp.nan_to_num(jnp.minimum(2 - 2 * values / peak, 1)), 0)
        mean_time = (jnp.diff(jax.lax.cummax(fallen)) * _PROBES[1:]).sum()
        length = jnp.clip(_constants.WARMUP_SHARE * mean_time, *_constants.WARMUP_RANGE)
        length = jnp.where(mean_time > 0, jnp.minimum(length, mean_time), length)
        length = length if warmup_steps is None else jnp.maximum(warmup_steps, 1)
    # A Python number is part of the program, while an array would be one more input to it.
    top, steps = (x if isinstance(x, jax.core.Tracer) else float(x) for x in (peak, length))
    return lambda step: jnp.minimum(shape(step) / top, 1) * jnp.minimum((step + 1.0) / steps, 1)
