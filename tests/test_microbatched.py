"""Micro-batches: their gradients, their random numbers and their memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbls_jax as fb
from tests.programs import array_sizes

X = np.ones((8, 64), "f")


def drop(key, x):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


def layers(key, x):
    return jax.lax.scan(lambda x, key: (drop(key, x), None), x, jax.random.split(key, 1))[0]


# Each takes a key, and returns an encoder and its batch.
DROPOUTS = {
    "closed over": lambda key: (lambda p, x: p * drop(key, x), X),
    "in the batch": lambda key: (lambda p, batch: p * drop(*batch), (key, X)),
    "in a jit": lambda key: (jax.jit(lambda p, x: p * drop(key, x)), X),
    "in a scan": lambda key: (lambda p, x: p * jax.checkpoint(layers)(key, x), X),
    "split": lambda key: (lambda p, x: p * jax.vmap(drop)(jax.random.split(key, len(x)), x), X),
}


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("make", DROPOUTS.values(), ids=list(DROPOUTS))
def test_masks_are_independent_and_repeat_in_the_backward_pass(make, make_key):
    encoder, batch = make(make_key(0))

    @jax.jit
    def run(p):
        z, pullback = jax.vjp(lambda p: fb.microbatched(encoder, 2)(p, batch), p)
        return z, pullback(np.ones_like(X))[0]

    z, gradient = run(np.ones(64, "f"))
    assert len(np.unique(z, axis=0)) == len(X)
    np.testing.assert_array_equal(gradient, np.sum(z, 0))


def test_random_features_and_keys_for_each_example_match_the_whole_batch():
    def encoder(p, batch):
        features = batch["x"] @ jax.random.normal(jax.random.key(1), (64, 64))
        return jax.vmap(drop)(batch["keys"], p * features)

    batch = {"x": X, "keys": jax.random.split(jax.random.key(0), len(X))}
    parts, whole = (jax.jit(f)(2.0, batch) for f in (fb.microbatched(encoder, 2), encoder))
    np.testing.assert_allclose(parts, whole, atol=0.05)


def test_activations_are_kept_for_one_microbatch():
    def encoder(p, x):
        return jnp.tanh(jnp.tanh(x @ p) @ p.T)

    def largest(encoder):
        gradient = jax.grad(lambda p, x: encoder(p, x).sum())
        return max(array_sizes(gradient, np.ones((4, 512), "f"), np.ones((256, 4), "f")))

    assert (largest(encoder), largest(fb.microbatched(encoder, 16))) == (256 * 512, 16 * 512)
