"""Parts with periodic work, and bare chains of parts against `multitask`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem, test_contract
from tests.problem import assert_close, assert_same_bits

PARAMS = problem.make_params(3)
Status = fb.SearchStatus


def on_adam(n):
    search = fb.scale_by_latent_linesearch(n)
    return fb.min_norm(n, normalization="running"), optax.adam(0.01), search


def eventful_run(tx, split):
    """The third task has no rows on steps 3 to 7, and then come a NaN label and a NaN gradient."""
    x, y = problem.make_batches(14, num_tasks=3)
    rows = np.ones(y.shape, "f")
    rows[3:8, :, 2] = 0
    batches = x, y.at[9, 0, 1].set(jnp.nan), rows, np.arange(14) != 11

    def step(carry, batch):
        x, y, rows, healthy = batch

        def losses(p):
            z = problem.encode(p, x)
            z = fb.shared(z) if split else z
            kink = 1e-3 * jnp.sqrt(jnp.square(z * healthy).sum())
            first, *rest = (rows * (z @ p["heads"] - y) ** 2).sum(0) / rows.sum(0)
            return [first + kink, *rest]

        jac = fb.linearize_losses(losses, carry[0])[1]
        updates, state = tx.update(jac, carry[1], carry[0], jacobian=jac)
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (params, fb.diagnostics(state)["status"])

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), batches)[1]


@pytest.mark.parametrize(
    ("parts", "wrap", "split"),
    [
        (test_contract.parts, lambda tx: tx, True),
        (test_contract.parts, lambda tx: tx, False),
        (on_adam, fb.skip_nonfinite, True),
    ],
)
def test_bare_chain_trains_as_multitask_does(parts, wrap, split):
    bare = eventful_run(wrap(optax.chain(*parts(3))), split)
    assert_close(bare, eventful_run(fb.multitask(*parts(3)), split), 2e-4)
    assert bare[1].tolist() == [Status.NONFINITE if i in (9, 11) else 0 for i in range(14)]


def test_a_foreign_optimizers_momentum_moves_nothing_on_a_bad_batch():
    params, status = eventful_run(optax.chain(*on_adam(3)), True)
    assert status.tolist() == [Status.NONFINITE if i in (9, 11) else 0 for i in range(14)]
    assert_same_bits(params["encoder"][8], params["encoder"][9])


@pytest.mark.parametrize("compiled", ["one program", "two programs"])
def test_a_new_part_refreshes_on_the_steps_that_search(compiled):
    """It records the step of each refresh, and skips one with the rest of the chain."""

    def update(updates, state, params):
        return updates, {**state, "step": state["step"] + 1}

    def refresh(updates, state, params, **extra_args):
        return {**state, "seen": state["seen"].at[state["step"]].set(True)}

    start = {"step": jnp.int32(0), "seen": jnp.zeros(40, bool)}
    part = fb.periodic(optax.GradientTransformation(lambda _: start, update), refresh)
    tx = fb.multitask(fb.min_norm(3), optax.chain(part, optax.sgd(0.01)), search_every=8)
    step = fb.make_step(problem.losses_of, tx, donate=False)
    step = step.program(None) if compiled == "one program" else step
    carry, (x, y) = (PARAMS, tx.init(PARAMS)), problem.make_batch(3)
    for count in range(40):
        *carry, _ = step(*carry, (x * jnp.nan if count == 24 else x, y))
    assert np.flatnonzero(carry[1].optimizer[0]["seen"]).tolist() == [*range(17), 31]


def test_the_radius_of_trained_weights_holds_on_the_steps_own_batch():
    """Each batch has inputs of its own, so momentum cannot move its latent, and a gradient does."""

    def losses(w, column):
        z = fb.shared(w[column])
        return jnp.square(z).sum(keepdims=True) / 2

    def ceiling(join):
        search = fb.scale_by_latent_linesearch(1, pretrained_radius=0.3, pretrained=True)
        tx = join(fb.min_norm(1), optax.sgd(1.0, 0.9), search)
        step, w = fb.make_step(losses, tx), jax.random.normal(jax.random.key(0), (16, 8))
        carry = w, tx.init(w)
        for column in range(16):
            *carry, _ = step(*carry, column)
        return fb.diagnostics(carry[1])["step_size"]

    # The gradient is z, so a step of η moves z by η of its spread.
    for join in optax.chain, fb.multitask:
        assert ceiling(join) == pytest.approx(0.3 * 1.15**-0.75, rel=0.02)


@pytest.mark.parametrize(
    ("size", "rate", "radius"),
    [(2, 0.99, 0.9), (0.6, 0.99, 0.54), (0.05, 0.99, 0.4), (2, 1.01, 0.4)],
)
def test_the_radius_of_random_weights_is_their_size_over_a_usual_start(size, rate, radius):
    def losses(params):
        z = fb.shared(params["z"] + 0 * params["matrix"].sum())
        return jnp.square(z).sum(keepdims=True) / 2

    radii = {"latent_radius": 0.9, "pretrained_radius": 0.4, "pretrained": False}
    search = fb.scale_by_latent_linesearch(1, max_learning_rate=rate, **radii)
    tx = optax.chain(fb.min_norm(1), optax.scale(-1), search)
    params = {"z": jnp.array([1.0, -1.0]), "matrix": jnp.full((16, 16), size / 4)}
    _, state, _ = fb.make_step(losses, tx)(params, tx.init(params))
    # The gradient is z, so a step of η moves z by η of its spread.
    assert rate * state[-1].memory.ceiling == pytest.approx(radius, rel=1e-3)
