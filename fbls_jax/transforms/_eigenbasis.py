"""Coordinates in which a matrix's gradient is uncorrelated along each side, as in SOAP."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fbls_jax._base._matrices import Layout, merge, split
from fbls_jax._base._trees import map_stacked, matmul

_AXES = {"rows": 1, "columns": 2}
_CHOLESKY_PASSES = 6


class Side(NamedTuple):
    """For each block of one side of a stack: the gradients' covariance, and its eigenvectors."""

    covariance: jax.Array
    basis: jax.Array


Sides = dict[str, Side]  # Under "rows" and "columns".


def init_sides(layout: Layout, dtype: jnp.dtype) -> Sides:
    """The identity basis."""
    sides = {}
    for name, axis in _AXES.items():
        blocks = layout.blocks[axis]
        identity = jnp.eye(-(-layout.shape[axis] // blocks), dtype=dtype)
        basis = jnp.tile(identity, (layout.shape[0] * blocks, 1, 1))
        sides[name] = Side(jnp.zeros_like(basis), basis)
    return sides


@functools.partial(jax.jit, static_argnums=0)
def change_basis(layout: Layout, maps: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Aᵀ·x·B, where A and B are block-diagonal maps of the rows and of the columns."""
    y = layout.stack(x)
    for name, blocks in maps.items():
        x_blocks = split(y, _AXES[name], blocks.shape[-1])
        turned = matmul(blocks.mT, x_blocks) if name == "rows" else matmul(x_blocks, blocks)
        y = merge(turned, _AXES[name], layout.shape)
    return layout.unstack(y, x.shape)


@functools.partial(jax.jit, static_argnums=0)
def rotate(layout: Layout, sides: Sides, gradient: jax.Array, rate: jax.Array) -> tuple[Sides, Any]:
    """Averages a gradient into the covariances at `rate`, and gives it in their eigenbases."""
    new = {}
    for name, (covariance, basis) in sides.items():
        g = split(layout.stack(gradient), _AXES[name], basis.shape[-1])
        change = (matmul(g, g.mT) if name == "rows" else matmul(g.mT, g)) - covariance
        new[name] = Side(covariance + rate.astype(g.dtype) * change, basis)
    return new, change_basis(layout, {name: side.basis for name, side in sides.items()}, gradient)


def rotate_back(layout: Layout, sides: Sides, update: jax.Array) -> jax.Array:
    """An update in the array's own coordinates."""
    return change_basis(layout, {name: side.basis.mT for name, side in sides.items()}, update)


@jax.custom_batching.sequential_vmap
def _householder(stack: jax.Array) -> jax.Array:
    """Q of QR, one matrix at a time: concurrent batched factorisations can deadlock on a CPU."""
    return jax.lax.map(lambda x: jnp.linalg.qr(x)[0], stack)


def cholesky_qr(stack: jax.Array) -> jax.Array:
    """Q of QR for all the matrices at once, which a GPU's own QR would take in turn.

    Each shifted pass divides the condition number by about 80 in float32, and the last has no
    shift. See Fukaya et al., "Shifted Cholesky QR for computing the QR factorization of
    ill-conditioned matrices", 2020.
    """
    shift = 10 * stack.shape[-1] * jnp.finfo(stack.dtype).eps * jnp.eye(stack.shape[-1])
    for passes_left in reversed(range(_CHOLESKY_PASSES)):
        stack /= jnp.linalg.norm(stack, axis=1, keepdims=True)
        gram = matmul(stack.mT, stack) + bool(passes_left) * shift.astype(stack.dtype)
        factor = jnp.linalg.cholesky(gram)
        stack = jax.lax.linalg.triangular_solve(factor, stack, lower=True, transpose_a=True)
    return stack


@jax.jit
def _iterate(side: Side) -> tuple[jax.Array, jax.Array]:
    """One step of orthogonal iteration: the new basis, and the same in the old one's terms."""
    (covariance, basis), info = side, jnp.finfo(side.basis.dtype)
    mean = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None] / basis.shape[-1]
    # The shift keeps the directions that no gradient has touched, and the floor keeps their order.
    image = matmul(covariance / jnp.maximum(mean, info.tiny), basis) + info.eps * basis
    order = jnp.argsort(-jnp.maximum((basis * image).sum(1, keepdims=True), 2 * info.eps))
    image = jnp.take_along_axis(image, order, axis=2)
    turned = jax.lax.platform_dependent(image, cpu=_householder, default=cholesky_qr)
    change = matmul(basis.mT, turned)
    # A factorisation that failed leaves its block as it was.
    error = abs(jnp.square(change).sum(2, keepdims=True) - 1).max(1, keepdims=True)
    sound, identity = error < info.eps**0.25, jnp.eye(basis.shape[-1], dtype=basis.dtype)
    return jnp.where(sound, turned, basis), jnp.where(sound, change, identity)


def refresh(
    layouts: list[Layout], sides: dict[str, Sides], mu: list[jax.Array], nu: list[jax.Array]
) -> tuple[dict[str, Sides], list[jax.Array], list[jax.Array]]:
    """Refines the bases of the leaves at these positions, and carries Adam's moments over."""
    turned = iter(map_stacked(_iterate, [side for own in sides.values() for side in own.values()]))
    new, mu, nu = {}, list(mu), list(nu)
    for key, own in sides.items():
        i, found = int(key), {name: next(turned) for name in own}
        new[key] = {name: own[name]._replace(basis=basis) for name, (basis, _) in found.items()}
        changes = {name: change for name, (_, change) in found.items()}
        mu[i] = change_basis(layouts[i], changes, mu[i])
        nu[i] = change_basis(layouts[i], jax.tree.map(jnp.square, changes), nu[i])
    return new, mu, nu
