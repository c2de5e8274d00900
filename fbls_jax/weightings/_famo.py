"""Fast adaptive multitask optimisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base._checks import check_range
from fbls_jax.weightings._adam import Moments, adam_direction, init_moments
from fbls_jax.weightings._loss_weighting import LossWeighting


class FAMOState(NamedTuple):
    """The state of `famo`, with one entry per task.

    Attributes:
        logits: ξ, as the last step used them.
        last_losses: the last step's losses, or zero for a task that it left out.
        adam: the count and the two moments of each logit's Adam.
    """

    logits: jax.Array
    last_losses: jax.Array
    adam: Moments


def famo(
    learning_rate: float = 0.025, *, weight_decay: float = 1e-3, min_losses: Any = 0.0
) -> LossWeighting:
    """FAMO: shifts weight between the tasks so that every loss falls by the same share a step.

    With z = softmax(ξ), the weights are zₜ/Lₜ, scaled to a sum of 1. After a step that changes the
    losses from L to L′, the logits ξ take one Adam step against

        (∂z/∂ξ)ᵀ(log L − log L′) + γξ.

    By default L′ is the next step's losses, which are free. With full batches that is the paper's
    method. With mini-batches their noise holds the logits back, so the weights stay close to 1/Lₜ.
    The paper measures L′ on the same batch, with a second forward pass. To do so, evaluate the
    losses again after each step, and pass them to the next as `tx.update(..., losses_after=...)`.
    The first step ignores them.

    Args:
        learning_rate: Adam's, for ξ.
        weight_decay: γ.
        min_losses: as for `LossWeighting`. Set it for a loss that can be negative.

    Examples:
        >>> init, update, _ = famo()
        >>> state, both = init(2), jnp.ones(2, bool)
        >>> for losses in jnp.array([[3.0, 1.0], [1.0, 1.0]]):
        ...     weights, _, state = jax.jit(update)(losses, state, mask=both)
        ...     print(jnp.array_str(weights, precision=3))
        [0.25 0.75]
        [0.488 0.512]

    References:
        Liu et al., "FAMO: Fast Adaptive Multitask Optimization", 2023.
    """
    check_range("learning_rate", learning_rate, 0, open_low=True)
    check_range("weight_decay", weight_decay, 0)

    def init(num_tasks: int) -> FAMOState:
        return FAMOState(jnp.zeros(num_tasks), jnp.zeros(num_tasks), init_moments(num_tasks))

    def update(
        losses: jax.Array, state: FAMOState, *, mask: jax.Array, losses_after: Any = None
    ) -> Any:
        kept = jnp.where(mask, losses, 0)
        gains = jnp.log(state.last_losses) - jnp.log(kept if losses_after is None else losses_after)
        twice = jnp.isfinite(gains)  # Whether a task was measured on both sides of the step.
        gains = jnp.where(twice, gains, 0)
        shares = jax.nn.softmax(state.logits, where=twice)
        gradient = shares * (gains - (shares * gains).sum()) + weight_decay * state.logits
        direction, adam = adam_direction(gradient, state.adam, twice)
        logits = state.logits - learning_rate * direction
        weights = jax.nn.softmax(logits - jnp.log(losses), where=mask)
        return weights, None, FAMOState(logits, kept, adam)

    return LossWeighting(init, update, min_losses)
