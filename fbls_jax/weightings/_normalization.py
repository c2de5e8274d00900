"""Putting the tasks' gradients on one scale."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fbls_jax._base import _constants
from fbls_jax.weightings._gram import diagonal

Normalization = Literal["none", "l2", "running", "loss", "loss+"]


class GradientHistory(NamedTuple):
    """What a running normalisation remembers. A task's norms skip steps with no gradient.

    Attributes:
        steps: each task's steps so far, up to the length of the memory.
        mean_norms: the running mean of each task's gradient norm.
        peak_norms: the highest level at which it has lasted. A lone spike at most doubles this.
        presence: the share of steps on which each task had a gradient, since its first.
        gramian: the running mean of the normalised gradients' Gram matrix.
        turn: the steps so far.
    """

    steps: jax.Array
    mean_norms: jax.Array
    peak_norms: jax.Array
    presence: jax.Array
    gramian: jax.Array
    turn: jax.Array

    @classmethod
    def init(cls, num_tasks: int, dtype: jnp.dtype) -> GradientHistory:
        """An empty history."""
        vectors = (jnp.zeros(num_tasks, dtype) for _ in range(3))
        square = jnp.zeros((num_tasks, num_tasks), dtype)
        return cls._make([*vectors, jnp.ones(num_tasks, dtype), square, jnp.zeros((), jnp.int32)])

    def observe_norms(self, norms: jax.Array, memory: ArrayLike) -> GradientHistory:
        """Takes in the norms that are not zero. Each mean spans up to `memory` of them."""
        largest = _constants.LARGEST_NORM
        # Only the second gradient can show that the first was a spike.
        first = (self.steps == 0) | (self.steps == 1) & (largest * norms < self.mean_norms)
        clipped = jnp.minimum(norms, largest * self.mean_norms)
        steps = jnp.where(first, 1, jnp.minimum(self.steps + 1, memory)).astype(norms.dtype)
        mean = self.mean_norms + (clipped - self.mean_norms) / steps
        peak = jnp.clip(jnp.minimum(mean, clipped), self.peak_norms, 2 * self.peak_norms)
        mean, peak = jnp.where(first, norms, mean), jnp.where(first, norms, peak)
        steps, mean, peak = optax.tree.where(norms > 0, (steps, mean, peak), self[:3])
        return self._replace(steps=steps, mean_norms=mean, peak_norms=peak)

    def observe(
        self, gramian: jax.Array, memory: ArrayLike, spacing: ArrayLike = 1
    ) -> tuple[GradientHistory, jax.Array]:
        """Takes in a Gram matrix that stands for `spacing` steps.

        Also returns the factor that normalises each gradient.
        """
        norms = jnp.sqrt(diagonal(gramian))
        new = self.observe_norms(norms, memory)
        scales = reciprocal(jnp.maximum(new.mean_norms, norms / _constants.LARGEST_NORM))
        rate = jnp.minimum(spacing / _constants.LONG_MEMORY, 1 / _constants.FEWEST_NORMS)
        average = self.gramian + rate.astype(norms.dtype) * (
            rescale(gramian, scales) - self.gramian
        )
        return new._replace(gramian=average), scales

    def attend(self, present: jax.Array) -> GradientHistory:
        """Counts a step, on which the tasks that are `present` had a gradient."""
        turn = optax.safe_increment(self.turn)
        memory = jnp.minimum(turn, _constants.PRESENCE_MEMORY).astype(self.presence.dtype)
        presence = self.presence + ((present | (self.steps == 0)) - self.presence) / memory
        return self._replace(presence=presence, turn=turn)

    def left(self) -> jax.Array:
        """Each task's mean norm over its peak."""
        return jnp.where(self.peak_norms > 0, jnp.minimum(self.mean_norms / self.peak_norms, 1), 1)

    def rarity(self) -> jax.Array:
        """The factor that gives a rare task as much pull over a run as any other, up to a limit.

        Past that it gives the same mean square, or one batch would swamp Adam's second moment.
        """
        presence = jnp.maximum(self.presence, 1 / _constants.PRESENCE_MEMORY)
        return jnp.maximum(jnp.minimum(1 / presence, _constants.RARITY), jax.lax.rsqrt(presence))

    def correlations(self) -> jax.Array:
        """The running Gram matrix, with a unit diagonal. A task not yet seen is uncorrelated."""
        cosines = rescale(self.gramian, reciprocal(jnp.sqrt(diagonal(self.gramian))))
        return jnp.where(jnp.eye(len(cosines), dtype=bool), 1, cosines)

    def adjust(self, weights: jax.Array) -> jax.Array:
        """Shifts weight from tasks whose gradients have fallen from their peak, and to rare tasks.

        A task that is all but solved would push as hard as any, and could pin the model to a
        trivial solution of its own. A rare one gets the same mean square over a run as any other.
        """
        faded = weights * jnp.sqrt(self.left())
        faded *= abs(weights).sum() * reciprocal(abs(faded).sum())
        return faded * jax.lax.rsqrt(jnp.maximum(self.presence, 1 / _constants.PRESENCE_MEMORY))


def instant_scales(
    normalization: Normalization, norms: jax.Array, losses: jax.Array | None
) -> jax.Array:
    """The factor that normalises each gradient, for the normalisations with no memory."""
    if normalization == "none":
        return jnp.ones_like(norms)
    if normalization == "l2":
        return reciprocal(norms)
    if losses is None:
        raise ValueError(
            f"normalization={normalization!r} needs the losses: with stacked gradients, call "
            "update(grads, state, params, losses=losses)."
        )
    return reciprocal(jnp.abs(losses) * (norms if normalization == "loss+" else 1))


def rescale(gramian: jax.Array, scales: jax.Array) -> jax.Array:
    """The Gram matrix once each gradient is multiplied by its scale."""
    return gramian * scales * scales[:, None]


def reciprocal(x: jax.Array) -> jax.Array:
    """1/x, or zero at zero."""
    return jnp.where(x > 0, 1 / x, 0)
