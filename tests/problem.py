"""A small two-task regression, and the step that the tests share."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fbls_jax as fb


def make_params(num_tasks=2, dtype=jnp.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"encoder": (4, 8), "heads": (8, num_tasks)}
    return {name: jnp.asarray(rng.normal(size=shape) / 2, dtype) for name, shape in shapes.items()}


def make_batch(num_tasks=2, dtype=jnp.float32, seed=0, size=16):
    x = np.random.default_rng(100 + seed).normal(size=(size, 4))
    y = np.sin(x @ np.random.default_rng(1).normal(size=(4, num_tasks)) / 2)
    return jnp.asarray(x, dtype), jnp.asarray(y, dtype)


def make_batches(steps, **kwargs):
    return jax.tree.map(lambda a: a.reshape(steps, 16, -1), make_batch(size=16 * steps, **kwargs))


def encode(params, x):
    return jnp.tanh(x @ params["encoder"])


def heads(params, z, y):
    error = z @ params["heads"] - y
    return (error * error.conj()).real.mean(0)


def losses_of(params, batch):
    return heads(params, encode(params, batch[0]), batch[1])


def step(tx, params, state, batch, *, encode=encode, heads=heads, axis_name=None, **extra):
    x, y = batch
    losses, jac = fb.linearize(
        lambda p: encode(p, x), lambda p, z: heads(p, z, y), params, axis_name=axis_name
    )
    updates, state = tx.update(jac, state, params, jacobian=jac, **extra)
    return optax.apply_updates(params, updates), state, losses


def jitted(tx, **kwargs):
    return jax.jit(functools.partial(step, tx, **kwargs))


def train(tx, params, batches, **kwargs):
    """Scans over the batches. Returns the parameters, the state and each step's diagnostics."""

    def body(carry, batch):
        params, state, losses = step(tx, *carry, batch, **kwargs)
        return (params, state), {"losses": losses, **fb.diagnostics(state)}

    (params, state), log = jax.lax.scan(body, (params, tx.init(params)), batches)
    return params, state, log


def fbls_on_adam(num_tasks, **options):
    """For comparing runs digit by digit: an eigenbasis magnifies differences of rounding."""
    return fb.fbls(num_tasks, optimizer=optax.scale_by_adam(), **options)


def searched(optimizer, num_tasks=2, **options):
    search = fb.scale_by_latent_linesearch(num_tasks, **options)
    return optax.chain(fb.min_norm(num_tasks), optimizer, search)


def as_on_an_accelerator(*args, default, **_):
    """Takes the place of `jax.lax.platform_dependent`."""
    return default(*args)


def imitating():
    return jax.lax.platform_dependent is as_on_an_accelerator


def for_device(cpu, accelerator):
    """A tolerance for `fbls`, whose Newton–Schulz turns are in bfloat16 on an accelerator."""
    return accelerator if imitating() or jax.default_backend() != "cpu" else cpu


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def in_numpy(params, batch):
    """The losses and their gradients, derived by hand, in float64."""
    w, v, x, y = (np.float64(a) for a in (params["encoder"], params["heads"], *batch))
    z = np.tanh(x @ w)
    error = z @ v - y
    latent = np.einsum("bt,dt->tbd", 2 * error / len(x), v)
    return types.SimpleNamespace(
        z=z,
        losses=(error**2).mean(0),
        latent=latent,
        shared=x.T @ (latent * (1 - z**2)),
        heads=z.T @ (2 * error / len(x)),
    )


def two_task_weights(grads):
    a, b = grads.reshape(2, -1)
    alpha = np.clip((b - a) @ b / ((a - b) @ (a - b)), 0, 1)
    return np.array([alpha, 1 - alpha])


def run_sharded(tx, params, batch, mode, steps, specs=None, **kwargs):
    """Splits the batch over four CPU devices. Returns the parameters and the compiled program."""
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    shape = (2, 2) if specs else (4, 1)
    mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        fn = functools.partial(step, tx, **kwargs)
        if mode.startswith("shard_map"):
            fn = jax.shard_map(
                functools.partial(fn, axis_name="data"),
                in_specs=(jax.P(), jax.P(), jax.P("data")),
                out_specs=jax.P(),
                check_vma=mode == "shard_map",
            )
        params = jax.device_put(params, specs or jax.P())
        batch, state = jax.device_put(batch, jax.P("data")), tx.init(params)
        compiled = jax.jit(fn).lower(params, state, batch).compile()
        for _ in range(steps):
            carry = jax.device_put((params, state), compiled.input_shardings[0][:2])
            # A long queue of collectives can deadlock simulated CPU devices, and XLA then aborts.
            params, state, _ = jax.block_until_ready(compiled(*carry, batch))
    return params, compiled.as_text()
