"""Linen, NNX, Equinox and plain pytrees."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, searched

PARAMS, BATCHES = problem.make_params(), problem.make_batches(5)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


def squares(prediction, y):
    return ((prediction - y) ** 2).mean(0)


@pytest.fixture(scope="module", params=[problem.fbls_on_adam, lambda n: fb.fbls_sgd(n, 4.0)])
def tx_and_expected(request):
    tx = request.param(2)
    return tx, problem.train(tx, PARAMS, BATCHES)[0]


def test_linen(tx_and_expected):
    tx, expected = tx_and_expected
    encoder, heads = nn.Dense(8, use_bias=False), nn.Dense(2, use_bias=False)

    @jax.jit
    def step(state, x, y):
        _, jac = fb.linearize(
            lambda p: jnp.tanh(encoder.apply(p["encoder"], x)),
            lambda p, z: squares(heads.apply(p["heads"], z), y),
            state.params,
        )
        return fb.linen.apply_jacobian(state, jac)

    params = {name: {"params": {"kernel": kernel}} for name, kernel in PARAMS.items()}
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    for batch in zip(*BATCHES, strict=True):
        state = step(state, *batch)
    assert state.step == 5
    assert_close(state.params, expected, 1e-6)


def test_nnx(nnx, tx_and_expected):
    tx, expected = tx_and_expected
    model = nnx.Dict({name: nnx.Param(kernel) for name, kernel in PARAMS.items()})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        _, jac = fb.nnx.linearize(
            lambda m: jnp.tanh(x @ m.encoder[...]), lambda m, z: squares(z @ m.heads[...], y), model
        )
        optimizer.update(model, jac)

    for batch in zip(*BATCHES, strict=True):
        step(model, optimizer, *batch)
    assert_close(nnx.state(model), expected, 1e-6)
    assert fb.diagnostics(optimizer.opt_state)["accepted"]


def test_equinox(tx_and_expected):
    tx, expected = tx_and_expected
    model = eqx.nn.MLP(
        4, 2, 8, 1, jnp.tanh, use_bias=False, use_final_bias=False, key=jax.random.key(0)
    )
    model = eqx.tree_at(
        lambda m: [x.weight for x in m.layers], model, [w.T for w in PARAMS.values()]
    )
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def encode(p, x):
        model = eqx.combine(p, static)
        return model.activation(jax.vmap(model.layers[0])(x))

    def heads(p, z, y):
        return squares(jax.vmap(eqx.combine(p, static).layers[1])(z), y)

    params = problem.train(tx, params, BATCHES, encode=encode, heads=heads)[0]
    assert_close(jax.tree.map(jnp.transpose, params), expected, 1e-6)


# Each trial reports its dropout mask. The batch has mean 1 and the running mean starts at 0.
X = jnp.tile(jnp.array([[0.0], [2.0]]), (8, 4))
FOUR_TRIALS = searched(optax.sgd(1.0), 1, max_learning_rate=1e3, max_backtracking_steps=4)


def report(masks, dropped):
    jax.debug.callback(lambda mask: masks.append(np.asarray(mask).tobytes()), dropped == 0)
    return [(dropped**2).mean()]


def test_linen_statistics_advance_once():
    norm, dropout, masks = (
        nn.BatchNorm(False, momentum=0.9),
        nn.Dropout(0.5, deterministic=False),
        [],
    )
    variables = norm.init(jax.random.key(0), X)
    # A Python iterator would give a fresh key each time that the function ran.
    keys = map(jax.random.key, range(9))

    @jax.jit
    def step(params):
        _, jac, stats = fb.linearize(
            lambda p: norm.apply({**variables, "params": p}, X, mutable="batch_stats"),
            lambda p, z: report(masks, dropout.apply({}, z, rngs={"dropout": next(keys)})),
            params,
            has_aux="encoder",
        )
        return stats, FOUR_TRIALS.update(jac, FOUR_TRIALS.init(params), params, jacobian=jac)[1]

    stats, state = step(variables["params"])
    jax.effects_barrier()
    assert fb.diagnostics(state)["num_trials"] == 4 and len(masks) == 6 and len(set(masks)) == 1
    assert_close(stats["batch_stats"]["mean"], np.full(4, 0.1))


def test_nnx_statistics_and_counters_advance_once(nnx):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Dict(
            norm=nnx.BatchNorm(4, momentum=0.9, rngs=rngs), drop=nnx.Dropout(0.5, rngs=rngs)
        )

    masks, model, plain = [], make(), make()

    def encode(m):
        return m.drop(m.norm(X))

    @nnx.jit
    def step(model, optimizer):
        losses, jac = fb.nnx.linearize(encode, lambda m, z: report(masks, m.drop(z)), model)
        fb.nnx.update(optimizer, model, jac)
        return losses

    optimizer = nnx.Optimizer(model, FOUR_TRIALS, wrt=nnx.Param)
    losses = step(model, optimizer)
    jax.effects_barrier()
    assert len(masks) == 6 and len(set(masks)) == 1
    assert_close(losses, (plain.drop(encode(plain)) ** 2).mean())
    assert_close(model.norm.mean[...], np.full(4, 0.1))
    assert model.drop.rngs.count[...] == plain.drop.rngs.count[...] == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_nnx_head_that_closes_over_the_module_is_refused(nnx, compiled):
    model = nnx.Dict({name: nnx.Param(jnp.copy(kernel)) for name, kernel in PARAMS.items()})
    optimizer = nnx.Optimizer(model, fb.fbls(2), wrt=nnx.Param)

    def functions(outer):
        return lambda m: X @ m.encoder[...], lambda m, z: (z @ outer.heads[...]).mean(0)

    step = nnx.jit(lambda model: fb.nnx.linearize(*functions(model), model)[0])
    with pytest.raises(ValueError, match=r"\['heads'\] is read from a module"):
        fb.nnx.make_step(*functions(model), model, optimizer)() if compiled else step(model)


@pytest.mark.parametrize("weighting", [fb.frank_wolfe, fb.weightings.dwa()])
def test_linen_fp8_variables_are_overwritten_as_by_apply_gradients(weighting):
    layer, (x, y) = nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp), problem.make_batch(8)
    variables = layer.init(jax.random.key(0), x)
    tx = fb.multitask(fb.combine_tasks(1, weighting), optax.sgd(0.1))
    ours, plain = (
        TrainState.create(apply_fn=None, params=variables, tx=t) for t in (tx, optax.sgd(0.1))
    )
    step = fb.linen.make_step(
        lambda p: layer.apply(p, x), lambda p, z: [squares(z, y).sum()], donate=False
    )
    grads = jax.jit(jax.grad(lambda p: squares(layer.apply(p, x), y).sum()))(variables)
    assert_close(step(ours)[0].params, plain.apply_gradients(grads=grads).params, 1e-3)
