"""Evening out the singular values of an update, as Muon does."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fbls_jax._base import _constants
from fbls_jax._base._matrices import matrix_shape, on_any_mesh
from fbls_jax.weightings._normalization import reciprocal


def _newton_schulz(x: jax.Array) -> jax.Array:
    """For a stack of wide matrices of unit norm, the same with singular values near 1."""
    for a, b, c in _constants.NEWTON_SCHULZ:
        square = x @ x.conj().mT
        x = (a * jnp.eye(x.shape[1], dtype=x.dtype) + b * square + c * square @ square) @ x
    return x


@jax.jit
def _even_out(arrays: list[jax.Array]) -> list[jax.Array]:
    """`orthogonalize` for arrays of one shape, in one stack."""
    _, rows, columns = shape = matrix_shape(arrays[0].shape)
    fast = jax.default_backend() != "cpu" and arrays[0].dtype == jnp.float32
    stacks = [x.reshape(shape) for x in arrays]
    norms = [jnp.linalg.norm(x, axis=(1, 2), keepdims=True) for x in stacks]
    unit = jnp.concatenate([x * reciprocal(n) for x, n in zip(stacks, norms, strict=True)])
    unit = unit.astype(jnp.bfloat16 if fast else unit.dtype)
    even = _newton_schulz(unit.mT).mT if rows > columns else _newton_schulz(unit)
    gain = _constants.ORTHOGONAL_GAIN / min(rows, columns) ** 0.5
    return [
        (part.astype(x.dtype) * (gain * norm)).reshape(x.shape)
        for part, norm, x in zip(jnp.split(even, len(arrays)), norms, arrays, strict=True)
    ]


def orthogonalize(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Gives each matrix equal singular values, and three times its norm if it is of full rank."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        groups[x.shape, x.dtype].append(i)
    results: dict[int, jax.Array] = {}
    for members in groups.values():
        group = [arrays[i] for i in members]
        results.update(zip(members, on_any_mesh(_even_out, group, like=group), strict=True))
    return [results[i] for i in range(len(arrays))]
