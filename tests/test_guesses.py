"""Networks on the wrong side of a guess about weights, against Adam at the best of three rates."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb

RATES = (1e-4, 1e-3, 1e-2)


def layers(key, sizes, spread):
    """`spread(position, fan_in)` is a kernel's deviation."""
    shapes = enumerate(itertools.pairwise(sizes))
    return [
        (spread(i, n) * jax.random.normal(jax.random.fold_in(key, i), (n, m)), jnp.zeros(m))
        for i, (n, m) in shapes
    ]


def lecun(_, fan_in):
    return fan_in**-0.5


def forward(activation, params, x, split=True):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return (fb.shared(x) if split else x) @ params[-1][0] + params[-1][1]


def smooth(key, size, inputs):
    x = jax.random.uniform(key, (size, inputs), minval=-1) * 3**0.5
    return x, jnp.sin(x @ np.random.default_rng(0).normal(size=(inputs, 2)) / inputs**0.5)


def trainer(losses_fn, draw, steps):
    """`train(params, key, rate)`, by Adam at that rate, or by `fbls` if it is `None`."""
    shape = optax.cosine_decay_schedule(1.0, steps)

    @jax.jit
    def train(params, key, rate):
        tx = fb.fbls(2, shape) if rate is None else optax.adam(lambda t: rate * shape(t))

        def step(carry, key):
            (params, state), batch = carry, draw(key)
            if rate is None:
                _, grads = fb.linearize_losses(lambda p: losses_fn(p, *batch), params)
            else:
                grads = jax.grad(lambda p: losses_fn(p, *batch).sum())(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), jax.random.split(key, steps))[0][0]

    return train


def compare(train, init, score, seeds=3, rates=RATES):
    """Each seed's score under `fbls`, and under Adam at the rate with the best mean."""
    keys = jax.random.split(jax.random.key(0), seeds)
    ours, *adam = (
        np.array([score(train(init(key), key, rate)) for key in keys]) for rate in (None, *rates)
    )
    return ours, min(adam, key=lambda scores: np.nan_to_num(scores.mean(), nan=np.inf))


@pytest.mark.parametrize("split", [True, False])
def test_sines_whose_weights_are_tiny_on_purpose(split):
    def losses(p, x, y):
        return ((forward(lambda h: jnp.sin(30 * h), p, x, split) - y) ** 2).mean(0)

    def draw(key, size=128):
        x = jax.random.uniform(key, (size, 2), minval=-1)
        return x, jnp.sin(x @ jnp.array([[9.0, -4], [5, 12]]))

    def init(key):
        return layers(key, (2, 64, 64, 64, 2), lambda i, n: (2 / n) ** 0.5 / 30 if i else 0.3)

    held_out = draw(jax.random.key(1), 1024)
    ours, adam = compare(trainer(losses, draw, 600), init, lambda p: losses(p, *held_out).mean())
    assert ours.mean() < 1.1 * adam.mean()


def relu_losses(p, x, y, column=1.0, latent=1.0):
    z = forward(jax.nn.relu, [*p[:-1], (jnp.eye(len(p[-1][0])), 0)], x.at[:, 0].mul(column), False)
    return ((fb.shared(latent * z) @ p[-1][0] + p[-1][1] - y) ** 2).mean(0)


SIZES, HELD_OUT = (16, 64, 64, 64, 2), smooth(jax.random.key(1), 1024, 16)


@functools.cache
def relu_trainer(steps=1000, noise=0.0, **scales):
    def draw(key):
        x, y = smooth(key, 32, 16)
        return x, y + noise * jax.random.normal(jax.random.fold_in(key, 1), y.shape)

    losses = functools.partial(relu_losses, **scales)
    return trainer(losses, draw, steps), lambda p: losses(p, *HELD_OUT).mean()


@pytest.mark.parametrize("spread", [1e-3, 1e-6])
def test_relus_that_start_tiny_by_mistake(spread):
    train, score = relu_trainer()
    ours, adam = compare(train, lambda key: layers(key, SIZES, lambda *_: spread), score, 8)
    assert ours.max() < 1.5 * adam.max()


@pytest.mark.parametrize("scales", [{"column": 1000}, {"latent": 0.01}, {"latent": 100}], ids=str)
def test_an_input_or_a_latent_in_odd_units(scales):
    train, score = relu_trainer(**scales)
    ours, adam = compare(train, lambda key: layers(key, SIZES, lecun), score)
    assert ours.mean() < 1.1 * adam.mean()


def test_a_fresh_optimizer_does_not_spoil_a_converged_network():
    (first, score), (again, _) = relu_trainer(), relu_trainer(100)

    def converged(key):
        return first(layers(key, SIZES, lecun), jax.random.fold_in(key, 7), None)

    ours, adam = compare(again, converged, score)
    assert ours.mean() < 1.1 * adam.mean()


def test_noisy_labels_are_memorised_no_more_than_by_adam_at_a_high_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 16)).astype("f")
    clean = (np.tanh(x @ rng.normal(size=(16, 8)) / 4) @ rng.normal(size=(8, 8))).reshape(-1, 2, 4)
    y = np.where(rng.random((4000, 2)) < 0.2, rng.integers(4, size=(4000, 2)), clean.argmax(-1))

    def losses(p, x, y):
        logits = forward(jax.nn.relu, p, x).reshape(-1, 2, 4)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(0)

    def draw(key):
        rows = jax.random.randint(key, (64,), 0, 2000)
        return jnp.asarray(x)[rows], jnp.asarray(y)[rows]

    ours, adam = compare(
        trainer(losses, draw, 3000),
        lambda key: layers(key, (16, 64, 64, 8), lecun),
        lambda p: losses(p, x[2000:], clean.argmax(-1)[2000:]).mean(),
        rates=[1e-2],
    )
    assert ours.mean() < adam.mean()


def spiky(key, rows, columns):
    """A matrix with one outstanding direction, as training leaves it."""
    w, (a, b) = jax.random.normal(key, (rows, columns)), jax.random.normal(key, (2, 256))
    return (w + jnp.outer(a[:rows], b[:columns]) / 2) / rows**0.5


@pytest.mark.parametrize("first_searches", [True, False])
@pytest.mark.parametrize("split", [True, False])
def test_trained_layers_are_protected_under_far_larger_new_heads(split, first_searches):
    keys = jax.random.split(jax.random.key(0), 4)
    # The second layer is trained too little to show it, and lies between two that do.
    trained = [spiky(keys[0], 16, 32), *layers(keys[1], (32, 32), lecun)[0][:1]]
    params = [
        *trained,
        spiky(keys[2], 32, 32),
        *(w for w, _ in layers(keys[3], (32, 128, 128, 2), lecun)),
    ]
    x, y = smooth(jax.random.key(1), 32, 16)

    def losses(p):
        z = functools.reduce(lambda h, w: jnp.sin(8 * h @ w), p[:3], x)  # So that the radius binds.
        z = fb.shared(z) if split else z
        return ((jnp.tanh(jnp.tanh(z @ p[3]) @ p[4]) @ p[5] - y) ** 2).mean(0)

    tx = fb.fbls(2, lambda _: 1.0, optimizer=optax.scale_by_sign(), warmup_steps=20_000)
    state = tx.init(params)

    @functools.partial(jax.jit, static_argnums=2)
    def step(params, state, search):
        return tx.update(fb.linearize_losses(losses, params)[1], state, params, search=search)

    for count in range(40):
        updates, state = step(params, state, first_searches or count > 0)
    sizes = [max(w.std(), max(w.shape) ** -0.5) for w in params]
    shares = np.array([abs(u).max() / size for u, size in zip(updates, sizes, strict=True)])
    np.testing.assert_allclose(shares[:3], fb.diagnostics(state)["learning_rate"], rtol=0.01)
    np.testing.assert_allclose(shares[3:], 0.1 * 40 / 20_000, rtol=0.01)
    assert shares[0] < shares[3] / 4
    counts = np.cumsum([w.size for w in params])
    expected = 1 - 1024 / counts[2] if split else counts[2] / counts[5]
    assert fb.diagnostics(state)["pretrained"] == pytest.approx(expected, 1e-3)
