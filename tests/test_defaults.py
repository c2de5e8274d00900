"""Set-ups in which training could go wrong with no error. Each runs on ten seeds.

`DRAWS=30 pytest tests/test_defaults.py` tries 300 random set-ups in place of 10.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests.setups import Knobs, Program, over_seeds, train

PLAIN = Program()
CASES = {
    "bfloat16": (Program(dtype="bfloat16", compute="bfloat16"), {"fixed_batch": True}),
    "float16": (Program(dtype="float16", compute="float16"), {"fixed_batch": True}),
    "bfloat16 compute": (Program(compute="bfloat16"), {"fixed_batch": True}),
    "zero heads that count as shared, real rate": (Program(flat=True, peak=3e-4), {"head_gain": 0}),
    "fixed batch": (PLAIN, {"fixed_batch": True}),
    "weight penalty": (PLAIN, {"decay": 1e-5}),
    "latent penalty": (PLAIN, {"activity": 1e-4}),
    "rare task": (PLAIN, {"labelled_every": 50}),
    "rare task, no split": (Program(split=False), {"labelled_every": 50}),
    "one task a step, no split": (Program(split=False), {"labelled_every": 2, "exclusive": True}),
    "one task a step": (PLAIN, {"labelled_every": 10, "exclusive": True}),
}


def typical(losses):
    return np.exp(np.log(losses).mean(0))


@pytest.mark.parametrize(("program", "knobs"), CASES.values(), ids=list(CASES))
def test_ends_no_worse_than_adam(program, knobs):
    ours, adam = (over_seeds(program, adam, **knobs)["fits"] for adam in (False, True))
    assert (typical(ours) < typical(adam)).all() and (ours.max(0) < 1.5 * adam.max(0)).all()


@pytest.mark.parametrize(
    ("knobs", "reference"),
    [
        ({"rounding": 1}, {}),
        ({"latent_offset": 100}, {}),
        ({"skip_scale": 1e4}, {}),
        ({"loss_offset": 1e6}, {}),
        ({"spike_step": 0}, {"spike_step": 1}),
    ],
    ids=str,
)
def test_makes_no_difference(knobs, reference):
    ours, expected = (typical(over_seeds(**k)["fits"]) for k in (knobs, reference))
    assert (ours < 1.5 * expected).all()


def test_a_run_of_30_steps_keeps_up():
    ours, adam = (typical(over_seeds(Program(steps=30), adam)["fits"]) for adam in (False, True))
    assert (ours < adam).all()


def test_small_start_keeps_up_in_a_short_run_with_no_schedule():
    program = Program(batch=4, steps=300, peak=None)
    ours, adam = (typical(over_seeds(program, adam, gain=0.1)["fits"]) for adam in (False, True))
    assert (ours < 1.5 * adam).all()


def test_loss_that_reads_only_parameters_is_minimised_by_its_coefficient():
    weak, strong = (over_seeds(orthogonality=c)["orthogonality"] for c in (1e-5, 1e-2))
    assert (strong < weak / 10).all()
    assert strong.max() < over_seeds(adam=True, orthogonality=1e-2)["orthogonality"].max()


def test_released_encoder_does_not_spike():
    result = over_seeds(release_step=200)
    before = result["curve"][:, 150:200].mean(1)
    assert (result["curve"][:, 200:].max(1) < 3 * before).all()
    assert (result["fits"].sum(1) < before / 10).all()


def _ten_seeds(run):
    return np.array(
        jax.jit(lambda keys: jax.lax.map(run, keys))(jax.random.split(jax.random.key(0), 10))
    )


def _fit(tx, encode, heads, params, key, steps=500):
    def step(carry, key):
        _, jac = fb.linearize(lambda p: encode(p, key), lambda p, z: heads(p, z, key), carry[0])
        updates, state = tx.update(jac, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), jac.values

    (params, _), losses = jax.lax.scan(
        step, (params, tx.init(params)), jax.random.split(key, steps)
    )
    return params, losses


def test_vae_with_its_kl_as_a_penalty_reaches_the_known_optimum():
    """A linear VAE with unit noise is probabilistic PCA, whose best ELBO has a closed form."""
    spreads = jnp.array([4.0, 3.0, 1.0, 1.0])

    def draw(key):
        x, noise = jax.random.normal(key, (2, 64, 4))
        return spreads * x, noise[:, :2]

    def encode(p, key):
        return draw(key)[0] @ p["mean"], jnp.tile(p["log_spread"], (64, 1))

    def heads(p, z, key):
        (x, noise), (mean, log_spread) = draw(key), z
        error = (mean + jnp.exp(log_spread) * noise) @ p["decoder"] - x
        kl = (mean**2 + jnp.exp(2 * log_spread) - 1) / 2 - log_spread
        return {"fit": (error**2).sum(1).mean() / 2, "kl": kl.sum(1).mean()}

    def run(key):
        w = jax.random.normal(key, (2, 4, 2)) / 2
        params = {"mean": w[0], "log_spread": jnp.zeros(2), "decoder": w[1].T}
        tx = fb.fbls(2, optax.cosine_decay_schedule(1.0, 1500), penalties=["kl"])
        return _fit(tx, encode, heads, params, key, 1500)[1][-300:].sum(1).mean()

    np.testing.assert_allclose(_ten_seeds(run), 2 + np.log(12), rtol=0.02)


def test_bias_before_batch_norm_stays_put():
    def encode(p, key):
        x = jax.random.normal(key, (32, 4))
        return jnp.tanh(jax.nn.standardize(x @ p["w"] + p["bias"], axis=0))

    def heads(p, z, key):
        return ((z @ p["heads"] - jnp.sin(jax.random.normal(key, (32, 4))[:, :2])) ** 2).mean(0)

    def run(key):
        w = jax.random.normal(key, (6, 8)) / 2
        params = {"w": w[:4], "bias": jnp.zeros(8), "heads": w[4:].T}
        return abs(_fit(fb.fbls(2), encode, heads, params, key)[0]["bias"]).max()

    assert _ten_seeds(run).max() < 0.05


@pytest.mark.parametrize("draw", range(int(os.environ.get("DRAWS", 1))))
def test_random_set_ups_are_never_far_behind_adam(draw):
    rng = np.random.default_rng(draw)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    types = pick(
        *[("float32",) * 2] * 2, ("float32", "bfloat16"), ("bfloat16",) * 2, ("float16",) * 2
    )
    # Both sides of the shortest side that is judged, of a block, and of the batches that count.
    batch = pick(4, 31, 33, 63, 64, 511, 513)
    shape = {"width": pick(15, 15, 16, 16, 128, 129), "split": pick(True, True, False)}
    program = Program(
        pick(2, 3, 8), batch, pick(20, 50, 300, 1000), *types, pick(1.0, 1e-3, None), **shape
    )
    if program.peak is None:  # With no schedule, a run of 20 steps ends within the warm-up.
        program = program._replace(steps=max(program.steps, 50))
    for _ in range(10):
        knobs = Knobs(
            seed=rng.integers(1000),
            gain=pick(0.01, 0.1, 0.5, 1, 1, 2),
            input_scale=pick(0.01 if program.steps > 50 else 1, 1, 1, 1, 10),
            head_gain=pick(0, 0.1, 1, 1),
            fixed_batch=pick(False, False, False, True),
            loss_scale=pick(0.01, 1, 1, 100),
            labelled_every=pick(1, 1, 2, 20),
            loss_offset=pick(0, 0, -10, 1000),
            release_step=pick(0, 0, 0, 100),
            decay=pick(0, 0, 1e-6, 1e-4),
            orthogonality=pick(0, 0, 0, 1e-3),
            activity=pick(0, 0, 1e-4),
        )
        ours, adam = (typical(train(program, knobs, adam)["fits"] + 1e-3) for adam in (False, True))
        assert ours < 2 * np.nan_to_num(adam, nan=0.25), (program, knobs)
