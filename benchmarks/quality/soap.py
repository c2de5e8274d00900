"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner.

Reference: Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam, 2024, Algorithm 3.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class _Moments(NamedTuple):
    """One array's state. A vector has no factors, and so follows Adam."""

    mean: jax.Array
    square: jax.Array  # In the bases.
    factors: tuple[jax.Array, ...]
    bases: tuple[jax.Array, ...]


def _rotate(x: jax.Array, bases: tuple[jax.Array, ...], back: bool = False) -> jax.Array:
    for basis in bases:
        x = jnp.tensordot(x, basis, (0, int(back)))
    return x


def _init(x: jax.Array) -> _Moments:
    sides = x.shape if x.ndim > 1 else ()
    factors = tuple(jnp.zeros((side, side)) for side in sides)
    return _Moments(jnp.zeros_like(x), jnp.zeros_like(x), factors, tuple(map(jnp.eye, sides)))


def _diagonalize(moments: _Moments) -> _Moments:
    return moments._replace(bases=tuple(jnp.linalg.eigh(f)[1][:, ::-1] for f in moments.factors))


def _refresh(moments: _Moments) -> _Moments:
    """One turn of the power method, after sorting by the estimated eigenvalues."""
    square, bases = moments.square, []
    for axis, (factor, basis) in enumerate(zip(moments.factors, moments.bases, strict=True)):
        image = factor @ basis
        order = jnp.argsort(-(basis * image).sum(0))
        square = jnp.take(square, order, axis)
        bases.append(jnp.linalg.qr(image[:, order])[0])
    return moments._replace(square=square, bases=tuple(bases))


def scale_by_soap(
    b1: Any = 0.95, b2: Any = 0.99, eps: float = 1e-8, period: int = 10
) -> optax.GradientTransformation:
    """As in the authors' code, the first step only sets the bases, and moves nothing."""

    def observe(g: jax.Array, moments: _Moments, count: jax.Array) -> _Moments:
        mean = b1 * moments.mean + (1 - b1) * g * (count > 0)
        square = b2 * moments.square + (1 - b2) * _rotate(g, moments.bases) ** 2 * (count > 0)
        sides = (jnp.moveaxis(g, axis, 0).reshape(size, -1) for axis, size in enumerate(g.shape))
        pairs = zip(moments.factors, sides, strict=False)
        factors = tuple(b2 * factor + (1 - b2) * side @ side.T for factor, side in pairs)
        return _Moments(mean, square, factors, moments.bases)

    def direction(moments: _Moments, count: jax.Array) -> jax.Array:
        ratio = _rotate(moments.mean, moments.bases) / (jnp.sqrt(moments.square) + eps)
        correction = jnp.sqrt(1 - b2**count) / (1 - b1 ** jnp.maximum(count, 1))
        return correction * _rotate(ratio, moments.bases, back=True)

    def init(params: Any) -> Any:
        return jnp.int32(0), list(map(_init, jax.tree.leaves(params)))

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        (count, arrays), (leaves, tree) = state, jax.tree.flatten(grads)
        arrays = [observe(g, moments, count) for g, moments in zip(leaves, arrays, strict=True)]
        updates = jax.tree.unflatten(tree, [direction(moments, count) for moments in arrays])
        branch = jnp.where(count == 0, 0, jnp.where(count % period == 0, 1, 2))
        branches: Any = [
            lambda a: list(map(_diagonalize, a)),
            lambda a: list(map(_refresh, a)),
            list,
        ]
        return updates, (count + 1, jax.lax.switch(branch, branches, arrays))

    return optax.GradientTransformation(init, update)
