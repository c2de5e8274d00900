"""Smooth Tchebycheff scalarisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._checks import check_choice, check_count, check_range
from fbls_jax.weightings._common import as_preference
from fbls_jax.weightings._loss_weighting import LossWeighting


class TchebycheffState(NamedTuple):
    """The state of `smooth_tchebycheff`, with one entry per task.

    Attributes:
        warmed: the steps of its warm-up so far.
        nadir: n, once the warm-up is over.
    """

    warmed: jax.Array
    nadir: jax.Array


def smooth_tchebycheff(
    mu: float = 1.0,
    *,
    preference: ArrayLike | None = None,
    normalize: bool = True,
    warmup_steps: int = 100,
    min_losses: Any = 0.0,
) -> LossWeighting:
    """Descends on a smooth maximum of the losses, so the worst-off task counts the most.

    With Lₜ measured from the ideal point, `min_losses`, the paper's objective is

        μ·log Σ exp(λₜLₜ / μ).

    That needs losses in one unit, so the default is the form in its authors' multi-task code. A
    warm-up descends on Σ log Lₜ, and takes nₜ, the mean of Lₜ over its last fifth. From then on the
    objective of T tasks is

        T·μ·log Σ exp(log(λₜLₜ / nₜ) / μ).

    At μ = 1 this has the direction of Σ λₜLₜ/nₜ, and for a large μ that of Σ log Lₜ.

    Args:
        mu: μ. A smaller one is closer to the maximum.
        preference: λ, one non-negative number per task. By default, 1/T each.
        normalize: if false, use the first objective, with no warm-up.
        warmup_steps: counted for each task by itself. The authors take five epochs.
        min_losses: as for `LossWeighting`. Set it for a loss that can be negative.

    Examples:
        >>> init, update, _ = smooth_tchebycheff(0.5, normalize=False)
        >>> weights, _, _ = jax.jit(update)(jnp.array([1.0, 3.0]), init(2), mask=jnp.ones(2, bool))
        >>> print(jnp.array_str(weights, precision=3))
        [0.06 0.44]

    References:
        Lin et al., "Smooth Tchebycheff Scalarization for Multi-Objective Optimization", 2024.
    """
    check_range("mu", mu, 0, open_low=True)
    check_choice("normalize", normalize, (False, True))
    check_count("warmup_steps", warmup_steps)
    unmeasured = 4 * warmup_steps // 5

    def init(num_tasks: int) -> TchebycheffState:
        return TchebycheffState(jnp.zeros(num_tasks, jnp.int32), jnp.zeros(num_tasks))

    def update(losses: jax.Array, state: TchebycheffState, *, mask: jax.Array) -> Any:
        shares = as_preference(preference, losses, mask)
        mask &= shares > 0
        if not normalize:
            return shares * jax.nn.softmax(shares * losses / mu, where=mask), None, state
        warming = mask & (state.warmed < warmup_steps)
        ready = mask & ~warming
        logs = jnp.log(shares) + jnp.log(losses) - jnp.log(state.nadir)
        weights = jnp.where(warming, 1, ready.sum() * jax.nn.softmax(logs / mu, where=ready))
        warmed = state.warmed + warming
        mean = state.nadir + (losses - state.nadir) / jnp.maximum(warmed - unmeasured, 1)
        nadir = jnp.where(warming, mean, state.nadir)
        return weights / losses, None, TchebycheffState(warmed, nadir)

    return LossWeighting(init, update, min_losses)
