"""The task balance of `fbls`: its formulas in NumPy, and what it promises over several seeds."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from fbls_jax._base._programs import multiplications
from fbls_jax.weightings._shares import resolve_conflicts
from tests import problem, setups
from tests.problem import assert_close, assert_same_bits


def settled(rows, steps=40, **options):
    """The state after the same stacked gradients on every step."""
    tx, rows = fb.balance_tasks(len(rows), **options), jnp.asarray(rows, float)
    return jax.lax.scan(lambda s, _: tx.update(rows, s)[::-1], tx.init(rows[0]), length=steps)[0]


def test_a_task_keeps_its_share_however_many_resemble_it():
    assert_close(settled([[1, 0], [2, 0], [300, 1], [0, 1]]).weights, np.full(4, 0.25))


def test_tasks_that_cancel_each_other_get_more():
    weights = settled([[1, 0, 0], [-0.5, 0.75**0.5, 0], [0, 0, 1]]).weights
    pair = 1 / (1 - 0.9 * 0.5)
    assert_close(weights, np.array([pair, pair, 1]) / (2 * pair + 1))


@pytest.mark.parametrize("num_tasks", [1, 2, 5, 60])
def test_conflicts_are_resolved_above_a_floor(num_tasks):
    units = np.random.default_rng(num_tasks).normal(size=(num_tasks, 3))
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    against = np.maximum(-units @ units.T, 0)
    rows = np.maximum(against.sum(1), 1)
    matrix = np.eye(num_tasks) - 0.9 * against / np.sqrt(np.outer(rows, rows))
    relief, info = jax.jit(resolve_conflicts)(np.float32(units @ units.T))
    assert info.converged and (relief > 1 - 1e-5).all()
    assert_close(relief, np.linalg.solve(matrix, np.ones(num_tasks)), 1e-4)


@pytest.mark.parametrize(
    ("heads", "fall", "ratio"),
    [
        (lambda p, z: p * z, 1.5, 1.5),
        (lambda p, z: [p[0] * z[0], p[1] * z[1]], 1.5, 1.5),
        (lambda p, z: p * z, 1000, 2),
        (lambda p, z: z, 8, 8**-0.25),
        (lambda p, z: p.sum() * z, 8, 8**-0.25),
    ],
    ids=["columns", "separate", "limit", "no head", "common head"],
)
def test_progress_raises_the_share_only_of_a_task_with_its_own_head(heads, fall, ratio):
    tx, params = fb.balance_tasks(2), {"encoder": jnp.ones(2), "heads": jnp.ones(2)}

    def step(state, size):
        def losses(p, z):
            return jnp.asarray(heads(p["heads"], z)) * jnp.array([size, 1])

        return tx.update(fb.linearize(lambda p: p["encoder"], losses, params)[1], state)[::-1]

    sizes = jnp.append(jnp.full(20, float(fall)), jnp.ones(1500))
    weights = jax.lax.scan(step, tx.init(params), sizes)[0].weights
    assert weights[0] / weights[1] == pytest.approx(ratio, 0.01)


def test_a_weight_penalty_leaves_each_task_its_own_head():
    def heads(p, z):
        return [*(p["heads"] * z), optax.tree.norm(p, squared=True)]

    _, jac = fb.linearize(lambda p: p["z"], heads, {"z": jnp.ones(2), "heads": jnp.ones(2)})
    assert jac.has_own_head.tolist() == [True, True, False]


def test_a_hard_batch_is_cut_to_the_usual_length():
    tx, rows = fb.balance_tasks(2), jnp.eye(2)
    gradient, _ = tx.update(rows * jnp.array([10, 1]), settled(rows, 2000))
    assert jnp.linalg.norm(gradient) == pytest.approx(0.5**0.5, 0.1)


@pytest.mark.parametrize("make", [fb.balance_tasks, fb.min_norm])
def test_priorities_follow_their_schedules(make):
    tx = make(2, priorities={"late": optax.linear_schedule(0, 1, 2), "steady": 1})
    state, slopes = tx.init(jnp.zeros(2)), []
    for _ in range(4):
        gradient, state = tx.update(jnp.eye(2), state, losses={"late": 1.0, "steady": 1.0})
        slopes.append(gradient[0] / gradient[1])
    assert_close(slopes, [0, 0.5, 1, 1])


@pytest.mark.parametrize("make", [fb.balance_tasks, fb.min_norm])
def test_a_negative_priority_is_refused(make):
    with pytest.raises(ValueError, match="priorities"):
        make(2, priorities=[lambda step: step - 1, 1])
    tx = make(2, priorities=[lambda step: 1.0 - 2 * step, 1])
    gradient, state = tx.update(jnp.eye(2), tx.update(jnp.eye(2), tx.init(jnp.zeros(2)))[1])
    assert not gradient.any() and state.nonfinite_count == 1


def fit(tx, encode, heads, params, key, steps):
    """Trains on a new key each step. With no `encode` there is no split."""

    def step(carry, key):
        if encode:
            _, jac = fb.linearize(lambda p: encode(p, key), lambda p, z: heads(p, z, key), carry[0])
        else:
            _, jac = fb.linearize_losses(lambda p: heads(p, key), carry[0])
        updates, state = tx.update(jac, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), jac.values

    (params, _), losses = jax.lax.scan(
        step, (params, tx.init(params)), jax.random.split(key, steps)
    )
    return params, losses


def dense_layers(key, *sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(k, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for k, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def forward(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


@pytest.mark.parametrize("form", ["own heads", "one output", "no split"])
def test_more_priority_gives_a_lower_loss(form):
    """Two noisy targets share a latent that is too narrow for both."""

    def encode(p, key):
        return forward(p["encoder"], jax.random.normal(key, (32, 4)))

    def heads(p, z, key):
        x = jax.random.normal(key, (32, 4))
        y = jnp.sin(x[:, :1] + x[:, 1:3]) + 0.3 * jax.random.normal(
            jax.random.fold_in(key, 1), (32, 2)
        )
        return (((z * p["heads"] if form == "own heads" else z) - y) ** 2).mean(0)

    @jax.jit
    def run(priority, key):
        tx = fb.fbls(2, optax.cosine_decay_schedule(1.0, 400), priorities=[priority, 1])
        params = {"encoder": dense_layers(key, 4, 8, 1), "heads": jnp.ones(2)}
        halves = (
            (None, lambda p, k: heads(p, encode(p, k), k))
            if form == "no split"
            else (encode, heads)
        )
        return fit(tx, *halves, params, key, 400)[1][-100:].mean(0)

    keys = jax.random.split(jax.random.key(0), 5)
    losses = np.array([np.mean([run(2.0**p, key) for key in keys], 0) for p in range(-3, 4)])
    assert (np.diff(losses[:, 0]) < 0).all() and (np.diff(losses[:, 1]) > 0).all()


def test_a_real_task_at_its_minimum_is_not_taken_for_rounding():
    """u″ = −(3π)² sin 3πx on fixed points, whose residual gets very small."""
    x = jnp.linspace(-1, 1, 128)[:, None]

    @jax.jit
    def error(scale, key):
        def losses(p, _):
            def slope(u):
                return lambda x: jax.jvp(u, (x,), (jnp.ones_like(x),))[1]

            u = functools.partial(forward, p)
            residual = slope(slope(u))(x) + (3 * jnp.pi) ** 2 * jnp.sin(3 * jnp.pi * x)
            return [scale * (residual**2).mean(), (u(x[::127]) ** 2).mean()]

        tx = fb.fbls(2, optax.cosine_decay_schedule(1.0, 1500))
        params, _ = fit(tx, None, losses, dense_layers(key, 1, 32, 32, 1), key, 1500)
        return jnp.linalg.norm(forward(params, x) - jnp.sin(3 * jnp.pi * x)) / 8

    keys = jax.random.split(jax.random.key(0), 3)
    errors = np.array([[error(2.0**p, key) for key in keys] for p in (0, 7, 20)])
    assert (np.median(errors, 1) < 1e-3).all()
    np.testing.assert_allclose(errors[1:], errors[[0, 0]], rtol=0.01)


def test_rounding_does_no_harm_with_no_split():
    program = setups.Program(split=False)
    noisy, clean = (setups.over_seeds(program, **k)["fits"] for k in ({"rounding": 1}, {}))
    assert (np.median(noisy, 0) < 1.5 * np.median(clean, 0)).all()


def test_a_rare_noisy_task_keeps_up_with_adam():
    mix = np.random.default_rng(0).normal(size=(10, 3)) / 3

    def data(key, size):
        x, noise = jax.random.normal(key, (2, size, 10))
        return x, jnp.sin(x @ mix) + 0.1 * noise[:, :3]

    def heads(p, z, y):
        return jnp.stack(
            [((forward(h, z)[:, 0] - y[:, t]) ** 2).mean() for t, h in enumerate(p["heads"])]
        )

    def encode(p, x):
        return jnp.tanh(forward(p["encoder"], x))

    @functools.partial(jax.jit, static_argnums=0)
    def run(adam, rate, key):
        shape = optax.cosine_decay_schedule(1.0, 2500)
        tx = optax.adam(lambda step: rate * shape(step)) if adam else fb.fbls(3, shape)

        def step(carry, count):
            (params, state), (x, y) = carry, data(jax.random.fold_in(key, count), 32)
            mask = jnp.array([True, True, count % 40 == 39])
            if adam:
                grads = jax.grad(lambda p: (mask * heads(p, encode(p, x), y)).sum())(params)
                updates, state = tx.update(grads, state)
                return (optax.apply_updates(params, updates), state), None
            return problem.step(tx, *carry, (x, y), encode=encode, heads=heads, task_mask=mask)[
                :2
            ], None

        first, *rest = jax.random.split(key, 4)
        params = {
            "encoder": dense_layers(first, 10, 40, 24),
            "heads": [dense_layers(k, 24, 8, 1) for k in rest],
        }
        params = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(2500))[0][0]
        x, y = data(jax.random.key(99), 2048)
        return heads(params, encode(params, x), y)[2]

    keys = jax.random.split(jax.random.key(0), 10)
    ours = np.array([run(False, 0.0, key) for key in keys])
    adam = min((np.array([run(True, r, key) for key in keys]) for r in (0.01, 0.03)), key=np.mean)
    assert ours.max() < 1.5 * adam.max()


class TestNoSplit:
    PARAMS, BATCH = problem.make_params(8), problem.make_batch(8)

    def update(self, tx, state, losses_of=problem.losses_of, **extra):
        _, jac = fb.linearize_losses(lambda p: losses_of(p, self.BATCH), self.PARAMS)
        return tx.update(jac, state, self.PARAMS, **extra)

    def test_first_step_is_that_of_the_stacked_gradients(self):
        tx = fb.balance_tasks(8)
        rows = jax.jacrev(problem.losses_of)(self.PARAMS, self.BATCH)
        norms = np.sqrt(sum((np.asarray(r) ** 2).sum((1, 2)) for r in rows.values()))
        _, state = update = jax.jit(functools.partial(self.update, tx))(tx.init(self.PARAMS))
        assert_close(state.history.mean_norms, norms)
        assert_close(
            update[0], {k: np.tensordot(state.weights / norms, r, 1) for k, r in rows.items()}
        )

    def test_an_ordinary_step_multiplies_no_more_than_a_plain_gradient(self):
        tx = problem.fbls_on_adam(8)
        ours = multiplications(lambda s: self.update(tx, s, search=False), tx.init(self.PARAMS))
        plain = jax.grad(lambda p: problem.losses_of(p, self.BATCH).sum())
        assert ours == multiplications(plain, self.PARAMS)

    @pytest.mark.parametrize("separate", [False, True])
    def test_measures_less_often_where_that_costs_more(self, separate):
        def own_passes(p, batch):
            return [problem.losses_of(p, (batch[0] + t, batch[1]))[t] for t in range(8)]

        tx, ages = problem.fbls_on_adam(8), []
        losses_of = own_passes if separate else problem.losses_of
        update, state = jax.jit(lambda s: self.update(tx, s, losses_of)[1]), tx.init(self.PARAMS)
        for _ in range(200):
            state = update(state)
            ages.append(int(state.unpacked().weighting.weighting_state.age))
        steps = np.flatnonzero(np.array(ages) == 1)
        assert list(steps[:16]) == list(range(16)) and not (steps[16:] % 16).any()
        assert max(ages) <= 17 if separate else max(ages) >= 32

    def test_make_step_matches_a_bare_update(self):
        tx = problem.fbls_on_adam(8)
        step = fb.make_step(None, lambda p, *batch: problem.losses_of(p, batch), tx, donate=False)
        carry = start = self.PARAMS, tx.init(self.PARAMS)
        for _ in range(70):
            carry = step(*carry, *self.BATCH)[:2]
        bare = jax.lax.scan(lambda c, _: (step(*c, *self.BATCH)[:2], None), start, length=70)[0]
        assert_close(carry[0], bare[0], 1e-3)

    @pytest.mark.parametrize("search", [False, True])
    def test_nan_labels_of_a_masked_task_and_a_bad_batch_reach_nothing(self, search):
        def unlabelled(p, batch):
            return problem.losses_of(p, (batch[0], batch[1].at[:, 0].set(jnp.nan)))

        tx = problem.fbls_on_adam(8)
        update = jax.jit(
            functools.partial(self.update, tx), static_argnames=("losses_of", "search")
        )
        _, state = update(tx.init(self.PARAMS), search=True)
        options = {"task_mask": jnp.arange(8) > 0, "search": search}
        assert_close(update(state, losses_of=unlabelled, **options)[0], update(state, **options)[0])
        step, after = update(state, losses_of=unlabelled, search=search)
        assert not optax.tree.norm(step) and fb.diagnostics(after)["nonfinite_count"] == 1
        assert_same_bits(*(s.unpacked().weighting.history for s in (after, state)))

    @pytest.mark.parametrize(
        "other",
        [lambda q: 1e3 * (q - jax.lax.stop_gradient(q)), lambda q: 1e3 * q],
        ids=["zero loss", "ordinary"],
    )
    def test_weights_stay_level_between_measurements(self, other):
        tx, q = fb.balance_tasks(2), jnp.ones(2)

        def step(state, _):
            jac = fb.linearize_losses(lambda q: [other(q[0]), q[1] ** 2], q)[1]
            return tx.update(jac, state)[::-1]

        assert_close(jax.lax.scan(step, tx.init(q), length=100)[1], 0.5, 1e-4)

    def test_a_task_with_no_gradient_keeps_its_norm(self):
        tx, q = fb.balance_tasks(2), jnp.ones(2)

        def step(state, _):
            jac = fb.linearize_losses(lambda q: [q @ q, 3 + jax.nn.relu(q[0] - 5)], q)[1]
            return tx.update(jac, state)[::-1]

        assert jax.lax.scan(step, tx.init(q), length=100)[0].history.mean_norms[1] == 3

    def test_the_search_finds_slopes_where_forward_mode_gives_nan(self):
        q = jnp.array([4.0, -1.0])
        jac = fb.linearize_losses(lambda q: [jnp.sqrt(jax.nn.relu(q)).sum()], q)[1]
        assert jac.forward_slopes(jnp.ones(2)) == 0.25

    def test_the_search_finds_slopes_through_a_rule_with_no_forward_mode(self):
        tanh = jax.custom_vjp(jnp.tanh)
        tanh.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

        def custom(p, batch):
            return problem.heads(p, tanh(batch[0] @ p["encoder"]), batch[1])

        @functools.partial(jax.jit, static_argnums=0)
        def slopes(losses_of):
            _, jac = fb.linearize_losses(lambda p: losses_of(p, self.BATCH), self.PARAMS)
            return jac.forward_slopes(self.PARAMS)

        assert_close(slopes(custom), slopes(problem.losses_of))
