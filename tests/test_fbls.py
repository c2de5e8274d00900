"""The default optimiser on awkward losses, faults and data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, assert_same_bits

STEPS = 300
TX = fb.fbls(2, optax.cosine_decay_schedule(1.0, STEPS))
PARAMS, BATCHES = problem.make_params(), problem.make_batches(STEPS)
HELD_OUT = problem.make_batch(seed=1, size=512)


@jax.jit
def final_losses(scale=1.0, offset=0.0, latent_scale=1.0):
    def encode(p, x):
        return latent_scale * problem.encode(p, x)

    def heads(p, z, y):
        return scale * problem.heads(p, z, y) + offset

    params = problem.train(TX, PARAMS, BATCHES, encode=encode, heads=heads)[0]
    return problem.heads(params, encode(params, HELD_OUT[0]), HELD_OUT[1])


def changed(scale=(1, 1), offset=(0, 0), latent_scale=1):
    return final_losses(np.float32(scale), np.float32(offset), np.float32(latent_scale))


def test_as_good_as_tuned_adam():
    @jax.jit
    def adam(rate):
        tx = optax.adam(lambda step: rate * optax.cosine_decay_schedule(1.0, STEPS)(step))

        def step(carry, batch):
            grads = jax.grad(lambda p: problem.losses_of(p, batch).sum())(carry[0])
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        params = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), BATCHES)[0][0]
        return problem.losses_of(params, HELD_OUT).mean()

    assert changed().mean() < 1.25 * min(map(adam, [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]))


@pytest.mark.parametrize(
    "change", [{"scale": (2**-13, 1)}, {"scale": (1, 2**13)}, {"offset": (-5, 0)}]
)
def test_units_and_sign_do_not_matter(change):
    np.testing.assert_allclose(changed(**change), changed(), rtol=0.05)


@pytest.mark.parametrize("latent_scale", [0.01, 100])
def test_latent_scale_does_not_break_training(latent_scale):
    assert (changed(latent_scale=latent_scale) < HELD_OUT[1].var(0) / 2).all()


def test_task_that_reaches_zero_does_not_hold_back_the_other():
    def heads(p, z, y):
        fit = problem.heads(p, z, y)
        return [fit[0], jax.nn.relu(fit[1] - 0.2)]

    params, _, log = problem.train(TX, PARAMS, BATCHES, heads=heads)
    assert jnp.count_nonzero(log["losses"][1][-20:]) <= problem.for_device(0, 2)
    assert problem.losses_of(params, HELD_OUT)[0] < 1.2 * changed()[0]


def test_batch_without_labels_acts_like_a_mask():
    present = np.random.default_rng(0).random((60, 2)) < [1.1, 0.6]

    def train(masked):
        def step(carry, inputs):
            batch, flags = inputs
            params, state, _ = problem.step(
                TX,
                *carry,
                batch,
                heads=lambda p, z, y: problem.heads(p, z, y) * (1 if masked else flags),
                task_mask=flags if masked else None,
            )
            return (params, state), fb.diagnostics(state)["accepted"]

        inputs = [a[:60] for a in BATCHES], present
        (params, _), accepted = jax.lax.scan(step, (PARAMS, TX.init(PARAMS)), inputs)
        assert accepted.all()
        return params

    assert_close(train(False), train(True))


def test_poisoned_batches_cost_nothing_but_themselves():
    def encode(p, x):  # Finite for an input of exactly 7, with a gradient that is not.
        return problem.encode(p, x) + 0 * jnp.sqrt((x[0, 0] - 7) ** 2 * p["encoder"][0, 0] ** 2)

    x, y = map(np.array, problem.make_batches(1000))
    bad = np.random.default_rng(0).permutation(1000)[:50]
    x[bad[:15], 3, 1], y[bad[15:30], 0, 0], x[bad[30:], 0, 0] = np.nan, np.inf, 7
    train = functools.partial(problem.train, fb.fbls(2, search_every=1), PARAMS, encode=encode)
    params, state, log = train((x, y))
    clean_params, clean_state, _ = train([np.delete(a, bad, 0) for a in (x, y)])
    assert log["nonfinite_count"][-1] == 50
    assert (log["status"][bad] == fb.SearchStatus.NONFINITE).all()
    assert_same_bits((params, state[1:3]), (clean_params, clean_state[1:3]))
    assert (problem.losses_of(params, HELD_OUT) < 0.02).all()


@pytest.mark.parametrize(
    "make",
    [functools.partial(fb.fbls, 2), lambda s: problem.searched(optax.sgd(s), search_every=16)],
)
def test_nan_from_the_schedule_between_searches_moves_nothing(make):
    tx = make(lambda step: jnp.where(step == 40, jnp.nan, 0.01))
    params, _, log = problem.train(tx, PARAMS, [a[:45] for a in BATCHES])
    assert list(np.flatnonzero(log["status"] == fb.SearchStatus.NONFINITE)) == [40]
    assert not log["num_trials"][40] and np.isfinite(problem.losses_of(params, HELD_OUT)).all()


@pytest.mark.parametrize("name", ["schedule", "mask", "multipliers"])
def test_injected_function_is_refused(name):
    inject = optax.inject_hyperparams(fb.fbls, static_args=("num_tasks", "search_every"))
    with pytest.raises(TypeError, match=f"list '{name}' in static_args"):
        inject(2, **{name: jnp.ones_like}).init(PARAMS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_trains(dtype):
    params, batches = optax.tree.cast((PARAMS, BATCHES), dtype)
    params = optax.tree.cast(problem.train(TX, params, batches)[0], "float32")
    assert (problem.losses_of(params, HELD_OUT) < 2 * changed()).all()


def solve(losses_fn, params, num_tasks, steps=600):
    tx = fb.fbls(num_tasks, optax.cosine_decay_schedule(1.0, steps))

    def step(carry, _):
        losses, jac = fb.linearize_losses(losses_fn, carry[0])
        updates, state = tx.update(jac, carry[1], carry[0], jacobian=jac)
        return (optax.apply_updates(carry[0], updates), state), losses

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


def test_one_task_from_zero_reaches_least_squares():
    x, y = problem.make_batch(1, size=64)
    fit = solve(lambda w: ((x @ w - y) ** 2).mean(0), jnp.zeros((4, 1)), 1)
    assert_close(fit, np.linalg.lstsq(x, y)[0], 1e-3)


def test_complex_parameters():
    target = jnp.array([1 + 2j, -1j])
    assert_close(solve(lambda c: abs(c - target) ** 2, jnp.ones(2, "complex64"), 2), target, 1e-2)


def test_named_tasks_with_their_own_batches_and_integer_latents():
    def encode(p, x):
        return {
            "b": problem.encode(p, x[:4]),
            "a": problem.encode(p, x[4:]),
            "column": jnp.int32(1),
        }

    def heads(p, z, y):
        return {
            "b": problem.heads(p, z["b"], y[:4])[z["column"]],
            "a": problem.heads(p, z["a"], y[4:])[0],
        }

    tx = optax.chain(fb.min_norm(2, priorities={"b": 1, "a": 1}), optax.sgd(0.1))
    x, y = batch = problem.make_batch()
    _, state, losses = problem.jitted(tx, encode=encode, heads=heads)(
        PARAMS, tx.init(PARAMS), batch
    )
    a, b = problem.in_numpy(PARAMS, (x[4:], y[4:])), problem.in_numpy(PARAMS, (x[:4], y[:4]))
    assert_close([losses["a"], losses["b"]], [a.losses[0], b.losses[1]])
    squares = (a.latent[0] ** 2).sum(), (b.latent[1] ** 2).sum()
    assert_close(fb.diagnostics(state, losses)["weights"]["a"], squares[1] / sum(squares))
    trained = problem.train(TX, PARAMS, BATCHES, encode=encode, heads=heads)[0]
    assert (problem.losses_of(trained, HELD_OUT) < 0.05).all()


@pytest.mark.parametrize("part", ["encoder", "heads"])
def test_part_that_starts_at_zero(part):
    params = problem.train(TX, {**PARAMS, part: 0 * PARAMS[part]}, BATCHES)[0]
    assert (problem.losses_of(params, HELD_OUT) < 0.02 * HELD_OUT[1].var(0)).all()


@pytest.mark.parametrize("rate", [1e-4, 1.0, 1e3])
def test_a_physical_coefficient_is_found_at_any_scale(rate):
    t, x = jnp.linspace(0, 2 / rate, 64), jnp.linspace(-1, 1, 64)

    def losses(p):
        decay = p["a"] * jnp.exp(-p["k"] * t) - 2 * jnp.exp(-rate * t)
        return [(decay**2).mean(), ((p["w"][0] * x + p["w"][1] - 3 * x - 1) ** 2).mean()]

    start = {"a": jnp.float32(1), "k": jnp.float32(2 * rate), "w": jnp.zeros(2)}
    fit = solve(losses, start, 2, steps=1000)
    assert_close([fit["a"], fit["k"] / rate, fit["w"]], [2, 1, np.array([3, 1])], 0.01)


def test_an_optimizer_with_the_wrong_sign_never_moves():
    params, _, log = problem.train(fb.fbls(2, optimizer=optax.adam(1.0)), PARAMS, BATCHES)
    assert_same_bits(params, PARAMS)
    assert (log["status"] == fb.SearchStatus.NOT_DESCENT).all()


@functools.cache
def step_with_a_scale(split):
    def losses(p, x, y, scale):
        z = problem.encode(p, x)
        fit = problem.heads(p, fb.shared(z) if split else z, y)
        return [fit[0], scale * fit[1]]

    return fb.make_step(losses, TX, donate=False)


def after_a_blow_up(split, factor):
    """The first task's loss when the second's is multiplied by `factor`, and at the end."""
    carry, seen = (PARAMS, TX.init(PARAMS)), []
    for count, batch in enumerate(zip(*BATCHES, strict=True)):
        *carry, _ = step_with_a_scale(split)(*carry, *batch, np.float32(factor if count > 9 else 1))
        if count in (9, STEPS - 1):
            seen.append(problem.losses_of(carry[0], HELD_OUT)[0])
    return seen


@pytest.mark.parametrize(
    ("split", "factor"), [(True, 1e25), (True, np.inf), (True, np.nan), (False, 1e25)]
)
def test_a_task_that_blows_up_for_good_does_not_stop_the_other(split, factor):
    assert after_a_blow_up(split, factor)[1] < 2 * changed()[0]


def test_with_no_split_an_infinite_gradient_leaves_the_other_task_the_searching_steps():
    before, after = after_a_blow_up(False, np.inf)
    assert after < before / 2


def test_a_nan_from_a_users_optimizer_between_searches_reaches_no_parameter():
    spoil = optax.scale_by_schedule(lambda step: jnp.where(step == 20, jnp.nan, 1))
    tx = fb.fbls(2, optimizer=optax.chain(optax.scale_by_adam(), spoil))
    params, _, log = problem.train(tx, PARAMS, BATCHES)
    assert not log["num_trials"][20] and (problem.losses_of(params, HELD_OUT) < 0.02).all()


def test_no_step_is_as_long_as_one_that_the_last_search_refused():
    turn = optax.scale_by_schedule(lambda step: jnp.where(step < 32, -1e-3, 0.1))
    search = fb.scale_by_latent_linesearch(1, max_backtracking_steps=4, latent_radius=None)
    tx, x = fb.multitask(fb.min_norm(1), turn, search, search_every=16), jnp.ones(1)
    step, state, reports = fb.make_step(jnp.square, tx), tx.init(x), []
    for _ in range(34):
        x, state, _ = step(x, state)
        reports.append(fb.diagnostics(state))
    assert [r["step_size"] for r in reports[31:]] == [1, 0, 1 / 16]  # It tried 1, ½, ¼ and ⅛.


def test_a_masked_tasks_nan_inputs_do_not_slow_a_model_with_no_split():
    x, y = problem.make_batch()
    tx, w = fb.fbls(2), jnp.ones((2, 4)) / 4
    step = fb.make_step(
        lambda w, other: [
            ((rows @ w[t] - y[:, t]) ** 2).mean() for t, rows in enumerate((x, other))
        ],
        tx,
        task_mask_fn=lambda _: jnp.array([True, False]),
        donate=False,
    )
    ends = []
    for other in 0 * x, np.nan * x:
        carry = w, tx.init(w)
        for _ in range(20):
            carry = step(*carry, other)[:2]
        ends.append(carry[0])
    assert_close(*ends)


def test_a_large_model_under_shard_map_and_an_empty_stack_can_be_traced():
    tx, params = fb.fbls(1), [jnp.ones((1024, 1024)), jnp.ones((0, 4, 4))]

    def update(params, state, x):
        _, jac = fb.linearize(lambda p: x @ p[0], lambda p, z: [z.mean()], params, axis_name="d")
        return tx.update(jac, state, params)[0]

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("d")), "out_specs": jax.P()}
    inputs = params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((4096, 1024), "f")
    updates = jax.eval_shape(jax.shard_map(update, mesh=mesh, **specs), *inputs)
    assert [u.shape for u in updates] == [p.shape for p in params]
