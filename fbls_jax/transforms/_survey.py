"""Knowing the tasks' gradients in a model with no split, where each costs a backward pass."""

from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._programs import multiplications
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.weightings._normalization import GradientHistory, reciprocal


def is_due(jacobian: Jacobian, turn: jax.Array, age: jax.Array) -> jax.Array:
    """Whether to measure them all, `age` steps after the last time. A dear one waits longer."""
    each = multiplications(lambda: jacobian.task_gradients("parameter"))
    once = multiplications(lambda w: jacobian.weighted_gradient(w, False), jacobian.values)
    interval = min(_constants.SURVEY_STEPS * each / max(once, 1), _constants.LONGEST_INTERVAL)
    return (turn < _constants.FIRST_SEARCHES) | (age >= interval)


def guess_unknown(history: GradientHistory, losses: jax.Array, mask: jax.Array) -> GradientHistory:
    """Gives a task that no measurement has met its loss for a norm, which has the right units."""
    guess = abs(losses).astype(history.mean_norms.dtype)
    unknown = mask & (history.steps == 0)
    return history._replace(mean_norms=jnp.where(unknown, guess, history.mean_norms))


def follow_missed(
    history: GradientHistory, weights: jax.Array, missed: jax.Array, size: jax.Array, memory: Any
) -> GradientHistory:
    """Reads the norms of tasks that the last measurement `missed` off the combined gradient's.

    A task that is in few batches may never meet a measurement. Its share is large in its batches,
    so what the other tasks leave unexplained of `size` is mostly its own.
    """
    others = jnp.where(missed, 0, weights)
    explained = (others * (history.correlations() * others).sum(1)).sum()
    rest = jnp.maximum(size**2 - explained, size**2 / _constants.LARGEST_NORM)
    ratio = jnp.sqrt(rest * reciprocal(jnp.square(weights).sum(where=missed)))
    return history.observe_norms(jnp.where(missed, ratio * history.mean_norms, 0), memory)
