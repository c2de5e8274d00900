"""Putting the tasks' gradients on one scale."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax.weightings._gram import diagonal

Normalization = Literal["none", "l2", "running", "loss", "loss+"]


class GradientHistory(NamedTuple):
    """What `normalization="running"` remembers. A task's norms skip steps with no gradient.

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
    def init(cls, num_tasks: int, dtype: jnp.dtype) -> "GradientHistory":
        """An empty history."""
        vectors = (jnp.zeros(num_tasks, dtype) for _ in range(3))
        square = jnp.zeros((num_tasks, num_tasks), dtype)
        return cls._make([*vectors, jnp.ones(num_tasks, dtype), square, jnp.zeros((), jnp.int32)])

    def observe(self, gramian: jax.Array) -> tuple["GradientHistory", jax.Array]:
        """Takes in a step's Gram matrix. Also returns the factor that normalises each gradient."""
        norms, largest = jnp.sqrt(diagonal(gramian)), _constants.LARGEST_NORM
        # Only the second gradient can show that the first was a spike.
        first = (self.steps == 0) | (self.steps == 1) & (largest * norms < self.mean_norms)
        clipped = jnp.minimum(norms, largest * self.mean_norms)
        steps = jnp.where(first, 1, jnp.minimum(self.steps + 1, _constants.NORM_MEMORY))
        mean = self.mean_norms + (clipped - self.mean_norms) / steps
        peak = jnp.clip(jnp.minimum(mean, clipped), self.peak_norms, 2 * self.peak_norms)
        mean, peak = jnp.where(first, norms, mean), jnp.where(first, norms, peak)
        steps, mean, peak = optax.tree.where(norms > 0, (steps, mean, peak), self[:3])
        scales = reciprocal(jnp.maximum(mean, norms / largest))

        turn = optax.safe_increment(self.turn)
        memory = jnp.minimum(turn, _constants.PRESENCE_MEMORY).astype(norms.dtype)
        presence = self.presence + (((norms > 0) | (steps == 0)) - self.presence) / memory
        unit = rescale(gramian, scales)
        average = optax.incremental_update(unit, self.gramian, 1 / _constants.GRAM_MEMORY)
        return GradientHistory(steps, mean, peak, presence, average, turn), scales

    def correlations(self) -> jax.Array:
        """The running Gram matrix, with a unit diagonal. A task not yet seen is uncorrelated."""
        cosines = rescale(self.gramian, reciprocal(jnp.sqrt(diagonal(self.gramian))))
        return jnp.where(jnp.eye(len(cosines), dtype=bool), 1, cosines)

    def adjust(self, weights: jax.Array) -> jax.Array:
        """Shifts weight from tasks whose gradients have fallen from their peak, and to rare tasks.

        A task that is all but solved would push as hard as any, and could pin the model to a
        trivial solution of its own. A rare one would have no more say over a run than its share of
        the steps. Dividing by the root of that share gives every task the same mean square.
        """
        faded = weights * jnp.sqrt(jnp.minimum(self.mean_norms * reciprocal(self.peak_norms), 1))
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
