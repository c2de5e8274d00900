"""What a search on mini-batches carries from one step to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fbls_jax._base import _constants


def is_due(count: ArrayLike, search_every: ArrayLike) -> ArrayLike:
    """Whether the step after `count` others searches. For Python integers, and for arrays."""
    return (count < _constants.FIRST_SEARCHES) | (count % search_every == 0)  # type: ignore[operator]


class SearchMemory(NamedTuple):
    """The memory of a search that is not monotone. Sizes are fractions of `max_learning_rate`.

    Every search starts from the ceiling, which only the latent radius and two refused steps in a
    row can lower. So a noisy loss can slow the steps up to the next search, and no further.

    Attributes:
        radius: how far a step at the schedule's peak may move the latent, over its spread.
        ceiling: the largest size that the radius allows.
        size: the size of the steps until the next search; zero after two refusals.
        new_heads: whether the encoder is trained and the heads are not, so the ceiling spares them.
        last_losses: each task's last loss; zero until it has one.
        loss_jitter: the running mean change in each loss from one step to the next.
    """

    radius: jax.Array
    ceiling: jax.Array
    size: jax.Array
    new_heads: jax.Array
    last_losses: jax.Array
    loss_jitter: jax.Array

    @classmethod
    def init(cls, num_tasks: int, radius: ArrayLike, trained: Any, dtype: Any) -> "SearchMemory":
        """No slack and no limit: the first search is Armijo's own."""
        ones = (jnp.ones((), dtype) for _ in range(2))
        zeros = (jnp.zeros(num_tasks, dtype) for _ in range(2))
        return cls._make([jnp.array(radius, dtype), *ones, jnp.array(trained, bool), *zeros])

    def slack(self) -> jax.Array:
        """How far each loss may miss Armijo's bound."""
        return _constants.SLACK * self.loss_jitter

    def observe(self, losses: jax.Array, mask: jax.Array) -> "SearchMemory":
        """Takes in a step's losses. A loss of exactly zero is taken for a batch without labels."""
        seen = mask & (losses != 0)
        change = jnp.abs(losses - self.last_losses)
        jitter = optax.incremental_update(change, self.loss_jitter, 1 / _constants.NORM_MEMORY)
        return self._replace(
            last_losses=jnp.where(seen, losses, self.last_losses),
            loss_jitter=jnp.where(seen & (self.last_losses != 0), jitter, self.loss_jitter),
        )

    def next_ceiling(self, move: jax.Array) -> jax.Array:
        """The ceiling, given how far a step at the present one moves the latent."""
        room = jnp.nan_to_num(self.radius / move, nan=0.0)
        ceiling = self.ceiling * jnp.clip(room, _constants.LARGEST_CUT, _constants.LARGEST_RISE)
        return jnp.clip(ceiling, _constants.LOWEST_CEILING, 1).astype(self.ceiling.dtype)
