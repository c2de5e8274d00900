"""One loss function with a marked latent, against the same model as two functions."""

import functools
from typing import Any

import equinox as eqx
import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, assert_same_bits

PARAMS, (X, Y) = problem.make_params(3), problem.make_batch(3)
TX = problem.fbls_on_adam(3)


def marked(p, x, y):
    return problem.heads(p, fb.shared(problem.encode(p, x)), y)


def encode(p, x, y):
    return problem.encode(p, x)


def heads(p, z, x, y):
    return problem.heads(p, z, y)


def run(step, params=PARAMS, tx=TX, steps=20):
    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    for _ in range(steps):
        carry = step(*carry, X, Y)[:2]
    return carry[0]


@functools.cache
def split():
    return fb.make_step(encode, heads, TX)


def test_the_mark_changes_nothing_elsewhere():
    plain = jax.jacrev(problem.losses_of)(PARAMS, (X, Y))
    assert_same_bits(jax.jacrev(marked)(PARAMS, X, Y), plain)
    assert fb.shared({"name": "z", "none": None}) == {"name": "z", "none": None}


def test_trains_as_the_split_form_does_and_at_its_cost():
    step = fb.make_step(marked, TX)
    assert_close(run(step), run(split()))
    for search in False, True:
        lowered = (s.program(search).lower(PARAMS, TX.init(PARAMS), X, Y) for s in (step, split()))
        ours, theirs = (each.cost_analysis()["flops"] for each in lowered)
        assert ours == pytest.approx(theirs, 0.02)


def _in_rows(p, x, y):
    return problem.heads(p, jax.vmap(lambda row: fb.shared(problem.encode(p, row)))(x), y)


def _in_halves(p, x, y):
    z = problem.encode(p, x)
    first, (second, _) = fb.shared(z[:8]), fb.shared((z[8:], z.argmax()))
    return problem.heads(p, jnp.vstack([first, second]), y)


@pytest.mark.parametrize(
    "losses_fn",
    [
        jax.jit(marked),
        jax.checkpoint(marked),
        jax.checkpoint(jax.jit(jax.checkpoint(marked))),
        _in_rows,
        _in_halves,
        lambda p, x, y: problem.heads(p, fb.shared(fb.shared(problem.encode(p, x))), y),
    ],
    ids=["jit", "checkpoint", "nested", "vmap", "two marks", "a mark on a mark"],
)
def test_other_places_for_the_mark(losses_fn):
    @jax.jit
    def derivatives(params):
        _, jac = fb.linearize_losses(lambda p: losses_fn(p, X, Y), params)
        assert jac.shared == [True, False] and jac.has_own_head.all()
        return jac.reduce("latent")[0], jac.task_gradients("parameter")["encoder"]

    exact = problem.in_numpy(PARAMS, (X, Y))
    rows = exact.latent.reshape(3, -1)
    assert_close(derivatives(PARAMS), (rows @ rows.T, exact.shared))


def test_a_checkpoint_round_the_mark_still_recomputes():
    def update(p):
        _, jac = fb.linearize_losses(lambda p: jax.checkpoint(marked)(p, X, Y), p)
        return jac.weighted_gradient(jnp.ones(3), False)

    assert jax.jit(update).lower(PARAMS).as_text().count("stablehlo.tanh") == 2


def _with_own_rule(fn, p):
    custom = jax.custom_jvp(fn)
    custom.defjvp(functools.partial(jax.jvp, fn))
    return custom(p)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda f, p: jax.lax.map(lambda _: f(p), jnp.arange(2))[0], "scan"),
        (lambda f, p: jax.lax.cond(X[0, 0] > 0, f, f, p), "cond"),
        (_with_own_rule, "custom_jvp"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(wrap, name):
    with pytest.raises(ValueError, match=f"under {name}.*Mark the value that comes out"):
        fb.linearize_losses(lambda p: wrap(lambda p: marked(p, X, Y), p), PARAMS)


def test_a_ref_beside_a_mark_is_refused():
    def losses(p):
        scale = jax.new_ref(jnp.zeros(()))
        scale[...] = 3.0
        return marked(p, X, Y) * scale[...]

    with pytest.raises(ValueError, match="encoder_fn and heads_fn"):
        fb.linearize_losses(losses, PARAMS)


def test_a_path_round_the_mark_keeps_its_gradient():
    def losses(p):
        z = problem.encode(p, X)
        return problem.heads(p, fb.shared(z) + z**2, Y)

    ours = jax.jit(lambda p: fb.linearize_losses(losses, p)[1].task_gradients("parameter"))(PARAMS)
    assert_close(ours["encoder"], jax.jacrev(losses)(PARAMS)["encoder"])


def test_a_mark_under_shard_map():
    def gradient(p, x, y, axis_name=None):
        _, jac = fb.linearize_losses(lambda p: marked(p, x, y), p, axis_name=axis_name)
        return jac.task_gradients("parameter")

    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        specs = jax.P(), jax.P("data"), jax.P("data")
        fn = jax.shard_map(
            functools.partial(gradient, axis_name="data"), in_specs=specs, out_specs=jax.P()
        )
        sharded = jax.jit(fn)(*jax.device_put((PARAMS, X, Y), specs))
    assert_close(sharded, problem.in_numpy(PARAMS, (X, Y)).shared)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        def block(x):
            x = nn.BatchNorm(False, momentum=0.5)(nn.Dense(8)(x))
            return nn.Dropout(0.2, deterministic=False)(jnp.tanh(x))

        return nn.Dense(3)(block(fb.shared(block(x))))


class State(TrainState):
    batch_stats: Any


def test_linen_statistics_and_dropout_on_both_sides_of_the_mark():
    def losses(params, stats, *, x, key):
        variables = {"params": params, "batch_stats": stats}
        y, new = Net().apply(variables, x, mutable="batch_stats", rngs={"dropout": key})
        return ((y - Y) ** 2).mean(0), new

    key, step = jax.random.key(0), fb.linen.make_step(losses, has_aux=True)
    state = State.create(apply_fn=None, tx=TX, **jax.jit(Net().init)(key, X))
    state = state.replace(batch_stats=flax.core.freeze(state.batch_stats))
    expected = jax.jit(losses)(state.params, state.batch_stats, x=X, key=key)
    state, *outputs = step(state, state.batch_stats, x=X, key=key)
    assert_close((outputs, state.batch_stats), (expected, expected[1]))
    state, _, _ = step(state, state.batch_stats, x=X * jnp.nan, key=key)
    assert_close(state.batch_stats, expected[1])
    for _ in range(12):
        state, last, _ = step(state, state.batch_stats, x=X, key=key)
    assert last.sum() < 0.8 * expected[0].sum()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda old, new: new,
        lambda old, new: (X, {"batch_stats": new}),
        lambda old, new: {"before": old, "updates": {"batch_stats": new}},
    ],
)
def test_linen_statistics_are_found_anywhere_in_aux(wrap):
    def losses(params, stats):
        return (params["x"] - 1) ** 2, wrap(stats, {"mean": stats["mean"] + 1})

    tx = optax.chain(fb.min_norm(2), optax.sgd(0.1))
    variables = {"params": {"x": jnp.zeros(2)}, "batch_stats": {"mean": jnp.ones(())}}
    state = State.create(apply_fn=None, tx=tx, **variables)
    state, _, _ = fb.linen.make_step(losses, has_aux=True)(state, state.batch_stats)
    assert state.batch_stats == {"mean": 2}


def test_slips_with_nnx_name_the_remedy():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"use fb\.nnx\.make_step"):
        fb.make_step(abs, model, optimizer)
    with pytest.raises(TypeError, match=r"pass nnx\.Optimizer"):
        fb.nnx.make_step(abs, model, TX)
    model.eval()
    step = fb.nnx.make_step(lambda m: m(Y).mean(0), model, optimizer)
    model.train()
    with pytest.raises(ValueError, match=r"model\.train\(\) before make_step"):
        step()


def test_nnx_module_with_a_mark():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    def train(*fns):
        rngs = nnx.Rngs(0)
        norm, drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        trunk = nnx.Sequential(nnx.Linear(4, 8, use_bias=False, rngs=rngs), norm, drop, fb.shared)
        model = nnx.Dict(trunk=trunk, out=nnx.Linear(8, 3, rngs=rngs))
        step = fb.nnx.make_step(*fns, model, nnx.Optimizer(model, TX, wrt=nnx.Param))
        return [step(x=X) for _ in range(3)], nnx.state(model, (nnx.Param, nnx.BatchStat))

    def fit(m, z, x):
        return ((m.out(z) - Y) ** 2).mean(0)

    assert_close(train(lambda m, x: fit(m, m.trunk(x), x)), train(lambda m, x: m.trunk(x), fit))


def test_equinox_module_with_a_mark():
    first, last = (eqx.nn.Linear(*sizes, key=jax.random.key(0)) for sizes in [(4, 8), (8, 3)])
    model = eqx.nn.Sequential([first, eqx.nn.Lambda(fb.shared), last])
    arrays, static = eqx.partition(model, eqx.is_array)
    _, jac = fb.linearize_losses(
        lambda p: ((jax.vmap(eqx.combine(p, static))(X) - Y) ** 2).mean(0), arrays
    )
    assert jac.shared == [True, True, False, False]


def test_value_reaches_a_transformation_after_fbls():
    plateau = optax.contrib.reduce_on_plateau(patience=1, factor=0.5)
    tx = optax.chain(TX, plateau)
    step = fb.make_step(marked, tx, donate=False)
    _, state, losses = step(PARAMS, tx.init(PARAMS), X, Y)
    assert state[1].best_value == pytest.approx(float(losses.sum()))
    assert step(PARAMS, state, X, Y, extra_args={"value": 99.0})[1][1].scale == 0.5


def test_lookahead_under_make_step():
    tx = optax.lookahead(TX, 5, 0.5)
    start = optax.LookaheadParams.init_synced(PARAMS)
    slow = run(fb.make_step(marked, tx), start, tx, 5).slow
    assert_close(slow, jax.tree.map(lambda a, b: (a + b) / 2, PARAMS, run(split(), steps=5)))


def test_apply_gradients_takes_a_jacobian():
    @jax.jit
    def step(state):
        _, jac = fb.linearize_losses(lambda p: marked(p, X, Y), state.params)
        return state.apply_gradients(grads=jac)

    state = step(TrainState.create(apply_fn=None, params=PARAMS, tx=TX))
    assert_close(state.params, run(split(), steps=1))


def test_first_slips_are_named():
    with pytest.raises(TypeError, match=r"make_step\(loss_fn, tx\)"):
        fb.make_step(marked)
    with pytest.raises(ValueError, match=r"summed loss will not do"):
        TX.update(PARAMS, TX.init(PARAMS), PARAMS)

    def with_total(p, x, y):
        losses = marked(p, x, y)
        return {**dict(zip("abc", losses, strict=True)), "total": losses.sum()}

    with pytest.raises(ValueError, match=r"'total'\]. If one is a total"):
        run(fb.make_step(with_total, TX))
    with pytest.raises(ValueError, match="would ignore the task mask"):
        tx = optax.GradientTransformation(TX.init, lambda *args: TX.update(*args))
        run(fb.make_step(marked, tx, task_mask_fn=lambda x, y: np.ones(3, bool)))
