"""Uncertainty weighting."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base._checks import check_range
from fbls_jax.weightings._adam import Moments, adam_direction, init_moments
from fbls_jax.weightings._loss_weighting import LossWeighting


class UncertaintyState(NamedTuple):
    """The state of `uncertainty`, with one entry per task.

    Attributes:
        log_variances: s, for the next step.
        adam: the count and the two moments of each one's Adam.
    """

    log_variances: jax.Array
    adam: Moments


def uncertainty(learning_rate: float = 0.025, *, min_losses: Any = 0.0) -> LossWeighting:
    """Learns each task's noise, and weights its loss by the inverse of that.

    The model and the log-variances s descend together on

        Σ ½·exp(−sₜ)·Lₜ + ½·sₜ,

    so the weights are ½·exp(−sₜ), and tend to 1/(2Lₜ). This is the paper's form for regression;
    its form for classification is that of twice the loss. s starts at zero and has an Adam of its
    own, which the model's schedule, clipping and weight decay do not reach.

    Args:
        learning_rate: Adam's, for s.
        min_losses: as for `LossWeighting`. Set it for a loss that can be negative.

    Examples:
        >>> init, update, _ = uncertainty()
        >>> state = init(2)
        >>> for _ in range(2):
        ...     weights, _, state = jax.jit(update)(jnp.array([0.1, 10]), state, mask=True)
        ...     print(jnp.array_str(weights, precision=3))
        [0.5 0.5]
        [0.513 0.488]

    References:
        Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses for Scene
        Geometry and Semantics", 2018.
    """
    check_range("learning_rate", learning_rate, 0, open_low=True)

    def init(num_tasks: int) -> UncertaintyState:
        return UncertaintyState(jnp.zeros(num_tasks), init_moments(num_tasks))

    def update(losses: jax.Array, state: UncertaintyState, *, mask: jax.Array) -> Any:
        weights = jnp.exp(-state.log_variances) / 2
        direction, adam = adam_direction(0.5 - weights * losses, state.adam, mask)
        moved = state.log_variances - learning_rate * direction
        return weights, None, UncertaintyState(moved, adam)

    return LossWeighting(init, update, min_losses)
