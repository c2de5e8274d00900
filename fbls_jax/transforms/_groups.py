"""Weight decay and rates for parts of the parameters, which leave frozen parts alone."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_range
from fbls_jax._base._matrices import called


def decay_moving_weights(weight_decay: float, mask: Any = None) -> optax.GradientTransformation:
    """`optax.add_decayed_weights` for the entries whose update is not zero, as a frozen one's is.

    Args:
        weight_decay: the share of each weight to add to its update.
        mask: as for `optax.adamw`: which parameters decay.

    Returns:
        A transformation with no state.
    """
    check_range("weight_decay", weight_decay, 0)
    if isinstance(weight_decay, numbers.Real) and not weight_decay:
        return optax.identity()
    decay = optax.add_decayed_weights(weight_decay, mask)

    def add(updates: Any, params: Any) -> Any:
        decayed, _ = decay.update(updates, decay.init(params), params)
        return jax.tree.map(lambda u, d: jnp.where(u == 0, u, d), updates, decayed)

    return optax.stateless(add)


def scale_by_multipliers(multipliers: Any | Callable[[Any], Any]) -> optax.GradientTransformation:
    """Multiplies each part's update by its own number.

    Args:
        multipliers: a tree prefix of the parameters, or a function that returns one. With `None`
            nothing changes.

    Returns:
        A transformation with no state.

    Examples:
        >>> tx = scale_by_multipliers({"encoder": 0.5, "heads": 0})
        >>> print(tx.update({"encoder": [2.0, 4.0], "heads": 1.0}, tx.init(None))[0])
        {'encoder': [1.0, 2.0], 'heads': 0.0}
    """
    if multipliers is None:
        return optax.identity()

    def scale_part(factor: Any, part: Any) -> Any:
        check_range("multipliers", factor, 0)
        return jax.tree.map(lambda u: u * factor, part)

    def scale(updates: Any, params: Any) -> Any:
        factors = called(multipliers, params)
        structure: Any = jax.tree.structure(factors)
        try:
            parts = structure.flatten_up_to(updates)
        except ValueError as error:
            raise ValueError(
                f"multipliers is not a tree prefix of params: {str(error)[:300]} Give a number for "
                "every part, 1 for those to leave as they are."
            ) from None
        return structure.unflatten(map(scale_part, jax.tree.leaves(factors), parts, strict=True))

    return optax.stateless(scale)
