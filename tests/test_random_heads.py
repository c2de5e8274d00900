"""Random head programs against `jax.jacrev`. Set PROGRAMS=400 for a long run."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbls_jax as fb
from tests.random_heads import ROWS, SHAPES, TASKS, WIDTH, draw


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 8))))
def test_random_program(seed):
    names, heads = draw(seed)
    rng = np.random.default_rng(seed)
    shapes = SHAPES | {"z": (ROWS, WIDTH)}
    params, tangent = ({k: rng.normal(size=s) / 2 for k, s in shapes.items()} for _ in range(2))
    ids = rng.integers(TASKS + 1, size=ROWS)  # The last id is padding.
    weights, mask = rng.normal(size=TASKS), rng.random(TASKS) < 0.8

    def whole(p):
        return heads(p, p["z"], ids)

    @jax.jit
    def both(params):
        if seed % 4:
            _, jac = fb.linearize(lambda p: p["z"], lambda p, z: heads(p, z, ids), params)
        else:
            _, jac = fb.linearize_losses(whole, params)
        gramian, combine = jac.reduce("latent", mask)
        slopes = jac.slopes([tangent["z"]] if seed % 4 else [], tangent)
        ours = jac.task_gradients("parameter")["z"], gramian, combine(weights), slopes
        (constant,) = jax.vjp(whole, params)[1](jnp.zeros(TASKS))
        return ours, jac.reads_latent, jax.jacrev(whole)(params), constant

    with jax.enable_x64():
        ours, reads, rows, constant = jax.tree.map(np.asarray, both(params))

    # `jacrev` gives a rule's own gradient to every task, where `linearize` shares it out.
    share = reads / reads.sum() if reads.any() else np.full(TASKS, 1 / TASKS)
    rows = {k: rows[k] + np.multiply.outer(share - 1, constant[k]) for k in rows}
    np.testing.assert_allclose(rows["z"][~reads], 0, atol=1e-9)
    shared = ["z"] if seed % 4 else list(rows)
    flat = np.hstack([rows[k].reshape(TASKS, -1) for k in shared]) * mask[:, None]
    expected = (
        rows["z"],
        flat @ flat.T,
        {k: np.tensordot(mask * (weights if k in shared else 1.0), rows[k], 1) for k in rows},
        sum(rows[k].reshape(TASKS, -1) @ tangent[k].ravel() for k in rows),
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=False, err_msg=str(names))
