"""Fixed weights."""

import jax
from jax.typing import ArrayLike

from fbls_jax.weightings._common import as_preference
from fbls_jax.weightings._gram import as_gramian


def fixed(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, preference: ArrayLike | None = None
) -> tuple[jax.Array, None]:
    """Weights that ignore the gradients: d = Σ pₜgₜ, the gradient of a weighted sum of losses.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero.
        preference: p, one non-negative number per task. By default, the mean.

    Returns:
        The weights, and `None`.

    Examples:
        >>> print(fixed(jax.numpy.eye(3), mask=[True, False, True])[0])
        [0.5 0.  0.5]

    References:
        Kurin et al., "In Defense of the Unitary Scalarization for Deep Multi-Task Learning", 2022.
    """
    return as_preference(preference, *as_gramian(gramian, mask)), None
