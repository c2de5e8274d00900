"""Gradients that are matrix products, such as the latent's under linear heads."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fbls_jax._base._trees import matmul, widen
from fbls_jax.jacobian._blocks import Deferred, Owned, mixed, scaled
from fbls_jax.jacobian._owners import NOBODY, varying
from fbls_jax.jacobian._rows import Rows
from fbls_jax.weightings import _gram

_PASSES = 48  # Writing and reading an entry of a stack takes as long as this many multiplications.


class Factors(NamedTuple):
    """The gradient Σₖ outer(left[k], right[k]), whose term k is the task `owner[k]`'s."""

    left: jax.Array
    right: jax.Array
    owner: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Deferred):
    """A whole array's gradient in factors. `block` is the left one."""

    right: jax.Array = dataclasses.field(kw_only=True)

    def gramian(self, weights: jax.Array) -> jax.Array:
        """The inner products of `tasks` that have weight one; zero for those with weight zero."""
        keep = self.block.scales(weights)
        left, right = scaled(keep, self.block.value), scaled(keep, self.right)
        terms = matmul(left, left.T) * matmul(right, right.T)
        if self.tasks == tuple(self.block.owner.ravel().tolist()):
            return terms
        shares = widen(self.block.shares()[..., 0])
        squares = mixed(shares, _gram.diagonal(terms))
        terms = matmul(matmul(shares, jnp.where(jnp.isfinite(terms), terms, 0)), shares.T)
        terms = jnp.where(jnp.isfinite(squares + squares[:, None]), terms, jnp.nan)
        return jnp.where(jnp.eye(len(terms), dtype=bool), jnp.abs(terms), terms)

    def weighted(self, weights: jax.Array) -> jax.Array:
        right = scaled(self.block.scales(weights) != 0, self.right)
        shape = jax.eval_shape(self.fn, self.block.value).shape
        return matmul(self.block.weighted(weights).T, right).reshape(shape)


def factors_of(
    eqn: core.JaxprEqn, operand: int, block: Owned, other: jax.Array
) -> Callable[[], Factors] | None:
    """Defers the factors of a `dot_general` whose owner changes only along the summed axes."""
    if eqn.primitive.name != "dot_general" or block.mixture:
        return None
    contracted, (batch, _) = eqn.params["dimension_numbers"]
    own = list(contracted[operand])
    sides = (other, block.value) if operand else (block.value, other)
    if batch or not set(varying(block.owner)) <= set(own):
        return None
    if any(jnp.iscomplexobj(x) or not jax.typeof(x).sharding.mesh.empty for x in sides):
        return None

    def factors() -> Factors:
        sizes, front = [block.value.shape[axis] for axis in own], range(len(own))
        left, right = (
            widen(jnp.moveaxis(x, axes, front)).reshape(math.prod(sizes), -1)
            for x, axes in zip(sides, contracted, strict=True)
        )
        owner = np.moveaxis(block.owner, own, front)
        owner = np.broadcast_to(owner.reshape(owner.shape[: len(own)]), sizes).ravel()
        used = np.flatnonzero(owner != NOBODY) if NOBODY in owner else np.s_[:]
        return Factors(left[used], right[used], owner[used])

    return factors


def factored(rows: Rows, like: jax.Array) -> Rows | None:
    """The same gradients as one `Product`, if they all have factors and that is cheaper."""
    thunks = [block.factors for block in rows.blocks if block.factors]
    if len(rows.tasks) < 2 or jnp.iscomplexobj(like) or len(thunks) < len(rows.blocks):
        return None
    lefts, rights, owners = zip(*(thunk() for thunk in thunks), strict=True)
    owner, height, width = np.concatenate(owners), lefts[0].shape[1], rights[0].shape[1]
    if any(left.shape[1] != height for left in lefts):
        return None
    passes = _PASSES + len(owner) * any(isinstance(block, Deferred) for block in rows.blocks)
    if len(owner) ** 2 * (height + width) > passes * len(rows.tasks) * like.size:
        return None
    right = jnp.concatenate(rights)
    block = Owned(jnp.concatenate(lefts), owner[:, None])

    def multiply(left: jax.Array) -> jax.Array:
        return matmul(left.T, right).reshape(like.shape).astype(like.dtype)

    return Rows((Product(block, multiply, right=right),))
