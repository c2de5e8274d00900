"""The steepest common descent direction."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fbls_jax._base._trees import squared_norm
from fbls_jax.weightings._frank_wolfe import frank_wolfe
from fbls_jax.weightings._gram import gramian, weighted_sum, without_masked


class MinMaxInfo(NamedTuple):
    """The solution of a min-max problem for a direction.

    Attributes:
        criticality: the optimal value θ. It is zero at a Pareto-stationary point, else negative.
        weights: the tasks' multipliers, which lie on the simplex.
        converged: whether the problem was solved up to rounding.
    """

    criticality: jax.Array
    weights: jax.Array
    converged: jax.Array


def steepest_descent_direction(
    gradients: chex.ArrayTree, *, mask: ArrayLike | None = None
) -> tuple[chex.ArrayTree, MinMaxInfo]:
    """The d that minimises maxₜ gₜ·d + ½‖d‖².

    By duality it is minus the min-norm combination of the gradients, and θ = −½‖d‖².
    `fbls_jax.mgda_backtracking` is the optimiser that follows it.

    Args:
        gradients: a pytree whose leaves have a leading task axis, as from `jax.jacrev`.
        mask: tasks for which this is false are ignored.

    Returns:
        The direction, which is to be added to the parameters, and a `MinMaxInfo`.

    Examples:
        >>> direction, info = steepest_descent_direction(jnp.array([[1.0, 1.0], [1.0, -3.0]]))
        >>> print(direction[0], info.criticality)
        -1.0 -0.5

    References:
        Fliege and Svaiter, "Steepest descent methods for multicriteria optimization", 2000.
    """
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(gradients)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"gradients has leaves of shapes {shapes}: stack every leaf on a leading task axis, "
            "as jax.jacrev does for a vector of losses."
        )
    weights, info = frank_wolfe(gramian(gradients), mask=mask)
    direction = weighted_sum(-weights, without_masked(gradients, mask))
    return (
        optax.tree.cast_like(direction, gradients),
        MinMaxInfo(-squared_norm(direction) / 2, weights, info.converged),
    )
