"""Putting the tasks' gradients on one scale."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

Normalization = Literal["none", "l2", "running", "loss", "loss+"]

_NORM_MEMORY, _GRAM_MEMORY = 10, 100  # In steps.
_FEWEST_GRAMIANS = 16  # That the running correlations span.
_LARGEST_NORM = 20.0  # In running means. Larger gradients are clipped.


class GradientHistory(NamedTuple):
    """What `normalization="running"` remembers. A task's norms skip steps with no gradient.

    Attributes:
        steps: each task's steps so far, up to the length of the memory.
        mean_norms: the running mean of each task's gradient norm.
        peak_norms: the highest level at which it has lasted. A lone spike at most doubles this.
        gramian: the running mean of the normalised gradients' Gram matrix.
        phase: the steps since the whole Gram matrix was last due.
    """

    steps: jax.Array
    mean_norms: jax.Array
    peak_norms: jax.Array
    gramian: jax.Array
    phase: jax.Array

    @classmethod
    def init(cls, num_tasks: int, dtype: jnp.dtype) -> "GradientHistory":
        """An empty history."""
        vectors = (jnp.zeros(num_tasks, dtype) for _ in range(3))
        return cls._make(
            [*vectors, jnp.zeros((num_tasks, num_tasks), dtype), jnp.zeros((), jnp.int32)]
        )

    @property
    def _period(self) -> int:
        # The Gram matrix costs T², so this keeps the mean cost of a step linear in the tasks.
        return max(len(self.steps) // 8, 1)

    def due(self) -> jax.Array | None:
        """Whether `observe` needs more than the diagonal on this step. `None` if it always does."""
        return None if self._period == 1 else self.phase == 0

    def observe(self, gramian: jax.Array) -> tuple["GradientHistory", jax.Array]:
        """Takes in a step's Gram matrix. Also returns the factor that normalises each gradient."""
        norms, first = jnp.sqrt(jnp.diag(gramian)), self.steps == 0
        clipped = jnp.where(first, norms, jnp.minimum(norms, _LARGEST_NORM * self.mean_norms))
        steps = jnp.minimum(self.steps + 1, _NORM_MEMORY)
        mean = self.mean_norms + (clipped - self.mean_norms) / steps
        peak = jnp.clip(jnp.minimum(mean, clipped), self.peak_norms, 2 * self.peak_norms)
        steps, mean, peak = optax.tree.where(
            norms > 0, (steps, mean, jnp.where(first, norms, peak)), self[:3]
        )
        scales = reciprocal(jnp.maximum(mean, norms / _LARGEST_NORM))
        rate = (self.phase == 0) * min(self._period / _GRAM_MEMORY, 1 / _FEWEST_GRAMIANS)
        average = optax.incremental_update(rescale(gramian, scales), self.gramian, rate)
        return GradientHistory(steps, mean, peak, average, (self.phase + 1) % self._period), scales

    def correlations(self) -> jax.Array:
        """The running Gram matrix, with a unit diagonal. A task not yet seen is uncorrelated."""
        norms = jnp.sqrt(jnp.diag(self.gramian))
        return rescale(self.gramian, reciprocal(norms)) + jnp.diag(norms == 0)

    def fade(self, weights: jax.Array) -> jax.Array:
        """Shifts weight away from tasks whose gradients have fallen from their peak.

        Otherwise a task that is all but solved would push as hard as any, and could pin the model
        to a trivial solution of its own.
        """
        faded = weights * jnp.sqrt(jnp.minimum(self.mean_norms * reciprocal(self.peak_norms), 1))
        return faded * abs(weights).sum() * reciprocal(abs(faded).sum())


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
