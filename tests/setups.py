"""Ordinary training set-ups on a small GELU network, trained by `fbls` and by Adam on the sum."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import fbls_jax as fb

SEEDS = 10


def encode(p, x, step=0):
    for layer in p["encoder"]:
        x = jax.nn.gelu(x @ layer["w"] + layer["b"])
    return x


def errors(p, z, y):
    return (z @ p["heads"]["w"] + p["heads"]["b"] - y) ** 2


def fit(p, z, y, step=0):
    return errors(p, z, y).mean(0)


@dataclasses.dataclass(frozen=True)
class Setup:
    """`heads` gives `num_tasks + extra` losses, and `score` judges the final parameters."""

    num_tasks: int = 2
    extra: int = 0
    steps: int = 1000
    batch: int = 32
    width: int = 32
    gain: float = 1.0
    head_gain: float = 1.0
    dtype: str = "float32"
    compute: str | None = None
    fixed_batch: bool = False
    encode: Callable = encode
    heads: Callable = fit
    mask: Callable | None = None
    score: Callable | None = None
    schedule: Any = "cosine"
    options: dict = dataclasses.field(default_factory=dict)

    def init(self, key):
        def dense(key, rows, columns, gain):
            w = gain * jax.random.normal(key, (rows, columns)) / rows**0.5
            return {"w": w, "b": jnp.zeros(columns)}

        a, b, c = jax.random.split(key, 3)
        encoder = [dense(a, 8, self.width, self.gain), dense(b, self.width, self.width, self.gain)]
        heads = dense(c, self.width, self.num_tasks, self.head_gain)
        return optax.tree.cast({"encoder": encoder, "heads": heads}, self.dtype)

    def data(self, key, size):
        x = jax.random.normal(key, (size, 8))
        return x, jnp.sin(x @ jax.random.normal(jax.random.key(7), (8, self.num_tasks)) / 3)

    def shape(self):
        cosine = optax.cosine_decay_schedule(1.0, self.steps)
        return cosine if self.schedule == "cosine" else self.schedule

    def fbls(self):
        """Each seed's score, and every step's losses and diagnostics."""
        return self._run(fb.fbls(self.num_tasks + self.extra, self.shape(), **self.options), False)

    def adam(self, rate=0.01):
        shape = self.shape() or (lambda step: 1.0)
        return self._run(optax.adam(lambda step: rate * shape(step) / shape(0)), True)

    def _run(self, tx, summed):
        def cast(tree):
            return optax.tree.cast(tree, self.compute or self.dtype)

        def one_seed(key):
            def step(carry, count):
                params, state = carry
                x, y = self.data(
                    jax.random.fold_in(key, count * (not self.fixed_batch)), self.batch
                )
                mask = self.mask and self.mask(count)
                encoder_fn = lambda p: self.encode(cast(p), cast(x), count)  # noqa: E731
                heads_fn = lambda p, z: jnp.asarray(self.heads(cast(p), z, cast(y), count))  # noqa: E731
                if summed:
                    losses, pull = jax.vjp(lambda p: heads_fn(p, encoder_fn(p)), params)
                    (grads,) = pull(jnp.ones_like(losses) if mask is None else mask * losses**0)
                    updates, state = tx.update(optax.tree.cast(grads, "float32"), state)
                else:
                    losses, jac = fb.linearize(encoder_fn, heads_fn, params)
                    updates, state = tx.update(jac, state, params, task_mask=mask)
                log = {"losses": losses, **({} if summed else fb.diagnostics(state))}
                return (optax.apply_updates(params, updates), state), log

            params = self.init(key)
            state = tx.init(optax.tree.cast(params, "float32") if summed else params)
            (params, _), log = jax.lax.scan(step, (params, state), jnp.arange(self.steps))
            params = optax.tree.cast(params, "float32")
            x, y = self.data(jax.random.fold_in(key, 0), self.batch if self.fixed_batch else 1024)
            return (self.score or fit)(params, self.encode(params, x, self.steps), y), log

        return jax.jit(jax.vmap(one_seed))(jax.random.split(jax.random.key(0), SEEDS))
