"""Random keys for weightings that take one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fbls_jax.weightings._gram import StatefulWeighting, Weighting, as_stateful


def with_key(weighting: Weighting, seed: int = 0) -> StatefulWeighting:
    """Calls a weighting with a new `key=` on every step. The state is the step count.

    Args:
        weighting: a function that takes `key=`, such as `pcgrad`.
        seed: the seed of the keys.

    Examples:
        >>> from fbls_jax.weightings import pcgrad
        >>> init, update = with_key(pcgrad)
        >>> weights, _, count = jax.jit(update)(jnp.eye(2), init(2), mask=None, losses=None)
        >>> print(weights, count)
        [1. 1.] 1
    """

    def update(gramian: jax.Array, count: jax.Array, *, mask: Any, losses: Any) -> Any:
        keyed = functools.partial(weighting, key=jax.random.fold_in(jax.random.key(seed), count))
        return as_stateful(keyed).update(gramian, count + 1, mask=mask, losses=losses)

    return StatefulWeighting(lambda num_tasks: jnp.zeros((), jnp.uint32), update)
