"""What a search on mini-batches carries from one step to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fbls_jax.search._backtracking import Outcome
from fbls_jax.search._latent_models import Line

FIRST_SEARCHES = 32
_JITTER_DECAY = 0.9
_SLACK = 3.0
# The ceiling regrows as this power of the step count: too slowly to undo a decaying schedule.
_RECOVERY = 0.5
# At first it regrows faster, to get over the large moves of a latent that has yet to take shape.
_EARLY_GROWTH, _EARLY_STEPS = 0.1, 64
_LARGEST_CUT = 0.25


class SearchMemory(NamedTuple):
    """The memory of a search that is not monotone.

    Attributes:
        steps_taken: the number of steps accepted.
        ceiling: the largest size that the latent radius allows, over `max_learning_rate`.
        start: the next first trial, as a fraction of the ceiling.
        last_losses: each task's last loss; zero until it has one.
        loss_jitter: the running mean change in each loss from one step to the next.
    """

    steps_taken: jax.Array
    ceiling: jax.Array
    start: jax.Array
    last_losses: jax.Array
    loss_jitter: jax.Array

    @classmethod
    def init(cls, num_tasks: int, dtype: jnp.dtype) -> "SearchMemory":
        """No slack and no limit: the first search is Armijo's own."""
        ones = (jnp.ones((), dtype) for _ in range(2))
        zeros = (jnp.zeros(num_tasks, dtype) for _ in range(2))
        return cls(jnp.zeros((), jnp.int32), *ones, *zeros)

    def slack(self) -> jax.Array:
        """How far each loss may miss Armijo's bound."""
        return _SLACK * self.loss_jitter

    def radius(self, initial: float) -> jax.Array:
        """The latent radius. It narrows, since at a given rate the moves shrink as weights grow."""
        return initial * jnp.maximum(jax.lax.rsqrt(1 + self.steps_taken / 200), 0.2)

    def due(self, search_every: int) -> jax.Array:
        """Whether to search on this step."""
        taken = self.steps_taken
        return (taken < FIRST_SEARCHES) | (taken % search_every == 0) | (self.start < 1)

    def observe(self, losses: jax.Array, mask: jax.Array) -> "SearchMemory":
        """Takes in a step's losses. A loss of exactly zero is taken for a batch without labels."""
        seen = mask & (losses != 0)
        change = jnp.abs(losses - self.last_losses)
        jitter = optax.incremental_update(change, self.loss_jitter, 1 - _JITTER_DECAY)
        return self._replace(
            last_losses=jnp.where(seen, losses, self.last_losses),
            loss_jitter=jnp.where(seen & (self.last_losses != 0), jitter, self.loss_jitter),
        )

    def accept(
        self, fraction: jax.Array, backtracked: jax.Array, room: jax.Array
    ) -> "SearchMemory":
        """Takes in a step of `fraction`·`max_learning_rate` that had `room` times as far to go."""
        taken = optax.safe_increment(self.steps_taken)
        growth = 1 + _RECOVERY / taken + _EARLY_GROWTH * jnp.exp(-taken / _EARLY_STEPS)
        cut = fraction * jnp.maximum(room, _LARGEST_CUT)
        # After deep backtracking the secant is too rough to set a lasting limit by.
        cut = jnp.maximum(cut, _LARGEST_CUT**3 * self.ceiling)
        ceiling = jnp.where(room < 1, cut, jnp.minimum(growth * self.ceiling, 1))
        start = jnp.minimum(jnp.where(backtracked, fraction, 2 * fraction) / ceiling, 1)
        dtype = self.start.dtype
        return self._replace(
            steps_taken=taken, ceiling=ceiling.astype(dtype), start=start.astype(dtype)
        )

    def refuse(self, factor: jax.Array) -> "SearchMemory":
        """Takes in a refused step, after which the first trial shrinks by `factor`."""
        start = jnp.maximum(factor * self.start, jnp.finfo(self.start.dtype).eps)
        return self._replace(start=start.astype(self.start.dtype))


def room_left(
    line: Line, losses: jax.Array, outcome: Outcome, mask: jax.Array, radius: ArrayLike
) -> jax.Array:
    """The radius over the latent's move. Infinite while every loss still falls in a straight line.

    Such a step is too short whatever the radius says, as happens when a latent starts at zero.
    """
    forecast = outcome.step_size * line.slopes
    rounding = 8 * jnp.finfo(losses.dtype).eps * jnp.abs(losses)
    curved = jnp.abs(outcome.losses - losses - forecast) > 0.05 * jnp.abs(forecast) + rounding
    return jnp.where(curved.any(where=mask), radius / (outcome.step_size * line.speed), jnp.inf)
