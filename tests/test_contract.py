"""What every public transformation must do."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, assert_same_bits, searched

LOSS_WEIGHTINGS = {
    "uncertainty": fb.weightings.uncertainty(),
    "dwa": fb.weightings.dwa(period=1),
    "famo": fb.weightings.famo(),
    # It divides by the losses. Without a floor below zero, a fixed rate turns chaotic as they fall.
    "smooth_tchebycheff": fb.weightings.smooth_tchebycheff(0.5, warmup_steps=2, min_losses=-1.0),
}


def parts(n):
    rule = optax.chain(fb.scale_by_matrix_adam(), fb.scale_by_initial_size(), optax.scale(-1))
    options = {"max_learning_rate": 0.1, "latent_radius": None, "schedule": fb.warmup_schedule()}
    return fb.balance_tasks(n), rule, fb.scale_by_latent_linesearch(n, **options)


TRANSFORMATIONS = {
    "fbls_chain": lambda n: optax.chain(*parts(n)),
    "fbls": fb.fbls,
    "fbls_sgd": lambda n: fb.fbls_sgd(n, 0.25),
    "mgda_backtracking": fb.mgda_backtracking,
    "min_norm": lambda n: optax.chain(fb.min_norm(n, normalization="l2"), optax.sgd(0.01)),
    "combine_tasks": lambda n: optax.chain(
        fb.combine_tasks(n, fb.weightings.upgrad, space="parameter"), optax.sgd(0.05)
    ),
    "scale_by_latent_linesearch": lambda n: searched(optax.sgd(0.1), n, latent_model="tangent"),
    "skip_nonfinite": lambda n: fb.skip_nonfinite(searched(optax.sgd(0.1, 0.5), n, verify=True)),
    **{
        name: lambda n, w=weighting: optax.chain(fb.combine_tasks(n, w), optax.sgd(0.03))
        for name, weighting in LOSS_WEIGHTINGS.items()
    },
}


@functools.cache
def compiled(name):
    tx = TRANSFORMATIONS[name](3)
    traces = []

    @jax.jit
    def step(params, state, batch, task_mask):
        traces.append(None)
        return problem.step(tx, params, state, batch, task_mask=task_mask, unrelated=1.0)

    return tx, step, traces


def run(name, batch, steps, task_mask=(True, True, True), start=None):
    tx, step, _ = compiled(name)
    params = problem.make_params(3)
    params, state = start or (params, tx.init(params))
    for _ in range(steps):
        params, state, _ = step(params, state, batch, jnp.array(task_mask))
    return params, state


def tolerance(name):
    return 2e-4 if name in ("fbls", "fbls_chain") else 1e-5  # Eigenbases magnify rounding.


BATCH = problem.make_batch(3)
pytestmark = pytest.mark.parametrize("name", TRANSFORMATIONS)


def test_lowers_every_loss_with_one_trace(name):
    params, _ = run(name, BATCH, 60)
    before = problem.losses_of(problem.make_params(3), BATCH)
    assert (problem.losses_of(params, BATCH) < 0.8 * before).all()
    assert len(compiled(name)[2]) == 1


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_poisoned_batch_is_counted_and_forgotten(name, poison):
    start = run(name, BATCH, 3)
    params, state = run(name, (BATCH[0], BATCH[1].at[0, 1].set(poison)), 1, start=start)
    assert_same_bits(params, start[0])
    assert fb.diagnostics(state)["nonfinite_count"] == 1
    assert_same_bits(run(name, BATCH, 2, start=(params, state))[0], run(name, BATCH, 5)[0])


def test_tree_map_params_finds_the_moments(name):
    tx, params = TRANSFORMATIONS[name](3), problem.make_params(3)
    names = {key: key for key in params}
    found = optax.tree_map_params(
        tx, lambda _, key: key, tx.init(params), names, transform_non_params=lambda _: None
    )
    moments = {"fbls": 2, "fbls_chain": 2, "skip_nonfinite": 1}.get(name, 0)
    assert jax.tree.leaves(found) == moments * list(params)


def test_masked_task_is_as_good_as_absent(name):
    start = problem.make_params(3)
    # The third head leaves the matrix's spread as it was, since that sizes the steps of `fbls`.
    others = start["heads"][:, :2]
    third = others.mean() + others.std() * jax.nn.standardize(start["heads"][:, 2], epsilon=0)
    start["heads"] = start["heads"].at[:, 2].set(third)
    batch, carry = (BATCH[0], BATCH[1].at[:, 2].set(np.nan)), (start, compiled(name)[0].init(start))
    params, state = run(name, batch, 4, (True, True, False), carry)
    two = {**start, "heads": start["heads"][:, :2]}
    batches = jax.tree.map(lambda a: jnp.stack([a] * 4), (BATCH[0], BATCH[1][:, :2]))
    expected = problem.train(TRANSFORMATIONS[name](2), two, batches)[0]
    expected["heads"] = jnp.hstack([expected["heads"], start["heads"][:, 2:]])
    assert_close(params, expected, tolerance(name))
    assert fb.diagnostics(state)["weights"][2] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("x64", [False, True])
def test_types_are_stable(name, dtype, x64):
    tx = TRANSFORMATIONS[name](3)
    with jax.enable_x64(x64 or dtype == "float64"):
        params, batch = problem.make_params(3, dtype), problem.make_batch(3, dtype)
        before = jax.eval_shape(lambda p: (p, tx.init(p)), params)
        after = jax.eval_shape(functools.partial(problem.step, tx), *before, batch)[:2]
        report = jax.eval_shape(fb.diagnostics, after[1])
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((before, after)))
    assert report["stationarity"].dtype == (dtype if dtype == "float64" else "float32")


def test_lowers_for_accelerators_with_an_exact_gram_matrix(name):
    tx, params = TRANSFORMATIONS[name](3), problem.make_params(3)
    export = jax.export.export(problem.jitted(tx), platforms=["tpu", "cuda"])
    text = export(params, tx.init(params), BATCH).mlir_module()
    grams = [
        line for line in text.splitlines() if "dot_general" in line and "-> tensor<3x3xf32>" in line
    ]
    assert bool(grams) == (name not in LOSS_WEIGHTINGS)
    assert all("HIGHEST" in line for line in grams) and "callback" not in text


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_run_matches_one_device(name, mode):
    tx, params = TRANSFORMATIONS[name](3), problem.make_params(3)
    sharded = problem.run_sharded(tx, params, BATCH, mode, 3)[0]
    assert_close(sharded, run(name, BATCH, 3)[0], tolerance(name))
