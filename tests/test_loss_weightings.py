"""The weightings that read only the losses, against their papers' formulas in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp, softmax

import fbls_jax as fb
from fbls_jax import weightings
from tests import problem
from tests.problem import assert_close
from tests.programs import array_sizes

STEPS, PREFERENCE = 120, np.array([0.2, 0.3, 0.5])
_noise = np.random.default_rng(0).normal(0, 0.1, (STEPS, 3))
LOSSES = [0.1, 1, 5] * np.exp(_noise - np.outer(range(STEPS), [0, 0.01, 0.04]))
PARAMS, BATCH = problem.make_params(3), problem.make_batch(3)


def slope(fn, x):
    return np.array([fn(x + h) - fn(x - h) for h in 1e-6 * np.eye(len(x))]) / 2e-6


def adam():
    mean = square = step = 0

    def direction(gradient):
        nonlocal mean, square, step
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        step += 1
        return mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)

    return direction


def kendall(history):
    def objective(losses, s):
        return np.sum(losses / (2 * np.exp(s)) + s / 2)

    s, direction = np.zeros(3), adam()
    for losses in history:
        yield slope(functools.partial(objective, s=s), losses)
        s = s - 0.025 * direction(slope(functools.partial(objective, losses), s))


def liu_2019(history):
    means = history.reshape(-1, 10, 3).mean(1)
    for epoch in np.arange(len(history)) // 10:
        yield 3 * softmax(means[epoch - 1] / means[epoch - 2] / 2) if epoch > 1 else np.ones(3)


def liu_2023(history, afters=None):
    logits, direction = np.zeros(3), adam()
    afters = np.roll(history, -1, 0) if afters is None else afters
    for losses, after in zip(history, afters, strict=True):
        z = softmax(logits)
        yield z / losses / (z / losses).sum()
        delta = slope(softmax, logits) @ (np.log(losses) - np.log(after))
        logits = logits - 0.025 * direction(delta + 1e-3 * logits)


def lin(history):
    for losses in history:
        yield slope(lambda f: 0.5 * logsumexp(PREFERENCE * (f + 1) / 0.5), losses)


def lin_normalized(history):
    nadir = history[16:20].mean(0)
    yield from 1 / history[:20]
    for losses in history[20:]:
        yield slope(lambda f: 3 * 0.5 * logsumexp(np.log(PREFERENCE * f / nadir) / 0.5), losses)


_stch = functools.partial(weightings.smooth_tchebycheff, 0.5, preference=PREFERENCE)
CASES = {
    "uncertainty": (weightings.uncertainty(), kendall),
    "dwa": (weightings.dwa(period=10), liu_2019),
    "famo": (weightings.famo(), liu_2023),
    "tchebycheff": (_stch(normalize=False, min_losses=-1.0), lin),
    "tchebycheff_normalized": (_stch(warmup_steps=20), lin_normalized),
}
every_case = pytest.mark.parametrize("name", CASES)


@functools.cache
def _runner(name):
    tx = fb.combine_tasks(3, CASES[name][0])

    def step(state, inputs):
        return tx.update(jnp.eye(3), state, losses=inputs[0], task_mask=inputs[1])[::-1]

    return jax.jit(lambda *inputs: jax.lax.scan(step, tx.init(jnp.zeros(3)), inputs))


def weights_over(name, losses, masks=True):
    """Each step's weights, as the gradient of tasks whose own are the unit vectors."""
    state, weights = _runner(name)(losses, np.broadcast_to(masks, losses.shape))
    assert state.nonfinite_count == 0
    return np.asarray(weights)


@every_case
def test_follows_the_published_formulas(name):
    expected = list(CASES[name][1](LOSSES))
    np.testing.assert_allclose(weights_over(name, LOSSES), expected, rtol=3e-4)


def test_famo_takes_the_losses_after_a_step_on_its_own_batch():
    tx = fb.combine_tasks(3, weightings.famo(min_losses=2.0))
    afters = LOSSES * np.random.default_rng(1).uniform(0.9, [1, 0.99, 0.98], LOSSES.shape)

    def step(state, inputs):
        return tx.update(jnp.eye(3), state, losses=inputs[0], losses_after=inputs[1])[::-1]

    inputs = LOSSES + 2, np.roll(afters, 1, 0) + 2
    _, weights = jax.lax.scan(step, tx.init(jnp.zeros(3)), inputs)
    np.testing.assert_allclose(weights, list(liu_2023(LOSSES, afters)), rtol=1e-3)


@every_case
def test_a_task_that_joins_late_leaves_no_trace_until_then(name):
    masks = np.arange(STEPS)[:, None] >= [0, 0, 55]
    weights = weights_over(name, np.where(masks, LOSSES, np.nan), masks)
    assert (weights == weights_over(name, LOSSES, masks)).all()
    assert ((weights > 0) == masks).all()


@every_case
@pytest.mark.parametrize("low", [0, -3])
def test_a_loss_that_is_not_above_its_bound_is_weighted_as_a_penalty(name, low):
    bound = CASES[name][0].min_losses
    weights = weights_over(name, np.where([True, True, False], LOSSES, bound + low))
    others = weights_over(name, LOSSES, [True, True, False])[:, :2]
    assert_close(weights[:, :2], others)
    assert_close(weights[:, 2], np.average(others, 1, LOSSES[:, :2] - bound))
    assert (weights_over(name, np.full_like(LOSSES, bound + low)) == 1).all()


@every_case
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_extreme_losses_give_finite_weights(name, scale):
    weights = weights_over(name, LOSSES * [1, 1, scale])
    assert (weights >= 0).all() and (weights.sum(1) > 0).all()


def constant(*weights):
    return weightings.LossWeighting(
        lambda _: (), lambda losses, state, mask: (jnp.array(weights), None, state)
    )


def combined(tx, heads, params=PARAMS, encoder=True, **extra):
    def run(params):
        encode = functools.partial(problem.encode, x=BATCH[0].astype(params["heads"].dtype))
        if encoder:
            _, jac = fb.linearize(encode, heads, params)
        else:
            _, jac = fb.linearize_losses(lambda p: heads(p, encode(p)), params)
        return tx.update(jac, tx.init(params), params, **extra)

    return jax.jit(run)(params)


def squares(params, z):
    return problem.heads(params, z, BATCH[1])


def by_hand(*weights):
    exact = problem.in_numpy(PARAMS, BATCH)
    return {"encoder": np.tensordot(weights, exact.shared, 1), "heads": exact.heads * weights}


@pytest.mark.parametrize("encoder", [True, False])
def test_weights_the_heads_and_a_masked_nan_reaches_nothing(encoder):
    labels = BATCH[1].at[:, 1].set(np.nan)

    def heads(params, z):
        return dict(zip("abc", problem.heads(params, z, labels), strict=True))

    tx, mask = fb.combine_tasks(3, constant(2.0, 3, 5)), {"c": True, "b": False, "a": True}
    gradient, state = combined(tx, heads, encoder=encoder, task_mask=mask)
    assert_close(gradient, by_hand(2, 0, 5))
    assert_close(state.stationarity, optax.tree.norm(by_hand(2, 0, 5)))


@pytest.mark.parametrize("space", ["jacobian", "stacked"])
def test_a_task_with_no_rows_is_left_out_but_another_nan_skips_the_step(space):
    tx = fb.combine_tasks(3, constant(2.0, 3, 5))

    @jax.jit
    def run(rows, offset):
        def heads(params, z):
            errors = (z @ params["heads"] - BATCH[1]) ** 2
            return (errors * rows).sum(0) / (16 * rows) + offset

        losses, jac = fb.linearize(lambda p: problem.encode(p, BATCH[0]), heads, PARAMS)
        if space == "stacked":
            jac = jax.jacrev(lambda p: problem.losses_of(p, BATCH) * rows)(PARAMS)
        return tx.update(jac, tx.init(PARAMS), PARAMS, losses=losses)

    gradient, state = run(np.array([1.0, 0, 1]), np.zeros(3))
    assert_close(gradient, by_hand(2, 0, 5))
    assert state.active.tolist() == [True, False, True] and state.nonfinite_count == 0
    for inputs in (np.ones(3), np.array([0, np.nan, 0])), (np.zeros(3), np.zeros(3)):
        gradient, state = run(*inputs)
        assert optax.tree.norm(gradient) == 0 and state.nonfinite_count == 1


def test_penalties_get_the_one_weight_that_gives_the_tasks_the_same_total():
    def heads(params, z):
        tasks = dict(zip(["a", "b", "kl"], squares(params, z), strict=True))
        return {**tasks, "l2": (params["heads"] ** 2).sum() / 2}

    tx = fb.combine_tasks(4, constant(2.0, 3, 5, 7), penalties=["kl"])
    gradient, state = combined(tx, heads)
    plain = np.average([2, 3], weights=problem.in_numpy(PARAMS, BATCH).losses[:2])
    expected = by_hand(2, 3, plain)
    assert_close(gradient, {**expected, "heads": expected["heads"] + plain * PARAMS["heads"]})
    assert state.weights.tolist() == [2, 3, 0, 0]


def test_bounds_go_by_name():
    tx = fb.combine_tasks(2, weightings.famo(min_losses={"b": -4.0, "a": 0.0}))
    update = jax.jit(lambda losses: tx.update(jnp.eye(2), tx.init(jnp.zeros(2)), losses=losses))
    assert_close(update({"a": 1.0, "b": -1.0})[0], np.array([0.75, 0.25]))
    with pytest.raises(ValueError, match=r"min_losses=.* does not match the losses"):
        update({"a": 1.0, "c": -1.0})


def test_weights_too_large_for_float16_do_not_overflow_its_backward_pass():
    def heads(params, z):
        return squares(params, z).astype(jnp.float16)

    gradient, _ = combined(fb.combine_tasks(3, constant(1e6, 2e6, 0)), heads)
    assert_close(optax.tree.scale(1e-6, gradient), by_hand(1, 2, 0), 1e-3)


def test_a_gradient_too_large_for_float16_skips_the_step():
    tx, stacked = fb.combine_tasks(2, constant(1e6, 1)), jnp.eye(2, dtype=jnp.float16)
    gradient, state = jax.jit(tx.update)(stacked, tx.init(stacked[0]), losses=[1.0, 1.0])
    assert not gradient.any() and state.nonfinite_count == 1


def test_a_latent_update_pulls_back_to_the_same_gradient():
    tx = fb.combine_tasks(3, constant(2.0, 3, 5), pull_back=False)
    update, _ = combined(tx, squares)
    assert_close(update.latent, np.tensordot([2, 3, 5], problem.in_numpy(PARAMS, BATCH).latent, 1))
    assert_close(update.heads, {"encoder": np.zeros((4, 8)), "heads": by_hand(2, 3, 5)["heads"]})


def test_fbls_keeps_the_weights_and_clips_their_gradient():
    seen = optax.GradientTransformation(optax.tree.zeros_like, lambda g, *_: (g, g))
    options, whole = {"weighting": constant(2.0, 3, 5), "optimizer": seen}, by_hand(2, 3, 5)
    _, state = combined(fb.fbls(3, **options), squares, search=False)
    assert_close(state.optimizer[1], optax.tree.scale(1 / optax.tree.norm(whole), whole))
    _, state = combined(fb.fbls(3, clip=1e3, **options), squares, search=False)
    assert_close(state.optimizer[1], by_hand(2, 3, 5))


@every_case
def test_the_program_has_the_products_of_a_plain_step_and_no_branch(name):
    def plain(params, batch):
        return jax.value_and_grad(lambda p: problem.losses_of(p, batch).sum())(params)

    tx = fb.multitask(fb.combine_tasks(3, CASES[name][0]), optax.sgd(0.1))
    step = fb.make_step(
        lambda p, x, y: problem.encode(p, x), lambda p, z, x, y: problem.heads(p, z, y), tx
    ).program(True)
    inputs = PARAMS, jax.eval_shape(tx.init, PARAMS), *BATCH
    ours, theirs = step.lower(*inputs).as_text(), jax.jit(plain).lower(PARAMS, BATCH).as_text()
    products = functools.partial(re.findall, r"dot_general.*-> (tensor<.*>)")
    assert sorted(products(ours)) == sorted(products(theirs)) != []
    assert not re.search(r"stablehlo\.(while|case|if)\b", ours)
    assert max(array_sizes(step, *inputs)) == 16 * 8  # The latent, once.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.combine_tasks(2, weightings.dwa(), normalization="l2"), "leave out normal"),
        (lambda: fb.combine_tasks(2, weightings.famo).init(0.0), r"call it, as in famo\(\)"),
        (lambda: fb.combine_tasks(2, weightings.dwa()).update(np.eye(2), None), "losses=losses"),
        (lambda: fb.combine_tasks(2, _stch()).init(0.0), "one number per task"),
        (lambda: weightings.moving_average(weightings.famo()), "reads the losses"),
        (lambda: weightings.dwa(period=0.5), "period=0.5"),
        (lambda: weightings.smooth_tchebycheff(0), "mu=0"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
