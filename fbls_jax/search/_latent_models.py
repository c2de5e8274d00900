"""Models of where the latent goes when the parameters move along an update."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._trees import add_scaled, widen
from fbls_jax.jacobian._jacobian import Jacobian, LatentUpdate

LatentModel = Literal["identity", "tangent", "secant", "exact"]


class Line(NamedTuple):
    """The losses along an update, as functions of the step size.

    Attributes:
        losses_at: the losses by the model.
        real_losses_at: the losses by the real encoder.
        slopes: the derivatives of `losses_at` at zero.
        velocity: the latent's change for each unit of step size.
        rounding: the relative change in a loss that rounding alone can make.
    """

    losses_at: Callable[[jax.Array], jax.Array]
    real_losses_at: Callable[[jax.Array], jax.Array]
    slopes: jax.Array
    velocity: list[jax.Array]
    rounding: float


def model_line(
    jacobian: Jacobian,
    updates: Any,
    update: optax.Updates,
    model: LatentModel,
    anchor: jax.Array,
    mask: jax.Array,
) -> Line:
    """Models the line along `updates`, which is `update` on the parameters.

    The secant is exact at the step size `anchor`. Only the tasks in `mask` need their slopes.
    """
    latent, params = jacobian.latent or [], jacobian.params
    if isinstance(updates, LatentUpdate):
        velocity, updates = updates
    elif not latent:
        velocity = []
    elif model == "secant":
        moved, _ = jacobian.encode(add_scaled(params, anchor, updates))
        velocity = [(widen(b) - widen(a)) / anchor for a, b in zip(latent, moved, strict=True)]
    else:
        velocity = jacobian.push_forward(updates)

    def losses_at(step_size: jax.Array) -> jax.Array:
        heads, z = add_scaled((params, latent), step_size, (updates, velocity))
        return jacobian.evaluate(heads, z, jacobian.constants)

    def real_losses_at(step_size: jax.Array) -> jax.Array:
        trial = add_scaled(params, step_size, update)
        return jacobian.evaluate(trial, *jacobian.encode(trial))

    # The monotone models follow a weighting that has every task's gradient at hand.
    if latent or model in ("identity", "exact"):
        slopes = jacobian.slopes(velocity, updates)
    else:
        slopes = jacobian.forward_slopes(updates, mask)
    arrays = jax.tree.leaves((jacobian.losses, latent, params))
    rounding = max(float(jnp.finfo(x.dtype).eps) for x in arrays)
    model_at = real_losses_at if model == "exact" else losses_at
    return Line(model_at, real_losses_at, slopes, velocity, rounding)
