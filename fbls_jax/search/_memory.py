"""What a search on mini-batches carries from one step to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax.search._backtracking import Outcome, SearchStatus, is_refusal


class SearchMemory(NamedTuple):
    """The memory of a search that is not monotone. Sizes are fractions of `max_learning_rate`.

    Every search starts from the ceiling. After the first searches, only the latent radius and two
    refused steps in a row can lower it. So a noisy loss slows the steps up to the next search only.

    Attributes:
        limit: the largest size of any array's step. The first searches lower it if a step at the
            schedule's peak would raise every loss, as do two refusals. It recovers slowly.
        ceiling: the largest size within that which the radius allows. New heads are spared it.
        size: the size of the steps until the next search.
        pretrained: the share of the shared parameters that the last search treated as trained.
        looks_trained: a bit for each leaf, set if it was a trained matrix at `init`.
        last_losses: each task's last loss; zero until it has one.
        loss_jitter: the running mean change in each loss from one step to the next.
    """

    limit: jax.Array
    ceiling: jax.Array
    size: jax.Array
    pretrained: jax.Array
    looks_trained: list[jax.Array] | None
    last_losses: jax.Array
    loss_jitter: jax.Array

    @classmethod
    def init(cls, num_tasks: int, dtype: Any, looks_trained: Any = None) -> SearchMemory:
        """No slack and no limit: the first search is Armijo's own."""
        ones = (jnp.ones((), dtype) for _ in range(3))
        zeros = (jnp.zeros(num_tasks, dtype) for _ in range(2))
        return cls._make([*ones, jnp.zeros((), dtype), looks_trained, *zeros])

    def slack(self) -> jax.Array:
        """How far each loss may miss Armijo's bound."""
        return _constants.SLACK * self.loss_jitter

    def observe(self, losses: jax.Array, mask: jax.Array) -> SearchMemory:
        """Takes in a step's losses. A loss of exactly zero is taken for a batch without labels."""
        seen = mask & (losses != 0)
        change = jnp.abs(losses - self.last_losses)
        jitter = optax.incremental_update(change, self.loss_jitter, 1 / _constants.SHORT_MEMORY)
        return self._replace(
            last_losses=jnp.where(seen, losses, self.last_losses),
            loss_jitter=jnp.where(seen & (self.last_losses != 0), jitter, self.loss_jitter),
        )

    def revised(self, room: jax.Array, overshoots: jax.Array) -> SearchMemory:
        """Given the radius over the move of a step at the ceiling, and whether that step failed."""
        cut, rise = _constants.LARGEST_CUT, _constants.LARGEST_RISE
        limit = self.limit * jnp.where(overshoots, cut, rise**cut)
        limit = jnp.clip(limit, _constants.LOWEST_CEILING, 1)
        ceiling = self.ceiling * jnp.clip(jnp.nan_to_num(room, nan=0.0), cut, rise)
        ceiling = jnp.clip(ceiling, _constants.LOWEST_CEILING, limit).astype(limit.dtype)
        return self._replace(limit=limit, ceiling=ceiling)

    def after(self, outcome: Outcome, last_status: jax.Array, peak: jax.Array) -> SearchMemory:
        """Sets the size below every one that a search refused, and to zero if it ran no trial."""
        size = jnp.minimum(jnp.where(peak > 0, outcome.step_size / peak, jnp.inf), self.ceiling)
        failed = (outcome.status == SearchStatus.NOT_DESCENT) & (peak > 0)
        # Two refusals in a row are no noise. Wait for a search, and start it where this ended.
        again = is_refusal(last_status) & is_refusal(outcome.status)
        ceiling = jnp.where(again, jnp.maximum(size, _constants.LOWEST_CEILING), self.ceiling)
        limit = jnp.where(again, self.limit * ceiling / self.ceiling, self.limit)
        return self._replace(limit=limit, ceiling=ceiling, size=jnp.where(again | failed, 0, size))
