"""Gradient normalisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base._checks import check_range
from fbls_jax.weightings._adam import Moments, adam_direction, init_moments
from fbls_jax.weightings._common import divide
from fbls_jax.weightings._gram import StatefulWeighting, as_gramian


class GradNormState(NamedTuple):
    """The state of `gradnorm`, with one entry per task.

    Attributes:
        weights: the weights for the next step.
        initial_losses: each task's first positive loss, or zero until it has had one.
        adam: the count and the two moments of each weight's Adam.
    """

    weights: jax.Array
    initial_losses: jax.Array
    adam: Moments


def gradnorm(alpha: float = 1.5, learning_rate: float = 0.025) -> StatefulWeighting:
    """Learns weights that give the longest gradients to the tasks that train most slowly.

    Let rₜ be Lₜ/Lₜ(0) over its mean across tasks. Each step uses the current weights, then takes
    one Adam step on Σ |wₜ‖gₜ‖ − meanₛ(wₛ‖gₛ‖)·rₜᵅ| with the second term held constant, and
    rescales the weights to a mean of 1. A step at most halves a weight, which keeps it positive.
    The losses should be positive: one that is not counts as fully trained.

    Args:
        alpha: α, how strongly slow tasks are favoured. Zero equalises the weighted norms.
        learning_rate: Adam's, for the weights.

    Examples:
        >>> weighting = gradnorm()
        >>> update = jax.jit(weighting.update)
        >>> gramian, losses = jnp.diag(jnp.array([1.0, 9.0])), jnp.ones(2)
        >>> _, _, state = update(gramian, weighting.init(2), mask=None, losses=losses)
        >>> print(jnp.array_str(state.weights, precision=3))
        [1.025 0.975]

    References:
        Chen et al., "GradNorm: Gradient Normalization for Adaptive Loss Balancing in Deep
        Multitask Networks", 2018.
    """
    check_range("alpha", alpha, 0)
    check_range("learning_rate", learning_rate, 0, open_low=True)

    def init(num_tasks: int) -> GradNormState:
        return GradNormState(jnp.ones(num_tasks), jnp.zeros(num_tasks), init_moments(num_tasks))

    def update(gramian: jax.Array, state: GradNormState, *, mask: Any, losses: Any) -> Any:
        if losses is None:
            raise ValueError(
                "gradnorm got losses=None: give combine_tasks the Jacobian from linearize, "
                "which carries the losses."
            )
        gramian, mask = as_gramian(gramian, mask)

        def relative(x: jax.Array) -> jax.Array:
            return jnp.where(mask, divide(x, jnp.mean(x, where=mask)), 0)

        losses = jnp.maximum(losses, 0)
        initial = jnp.where(state.initial_losses > 0, state.initial_losses, losses)
        weights, norms = relative(state.weights), jnp.sqrt(jnp.diag(gramian))
        excess = relative(weights * norms) - relative(divide(losses, initial)) ** alpha
        step, moments = adam_direction(jnp.sign(excess) * norms, state.adam, mask, eps=0.0)
        lowest = jnp.maximum(weights / 2, jnp.finfo(weights.dtype).eps)
        moved = jnp.maximum(weights - learning_rate * step, lowest)
        moved = relative(moved) * jnp.mean(state.weights, where=mask)
        new_state = jax.tree.map(
            lambda new, old: jnp.where(mask, new, old).astype(old.dtype),
            GradNormState(moved, initial, moments),
            state,
        )
        return weights.astype(gramian.dtype), None, new_state

    return StatefulWeighting(init, update)
