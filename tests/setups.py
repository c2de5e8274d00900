"""Ordinary training set-ups on a small GELU network, trained by `fbls` and by Adam on the sum."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import fbls_jax as fb


class Program(NamedTuple):
    """What needs compiling anew."""

    num_tasks: int = 2
    batch: int = 32
    steps: int = 600
    dtype: str = "float32"
    compute: str = "float32"
    peak: float | None = 1.0  # Of a cosine schedule.
    flat: bool = False  # Whether the encoder reads all the parameters, as one vector.
    split: bool = True
    width: int = 16


class Knobs(NamedTuple):
    """What can vary between the runs of one program."""

    seed: int = 0
    gain: float = 1.0
    head_gain: float = 1.0
    fixed_batch: bool = False
    loss_scale: float = 1.0  # This and the next two are the last task's.
    labelled_every: int = 1
    spike_step: int = -1
    exclusive: bool = False  # Whether the other tasks sit out the last one's steps.
    loss_offset: float = 0.0
    latent_offset: float = 0.0
    skip_scale: float = 0.0
    release_step: int = 0
    decay: float = 0.0
    orthogonality: float = 0.0
    activity: float = 0.0
    rounding: float = 0.0
    input_scale: float = 1.0


def _init(program, knobs, key):
    def dense(key, rows, columns, gain):
        return gain * jax.random.normal(key, (rows, columns)) / rows**0.5, jnp.zeros(columns)

    a, b, c = jax.random.split(key, 3)
    encoder = [
        dense(a, 4, program.width, knobs.gain),
        dense(b, program.width, program.width, knobs.gain),
    ]
    return {
        "encoder": encoder,
        "heads": dense(c, program.width, program.num_tasks, knobs.head_gain),
    }


def _data(program, key, size):
    x = jax.random.normal(key, (size, 4))
    return x, jnp.sin(x @ np.random.default_rng(0).normal(size=(4, program.num_tasks)) / 2)


def _encode(program, knobs, params, x, step):
    params = optax.tree.where(step < knobs.release_step, jax.lax.stop_gradient(params), params)
    if program.flat:
        vector, unravel = ravel_pytree(params)
        params = unravel(vector)
    z = x * jnp.asarray(knobs.input_scale, x.dtype)
    for w, b in params["encoder"]:
        z = jax.nn.gelu(z @ w + b)
    return z + jnp.asarray(knobs.latent_offset, z.dtype), knobs.skip_scale * x


def _fits(knobs, params, latent, y):
    z, (w, b) = latent[0] - jnp.asarray(knobs.latent_offset, latent[0].dtype), params["heads"]
    return ((z @ w + b - y) ** 2).mean(0)


def _orthogonality(params):
    w = params["encoder"][1][0]
    return ((w.T @ w - jnp.eye(len(w))) ** 2).sum()


def _losses(knobs, params, latent, y):
    """The tasks, a penalty on the parameters, one on the latent, and a loss that is rounding."""
    *fits, last = _fits(knobs, params, latent, y).astype("float32")
    z, params = latent[0].astype("float32"), optax.tree.cast(params, "float32")
    unit = z / jnp.sqrt((z**2).sum(1, keepdims=True) + 1e-12)
    return [
        *(loss + knobs.loss_offset for loss in (*fits, knobs.loss_scale * last)),
        knobs.decay * optax.tree.norm(params, squared=True)
        + knobs.orthogonality * _orthogonality(params),
        knobs.activity * (z**2).mean(),
        knobs.rounding * (((unit**2).sum(1) - 1) ** 2).mean(),
    ]


def _train(program, adam, knobs):
    key, tasks = jax.random.key(knobs.seed), program.num_tasks
    cast = functools.partial(optax.tree.cast, dtype=program.compute)
    shape = program.peak and optax.cosine_decay_schedule(program.peak, program.steps)
    tx = fb.fbls(tasks + 3, shape, penalties=[tasks + 1] if program.split else [tasks, tasks + 1])
    if adam:
        tx = optax.adam(optax.cosine_decay_schedule(0.01, program.steps) if shape else 0.01)
    is_last = jnp.arange(tasks) == tasks - 1

    def step(carry, count):
        params, state = carry
        x, y = _data(program, jax.random.fold_in(key, count * ~knobs.fixed_batch), program.batch)
        y = jnp.where(is_last & (count == knobs.spike_step), 1e6 * y, y)
        labelled = (count + 1) % knobs.labelled_every == 0
        mask = jnp.append(
            jnp.where(is_last, labelled, ~(labelled & knobs.exclusive)), np.ones(3, bool)
        )

        def encode(p):
            return _encode(program, knobs, cast(p), cast(x), count)

        def heads(p, z):
            return _losses(knobs, cast(p), z, cast(y))

        if adam:
            losses, pullback = jax.vjp(lambda p: jnp.stack(heads(p, encode(p))), params)
            grads = optax.tree.cast(pullback(mask.astype("float32"))[0], "float32")
            updates, state = tx.update(grads, state)
        else:
            if program.split:
                losses, jac = fb.linearize(encode, heads, params)
            else:
                losses, jac = fb.linearize_losses(lambda p: heads(p, encode(p)), params)
            updates, state = tx.update(jac, state, params, task_mask=mask)
        return (optax.apply_updates(params, updates), state), sum(losses[:tasks])

    params = _init(program, knobs, key)
    start = optax.tree.cast(params, program.dtype)
    carry = start, tx.init(params if adam else start)
    (params, _), curve = jax.lax.scan(step, carry, jnp.arange(program.steps))
    params = optax.tree.cast(params, "float32")

    def fits(x, y):
        return _fits(knobs, params, _encode(program, knobs, params, x, program.steps), y)

    seen, new = _data(program, jax.random.fold_in(key, 0), program.batch), _data(program, key, 512)
    final = jnp.where(knobs.fixed_batch, fits(*seen), fits(*new))
    return {"fits": final, "orthogonality": _orthogonality(params), "curve": curve}


@functools.cache
def _compiled(program, adam):
    return jax.jit(functools.partial(_train, program, adam))


def train(program, knobs, adam=False):
    """Each task's final loss, the final orthogonality, and the training loss at each step."""
    typed = Knobs._make(np.asarray(type(d)(x)) for x, d in zip(knobs, Knobs(), strict=True))
    return jax.device_get(_compiled(program, adam)(typed))


@functools.cache
def over_seeds(program=Program(), adam=False, **knobs):  # noqa: B008
    runs = [train(program, Knobs(seed, **knobs), adam) for seed in range(10)]
    return jax.tree.map(lambda *x: np.stack(x), *runs)
