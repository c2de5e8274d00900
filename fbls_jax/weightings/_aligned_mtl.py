"""Independent component alignment."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fbls_jax._base._trees import matmul
from fbls_jax.weightings._common import (
    add_ridge,
    as_preference,
    divide,
    is_independent,
    resolution,
    split_norms,
)
from fbls_jax.weightings._gram import as_gramian


def _by_singular_values(gramian: jax.Array, preference: jax.Array) -> jax.Array:
    """The weights, from a factor of the Gram matrix. Its eigenvalues would lose short gradients."""
    cosines, norms = split_norms(gramian)
    values, vectors = jnp.linalg.eigh(cosines, symmetrize_input=False)
    nonzero = values > resolution(cosines)
    factor = norms[:, None] * vectors * jnp.sqrt(jnp.where(nonzero, values, 0))
    _, values, rows = jnp.linalg.svd(factor.T)
    keep = jnp.arange(len(values)) < nonzero.sum()
    gains = jnp.where(keep, divide(values[nonzero.sum() - 1], values), 0)
    return matmul(gains * matmul(rows, preference), rows)


def _smallest_eigenvalue(diagonal: jax.Array, beside: jax.Array) -> jax.Array:
    """Of a tridiagonal matrix: the largest shift that leaves every pivot positive."""

    def narrow(step: int, bracket: jax.Array) -> jax.Array:
        logs = jnp.linspace(bracket[0], bracket[1], 32)
        shifts = jnp.exp(logs)

        def eliminate(
            pivots: jax.Array, row: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, None]:
            return jnp.where(pivots > 0, row[0] - shifts - row[1] * (row[1] / pivots), 0), None

        pivots, _ = jax.lax.scan(eliminate, diagonal[0] - shifts, (diagonal[1:], beside))
        return logs[jnp.clip((pivots > 0).sum(), 1, 31) + jnp.arange(-1, 1)]

    bracket = jnp.log(jnp.array([jnp.finfo(diagonal.dtype).tiny, 1], diagonal.dtype))
    return jnp.exp(jax.lax.fori_loop(0, 5, narrow, bracket).mean())


def _by_quadrature(gramian: jax.Array, preference: jax.Array) -> jax.Array:
    """The weights σ_min·G^(−½)p for independent gradients, without the cost of eigenvectors.

    G^(−½) = (2/π)∫(G + t²)⁻¹dt over t > 0. The trapezoidal rule in log t converges geometrically,
    and once G is tridiagonal each of its terms takes linear time.
    """
    packed, diagonal, beside, scales = jax.lax.linalg.tridiagonal(add_ridge(gramian, 0))
    normals = (jnp.tril(packed, -2) + jnp.eye(len(packed), k=-1, dtype=packed.dtype)).T[:-1]

    def reflect(x: jax.Array, mirror: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return x - mirror[1] * (mirror[0] * x).sum() * mirror[0], None

    rotated, _ = jax.lax.scan(reflect, preference, (normals, scales))
    sigma = jnp.sqrt(_smallest_eigenvalue(diagonal, beside))
    logs, width = jnp.linspace(jnp.log(sigma) - 12, 14, 64, retstep=True)

    def term(t: jax.Array) -> jax.Array:
        below, above = jnp.pad(beside, (1, 0)), jnp.pad(beside, (0, 1))
        return jax.lax.linalg.tridiagonal_solve(below, diagonal + t**2, above, t * rotated[:, None])

    integral = width * jax.vmap(term)(jnp.exp(logs)).sum((0, 2))
    return jax.lax.scan(reflect, 2 / jnp.pi * sigma * integral, (normals, scales), reverse=True)[0]


def _by_fastest_route(gramian: jax.Array, preference: jax.Array) -> jax.Array:
    independent = is_independent(split_norms(gramian)[0])
    return jax.lax.cond(independent, _by_quadrature, _by_singular_values, gramian, preference)


def aligned_mtl(
    gramian: ArrayLike, *, mask: ArrayLike | None = None, preference: ArrayLike | None = None
) -> tuple[jax.Array, None]:
    """The mean of the gradients, once every singular value is lowered to the smallest.

    If the gradients are the rows of UΣVᵀ, without its zero singular values, d = σ_min·VUᵀp.

    Args:
        gramian: the inner products of the task gradients.
        mask: tasks for which this is false get weight zero and are otherwise ignored.
        preference: p, one non-negative number per task. By default, the mean.

    Returns:
        The weights, and `None`.

    Examples:
        >>> grads = jnp.array([[1.0, 0.0], [0.0, 4.0]])
        >>> weights, _ = jax.jit(aligned_mtl)(grads @ grads.T)
        >>> print(jnp.array_str(weights @ grads, precision=3))
        [0.5 0.5]

    References:
        Senushkin et al., "Independent Component Alignment for Multi-Task Learning", 2023.
    """
    gramian, mask = as_gramian(gramian, mask)
    preference = as_preference(preference, gramian, mask)
    if len(gramian) == 1:
        return preference * jnp.sign(gramian[0]), None
    squares = jnp.diag(gramian)
    # With the longest gradients first, small singular values keep their relative accuracy.
    order = jnp.argsort(-squares)
    weights = jax.lax.platform_dependent(
        divide(gramian[order][:, order], squares.max()),
        (preference * jnp.sign(squares))[order],
        cpu=_by_fastest_route,
        default=_by_singular_values,  # JAX cannot tridiagonalise on every accelerator.
    )
    return jnp.sign(squares) * jnp.empty_like(weights).at[order].set(weights), None
