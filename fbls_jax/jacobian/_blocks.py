"""The forms in which a part of one array's gradient is kept for many tasks at once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fbls_jax._base._trees import matmul, total, widen
from fbls_jax.jacobian._owners import NOBODY, compact
from fbls_jax.weightings import _gram

Tasks = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """Says that task `tasks[i]` takes `matrix[i, j]` times each entry whose owner is j.

    This holds what only the data decide, such as the task of each row.
    """

    tasks: Tasks
    matrix: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Owned:
    """An array in which each entry belongs to one owner.

    Attributes:
        value: the entries.
        owner: broadcasts to `value`, and holds tasks, or else the columns of `mixture`.
        factors: if `value` is a matrix product, a function that returns it in factors.
        unselected: whether no zero can have come from leaving entries out, as indexing and `where`
            do. Only then is 0·NaN sure to be the task's own NaN.
    """

    value: jax.Array
    owner: np.ndarray
    mixture: Mixture | None = None
    factors: Callable[[], Any] | None = None
    unselected: bool = False

    @functools.cached_property
    def tasks(self) -> Tasks:
        """The tasks that may have a gradient here."""
        owners = tuple(np.unique(self.owner[self.owner != NOBODY]).tolist())
        return self.mixture.tasks if self.mixture and owners else owners

    @property
    def key(self) -> Hashable:
        """Equal for blocks whose values can be added."""
        return self.mixture, self.owner.shape, self.owner.astype(int).tobytes()

    @property
    def is_whole(self) -> bool:
        """Whether all of it is one task's."""
        return not self.mixture and len(self.tasks) == 1

    def filled(self) -> Owned:
        """The same gradients, with zeros given to a neighbour where that simplifies the owner."""
        return dataclasses.replace(self, owner=compact(self.owner, fill=True))

    def shares(self) -> jax.Array:
        """How much each of `tasks`, on a leading axis, takes of the entries."""
        if not self.mixture:
            return jnp.equal(_leading(np.array(self.tasks), self.owner.ndim), self.owner[None])
        return _take(self.mixture.matrix, self.owner)

    def stack(self) -> jax.Array:
        """The gradients of `tasks` on a leading axis."""
        if self.is_whole:
            return self.value[None]
        return scaled(self.shares(), self.value[None]).astype(self.value.dtype)

    def scales(self, weights: jax.Array) -> jax.Array:
        """The weight of each entry, given the weight of each task."""
        if not self.mixture:
            return _take(weights, self.owner)
        own = _take(weights, np.array(self.tasks))
        return _take(matmul(own, jnp.where(own[:, None] == 0, 0, self.mixture.matrix)), self.owner)

    def weighted(self, weights: jax.Array) -> jax.Array:
        """Σₜ weights[t]·gradient[t]. A weight of zero removes even a NaN."""
        return scaled(self.scales(weights), widen(self.value))

    def dots(self, tangent: jax.Array) -> Owned:
        """The inner product with `tangent`, as a vector whose entries keep their owners."""
        return Owned(_dots(self.value, tangent, self.owner.shape), self.owner.ravel(), self.mixture)


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """Whole gradients, one for each of `tasks` along an extra leading axis."""

    value: jax.Array
    tasks: Tasks
    factors: Callable[[], Any] | None = None

    @property
    def key(self) -> Hashable:
        return self.tasks

    def stack(self) -> jax.Array:
        return self.value

    def weighted(self, weights: jax.Array) -> jax.Array:
        return _weighted_sum(_take(weights, np.array(self.tasks)), self.value)

    def masked(self, present: jax.Array) -> Stack:
        """With zeros for the absent tasks, whose NaN a weight of zero would not remove."""
        own = _take(present, np.array(self.tasks))
        return Stack(_gram.without_masked(self.value, own), self.tasks)

    def simplified(self) -> Owned | Stack:
        """Makes owners of a vector's entries, such as the rows' losses under masked means.

        What follows from each entry then runs once, rather than once for each task.
        """
        like, count = self.value.shape[1:], math.prod(self.value.shape[1:])
        if len(self.tasks) == 1:
            return Owned(self.value[0], np.full([1] * len(like), self.tasks[0]))
        is_vector = count == max(like, default=1) > 0
        if not is_vector or jnp.iscomplexobj(self.value) or is_split(self.value):
            return self
        mixture = Mixture(self.tasks, self.value.reshape(-1, count))
        return Owned(jnp.ones_like(self.value[0]), np.arange(count).reshape(like), mixture)

    def dots(self, tangent: jax.Array) -> Owned:
        return Owned(_stacked_dots(self.value, tangent), np.array(self.tasks))


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """A linear function of a block, such as a sum over its rows, that would mix the owners.

    Weights go in before the function and tangents come back through it, so only `stack` runs it
    once for each task.
    """

    block: Owned
    fn: Callable[[jax.Array], jax.Array]
    factors: Callable[[], Any] | None = None

    @property
    def tasks(self) -> Tasks:
        return self.block.tasks

    def stack(self) -> jax.Array:
        return jax.vmap(self.fn)(self.block.stack())

    def weighted(self, weights: jax.Array) -> jax.Array:
        return widen(self.fn(self.block.weighted(weights).astype(self.block.value.dtype)))

    def dots(self, tangent: jax.Array) -> Owned:
        result, transpose = jax.vjp(self.fn, self.block.value)
        # The sum gives the tangent the result's sharding.
        return self.block.dots(transpose(jnp.zeros_like(result) + tangent.astype(result.dtype))[0])


Block = Owned | Stack | Deferred


@jax.jit
def scaled(scale: jax.Array, x: jax.Array) -> jax.Array:
    """scale·x, which is zero wherever the scale is."""
    return jnp.where(scale == 0, 0, scale * x)


@jax.jit
def mixed(shares: jax.Array, x: jax.Array) -> jax.Array:
    """`shares @ x` along the first axis of `x`. A NaN spoils only the rows with a share of it."""
    finite = jnp.isfinite(x)
    spoilt = ((shares != 0) & ~finite.all(range(1, x.ndim))).any(1)
    product = _gram.weighted_sum(widen(shares), jnp.where(finite, x, 0))
    return jnp.where(_leading(spoilt, x.ndim - 1), jnp.nan, product)


def is_split(x: jax.Array) -> bool:
    """Whether the type of `x` splits it over devices, so that indexing it needs a sharding."""
    return any(jax.typeof(x).sharding.spec)


def _leading(vector: Any, rank: int) -> Any:
    return vector.reshape(-1, *[1] * rank)


def _take(x: jax.Array, index: np.ndarray) -> jax.Array:
    """`x[..., index]`, with no gather where a slice will do."""
    flat = np.maximum(index.ravel(), 0)
    if np.array_equal(index, np.arange(x.shape[-1])):
        return x
    if (np.diff(flat) == 1).all():
        taken = jax.lax.slice_in_dim(x, int(flat[0]), int(flat[-1]) + 1, axis=-1)
    else:
        taken = x[..., flat]
    return taken.reshape(*x.shape[:-1], *index.shape) if index.ndim else taken[..., 0]


@functools.partial(jax.jit, static_argnames="kept")
def _dots(gradient: jax.Array, tangent: jax.Array, kept: tuple[int, ...]) -> jax.Array:
    product = (widen(gradient) * widen(tangent)).real
    sums = product.sum([axis for axis, size in enumerate(kept) if size == 1])
    if is_split(sums):
        sums = jax.sharding.reshard(sums, jax.typeof(sums).sharding.update(spec=jax.P()))
    return sums.ravel()


@jax.jit
def _weighted_sum(weights: jax.Array, stacked: jax.Array) -> jax.Array:
    if len(stacked) > 8:
        return _gram.weighted_sum(weights, stacked)
    # This fuses with its neighbours, and compiles several times as fast.
    return total(weights[i] * widen(stacked[i]) for i in range(len(stacked)))


@jax.jit
def _stacked_dots(gradients: jax.Array, tangent: jax.Array) -> jax.Array:
    if jax.typeof(gradients).sharding.mesh.empty:  # Three times as fast on a CPU.
        return matmul(widen(gradients).reshape(len(gradients), -1), widen(tangent).ravel()).real
    return _dots(gradients, tangent[None], (len(gradients), *[1] * tangent.ndim))
