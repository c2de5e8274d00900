"""Dynamic weight average."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_count, check_range
from fbls_jax.weightings._loss_weighting import LossWeighting


class DWAState(NamedTuple):
    """The state of `dwa`.

    Attributes:
        position: the steps so far in this period.
        means: each task's mean loss over them.
        counts: how many of them each task took part in.
        last_means: each task's mean over the last period in which it took part, or zero.
        ratios: r.
    """

    position: jax.Array
    means: jax.Array
    counts: jax.Array
    last_means: jax.Array
    ratios: jax.Array


def dwa(temperature: float = 2.0, *, period: int = 100, min_losses: Any = 0.0) -> LossWeighting:
    """Dynamic weight average: gives more weight to the losses that have lately fallen the least.

    With rₜ the mean of Lₜ over the last period, divided by its mean over the one before, the
    weights of T tasks are

        T·softmax(r / temperature).

    They are 1 for the first two periods. They stay near 1, so they do not make up for losses in
    different units. A task that misses a whole period keeps its ratio.

    Args:
        temperature: a higher one makes the weights more even.
        period: the steps in a period. The paper's is an epoch.
        min_losses: as for `LossWeighting`. Set it for a loss that can be negative.

    Examples:
        >>> init, update, _ = dwa(period=1)
        >>> state, both = init(2), jnp.ones(2, bool)
        >>> for losses in jnp.array([[4.0, 4.0], [1.0, 3.0], [1.0, 1.0]]):
        ...     weights, _, state = jax.jit(update)(losses, state, mask=both)
        >>> print(jnp.array_str(weights, precision=3))
        [0.876 1.124]

    References:
        Liu, Johns and Davison, "End-to-End Multi-Task Learning with Attention", 2019.
    """
    check_range("temperature", temperature, 0, open_low=True)
    check_count("period", period)

    def init(num_tasks: int) -> DWAState:
        means, counts, last_means = (jnp.zeros(num_tasks) for _ in range(3))
        return DWAState(jnp.zeros((), jnp.int32), means, counts, last_means, jnp.ones(num_tasks))

    def update(losses: jax.Array, state: DWAState, *, mask: jax.Array) -> Any:
        weights = mask.sum() * jax.nn.softmax(state.ratios / temperature, where=mask)
        counts = state.counts + mask
        means = jnp.where(mask, state.means + (losses - state.means) / counts, state.means)
        going_on = state._replace(position=state.position + 1, means=means, counts=counts)
        ended = init(len(losses))._replace(
            last_means=jnp.where(counts > 0, means, state.last_means),
            ratios=jnp.where(
                (counts > 0) & (state.last_means > 0), means / state.last_means, state.ratios
            ),
        )
        return weights, None, optax.tree.where(going_on.position < period, going_on, ended)

    return LossWeighting(init, update, min_losses)
