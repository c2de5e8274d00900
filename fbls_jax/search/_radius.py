"""The limit on how far a step moves a network's features, as a fraction of their spread."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._matrices import Layout
from fbls_jax._base._trees import add_scaled, rms, squared_norm, widen
from fbls_jax.jacobian._jacobian import Jacobian, Latent
from fbls_jax.jacobian._products import product_features
from fbls_jax.search._latent_models import Line
from fbls_jax.search._schedules import default_decay

_LAYERS = 4


class Radius(NamedTuple):
    """The settings, named as in `scale_by_latent_linesearch`."""

    latent_radius: float | None
    pretrained_radius: float | None
    schedule: optax.Schedule | None

    def room(
        self, move: jax.Array, step: jax.Array, trained: jax.Array, jacobian: Jacobian
    ) -> jax.Array:
        """The radius over a move at the schedule's peak."""
        plain: Any
        plain, own = (jnp.inf if r is None else r for r in self[:2])
        if self.latent_radius is not None and self.pretrained_radius is not None:
            # Scrambled features move by only √2, so a move past 1 may stand for any length.
            earned = plain * _fullness(jacobian) * (move < 1)
            plain = jnp.minimum(jnp.maximum(earned, own), plain)
        narrowest = _constants.NARROWEST_RADIUS ** (1 if self.schedule else 2)
        radius = jnp.where(trained, own, plain) * jnp.maximum(default_decay(step), narrowest)
        if self.schedule is None:
            return radius / move
        # Random weights move far at first, and only the steps that are taken must keep in.
        warming = (self.schedule(step + 1) > self.schedule(step)) & ~trained
        return radius / jnp.where(warming, self.schedule(step), 1) / move


def _fullness(jacobian: Jacobian) -> jax.Array | float:
    """The smallest of the encoder's matrices over a usual start, up to 1; or 0 with no encoder.

    A smaller matrix still takes the step of a usual one, which only the radius can cut to size.
    """
    if jacobian.latent is None:
        return 0.0
    ratios: list[Any] = [1.0]
    for x in itertools.compress(jax.tree.leaves(jacobian.params), jacobian.shared):
        if not (layout := Layout.guess(jnp.shape(x))).is_vector:
            ratios.append(rms(x) / layout.usual_size)
    return jnp.array(ratios).min()


def measure_move(
    jacobian: Jacobian,
    trained: jax.Array,
    line: Line,
    size: jax.Array,
    update: Any,
) -> jax.Array:
    """How far a step of this size moves the features, over their spread."""
    least = jnp.where(trained, 0, _constants.LEAST_SPREAD).astype(size.dtype)

    @jax.jit
    def features(params: Any) -> Latent:
        found = product_features(jacobian.evaluate_whole, params)
        return [x for x in found if 2 * x.size > max(map(jnp.size, found))][-_LAYERS:]

    if not (before := jacobian.latent or features(jacobian.params)):
        return size * jnp.sqrt(squared_norm(update) / squared_norm(jacobian.params))
    floors = [least**2 * float(x.size * jacobian.psum(1)) for x in before]
    still = jnp.maximum(_spreads(jacobian, before), jnp.array(floors))

    if jacobian.latent is not None:  # A large array that stands still must hide nothing.
        moving = _spreads(jacobian, line.velocity)
        spread = jnp.where(moving.any(), still.sum(where=moving != 0), 1)
        return size * jnp.sqrt(moving.sum() / spread)
    after = features(add_scaled(jacobian.params, size, update))
    moving = _spreads(jacobian, [widen(b) - widen(a) for a, b in zip(before, after, strict=True)])
    # A layer that was not finite before the step belongs to a masked task.
    ratios = jnp.where(moving == 0, 0, jnp.sqrt(moving / still))
    return ratios.max(where=jnp.isfinite(still), initial=0)


def _spreads(jacobian: Jacobian, arrays: Latent) -> jax.Array:
    """Each array's squared distance from its mean, since an offset carries no information."""

    def spread(x: jax.Array) -> jax.Array:
        total, count = jacobian.psum((widen(x).sum(), x.size))
        return jacobian.psum(squared_norm(widen(x) - total / count if count > 1 else x))

    return jnp.array(list(map(spread, arrays)))
