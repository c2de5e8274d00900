"""Chains with Optax's own elements, against the same elements on a gradient derived by hand."""

import jax
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, assert_same_bits

PARAMS, BATCHES = problem.make_params(), problem.make_batches(4)
LABELS = {"encoder": "train", "heads": "freeze"}
OPTIMIZERS = {
    "momentum": optax.sgd(0.01, 0.9),
    "lion": optax.lion(1e-3),
    "muon": optax.contrib.muon(1e-3),
    "clipping": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.05)),
    "decay and schedule": optax.adamw(optax.linear_schedule(1e-3, 0, 5), weight_decay=0.1),
    "partition": optax.partition(
        {"train": optax.adam(1e-3), "freeze": optax.set_to_zero()}, LABELS
    ),
    "apply_if_finite": optax.apply_if_finite(optax.adam(1e-3), 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(1e-3),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=list(OPTIMIZERS))
def test_search_scales_the_optimizers_own_update(optimizer):
    search = fb.scale_by_latent_linesearch(2)
    tx = optax.named_chain(("tasks", fb.min_norm(2)), ("rule", optimizer), ("search", search))
    params, _, log = problem.train(tx, PARAMS, BATCHES)
    assert log["accepted"].all()

    expected, state, update = PARAMS, optimizer.init(PARAMS), jax.jit(optimizer.update)
    for size, *batch in zip(log["step_size"], *BATCHES, strict=True):
        at = problem.in_numpy(expected, batch)
        shared = np.tensordot(problem.two_task_weights(at.latent), at.shared, 1)
        updates, state = update({"encoder": shared, "heads": at.heads}, state, expected)
        expected = optax.tree.add_scale(expected, size, updates)
    assert_close(params, expected)


@pytest.mark.parametrize(
    ("make", "options"),
    [(fb.fbls, {"weight_decay": 0.1}), (fb.fbls_sgd, {"max_learning_rate": 2.0})],
)
def test_inject_hyperparams(make, options):
    static = ("num_tasks", "max_backtracking_steps" if make is fb.fbls_sgd else "search_every")
    injected = optax.inject_hyperparams(make, static_args=static)(2, **options)
    expected = problem.train(make(2, **options), PARAMS, BATCHES)[0]
    assert_close(problem.train(injected, PARAMS, BATCHES)[0], expected)


def test_apply_if_finite_sees_the_fault_when_asked():
    adam = optax.apply_if_finite(optax.adam(0.01), 3)
    tx = optax.chain(fb.min_norm(2, zero_nonfinite=False), adam)
    poisoned = BATCHES[0].at[3, 0].set(np.nan), BATCHES[1]
    params, state, _ = problem.train(tx, PARAMS, poisoned)
    assert state[1].total_notfinite == 1 and optax.tree.get(state, "count") == 3
    assert_close(params, problem.train(tx, PARAMS, [a[:3] for a in BATCHES])[0], 1e-7)


def test_stop_gradient_freezes():
    def encode(p, x):
        return problem.encode(jax.lax.stop_gradient(p), x)

    params, _, log = problem.train(
        fb.fbls(2, weight_decay=0.1), PARAMS, problem.make_batches(60), encode=encode
    )
    assert_same_bits(params["encoder"], PARAMS["encoder"])
    assert (log["losses"][-1] < log["losses"][0] / 2).all()
