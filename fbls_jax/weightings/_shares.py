"""Each task's share of the step in the default balance."""

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax.weightings._frank_wolfe import FrankWolfeInfo, frank_wolfe
from fbls_jax.weightings._normalization import GradientHistory, reciprocal, rescale


def resolve_conflicts(correlations: jax.Array) -> tuple[jax.Array, FrankWolfeInfo]:
    """For each task, a factor of at least 1 that makes up for what other tasks cancel of it.

    These are the min-norm weights of gradients that keep their negative correlations A and lose
    their positive ones, so that a task never pays for resembling another. The matrix I − A has an
    inverse with no negative entry, and the weights are proportional to (I − A)⁻¹·1.
    """
    against = jnp.maximum(-correlations, 0)
    # With many tasks, this keeps the matrix positive definite.
    against = rescale(against, jax.lax.rsqrt(jnp.maximum(against.sum(1), 1)))
    conflicts = jnp.eye(len(against), dtype=against.dtype) - _constants.CONFLICT * against
    weights, info = frank_wolfe(conflicts)
    return weights / (weights * (conflicts * weights).sum(1)).sum(), info


def shares(
    history: GradientHistory, relief: jax.Array, own_head: jax.Array, mask: jax.Array
) -> jax.Array:
    """The tasks' shares, up to a common factor.

    Args:
        history: the tasks' statistics.
        relief: from `resolve_conflicts`.
        own_head: which tasks have parameters of their own.
        mask: which tasks get a share.
    """
    left = history.left()
    faded = jnp.where(mask, left**_constants.FADE, 0)
    # Tasks with their own heads pool their shares, and those that have come further draw more.
    # That feeds itself, so a task stays out as far as it is opposed, or lags for being rare.
    stakes = jnp.where(mask & own_head, history.presence / relief, 0)
    behind = jnp.maximum(left * reciprocal(left.max(where=stakes > 0, initial=0)), _constants.LEAD)
    claims = stakes / behind  # For squared errors, this leans to the gradient of Σ log Lₜ.
    drawn = (stakes * faded).sum() * claims * reciprocal(claims.sum())
    return relief * ((1 - stakes) * faded + drawn)
