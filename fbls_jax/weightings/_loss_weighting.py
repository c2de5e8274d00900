"""The interface of the weightings that read only the losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class LossWeighting(NamedTuple):
    """A weighting that reads the losses and no gradient, and so needs no Gram matrix.

    `combine_tasks` returns the gradient of Σ wₜLₜ with the weights held constant, from one ordinary
    backward pass. Unlike those from a Gram matrix, these weights apply to the heads too.

    Attributes:
        init: `init(num_tasks) -> state`.
        update: `update(losses, state, *, mask) -> (weights, info, state)`. `mask` is false for
            each loss to ignore on this step, which arrives as 1 and whose weight is not used.
            If the transformation's `update` is given `losses_after=`, as for `famo`, so is this.
        min_losses: a lower bound of the losses, as one number or one for each, structured like
            them. `update` gets each loss less its bound, which is always positive: a task that is
            not above its bound is hidden from it, and on that step gets the weight of a penalty.
            With `None` it gets the losses as they are.

    Examples:
        >>> from fbls_jax import combine_tasks
        >>> inverse = LossWeighting(
        ...     lambda num_tasks: (), lambda losses, state, mask: (1 / losses, None, state), 0.0
        ... )
        >>> tx, stacked = combine_tasks(2, inverse), jax.numpy.eye(2)
        >>> print(tx.update(stacked, tx.init(stacked[0]), losses=[2.0, 4.0])[0])
        [0.5  0.25]
    """

    init: Callable[[int], Any]
    update: Callable[..., tuple[jax.Array, Any, Any]]
    min_losses: Any = None
