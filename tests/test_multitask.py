"""`multitask`, and the options and public parts of `fbls`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close, assert_same_bits

PARAMS, BATCHES = problem.make_params(), problem.make_batches(40)
X, Y = problem.make_batch()


def jacobian_at(params, heads=problem.heads):
    return fb.linearize(lambda p: problem.encode(p, X), lambda p, z: heads(p, z, Y), params)[1]


def gradient_of(tx, heads, params=PARAMS, **extra):
    return jax.jit(lambda p: tx.update(jacobian_at(p, heads), tx.init(p), p, **extra))(params)


def test_update_writes_to_no_argument():
    tx, other = fb.fbls_sgd(2, 0.5), fb.min_norm(2)

    @jax.jit
    def twice(params):
        jac, state = jacobian_at(params), tx.init(params)
        first = tx.update(jac, state, params)
        other.update(jac, other.init(params)._replace(weights=jnp.full(2, jnp.nan)))
        with pytest.raises(dataclasses.FrozenInstanceError):
            jac.values = None
        return first, tx.update(jac, state, params)

    assert_same_bits(*twice(PARAMS))


def test_fbls_can_be_rebuilt_from_public_parts():
    cosine = optax.cosine_decay_schedule(1.0, 40)
    rebuilt = fb.multitask(
        fb.balance_tasks(2),
        optax.chain(fb.scale_by_matrix_adam(), fb.scale_by_initial_size(), optax.scale(-1)),
        fb.scale_by_latent_linesearch(
            2,
            max_learning_rate=0.1,
            max_backtracking_steps=4,
            latent_radius=1.0,
            pretrained_radius=0.3,
            schedule=fb.warmup_schedule(cosine),
        ),
        search_every=16,
    )
    assert_same_bits(
        *(problem.train(tx, PARAMS, BATCHES)[0] for tx in (rebuilt, fb.fbls(2, cosine)))
    )


def test_learning_rate_is_the_one_applied():
    signs = optax.stateless(lambda g, _: jax.tree.map(jnp.sign, g))
    shape = optax.linear_schedule(3e-4, 1e-4, 20)
    tx = fb.fbls(2, shape, optimizer=signs, warmup_steps=4, max_learning_rate=0.01)
    step, params, state = problem.jitted(tx), PARAMS, tx.init(PARAMS)
    for count, batch in zip(range(20), zip(*BATCHES, strict=True), strict=False):
        new, state, _ = step(params, state, batch)
        log, moved = fb.diagnostics(state), abs(new["heads"] - params["heads"])
        np.testing.assert_allclose(moved / PARAMS["heads"].std(), log["learning_rate"], rtol=1e-3)
        multiplier = min((count + 1) / 4, 1) * (1 - count / 30)
        assert log["learning_rate"] == pytest.approx(float(log["step_size"]) * multiplier, 1e-4)
        params = new


def test_multipliers_scale_and_freeze_under_weight_decay():
    def moves(multipliers):
        tx = fb.fbls(2, weight_decay=0.1, multipliers=multipliers, optimizer=optax.identity())
        return gradient_of(tx, problem.heads, search=False)[0]

    whole, parts = moves(None), moves(lambda params: {"encoder": 0, "heads": 0.25})
    assert_same_bits(optax.apply_updates(PARAMS, parts)["encoder"], PARAMS["encoder"])
    np.testing.assert_allclose(parts["heads"], whole["heads"] / 4, rtol=1e-5)


def test_weight_decay_follows_its_mask_and_spares_frozen_weights():
    def updates(**options):
        tx = fb.fbls(2, optimizer=optax.identity(), **options)
        update, state = gradient_of(tx, problem.heads, params, search=False)
        return jax.tree.map(
            lambda u, p: u / p.std() / fb.diagnostics(state)["learning_rate"], update, params
        )

    params = {**PARAMS, "frozen": PARAMS["heads"]}
    mask = {"encoder": True, "heads": False, "frozen": True}
    extra = optax.tree.sub(updates(weight_decay=0.5, mask=mask), updates())
    assert_close(extra, [-0.5 * PARAMS["encoder"], 0, 0], 1e-4)


def test_clip_and_weighting():
    tx = fb.fbls(2, optimizer=optax.identity(), clip=1e-3, weighting=fb.weightings.fixed)
    update, state = gradient_of(tx, problem.heads, search=False)
    log = fb.diagnostics(state)
    clipped = jax.tree.map(lambda u, p: u / p.std() / log["learning_rate"], update, PARAMS)
    assert optax.tree.norm(clipped) == pytest.approx(1e-3, 1e-4)
    assert_close(log["weights"], 0.5)


def test_lookahead_and_partition_have_a_way():
    labels = {"encoder": "matrix", "heads": "adam"}
    rules = {"matrix": fb.scale_by_matrix_adam(), "adam": optax.scale_by_adam()}
    tx = optax.lookahead(fb.fbls(2, optimizer=optax.partition(rules, labels)), 5, 0.5)

    def step(carry, _):
        updates, state = tx.update(jacobian_at(carry[0].fast), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = optax.LookaheadParams.init_synced(PARAMS)
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=100)
    assert (problem.losses_of(params.slow, (X, Y)) < problem.losses_of(PARAMS, (X, Y)) / 4).all()


def test_partition_takes_labels_that_are_a_tree_prefix():
    params = {"encoder": [PARAMS["encoder"], jnp.zeros(8)], "heads": PARAMS["heads"]}
    rules = {"matrix": fb.scale_by_matrix_adam(), "adam": optax.scale_by_adam()}

    def first_step(encoder):
        tx = fb.fbls(2, optimizer=optax.partition(rules, {"encoder": encoder, "heads": "matrix"}))
        step = problem.jitted(
            tx, encode=lambda p, x: x @ p["encoder"][0] + p["encoder"][1], search=False
        )
        return step(params, tx.init(params), (X, Y))[0]

    assert_same_bits(first_step("adam"), first_step(["adam", "adam"]))


def test_skipped_steps_are_counted_in_a_row_with_their_cause():
    tx = fb.fbls(2, optax.linear_schedule(1, 0, 3), optimizer=optax.scale_by_adam())
    step, carry, seen = problem.jitted(tx), (PARAMS, tx.init(PARAMS)), []
    for y, present in [(Y, 1), (Y * jnp.nan, 1), (Y, 0), (Y, 1), (Y, 1), (Y, 1), (Y, 1)]:
        before = carry[0]
        *carry, _ = step(*carry, (X, y), task_mask=jnp.full(2, present, bool))
        log = fb.diagnostics(carry[1])
        assert log["accepted"] == (carry[0]["heads"] != before["heads"]).any()
        seen.append((fb.SearchStatus(int(log["status"])).name, int(log["skipped_in_a_row"])))
    moved = "ACCEPTED", 0
    assert seen == [
        moved,
        ("NONFINITE", 1),
        ("NO_STEP", 2),
        moved,
        moved,
        ("NO_STEP", 1),
        ("NO_STEP", 2),
    ]


def test_small_steps_add_up_in_bfloat16():
    tx, x = fb.multitask(fb.min_norm(1), optax.sgd(1e-4)), jnp.ones(3, "bfloat16")

    def step(carry, _):
        updates, state = tx.update(
            fb.linearize_losses(lambda x: [x.sum()], carry[0])[1], carry[1], carry[0]
        )
        assert updates.dtype == "bfloat16"
        return (carry[0] + updates, state), None

    assert_close(np.float32(jax.lax.scan(step, (x, tx.init(x)), length=2000)[0][0]), 0.8, 0.01)


@pytest.mark.parametrize("normalization", ["none", "running"])
@pytest.mark.parametrize("reads_latent", [False, True])
def test_penalty_stands_to_a_task_as_in_a_plain_sum(normalization, reads_latent):
    def heads(p, z, y):
        extra = 0.3 * ((z if reads_latent else p["encoder"]) ** 2).sum()
        return {"fit": problem.heads(p, z, y)[0], "extra": extra}

    tx = fb.min_norm(2, normalization=normalization, penalties=["extra"] if reads_latent else None)
    ours, state = gradient_of(tx, heads)
    plain = jax.grad(lambda p: sum(heads(p, problem.encode(p, X), Y).values()))(PARAMS)
    ratio = ours["encoder"] / plain["encoder"]
    np.testing.assert_allclose(ratio, ratio.mean() if normalization == "running" else 1, rtol=1e-3)
    assert list(state.weights) == [0, 1]


@pytest.mark.parametrize("form", ["segments", "one-hot", "list"])
def test_task_with_no_rows_sits_out(form):
    ids = jnp.arange(16) % 2

    def heads(p, z, y):
        errors = ((z @ p["heads"] - y) ** 2)[:, 0]
        own = ids == jnp.arange(3)[:, None]
        if form == "one-hot":
            return (own * errors).sum(1) / own.sum(1)
        if form == "list":
            return [(rows * errors).sum() / rows.sum() for rows in own]
        return jax.ops.segment_sum(errors, ids, 3) / jax.ops.segment_sum(jnp.ones(16), ids, 3)

    updates, state = gradient_of(fb.fbls(3, optimizer=optax.scale_by_adam()), heads)
    log = fb.diagnostics(state)
    assert log["accepted"] and not log["nonfinite_count"] and log["weights"][2] == 0
    assert_close(
        updates,
        gradient_of(fb.fbls(2, optimizer=optax.scale_by_adam()), lambda *a: heads(*a)[:2])[0],
    )


@pytest.mark.parametrize("num_tasks", [3, 12, 40])
@pytest.mark.parametrize("masked", [False, True])
def test_weights_between_searches_follow_the_exact_ones(num_tasks, masked):
    rng = np.random.default_rng(num_tasks)
    start, end = rng.normal(0.15, 1, (2, num_tasks, 64)).astype("f")
    tx = fb.min_norm(num_tasks, normalization="running")
    update, state, excess = jax.jit(tx.update, static_argnames="search"), tx.init(start[0]), []
    for count in range(160):
        mask = (rng.random(num_tasks) < 0.7 if masked else True) | (np.arange(num_tasks) == 0)
        grads = start + count / 160 * (end - start) + rng.normal(size=start.shape).astype("f") / 2
        exact = update(grads, state, task_mask=mask)[1].weights
        _, state = update(grads, state, task_mask=mask, search=count < 16 or count % 16 == 0)
        if count < 16:
            continue
        # The same adjustment multiplies both, so compare the norms that the solvers reached.
        scale = np.asarray(state.history.adjust(jnp.ones(num_tasks)))
        ours, best = (
            w / w.sum() for w in (np.array(state.weights) / scale, np.array(exact) / scale)
        )
        cosines = np.asarray(state.history.correlations())
        excess.append(np.sqrt(ours @ cosines @ ours / (best @ cosines @ best)) - 1)
    assert max(excess) < 0.03
