"""Evening out the singular values of an update, as Muon does."""

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import Layout, merge, split
from fbls_jax._base._trees import map_stacked
from fbls_jax.weightings._normalization import reciprocal


def _norm(stack: jax.Array) -> jax.Array:
    return jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)


def newton_schulz(x: jax.Array) -> jax.Array:
    """For a stack of matrices of at most unit norm, the same with singular values near 1."""
    tall = x.shape[1] > x.shape[2]
    for turn, (a, b, c) in enumerate(_constants.NEWTON_SCHULZ):
        square = x.conj().mT @ x if tall else x @ x.conj().mT
        # The square's norm bounds the largest singular value far more tightly than that of x does.
        scale = 1 if turn else reciprocal(_norm(square))
        square *= scale
        identity = jnp.eye(square.shape[1], dtype=x.dtype)
        factor = (a * identity + b * square + c * square @ square) * scale**0.5
        x = x @ factor if tall else factor @ x
    return x


@jax.jit
def _polar(blocks: tuple[jax.Array, jax.Array]) -> jax.Array:
    x, weights = blocks

    def unless_idle(x: jax.Array) -> jax.Array:
        return jax.lax.cond(weights.any(), newton_schulz, lambda x: x, x)

    def with_no_branch(x: jax.Array) -> jax.Array:
        quick = jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype
        return newton_schulz(x.astype(quick)).astype(x.dtype)

    unit = x * reciprocal(_norm(x))
    return jax.lax.platform_dependent(unit, cpu=unless_idle, default=with_no_branch)


def orthogonalize(
    layouts: list[Layout], most_rows: list[int], arrays: list[jax.Array], weights: list[jax.Array]
) -> list[jax.Array]:
    """Moves each matrix, by its weight, to one of the same norm with equal singular values.

    A shorter side of over its `most_rows` is taken in blocks, which costs less in proportion.
    """
    stacks = [layout.stack(x) for layout, x in zip(layouts, arrays, strict=True)]
    axes = [1 if x.shape[1] <= x.shape[2] else 2 for x in stacks]
    blocks = list(map(split, stacks, axes, most_rows, strict=True))
    polar = map_stacked(
        _polar, [(x, jnp.full(len(x), w)) for x, w in zip(blocks, weights, strict=True)]
    )
    results = []
    for i, (x, weight) in enumerate(zip(stacks, weights, strict=True)):
        even = merge(polar[i], axes[i], x.shape)
        even *= weight.astype(x.dtype) * _norm(x) * reciprocal(_norm(even))
        results.append(layouts[i].unstack(even + (1 - weight).astype(x.dtype) * x, arrays[i].shape))
    return results
