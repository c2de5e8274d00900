"""Bad input is refused at trace time, with its cause."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import searched

PARAMS, BATCH = problem.make_params(), problem.make_batch()
search = functools.partial(fb.scale_by_latent_linesearch, 2)
MASK = {"encoder": True, "heads": False}


def trace(tx, **kwargs):
    jax.eval_shape(lambda p: problem.step(tx, p, tx.init(p), BATCH, **kwargs), PARAMS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.fbls(0), "num_tasks=0 is not a positive integer"),
        (lambda: fb.fbls(1e-3), "takes no learning rate"),
        (lambda: fb.fbls(2, 1e-3), "schedule=0.001 is not a function"),
        (lambda: fb.fbls(2, weight_decay=-1), "weight_decay=-1 is out of range"),
        (lambda: fb.fbls(2, lambda step: 0.0), "the schedule's peak"),
        (lambda: trace(fb.fbls_sgd(2, 1.0), search=False), "search=False would leave"),
        (lambda: trace(fb.fbls(2), search=jnp.array(True)), "not a Python bool"),
        (lambda: fb.fbls_sgd(2, float("nan")), "max_learning_rate=nan is out of range"),
        (lambda: search(decrease_factor=1), r"decrease_factor=1 .* \(0, 1\)"),
        (lambda: search(latent_model="chord"), "latent_model='chord' .* 'secant'"),
        (lambda: search(verify=True, search_every=4), "search_every=4 would leave"),
        (lambda: fb.min_norm(2, normalization="L2"), "normalization='L2' .* 'l2'"),
        (lambda: fb.min_norm(2, priorities=[1, 0]), "priorities=0 is out of range"),
        (lambda: fb.frank_wolfe(jnp.ones((2, 3))), r"gramian has shape \(2, 3\)"),
        (lambda: fb.diagnostics(optax.adam(1).init(PARAMS)), "holds no task weighting"),
        (lambda: optax.inject_hyperparams(fb.min_norm)(2).init(PARAMS), "static_args"),
        (lambda: fb.microbatched(problem.encode, 5)(PARAMS, BATCH[0]), "microbatch_size=5"),
        (lambda: fb.linearize_losses(lambda p: [1.0], {"n": jnp.int32(1)}), r"\['n'\] is int32"),
        (lambda: fb.linearize(abs, lambda p, z: [z], 1.0, has_aux=True), "encoder_fn returned"),
    ],
)
def test_bad_argument(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"heads": lambda p, z, y: [z.sum()] * 3}, "num_tasks=2, but the Jacobian has 3"),
        ({"heads": lambda p, z, y: {"a": z.sum(), "b": z[0]}}, r"\(8,\) .* 'b', .* not a scalar"),
        ({"heads": lambda p, z, y: z.sum()}, "one scalar loss per task"),
        ({"heads": lambda p, z, y: y}, r"shape \(16, 2\)"),
        ({"task_mask": [True]}, r"task_mask has shape \(1,\)"),
        (
            {"heads": lambda p, z, y: {"b": z.sum(), "a": z.sum()}, "task_mask": [True, False]},
            r"a dict with the keys \['a', 'b'\]",
        ),
    ],
)
def test_bad_step(kwargs, message):
    with pytest.raises(ValueError, match=message):
        trace(fb.fbls(2), **kwargs)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(optax.adam(1), fb.min_norm(2)), "starts with fb.min_norm"),
        (optax.chain(optax.sgd(1), search()), "starts with fb.min_norm"),
        (optax.chain(optax.clip_by_global_norm(1), fb.fbls(2)), r"fbls\(clip="),
        (optax.chain(optax.clip(1), fb.fbls(2)), r"fbls\(clip="),
        (optax.chain(search(), fb.min_norm(2)), "must come last"),
        (optax.chain(fb.min_norm(2), fb.fbls(2)), "first in the chain"),
        (searched(optax.adam(1), latent_model="identity"), "pull_back=False"),
        (optax.chain(fb.min_norm(2, pull_back=False), optax.adam(1)), "LatentUpdate"),
        (optax.masked(fb.fbls(2), MASK), "MaskedNode"),
        (optax.chain(fb.min_norm(2), optax.sgd(1), optax.masked(search(), MASK)), "outside optax"),
        (optax.partition({True: fb.fbls(2), False: optax.sgd(1)}, MASK), r"fbls\(multipliers="),
        (fb.fbls(2, multipliers={"encoder": 0}), "not a tree prefix"),
        (fb.fbls(2, multipliers={"encoder": -1, "heads": 1}), "multipliers=-1"),
        (fb.fbls(2, penalties=["kl"]), "'kl', which is not a loss"),
        (fb.fbls(2, penalties=[0, 1]), "leaves no task"),
        (fb.multitask(optax.adam(1), optax.sgd(1)), "pass fb.min_norm"),
        (optax.MultiSteps(fb.fbls(2), 2), "fb.microbatched"),
        (optax.apply_if_finite(fb.fbls(2), 2), "already skips"),
        (fb.skip_nonfinite(optax.identity()), "no task weighting"),
    ],
)
def test_bad_chain(tx, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trace(tx)


def test_missing_arguments():
    tx = searched(optax.sgd(1.0))
    _, jac = fb.linearize(lambda p: p, lambda p, z: z, jnp.ones(2))
    with pytest.raises(ValueError, match=r"jacobian=None.*jacobian=jac"):
        tx.update(jac, tx.init(jnp.ones(2)), jnp.ones(2))
    with pytest.raises(ValueError, match="params=None"):
        tx.update(jac, tx.init(jnp.ones(2)), jacobian=jac)
    tx = fb.min_norm(2, normalization="loss")
    with pytest.raises(ValueError, match="losses=losses"):
        tx.update(jnp.eye(2), tx.init(jnp.ones(2)))
    with pytest.raises(ValueError, match=r"shape \(2,\), .* \(2, 2\)"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))
