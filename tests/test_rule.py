"""The parts of the default rule, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from fbls_jax._base._matrices import Layout
from fbls_jax._base._programs import multiplications, uses
from fbls_jax.search._pretrained import look_trained
from fbls_jax.transforms._eigenbasis import cholesky_qr
from fbls_jax.transforms._orthogonal import newton_schulz, orthogonalize
from tests import problem

RNG = np.random.default_rng(0)


def directions(tx, grads, **extra):
    def step(state, g):
        update, state = tx.update(g, state, **extra)
        return state, update

    return np.asarray(jax.lax.scan(step, tx.init(grads[0]), grads)[1])


def nesterov_adam(grads, memory=20):
    m, v = 0, 0
    for t, g in enumerate(np.float64(grads)):
        fast, slow = 1 / min(2 + t / 10, memory), 1 / min(1 + t, 10 + t / 10, 100)
        m, v = m + fast * (g - m), v + slow * (g**2 - v)
        yield (m + fast * (g - m)) / np.sqrt(v)


def test_vector_gets_nesterov_adam_with_a_growing_memory():
    grads = RNG.normal(1, 1, (1000, 3)).astype("f")
    ours = directions(fb.scale_by_matrix_adam(), grads)
    np.testing.assert_allclose(ours, list(nesterov_adam(grads, 100)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (3, 8, 16), (16, 2, 4), (3, 3, 4, 8)])
def test_matrix_gets_the_polar_factor_of_adams_step(shape):
    grads = RNG.normal(size=(5, *shape)).astype("f")
    ours = directions(fb.scale_by_matrix_adam(False), grads)[-1].reshape(Layout.guess(shape).shape)
    for own, adam in zip(ours, list(nesterov_adam(grads))[-1].reshape(ours.shape), strict=True):
        u, values, vt = np.linalg.svd(adam, full_matrices=False)
        expected = 2 * np.sqrt((values**2).mean()) * u @ vt
        assert np.linalg.norm(own - expected) < 0.05 * np.linalg.norm(expected)


def test_pretrained_leaves_the_singular_values_as_they_are():
    grads, tx = RNG.normal(size=(5, 32, 32)).astype("f"), fb.scale_by_matrix_adam(False, True)
    np.testing.assert_allclose(directions(tx, grads) / 2, list(nesterov_adam(grads)), atol=1e-4)


def test_eigenbasis_whitens_correlated_gradients():
    left, right = (np.linalg.qr(RNG.normal(size=(n, n)))[0] for n in (6, 4))
    scales = np.outer(np.geomspace(1, 100, 6), np.geomspace(1, 10, 4))
    noise = np.float32(left @ (scales * RNG.normal(size=(3000, 6, 4))) @ right.T)
    sizes = (left.T @ directions(fb.scale_by_matrix_adam(), noise)[1000:] @ right).std(0)
    assert sizes.max() < 3 * sizes.min()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), (1, 1, 1)),
        ((7,), (1, 1, 7)),
        ((12, 768, 3072), (12, 768, 3072)),
        ((768, 12, 64), (1, 768, 768)),
        ((3, 3, 64, 128), (1, 576, 128)),
        ((128, 64, 3, 3), (1, 128, 576)),
    ],
)
def test_matrix_shape(shape, expected):
    assert Layout.guess(shape).shape == expected


def test_state_of_a_large_transformer_is_under_one_and_a_half_times_adams():
    shapes = (768, 2304), (768, 768), (768, 3072), (3072, 768), (50_000, 768)
    params = [jax.ShapeDtypeStruct(shape, "f") for shape in shapes]
    ours, adam = (jax.eval_shape(tx.init, params[:4]) for tx in (fb.fbls(4), optax.adam(1)))
    ours, adam = (sum(x.size for x in jax.tree.leaves(state)) for state in (ours, adam))
    assert ours < 1.5 * adam
    assert not jax.eval_shape(fb.scale_by_matrix_adam().init, params[4]).sides


@pytest.mark.parametrize("side", [128, 129, 257])
def test_a_gradient_in_few_directions_is_whitened_in_blocks_of_any_size(side):
    """Two directions a thousand times as strong as the rest end with a few times their step."""
    rng = np.random.default_rng(0)
    strong = np.linalg.qr(rng.normal(size=(side, 2)))[0]
    noise = rng.normal(size=(300, side, 4)) + 1000 * strong @ rng.normal(size=(300, 2, 4))
    steps = directions(fb.scale_by_matrix_adam(pretrained=True), np.float32(noise))[200:]
    assert (strong.T @ steps).std() < 3 * steps.std()  # Adam has √(side / 2) times.


def test_a_narrow_matrix_moves_its_features_as_far_in_three_blocks_as_in_one():
    def move(width):
        rng, strengths = np.random.default_rng(0), np.geomspace(1, 1e-3, 16)[:, None]
        inputs, outputs = np.float32(strengths * rng.normal(size=(2, 16, width)))
        grads = inputs.T @ rng.normal(size=(96, 16, 16)).astype("f") @ outputs
        steps = directions(fb.scale_by_matrix_adam(), grads)[32:] / width**0.5
        return (inputs @ steps).std() / inputs.std()

    assert move(384) == pytest.approx(move(128), rel=0.2)


def step_of(layer, params, rows):
    """The third direction, for a loss whose gradients are given and a batch of `rows`."""
    tx, grads = fb.scale_by_matrix_adam(), np.random.default_rng(0).normal(size=(3, *params.shape))
    _, jac = fb.linearize(lambda w: layer(jnp.ones((rows, 64)), w), lambda w, z: [z.sum()], params)
    return directions(tx, np.float32(grads), jacobian=jac)[-1]


def test_neighbouring_batches_take_neighbouring_steps():
    batches = 1, 32, 255, 256, 4096
    steps = [step_of(jnp.matmul, jnp.eye(64), rows) for rows in batches]
    lengths = np.linalg.norm(steps, axis=(1, 2))
    np.testing.assert_allclose(lengths / lengths[0], [1, 1, 8**0.25, 8**0.25, 2], 0.01)
    spectral = np.linalg.norm(steps, 2, axis=(1, 2)) / lengths
    assert (np.diff(spectral) < 1e-3).all() and spectral[-1] < spectral[0] / 1.5

    def ragged(x, w):
        return jax.lax.ragged_dot(x, w, jnp.array([len(x)]))

    np.testing.assert_allclose(step_of(ragged, jnp.eye(64)[None], 256)[0], steps[3], atol=0.01)


def test_each_matrix_has_the_batch_that_uses_it():
    def forward(p):
        x = jnp.take(p["table"], np.zeros((5, 7), int), axis=0) + p["places"]
        x, _ = jax.lax.scan(lambda x, w: (x @ w.astype("bfloat16"), None), x, p["stack"])
        return jax.checkpoint(lambda w: x.mean(1) @ w.T)(p["pooled"])

    shapes = {"table": (99, 8), "places": (7, 8), "stack": (3, 8, 8), "pooled": (4, 8)}
    params = {name: jnp.ones(shape) for name, shape in {**shapes, "unused": (64, 64)}.items()}
    counts = dict(zip(sorted(params), uses(forward, params), strict=True))
    assert counts == pytest.approx({"table": 0, "places": 0, "stack": 35, "pooled": 5, "unused": 0})


@pytest.mark.parametrize(
    ("shape", "axes", "order", "stack"),
    [
        ((3, 4, 16), ((0, 1), 2), (0, 1, 2), (1, 12, 16)),
        ((2, 16, 3, 4), (1, (2, 3)), (0, 1, 2, 3), (2, 16, 12)),
        ((16, 20, 8), (0, -1), (1, 0, 2), (20, 16, 8)),
    ],
)
def test_stated_axes_decide_which_matrices_are_orthogonal(shape, axes, order, stack):
    numbers = {"kernel": optax.contrib.MuonDimensionNumbers(*axes), "rest": None}
    tx = fb.fbls(1, weight_dimension_numbers=lambda _: numbers)
    params = {"kernel": jnp.zeros(shape), "rest": [jnp.zeros((4, 4))]}
    pull = jax.tree.map(lambda x: RNG.normal(size=(1, *x.shape)).astype("f"), params)
    assert list(tx.init(params).optimizer[1].sides) == ["0"]
    rule = fb.scale_by_matrix_adam(False, weight_dimension_numbers=numbers)
    step, _ = rule.update(jax.tree.map(lambda x: x[0], pull), rule.init(params))
    values = np.linalg.svd(step["kernel"].transpose(order).reshape(stack), compute_uv=False)
    assert (values.max(1) < 1.2 * values.min(1)).all()
    np.testing.assert_allclose(step["rest"][0], 0.01 * 0.75 * np.sign(pull["rest"][0][0]), 1e-5)


@pytest.mark.parametrize("axes", [(0, 2), (0, 0), ((0, 1), -1)])
def test_axes_that_a_kernel_lacks_are_refused_by_its_name(axes):
    numbers = optax.contrib.MuonDimensionNumbers(*axes)
    with pytest.raises(ValueError, match=r"params\['w'\], of shape \(4, 4\)"):
        fb.fbls(2, weight_dimension_numbers=numbers).init({"w": jnp.eye(4)})


@pytest.mark.parametrize("extra", [(2**18,), (512, 512)])
def test_small_matrix_is_rotated_whatever_stands_beside_it(extra):
    grads, tx = RNG.normal(size=(5, 8, 8)).astype("f"), fb.scale_by_matrix_adam(pretrained=False)

    def step(state, g):
        update, state = tx.update([g, jnp.zeros(extra)], state)
        return state, update[0]

    beside = jax.lax.scan(step, tx.init([grads[0], jnp.zeros(extra)]), grads)[1]
    np.testing.assert_allclose(beside, directions(tx, grads), atol=0.02)


@pytest.mark.parametrize(
    "init",
    [
        jax.nn.initializers.normal(0.02),
        jax.nn.initializers.uniform(),
        jax.nn.initializers.orthogonal(),
        jax.nn.initializers.zeros,
    ],
)
def test_random_weights_are_told_from_trained_ones(init):
    random = [init(jax.random.key(n), (64, n)) for n in (16, 64, 256)]
    assert not look_trained(random).any()
    spike = [np.outer(*(RNG.normal(size=n) for n in w.shape)) for w in random]
    trained = [w + (w.std() + 1e-3) * s for w, s in zip(random, spike, strict=True)]
    assert look_trained(trained).all()


def test_new_heads_on_a_trained_encoder_take_the_whole_rate_and_trained_ones_do_not():
    rng = np.random.default_rng(0)
    x, encoder, new = rng.normal(size=(3, 32, 32)).astype("f")
    tx = fb.fbls(
        2, lambda _: 1.0, pretrained=True, optimizer=optax.scale_by_sign(), warmup_steps=2000
    )
    step = fb.make_step(
        lambda p: jnp.sin(x @ p["encoder"]),  # So sensitive that the radius must lower the rate.
        lambda p, z: ((z @ p["heads"] / 32 - x) ** 2).reshape(-1, 2).mean(0),
        tx,
        donate=False,
    )
    for heads, is_new in (new, True), (new + np.outer(x[0], x[1]), False):
        params = {"encoder": encoder, "heads": heads}
        state = tx.init(params)
        for _ in range(20):
            before, (params, state, _) = params, step(params, state)
        rate, whole = fb.diagnostics(state)["learning_rate"], 0.1 * 20 / 2000
        assert 0 < rate < whole / 2
        moves = {k: abs(params[k] - before[k]).max() for k in params}
        np.testing.assert_allclose(moves["encoder"], rate * encoder.std(), rtol=0.02)
        expected = (whole if is_new else rate) * heads.std()
        np.testing.assert_allclose(moves["heads"], expected, rtol=0.02)


def warm_up(schedule):
    steps = jnp.arange(2001)
    ramp = fb.warmup_schedule(schedule)(steps) / fb.warmup_schedule(schedule, 0)(steps)
    return float(1 / ramp[0])


@pytest.mark.parametrize(("run", "length"), [(30, 10), (100, 32), (10_000, 500), (1_000_000, 2000)])
def test_warm_up_lasts_a_twentieth_of_a_cosine_run_within_limits(run, length):
    assert warm_up(optax.cosine_decay_schedule(1.0, run)) == pytest.approx(length, rel=0.1)


def test_warm_up_changes_smoothly_with_the_schedules_floor():
    below, above = (warm_up(optax.cosine_decay_schedule(1.0, 10_000, a)) for a in (0.49, 0.51))
    assert above == pytest.approx(below, rel=0.1)


def test_only_the_schedules_shape_counts():
    unit, real = (optax.warmup_cosine_decay_schedule(0, peak, 70, 1000) for peak in (1.0, 3e-4))
    steps = jnp.arange(1000)
    np.testing.assert_allclose(*(fb.warmup_schedule(s)(steps) for s in (unit, real)), atol=1e-4)


@pytest.mark.parametrize("floor", [0, 0.7])
def test_a_schedule_is_not_read_past_the_end_of_its_run(floor):
    def formula(t):
        return floor + (1 - floor) * (1 - t / 1000) ** 2

    steps = jnp.arange(300, 1000)
    np.testing.assert_allclose(fb.warmup_schedule(formula)(steps), formula(steps), atol=1e-6)
    assert fb.warmup_schedule(formula)(5000) == 1


def test_a_ragged_product_counts_as_a_use_of_its_weights():
    x, experts, groups = jnp.ones((32, 8)), jnp.ones((2, 8, 4)), jnp.array([20, 12])
    assert multiplications(jax.lax.ragged_dot, x, experts, groups) == 32 * 8 * 4


@pytest.mark.skipif(problem.imitating(), reason="It checks the choice of route")
def test_an_accelerators_bfloat16_route_gives_the_polar_factor():
    x = RNG.normal(size=(24, 40)).astype("f")
    whole = jax.jit(lambda x: orthogonalize([Layout.guess(x.shape)], [24], [x], [jnp.ones(())]))
    for platform in "cpu", "cuda", "tpu":
        program = jax.export.export(whole, platforms=[platform])(x).mlir_module()
        assert ("bf16" in program) == (platform != "cpu")
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    found = np.float32(newton_schulz(jnp.bfloat16(x / np.linalg.norm(x))[None])[0])
    assert np.linalg.norm(found - u @ vt) < 0.1 * np.linalg.norm(u @ vt)


@pytest.mark.parametrize("condition", [1, 1e4, 1e8])
def test_an_accelerators_qr_is_numpys(condition):
    left, right = np.linalg.qr(RNG.normal(size=(2, 3, 128, 128)))[0]
    x = np.float32(left * np.geomspace(1, 1 / condition, 128) @ right)
    q, expected = np.array(jax.jit(cholesky_qr)(x)), np.linalg.qr(np.float64(x))[0]
    np.testing.assert_allclose(q.mT @ q, np.tile(np.eye(128), (3, 1, 1)), atol=1e-4)
    np.testing.assert_allclose(abs((q * expected).sum(1))[:, :32], 1, atol=1e-3)


def test_a_schedule_may_start_below_zero():
    assert fb.warmup_schedule(lambda t: jnp.minimum((t - 1) / 100, 1.0))(500) == 1


def test_the_accelerators_routes_take_the_same_steps(monkeypatch):
    """Equal layers are stacked there, QR is by Cholesky, and the trials run side by side."""
    rng = np.random.default_rng(0)
    params = [jnp.asarray(rng.normal(size=(8, 8)) / 3, "f") for _ in range(4)]
    x = rng.normal(size=(4, 64, 8)).astype("f")

    def moves():
        def loss_fn(p, x):
            z = fb.shared(jnp.tanh(jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]) @ p[2]))
            return ((z @ p[3] - jnp.sin(x)) ** 2).mean(0)[:2]

        tx = fb.fbls(2)
        step, carry = fb.make_step(loss_fn, tx, donate=False), (params, tx.init(params))
        for batch in x:
            *carry, _ = step(*carry, batch)
        return np.array(carry[0]) - np.array(params)

    expected = moves()
    monkeypatch.setattr(jax.lax, "platform_dependent", problem.as_on_an_accelerator)
    jax.clear_caches()
    errors = np.linalg.norm(moves() - expected, axis=(1, 2))
    jax.clear_caches()
    assert (errors < 0.05 * np.linalg.norm(expected, axis=(1, 2))).all()
