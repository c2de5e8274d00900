"""The search, on lines whose right step is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from fbls_jax.search._backtracking import trials_at_once
from tests import problem
from tests.problem import assert_close, assert_same_bits, searched


def run(tx, encoder_fn, heads_fn, params, steps=1, **extra):
    step = problem.jitted(
        tx, encode=lambda p, x: encoder_fn(p), heads=lambda p, z, y: heads_fn(z), **extra
    )
    params = jax.tree.map(jnp.float32, params)
    state = tx.init(params)
    for _ in range(steps):
        params, state, _ = step(params, state, (None, None))
    return params, fb.diagnostics(state)


def descent(model, num_tasks=1, **options):
    return optax.chain(
        fb.min_norm(num_tasks, pull_back=model != "identity"),
        optax.sgd(1.0),
        fb.scale_by_latent_linesearch(num_tasks, latent_model=model, **options),
    )


def same(x):
    return x


each_model = pytest.mark.parametrize("model", ["identity", "tangent", "secant", "exact"])


@each_model
def test_every_task_must_pass(model):
    x, log = run(descent(model, 2), same, lambda x: [x**2 / 2, 2 * (x - 0.75) ** 2], 1.0)
    assert (x, log["step_size"], log["num_trials"], log["accepted"]) == (0.75, 0.25, 3, True)


@each_model
def test_passes_over_nan_and_inf(model):
    x, log = run(descent(model, max_learning_rate=8.0), same, lambda x: [x - jnp.log(x)], 2.0)
    assert (x, log["step_size"]) == (1, 2)


@each_model
def test_out_of_trials_moves_nothing(model):
    def losses(x):
        return [1000 * x[0] ** 2]

    start = np.float32([1.0, -0.0])
    x, log = run(descent(model, max_backtracking_steps=5), same, losses, start)
    assert_same_bits(x, start)
    assert (log["status"], log["num_trials"]) == (fb.SearchStatus.OUT_OF_TRIALS, 5)
    assert not log["accepted"] and log["step_size"] == 0
    assert run(descent(model), same, losses, start)[1]["step_size"] == 2.0**-11


def test_step_after_a_failure_is_normal():
    tx = descent("secant", 2, max_backtracking_steps=3)
    step, params, (x, y) = problem.jitted(tx), problem.make_params(), problem.make_batch()
    after_failure = problem.jitted(tx, heads=lambda *a: 1e4 * problem.heads(*a))(
        params, tx.init(params), (x, y)
    )
    assert not fb.diagnostics(after_failure[1])["accepted"]
    assert_same_bits(after_failure[0], params)
    _, state, _ = step(*after_failure[:2], (x, y))
    assert fb.diagnostics(state)["accepted"] and fb.diagnostics(state)["step_size"] >= 1 / 16


def test_recovers_when_the_secant_overflows():
    x, log = run(descent("secant"), jnp.exp, lambda z: [(z - 200) ** 2], 0.0, steps=60)
    assert log["accepted"] and np.exp(x) > 10


def test_slope_counts_only_parameters_that_move():
    frozen = optax.partition({"a": optax.set_to_zero(), "b": optax.sgd(1.0)}, {"a": "a", "b": "b"})
    # Counting b alone, η passes up to 1.8. Counting both, it would pass only up to 1.6.
    tx = searched(frozen, 1, max_learning_rate=1.75)
    params, log = run(tx, same, lambda p: [(p["a"] ** 2 + p["b"] ** 2) / 2], {"a": 1.0, "b": 1.0})
    assert (params["a"], params["b"], log["step_size"]) == (1, -0.75, 1.75)


@pytest.mark.parametrize(
    ("model", "verify"), [("identity", False), ("identity", True), ("tangent", 0), ("secant", 0)]
)
def test_only_the_unverified_identity_model_misses_the_encoder(model, verify):
    x, log = run(descent(model, verify=verify), lambda x: 10 * x, lambda z: [z**2 / 2], 0.1)
    loss = (10 * x) ** 2 / 2
    if model == "identity" and not verify:
        assert log["step_size"] == 1 and loss == pytest.approx(4900.5)
    else:
        assert log["step_size"] == 2.0**-6 and loss < 0.5


def sheared(theta):
    return jnp.array([[1.0, 2.0], [0.0, 1.0]]) @ theta


def conflicting(z):
    return 1 + jnp.array([[1.0, 1.0], [-1.0, 1.0]]) @ z


@pytest.mark.parametrize(
    ("model", "status"),
    [("identity", fb.SearchStatus.UNVERIFIED), ("secant", fb.SearchStatus.NOT_DESCENT)],
)
def test_verified_search_refuses_a_latent_direction_that_rises(model, status):
    theta, log = run(descent(model, 2, verify=True), sheared, conflicting, np.zeros(2))
    assert not theta.any() and log["status"] == status


def test_parameter_space_lowers_both_and_the_default_does_not_stall():
    theta, _ = run(fb.mgda_backtracking(2), sheared, conflicting, np.zeros(2))
    assert (conflicting(sheared(theta)) < 1).all()
    assert run(descent("secant", 2), sheared, conflicting, np.zeros(2))[1]["accepted"]


def test_missing_sign_flip_is_refused():
    x, log = run(searched(optax.scale_by_adam(), 1), same, lambda x: [x**2], 1.0, steps=3)
    assert x == 1 and log["status"] == fb.SearchStatus.NOT_DESCENT


def test_masked_task_is_not_tested():
    def losses(x):
        return [x**2 / 2, 1000 * (x - 1) ** 2, x * jnp.nan]

    x, log = run(descent("secant", 3), same, losses, 1.0, task_mask=[True, False, False])
    assert (x, log["step_size"]) == (0, 1)


def test_latent_radius_tames_a_rate_far_too_large():
    batches = problem.make_batches(300)

    def final_loss(tx):
        """The median over 15 starts, since any one run is chaotic at such a rate."""
        run = jax.jit(lambda params: problem.train(tx, params, batches)[2]["losses"][-50:].mean())
        return np.median([run(problem.make_params(seed=seed)) for seed in range(15)])

    adam = lambda rate: optax.adam(optax.cosine_decay_schedule(rate, 300))  # noqa: E731
    wild = final_loss(optax.chain(fb.min_norm(2), adam(10.0)))
    told = searched(optax.adam(10.0), schedule=optax.cosine_decay_schedule(1.0, 300))
    assert max(final_loss(told), final_loss(searched(adam(10.0)))) < wild / 4


def test_no_step_follows_two_refusals_until_a_search_passes():
    tx = descent("secant", max_backtracking_steps=1, search_every=50, latent_radius=None)
    x, log = run(tx, same, lambda x: [1e8 * x**2], 1.0, steps=30)
    assert (x, log["status"], log["num_trials"]) == (1, fb.SearchStatus.OUT_OF_TRIALS, 0)


def test_searches_periodically_once_steady():
    tx = searched(optax.adam(1e-3), search_every=8)
    log = problem.train(tx, problem.make_params(), problem.make_batches(60))[2]
    assert list(np.flatnonzero(log["num_trials"])) == [*range(17), 24, 32, 40, 48, 56]
    assert_close(log["step_size"], np.ones(60))


@pytest.mark.parametrize("width", [4, 7, 30])
@pytest.mark.parametrize("trials", [9, 30])
def test_several_sizes_at_once_give_the_same_result(width, trials, monkeypatch):
    def result():
        tx = descent("identity", max_backtracking_steps=trials)
        return run(tx, same, lambda x: [1000 * x**2], 1.0)

    expected = result()
    monkeypatch.setattr(
        "fbls_jax.search._backtracking.trials_at_once", lambda *a: {"cpu": min(width, trials)}
    )
    assert_same_bits(result(), expected)


def test_rate_recovers_from_a_phase_in_which_the_latent_is_wild():
    tx, params = fb.fbls(2, optimizer=optax.scale_by_adam()), problem.make_params()
    x, y = problem.make_batches(500)
    x = x.at[:, 0, 0].set(jnp.arange(500) < 100)

    def encode(p, x):
        return jnp.where(x[0, 0], jnp.sin(1e6 * x @ p["encoder"]), problem.encode(p, x))

    sizes = problem.train(tx, params, (x, y), encode=encode)[2]["step_size"]
    assert sizes[50:100].max() < 1e-3 and sizes[-100:].mean() > 0.05


def test_rate_does_not_run_away_when_the_latent_collapses():
    tx = fb.fbls(2, optimizer=optax.scale_by_adam(), max_learning_rate=0.05)
    encode = lambda p, x: jnp.tanh(30 + x @ p["encoder"])  # noqa: E731
    log = problem.train(tx, problem.make_params(), problem.make_batches(100), encode=encode)[2]
    assert 0 < log["step_size"].max() < 0.0501


def test_latent_array_with_no_spread_does_not_hold_the_rate_down():
    def encode(p, x):
        return problem.encode(p, x), jnp.full(len(x), p["temperature"])

    def heads(p, z, y):
        return problem.heads(p, z[0] * z[1][:, None], y)

    params, tx = {**problem.make_params(), "temperature": jnp.ones(())}, problem.fbls_on_adam(2)
    log = problem.train(tx, params, problem.make_batches(100), encode=encode, heads=heads)[2]
    assert log["step_size"].mean() > 0.05


def test_heads_that_cannot_run_under_vmap_are_tried_one_by_one():
    def with_callback(size):
        return jax.pure_callback(np.sin, size, size)[None]

    widths = [trials_at_once(fn, jnp.ones(()), 4) for fn in (jnp.atleast_1d, with_callback)]
    assert widths == [{"cpu": 1, "default": 4}, {"cpu": 1, "default": 1}]
