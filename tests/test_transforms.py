"""JAX's transformations around the step and inside the encoder."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, searched

TX, BATCHES = problem.fbls_on_adam(2), problem.make_batches(45)


@functools.cache
def by_loop(seed):
    step = jax.jit(functools.partial(problem.step, TX), donate_argnums=(0, 1))
    params = problem.make_params(seed=seed)
    state = TX.init(params)
    for batch in zip(*BATCHES, strict=True):
        donated = jax.tree.leaves(params)
        params, state, _ = step(params, state, batch)
        assert all(leaf.is_deleted() for leaf in donated)
    return params


def test_vmap_of_scan_matches_loops_with_donation():
    starts = jax.tree.map(lambda *p: jnp.stack(p), *(problem.make_params(seed=s) for s in (0, 1)))
    params = jax.vmap(lambda p: problem.train(TX, p, BATCHES)[0])(starts)
    assert_close(params, jax.tree.map(lambda *p: jnp.stack(p), by_loop(0), by_loop(1)), 1e-3)


@jax.custom_vjp
def tanh(x):
    return jnp.tanh(x)


tanh.defvjp(lambda x: (tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))


def custom_encode(p, x):
    return tanh(x @ p["encoder"])


@pytest.mark.parametrize(
    "encode", [jax.checkpoint(problem.encode), custom_encode, fb.microbatched(problem.encode, 4)]
)
def test_equivalent_encoders_train_alike(encode):
    params = problem.train(TX, problem.make_params(), BATCHES, encode=encode)[0]
    assert_close(params, by_loop(0), 1e-3)


def test_tangent_model_refuses_custom_vjp():
    tx = searched(optax.sgd(1.0), latent_model="tangent")
    with pytest.raises(TypeError, match="custom_vjp"):
        problem.train(tx, problem.make_params(), BATCHES, encode=custom_encode)


@pytest.mark.parametrize("space", ["latent", "parameter"])
def test_microbatches_share_one_solve(space):
    encode = fb.microbatched(lambda theta, x: theta * x, 1)
    slopes, tx = jnp.array([[1.0, 3.0], [3.0, 1.0]]), fb.min_norm(2, space=space)
    _, jac = fb.linearize(lambda p: encode(p, jnp.ones(2)), lambda p, z: z @ slopes / 2, 1.0)
    assert tx.update(jac, tx.init(1.0))[0] == pytest.approx(2)


def test_microbatches_save_memory():
    def deep(p, x):
        return jnp.tanh(jnp.tanh(x @ jnp.ones((4, 512)) * p["encoder"].sum()) @ jnp.ones((512, 8)))

    def memory(encode):
        params, batch = problem.make_params(), problem.make_batch(size=1024)
        lowered = problem.jitted(TX, encode=encode).lower(params, TX.init(params), batch)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory(fb.microbatched(deep, 64)) < memory(deep) / 4


def test_vmap_over_many_runs_with_eigenbases_ends():
    starts = jax.tree.map(lambda *p: jnp.stack(p), *(problem.make_params(seed=s) for s in range(8)))
    starts = {
        "encoder": jnp.tile(starts["encoder"], 8),
        "heads": jnp.tile(starts["heads"], (8, 1)) / 8,
    }
    losses = jax.vmap(lambda p: problem.train(fb.fbls(2), p, BATCHES)[2]["losses"])(starts)
    assert (losses[:, -1] < losses[:, 0]).all()
