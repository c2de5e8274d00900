"""The step that picks its program on the host, and what those programs hold."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import fbls_jax as fb
from fbls_jax._base._programs import equations
from tests import problem
from tests.problem import assert_close, assert_same_bits

PARAMS, BATCHES = (
    problem.make_params(3),
    list(zip(*problem.make_batches(40, num_tasks=3), strict=True)),
)
TX = fb.fbls(3, optimizer=optax.scale_by_adam(), search_every=8)
SEARCHES = [*range(17), 24, 32]


def encode(p, x, y):
    return problem.encode(p, x)


def heads(p, z, x, y):
    return problem.heads(p, z, y)


def run(step, carry, batches):
    trials = []
    for batch in batches:
        *carry, _ = step(*carry, *batch)
        trials.append(int(fb.diagnostics(carry[-1])["num_trials"]))
    return carry, trials


def fresh(tx=TX):
    return jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)


@pytest.fixture(scope="module")
def step():
    return fb.make_step(encode, heads, TX)


@pytest.fixture(scope="module")
def expected():
    return problem.train(TX, PARAMS, problem.make_batches(40, num_tasks=3))[0]


def test_matches_a_bare_update_and_donates(step, expected):
    start = fresh()
    (params, _), trials = run(step, start, BATCHES)
    assert list(np.flatnonzero(trials)) == SEARCHES and start[0]["heads"].is_deleted()
    assert_close(params, expected, 1e-4)


def test_resumes_at_the_right_point_of_its_cycle(step):
    saved = jax.device_get(run(step, fresh(), BATCHES[:21])[0])
    whole = run(step, fresh(), BATCHES)[0]
    resumed, trials = run(step, saved, BATCHES[21:])
    assert list(21 + np.flatnonzero(trials)) == SEARCHES[-2:]
    assert_same_bits(resumed, whole)


def test_reads_the_device_only_at_the_start(step, monkeypatch):
    carry = run(step, fresh(), BATCHES[:20])[0]
    monkeypatch.setattr("fbls_jax._make_step.np", None)
    assert run(step, carry, BATCHES[20:])[1][4] > 0


def test_inside_scan(step, expected):
    batches = problem.make_batches(40, num_tasks=3)
    (params, _), _ = jax.lax.scan(lambda c, b: (step(*c, *b)[:2], None), fresh(), batches)
    assert_close(params, expected, 1e-4)


def test_no_encoder_mask_aux_and_shardings():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    step = fb.make_step(
        None,
        lambda p, x, y: (problem.losses_of(p, (x, y)), x.sum()),
        TX,
        has_aux=True,
        task_mask_fn=lambda x, y: jnp.isfinite(y).all(0),
        in_shardings=(whole, whole, split, split),
        out_shardings=whole,
    )
    x, y = BATCHES[0]
    params, state, _, aux = step(*fresh(), x, y.at[:, 2].set(jnp.nan))
    assert params["encoder"].sharding == whole and aux == pytest.approx(float(x.sum()), 1e-4)
    assert list((params["heads"] != PARAMS["heads"]).all(0)) == [True, True, False]
    assert fb.diagnostics(state)["accepted"]


def test_linen(expected):
    step = fb.linen.make_step(encode, heads)
    state = TrainState.create(apply_fn=None, params=fresh()[0], tx=TX)
    for batch in BATCHES:
        state, _ = step(state, *batch)
    assert state.step == 40
    assert_close(state.params, expected, 1e-4)


def test_nnx(expected):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.Dict({name: nnx.Param(kernel) for name, kernel in fresh()[0].items()})
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    step = fb.nnx.make_step(
        lambda m, x, y: jnp.tanh(x @ m.encoder[...]),
        lambda m, z, x, y: ((z @ m.heads[...] - y) ** 2).mean(0),
        model,
        optimizer,
    )
    trials = [
        (step(*b), int(fb.diagnostics(optimizer.opt_state)["num_trials"]))[1] for b in BATCHES
    ]
    assert list(np.flatnonzero(trials)) == SEARCHES and optimizer.step[...] == 40
    assert_close(nnx.state(model), expected, 1e-4)


def lowered(tx, num_tasks, platform, **extra):
    params = {"encoder": jnp.ones((4, 64)), "heads": jnp.ones((64, num_tasks))}
    batch, mask = problem.make_batch(num_tasks, size=256), jnp.ones(num_tasks, bool)
    export = jax.export.export(problem.jitted(tx, **extra), platforms=[platform])
    return export(params, tx.init(params), batch, task_mask=mask).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("num_tasks", "eigenbasis"), [(1, True), (2, False), (3, True), (40, False)]
)
def test_program_between_searches_never_waits(num_tasks, eigenbasis, platform):
    tx = fb.fbls(num_tasks, optimizer=fb.scale_by_matrix_adam(eigenbasis), weight_decay=0.1, clip=1)
    text = lowered(tx, num_tasks, platform, search=False)
    assert not re.findall(r"stablehlo\.(?:while|if|custom_call|cholesky|triangular\w*)\b", text)
    # The choice of a platform leaves a case on a constant, and one with a single branch.
    branch = re.compile(r'^( *)\S.*"stablehlo.case"\(%\d.*\n(?:\1 .*\n)*\1}, {', re.MULTILINE)
    assert not branch.search(text)
    assert num_tasks != 2 or branch.search(lowered(tx, num_tasks, platform, search=None))


def test_bare_update_holds_one_step_and_a_branch_for_each_periodic_part():
    tx = fb.fbls(40)
    params, batch = problem.make_params(40), problem.make_batch(40)
    program = jax.make_jaxpr(lambda s: problem.step(tx, params, s, batch))(tx.init(params))

    def control(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("cond", "while", "scan"):
                yield eqn.primitive.name
            elif "jaxpr" in eqn.params:
                yield from control(getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"]))

    def products(program):
        return [eqn.primitive.name for eqn, _ in equations(program)].count("dot_general")

    searching, plain = (
        jax.make_jaxpr(lambda s, q=q: problem.step(tx, params, s, batch, search=q))(tx.init(params))
        for q in (True, False)
    )
    assert list(control(program.jaxpr)) == [*control(plain.jaxpr), *["cond"] * 4]
    assert products(program) == products(searching)


def test_nan_between_searches_is_refused(step):
    carry = jax.device_get(run(step, fresh(), BATCHES[:18])[0])
    x, y = BATCHES[0]
    params, state, _ = step(*carry, x.at[0, 0].set(jnp.nan), y)
    assert_same_bits((params, state.optimizer), (carry[0], carry[1].optimizer))
    log = fb.diagnostics(state)
    assert (log["status"], log["num_trials"]) == (fb.SearchStatus.NONFINITE, 0)


@pytest.mark.parametrize("num_tasks", [2, 40])
def test_state_has_few_more_arrays_than_adams(num_tasks):
    """The host pays for each on every step."""
    params = [jnp.ones((4, 4)) for _ in range(20)]
    ours, adam = (tx.init(params) for tx in (problem.fbls_on_adam(num_tasks), optax.adam(0.1)))
    assert len(jax.tree.leaves(ours)) <= len(jax.tree.leaves(adam)) + 7


def test_packing_the_state_changes_nothing_that_a_bare_chain_keeps():
    weigh, search = fb.min_norm(3, normalization="running"), fb.scale_by_latent_linesearch(3)
    params, batches = problem.make_params(3), problem.make_batches(5, num_tasks=3)
    whole = fb.skip_nonfinite(fb.multitask(weigh, optax.sgd(0.1), search))
    state = problem.train(whole, params, batches)[1].unpacked()
    chain = problem.train(optax.chain(weigh, optax.sgd(0.1), search), params, batches, search=True)
    problem.assert_close((state.weighting, state.search), chain[1][::2])
