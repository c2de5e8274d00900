"""The direction, against its formulas in NumPy and on inputs that break other code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close


def combine(stacked, num_tasks=2, extra=None, **options):
    tx = fb.min_norm(num_tasks, **options)
    params = jax.tree.map(lambda x: x[0], stacked)
    gradient, state = jax.jit(tx.update)(stacked, tx.init(params), params, **extra or {})
    return gradient, fb.diagnostics(state)


def gradient_of(encoder_fn, heads_fn, params, **options):
    tx = fb.min_norm(2, **options)

    @jax.jit
    def run(params):
        return tx.update(fb.linearize(encoder_fn, heads_fn, params)[1], tx.init(params))

    gradient, state = run(params)
    return gradient, state.weights


@pytest.mark.parametrize(
    ("space", "normalization"),
    [("latent", n) for n in ("none", "l2", "loss", "loss+")] + [("parameter", "l2")],
)
def test_matches_numpy(space, normalization):
    params, (x, y) = problem.make_params(), problem.make_batch()
    gradient, weights = gradient_of(
        lambda p: problem.encode(p, x),
        lambda p, z: problem.heads(p, z, y),
        params,
        space=space,
        normalization=normalization,
    )

    reference = problem.in_numpy(params, (x, y))
    grads = reference.latent if space == "latent" else reference.shared
    norms, losses = np.linalg.norm(grads, axis=(1, 2)), reference.losses
    scale = {"none": np.ones(2), "l2": norms, "loss": losses, "loss+": losses * norms}[
        normalization
    ]
    alpha = problem.two_task_weights(grads / scale[:, None, None])
    assert_close(weights, alpha)
    assert_close(gradient["encoder"], np.tensordot(alpha / scale, reference.shared, 1))
    assert_close(gradient["heads"], reference.heads)


def test_running_norm_skips_zeros_and_clips_spikes():
    tx = fb.min_norm(1, normalization="running")
    state, outputs = tx.init(0.0), []
    for gradient in (2.0, 0.0, 12.0, 1e9):
        output, state = tx.update(jnp.array([gradient]), state)
        outputs.append(output)
    assert_close(outputs, [1, 0, 12 / 7 / (2 / 3) ** 0.5, 20 / (3 / 4) ** 0.5])  # Over √presence.


@pytest.mark.parametrize("normalization", ["none", "l2", "running", "loss", "loss+"])
def test_zero_gradients_give_a_zero_update(normalization):
    extra = {"losses": jnp.zeros(3)}
    gradient, log = combine(jnp.zeros((3, 2)), 3, extra, normalization=normalization)
    assert not gradient.any() and np.isfinite(log["weights"]).all() and log["nonfinite_count"] == 0


def test_negative_loss_does_not_reverse_its_task():
    extra = {"losses": jnp.array([-2.0, 2.0])}
    assert_close(combine(jnp.eye(2), extra=extra, normalization="loss")[0], np.array([0.25, 0.25]))


@pytest.mark.parametrize("split", [lambda z: z, lambda z: {"a": z[:1], "b": (z[1], jnp.arange(3))}])
def test_gram_matrix_covers_the_whole_latent(split):
    def heads(p, z):
        total = sum(leaf.sum() for leaf in jax.tree.leaves(z))
        return [total, -3 * total]

    z = jnp.ones((2, 3, 4, 5))
    _, jac = fb.linearize(split, heads, z)
    np.testing.assert_array_equal(jac.reduce("latent")[0], [[120, -360], [-360, 1080]])
    assert_close(gradient_of(split, heads, z)[1], np.array([0.75, 0.25]))


def test_float16_does_not_overflow():
    gradient, log = combine(300 * jnp.array([[1, 1, 1, 1], [1, -1, 1, -1]], jnp.float16))
    assert gradient.dtype == jnp.float16
    assert_close((gradient, log["weights"]), (np.array([300, 0, 300, 0]), np.array([0.5, 0.5])))


def test_complex_gradients_are_pairs_of_reals():
    gradient, log = combine(jnp.array([1 + 1j, 1 - 1j]))
    assert_close((gradient, log["weights"]), (1, np.array([0.5, 0.5])))


def test_masked_task_is_ignored():
    extra = {"task_mask": jnp.array([True, True, False])}
    gradient, log = combine(jnp.array([[1, 0], [0, 1], [np.nan, 0]]), 3, extra)
    assert_close((gradient, log["weights"]), (np.array([0.5, 0.5]), np.array([0.5, 0.5, 0])))
    assert_close(log["stationarity"], 0.5**0.5)


def test_priority_sets_the_ratio_of_the_slopes():
    grads = jnp.array([[1.0, 0.0], [-0.6, 0.8]])
    slopes = grads @ combine(grads, priorities=[2, 1])[0]
    assert slopes[1] > 0 and slopes[0] == pytest.approx(2 * slopes[1])


@pytest.mark.parametrize("space", ["latent", "parameter"])
def test_tied_and_unused_parameters(space):
    x, _ = problem.make_batch()
    params = {**problem.make_params(), "unused": jnp.ones(3)}

    def heads(p, z):
        return [((z @ p["encoder"].T - x) ** 2).mean(), ((z @ p["heads"]) ** 2).mean()]

    def encode(p):
        return problem.encode(p, x)

    gradient, weights = gradient_of(encode, heads, params, space=space)

    rows = jax.jit(jax.jacrev(lambda p: jnp.array(heads(p, encode(p)))))(params)
    expected = [jnp.tensordot(weights, rows["encoder"], 1), rows["heads"].sum(0), np.zeros(3)]
    assert_close(gradient, expected)
    if space == "parameter":
        assert_close(weights, problem.two_task_weights(np.asarray(rows["encoder"])))


def test_running_weight_fades_with_the_gradient():
    tx = fb.min_norm(2, normalization="running")
    state, update = tx.init(jnp.zeros(2)), jax.jit(tx.update)
    for size in [100.0] * 5 + [1.0] * 200:
        _, state = update(jnp.diag(jnp.array([size, 7.0])), state)
    assert_close(state.weights, np.array([0.1, 1]) / 1.1)


def test_round_robin_masks_hide_no_task_from_the_sampled_correlations():
    grads = np.random.default_rng(0).normal(0.5, 1, (16, 4096)).astype("f")
    tx = fb.min_norm(16, normalization="running")
    state, update = tx.init(grads[0]), jax.jit(tx.update)
    for step in range(100):
        _, state = update(grads, state, task_mask=np.arange(16) >= 1 - step % 2)
    units = grads / np.linalg.norm(grads, axis=1, keepdims=True)
    ours, exact = np.array(state.history.correlations()), units @ units.T
    assert_close(ours[1:, 1:], exact[1:, 1:], 0.01)
    assert_close(ours[0, 1:], exact[0, 1:] / np.sqrt(2), 0.05)  # It met them on half their steps.
