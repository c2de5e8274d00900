"""Coordinates in which a matrix's gradient is uncorrelated along each side, as in SOAP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import matrix_shape
from fbls_jax._base._trees import matmul


class Side(NamedTuple):
    """For a stack of matrices: the gradients' covariance along one side, and its eigenvectors."""

    covariance: jax.Array
    basis: jax.Array


Sides = dict[str, Side]  # Under "rows" and "columns", for the sides that are short enough.


def init_sides(x: jax.Array) -> Sides:
    """The identity basis, or nothing for a vector."""
    count, *sizes = matrix_shape(x.shape)
    return {
        name: Side(
            jnp.zeros((count, n, n), x.dtype), jnp.tile(jnp.eye(n, dtype=x.dtype), (count, 1, 1))
        )
        for name, n in zip(("rows", "columns"), sizes, strict=True)
        if min(sizes) > 1 and n <= _constants.LARGEST_ROTATED_SIDE and not jnp.iscomplexobj(x)
    }


def _apply(maps: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Aᵀ·x·B, for the maps A of the rows and B of the columns."""
    y = x.reshape(matrix_shape(x.shape))
    y = matmul(maps["rows"].mT, y) if "rows" in maps else y
    return (matmul(y, maps["columns"]) if "columns" in maps else y).reshape(x.shape)


@jax.jit
def rotate(sides: Sides, gradient: jax.Array, rate: jax.Array) -> tuple[Sides, jax.Array]:
    """Averages a gradient into the covariances at `rate`, and gives it in their eigenbases."""
    g, new = gradient.reshape(matrix_shape(gradient.shape)), {}
    for name, (covariance, basis) in sides.items():
        product = matmul(g, g.mT) if name == "rows" else matmul(g.mT, g)
        new[name] = Side(covariance + rate.astype(g.dtype) * (product - covariance), basis)
    return new, _apply({name: side.basis for name, side in sides.items()}, gradient)


@jax.jit
def rotate_back(sides: Sides, update: jax.Array) -> jax.Array:
    """An update in the array's own coordinates."""
    return _apply({name: side.basis.mT for name, side in sides.items()}, update)


@jax.custom_batching.sequential_vmap
def _orthonormal(stack: jax.Array) -> jax.Array:
    """Q of QR, one matrix at a time: concurrent batched factorisations can deadlock on a CPU."""
    if len(stack) == 1:
        return jnp.linalg.qr(stack[0])[0][None]
    return jax.lax.map(lambda x: jnp.linalg.qr(x)[0], stack)


@jax.jit
def refresh(sides: Sides, mu: jax.Array, nu: jax.Array) -> tuple[Sides, jax.Array, jax.Array]:
    """Takes one step of orthogonal iteration, and carries Adam's moments over to the new bases."""
    new, changes = {}, {}
    for name, (covariance, basis) in sides.items():
        info = jnp.finfo(basis.dtype)
        mean = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None] / basis.shape[-1]
        # The shift keeps the directions that no gradient has touched.
        image = matmul(covariance / jnp.maximum(mean, info.tiny), basis) + info.eps * basis
        order = jnp.argsort(-(basis * image).sum(1, keepdims=True))
        turned = _orthonormal(jnp.take_along_axis(image, order, axis=2))
        new[name], changes[name] = Side(covariance, turned), matmul(basis.mT, turned)
    return new, _apply(changes, mu), _apply(jax.tree.map(jnp.square, changes), nu)
