"""The quadratic programme behind every weighting that needs one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from fbls_jax._base._trees import matmul


class _Iterate(NamedTuple):
    x: jax.Array
    free: jax.Array
    damping: jax.Array
    iterations: jax.Array
    converged: jax.Array


def solve_nonnegative_qp(
    matrix: jax.Array,
    vector: jax.Array,
    *,
    mask: jax.Array | None = None,
    max_iterations: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Minimises ½xᵀQx − bᵀx over x ≥ 0, for a positive semi-definite Q.

    An active-set method after Lawson and Hanson. Each iteration takes a Newton step on the free
    variables, as far as the bounds allow. All variables that violate optimality are freed at once,
    and many may be fixed at once, so the iterations are few and wide. The step is damped, which
    lets Q be singular; it is solved from the residual, so the damping leaves no bias.

    Args:
        matrix: Q. The objective must be bounded below.
        vector: b.
        mask: x is held at zero where this is false.
        max_iterations: by default, 20 plus 4 per variable.

    Returns:
        x, the number of iterations, and whether the KKT conditions hold up to rounding.
    """
    size = len(vector)
    max_iterations = 20 + 4 * size if max_iterations is None else max_iterations
    eps = jnp.finfo(matrix.dtype).eps
    rounding = eps * max(2, size**0.5 / 2)  # A sum's error grows as the root of its terms.
    diagonal = jnp.diag(matrix)
    usable = diagonal > 0 if mask is None else (diagonal > 0) & mask
    # A unit diagonal and a unit right-hand side make every tolerance relative.
    scale = jnp.where(usable, jax.lax.rsqrt(diagonal), 0)
    q = jnp.where(usable & usable[:, None], matrix * scale * scale[:, None], 0)
    b = jnp.where(usable, vector * scale, 0)
    unit = jnp.maximum(jnp.abs(b).max(), jnp.finfo(b.dtype).tiny)
    b = b / unit
    finite = jnp.isfinite(q).all() & jnp.isfinite(b).all()

    def iterate(state: _Iterate) -> _Iterate:
        x, free = state.x, state.free
        residual = jnp.where(free, b - matmul(q, x), 0)
        system = jnp.where(free & free[:, None], q, 0) + jnp.diag(jnp.where(free, state.damping, 1))
        factor = jax.lax.linalg.cholesky(system, symmetrize_input=False)
        step = cho_solve((factor, True), residual)
        # Rounding can leave Q slightly indefinite: then stay put and damp more.
        factored = jnp.isfinite(step).all()
        step = jnp.where(factored & free, step, 0)

        reach = jnp.where(step < 0, x / -step, jnp.inf)
        length = jnp.minimum(reach.min(), 1)
        blocked = reach <= length
        moves = jnp.stack([jnp.where(blocked, -x, length * step), step])
        moves = jnp.maximum(moves, -x)  # To the first bound; and the whole step, projected.
        gain = (moves * (residual - matmul(moves, q) / 2)).sum(1)
        project = (length > 0) & (gain[1] > gain[0])
        x = x + jnp.where(project, moves[1], moves[0])

        residual = b - matmul(q, x)
        noise = rounding * (jnp.abs(b) + matmul(jnp.abs(q), x))
        violated = jnp.where(x > 0, jnp.abs(residual), residual) > noise
        free = jnp.where(length == 1, (x > 0) | violated, free & ~blocked & ((x > 0) | ~project))
        damping = jnp.where(factored, state.damping, 8 * state.damping)
        return _Iterate(x, free, damping, state.iterations + 1, ~violated.any())

    result = jax.lax.while_loop(
        lambda state: finite & ~state.converged & (state.iterations < max_iterations),
        iterate,
        _Iterate(
            x=jnp.zeros_like(b),
            free=b > 0,
            damping=jnp.asarray(4 * eps),
            iterations=jnp.zeros((), jnp.int32),
            converged=finite & (b <= 0).all(),
        ),
    )
    return result.x * scale * unit, result.iterations, result.converged
