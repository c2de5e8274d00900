"""Loss scaling, against the same model in float32."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale

import fbls_jax as fb
from tests import problem
from tests.problem import assert_same_bits

PARAMS, (X, Y) = problem.make_params(), problem.make_batch()
TX = problem.fbls_on_adam(2)


def make_step(dtype, mark):
    def loss_fn(params, x, y):
        params, x = optax.tree.cast((params, x), dtype)
        return (((mark(problem.encode(params, x)) @ params["heads"]) - y) ** 2).mean(0)

    return fb.make_step(loss_fn, TX, donate=False).program(None)


@pytest.fixture(scope="module", params=[fb.shared, lambda z: z], ids=["marked", "unsplit"])
def steps(request):
    return make_step("float16", request.param), make_step("float32", request.param)


def run(step, scales, params=PARAMS, batch=(X, Y)):
    state = TX.init(params)
    for scale in scales:
        params, state, _ = step(params, state, *batch, loss_scale=scale and jnp.float32(scale))
    return params, state


@pytest.mark.parametrize("where", ["heads", "encoder"])
def test_the_scale_saves_a_gradient_that_underflows(steps, where):
    if where == "heads":
        start, scale = ({**PARAMS, "heads": PARAMS["heads"] / 2**14}, (X, Y / 2**14)), 2**24
    else:
        params = {**PARAMS, "encoder": (2 * PARAMS["encoder"]).round()}  # So that z is exact.
        start, scale = (params, (jnp.zeros_like(X).at[0, 0].set(2.0**-24), Y)), 2**14
    unscaled, scaled, exact = (
        run(step, [s], *start) for step, s in [(steps[0], 1), (steps[0], scale), (steps[1], None)]
    )
    assert_same_bits(unscaled[0]["encoder"], start[0]["encoder"])
    momenta = (optax.tree.get(state, "mu")["encoder"] for _, state in (scaled, exact))
    chex.assert_trees_all_close(*map(jnp.linalg.norm, momenta), rtol=0.01)
    norms = (fb.diagnostics(state)["gradient_norms"] for _, state in (scaled, exact))
    chex.assert_trees_all_close(*norms, rtol=0.01)


def test_an_overflow_skips_the_step_and_lowers_the_scale(steps):
    params, state = run(steps[0], [2**10] * 3)
    after, later = run(steps[0], [2**10] * 3 + [2**24])
    assert_same_bits((after, later.optimizer), (params, state.optimizer))
    assert_same_bits(*(s.unpacked().weighting.history for s in (later, state)))
    scaler = DynamicScale(scale=2.0**24, growth_interval=0)
    assert [fb.linen.adjust_scale(scaler, s).scale for s in (later, state)] == [2**23, 2**25]


def test_a_change_of_scale_leaves_the_statistics_alone(steps):
    steady, changing = (run(steps[0], scales) for scales in ([2**10] * 6, [2**12, 2**6] * 3))
    chex.assert_trees_all_close(changing, steady, rtol=0.01, atol=1e-4)


def test_in_float32_the_scale_changes_nothing(steps):
    chex.assert_trees_all_close(*(run(steps[1], [s] * 6) for s in (2**12, None)), atol=1e-5)


def test_the_heads_stay_apart():
    def losses(p):
        return problem.heads(p, fb.shared(problem.encode(p, X)), Y)

    jac = fb.linearize_losses(losses, PARAMS, loss_scale=8.0)[1]
    assert jac.shared == [True, False] and jax.numpy.all(jac.has_own_head)


def test_an_absent_task_leaves_the_encoders_pass_scaled():
    def gradient(dtype, **options):
        def losses(p):
            p = optax.tree.cast(p, dtype)
            errors = fb.shared(problem.encode(p, X.astype(dtype))) @ p["heads"] - Y
            rows = jnp.ones_like(Y).at[:, 1].set(0)
            return 2.0**-22 * (rows * errors**2).sum(0) / rows.sum(0)

        tx, jac = fb.min_norm(2), fb.linearize_losses(losses, PARAMS, **options)[1]
        return tx.update(jac, tx.init(PARAMS))[0]["encoder"]

    ours = jax.jit(lambda: gradient("float16", loss_scale=2.0**26))()
    exact = jax.jit(lambda: gradient("float32"))()
    assert jnp.linalg.norm(ours - exact) < 0.01 * jnp.linalg.norm(exact)


def test_a_state_that_cannot_show_an_overflow_is_refused():
    with pytest.raises(ValueError, match="cannot tell an overflow"):
        fb.linen.adjust_scale(DynamicScale(), problem.searched(optax.sgd(1)).init(PARAMS))
