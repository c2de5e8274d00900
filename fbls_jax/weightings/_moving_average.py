"""Weights smoothed over steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base._checks import check_range
from fbls_jax.weightings._gram import StatefulWeighting, Weighting, as_gramian, as_stateful


class MovingAverageState(NamedTuple):
    """The state of `moving_average`.

    Attributes:
        average: each task's average weight.
        mass: the sum of the coefficients in each task's average.
        inner_state: the state of the weighting that is averaged.
    """

    average: jax.Array
    mass: jax.Array
    inner_state: Any


def moving_average(
    weighting: Weighting | StatefulWeighting, decay: float = 0.9
) -> StatefulWeighting:
    """Averages a weighting over steps, which makes it less dependent on one mini-batch's noise.

    After step k the weights are Σᵢ βᵏ⁻ⁱwᵢ / Σᵢ βᵏ⁻ⁱ. Each task counts only the steps on which it
    was not masked. `info` is that of the weighting, for the current step.

    Args:
        weighting: any weighting, with or without state.
        decay: β. Zero leaves the weighting as it is.

    Examples:
        >>> from fbls_jax.weightings import frank_wolfe
        >>> smooth = moving_average(frank_wolfe, decay=0.5)
        >>> state = smooth.init(2)
        >>> for gramian in jnp.diag(jnp.array([1.0, 4.0])), jnp.eye(2):
        ...     weights, _, state = jax.jit(smooth.update)(gramian, state, mask=None, losses=None)
        ...     print(jnp.array_str(weights, precision=3))
        [0.8 0.2]
        [0.6 0.4]

    References:
        Zhou et al., "On the Convergence of Stochastic Multi-Objective Gradient Manipulation and
        Beyond", 2022.
    """
    check_range("decay", decay, 0, 1, open_high=True)
    inner = as_stateful(weighting)

    def init(num_tasks: int) -> MovingAverageState:
        return MovingAverageState(jnp.zeros(num_tasks), jnp.zeros(num_tasks), inner.init(num_tasks))

    def update(gramian: jax.Array, state: MovingAverageState, *, mask: Any, losses: Any) -> Any:
        weights, info, inner_state = inner.update(
            gramian, state.inner_state, mask=mask, losses=losses
        )
        gramian, mask = as_gramian(gramian, mask)
        mass = jnp.where(mask, decay * state.mass + 1, state.mass)
        average = jnp.where(mask, (decay * state.mass * state.average + weights) / mass, 0)
        kept = jnp.where(mask, average, state.average).astype(state.average.dtype)
        return average.astype(gramian.dtype), info, MovingAverageState(kept, mass, inner_state)

    return StatefulWeighting(init, update)
