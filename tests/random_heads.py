"""Random programs from a latent of shape (rows, width) to a vector of losses."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TASKS, ROWS, WIDTH = 4, 8, 4
SHAPES = {"w": (WIDTH, WIDTH), "stacked": (TASKS, WIDTH, WIDTH), "b": (WIDTH,), "c": (TASKS,)}


def with_rule(backward):
    """The identity, with `backward(x, cotangent)` as its derivative."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return identity


@jax.custom_jvp
def softsign(x):
    return x / (1 + abs(x))


softsign.defjvp(lambda xs, ts: (softsign(xs[0]), ts[0] / (1 + abs(xs[0])) ** 2))


def helped(x, g):
    constant, product = jax.jit(lambda x, g: (jnp.cos(x), g * jnp.cos(x)))(x, g)
    return product + g * constant


def looped(x, g):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x + g), (0, g))[1]


def over(axis, fn):
    return lambda h, p: jax.vmap(fn, axis, axis, axis_name="i")(h) if h.ndim else h


def scanned(h, p):
    return lax.scan(lambda c, x: (jnp.tanh(c + x * p["b"][0]),) * 2, h[0], h)[1]


RULES = {
    "reversal": lambda x, g: -g,
    "clip": lambda x, g: jnp.clip(g, -0.01, 0.02),
    "norm": lambda x, g: g / jnp.maximum(jnp.sqrt((g * g).sum() + 1e-6), 0.1),
    "sign": lambda x, g: jnp.where(g > 0, g, 0.5 * g),
    "square": lambda x, g: g * g + g,
    "constant": lambda x, g: g + 0.1 * x,
    "only constant": lambda x, g: jnp.cos(x),
    "filled": lambda x, g: jnp.where(x > 0, g, 0.1),
    "padded": lambda x, g: jnp.pad(g.ravel()[1:], (1, 0), constant_values=0.2).reshape(g.shape),
    "joined": lambda x, g: jnp.append(g.ravel()[1:], x.ravel()[0]).reshape(g.shape),
    "centred": lambda x, g: g - g.mean(),
    "helper": helped,
    "branch": lambda x, g: lax.cond(x.sum() > 0, lambda: g + x, lambda: 2 * g),
    "loop": looped,
}
# These keep the shape of any array.
ANY_SHAPE = {
    **{name: lambda h, p, rule=rule: with_rule(rule)(h) for name, rule in RULES.items()},
    "tanh": lambda h, p: jnp.tanh(h),
    "relu": lambda h, p: jax.nn.relu(h) + 0.1 * h,
    "custom_jvp": lambda h, p: softsign(h),
    "scale": lambda h, p: h * p["b"][1],
    "checkpoint": lambda h, p: jax.checkpoint(jnp.sin)(h),
    "stop": lambda h, p: h * lax.stop_gradient(h),
    "complex": lambda h, p: jnp.exp(1j * h).imag,
    "cond": lambda h, p: lax.cond(p["b"][0] > 0, jnp.sin, lambda h: h * p["b"][2], h),
    "fori": lambda h, p: lax.fori_loop(0, 2, lambda i, h: jnp.sin(h + i), h),
    "centre": lambda h, p: h - h.mean(),
}
ARRAYS = {
    "scan": scanned,
    "map": lambda h, p: lax.map(jnp.sin, h),
    "psum": over(0, lambda x: x + 0.3 * lax.psum(x, "i")),
    "pmean": over(-1, lambda x: x * lax.pmean(x, "i")),
    "psum rule": over(0, with_rule(lambda x, g: lax.psum(g, "i"))),
    "all_gather": over(0, lambda x: x * lax.all_gather(x, "i")[0]),
    "softmax": lambda h, p: jax.nn.softmax(h),
    "cumsum": lambda h, p: jnp.cumsum(h, 0) / 2,
    "cumsum last": lambda h, p: jnp.cumsum(h, h.ndim - 1) / 2,
    "flip": lambda h, p: h[::-1],
    "roll": lambda h, p: jnp.roll(h, 1, -1),
    "sort": lambda h, p: jnp.sort(h + 0.01 * np.arange(h.shape[-1])),
    "permute": lambda h, p: h[np.roll(np.arange(len(h)), 2)],
    "repeat": lambda h, p: h[..., np.arange(h.shape[-1]) // 2],
    "set": lambda h, p: h.at[1].set(h[0] * p["b"][3]),
    "list": lambda h, p: jnp.stack(list(h)[::-1]),
    "halves": lambda h, p: jnp.concatenate([jnp.sin(x) for x in jnp.split(h, 2)][::-1]),
    "strides": lambda h, p: jnp.concatenate([h[::2], h[1::2]]),
    "flatten": lambda h, p: jnp.sin(h.ravel()).reshape(h.shape),
    "transposed": lambda h, p: jnp.sin(h.T).reshape(h.shape),
    "shift": lambda h, p: lax.pad(h, 0.0, [(1, -1, 0)] * h.ndim),
    "empty": lambda h, p: jnp.concatenate([h, jnp.sin(h[:0])]),
    "dynamic": lambda h, p: h + lax.dynamic_index_in_dim(h, jnp.argmax(p["b"]) % 2),
}
LAYERS = {
    "dense": lambda h, p: h @ p["w"] + p["b"],
    "residual": lambda h, p: h + jnp.tanh(h @ p["w"].T),
    "standardize": lambda h, p: jax.nn.standardize(h, epsilon=0.1),
    "solve": lambda h, p: jnp.linalg.solve(p["w"] + 4 * np.eye(WIDTH), h[..., None])[..., 0],
    "conv": lambda h, p: lax.conv(
        h.reshape(-1, 1, WIDTH), p["b"][None, None, :3], (1,), "SAME"
    ).reshape(h.shape),
    "pool": lambda h, p: lax.reduce_window(
        h, 0.0, lax.add, (*[1] * (h.ndim - 1), 2), [1] * h.ndim, "SAME"
    ),
}


def errors(h):
    return ((h - 0.3) ** 2).mean(-1)


def by_row(e, ids):
    return jax.ops.segment_sum(e, ids, TASKS)


# Each takes `inner(h)`, which applies more random layers, and returns the losses.
HEADS = {
    "separate": lambda h, p, ids, f: jnp.stack([errors(f(h @ w)).mean() for w in p["stacked"]]),
    "vmap": lambda h, p, ids, f: jax.vmap(lambda w: errors(f(h @ w)).mean())(p["stacked"]),
    "batched": lambda h, p, ids, f: errors(f(h @ p["stacked"])).mean(1),
    "map": lambda h, p, ids, f: lax.map(lambda w: errors(f(h @ w)).mean(), p["stacked"]),
    "output layer": lambda h, p, ids, f: (f(h @ p["w"]) ** 2).mean(0),
    "columns": lambda h, p, ids, f: jnp.array(
        [jnp.sin(h @ p["w"])[:, t].sum() for t in (2, 0, 1, 3)]
    ),
    "vectors": lambda h, p, ids, f: jnp.array([jnp.sin(h @ w).sum() for w in p["w"]]),
    "slices": lambda h, p, ids, f: jnp.stack(
        [errors(f(h[2 * t : 2 * t + 2] @ p["w"])).mean() for t in range(TASKS)]
    ),
    "overlaps": lambda h, p, ids, f: jnp.stack(
        [jnp.sin(h[t : t + 3, t // 2 :]).sum() for t in range(TASKS)]
    ),
    "reshape": lambda h, p, ids, f: errors(f(h)).reshape(TASKS, -1).sum(1),
    "segments": lambda h, p, ids, f: by_row(errors(f(h)), ids),
    "wide segments": lambda h, p, ids, f: errors(by_row(f(h), ids)),
    "two segments": lambda h, p, ids, f: by_row(errors(f(h)), ids) + by_row(h[:, 0], ids[::-1]),
    "selected heads": lambda h, p, ids, f: by_row(
        errors(f(jnp.einsum("rd,rdk->rk", h, p["stacked"][ids % TASKS]))), ids
    ),
    "selected outputs": lambda h, p, ids, f: by_row(
        jnp.take_along_axis(f(h @ p["w"]), ids[:, None] % TASKS, 1)[:, 0] ** 2, ids
    ),
    "masks": lambda h, p, ids, f: jnp.stack(
        [jnp.where(ids <= t, e, 0).sum() for e in [errors(f(h))] for t in range(TASKS)]
    ),
    "one-hot": lambda h, p, ids, f: errors(f(h)) @ jax.nn.one_hot(ids, TASKS),
}
ENDINGS = {
    "weights": lambda v, z, p: v * jnp.exp(p["c"]) + p["c"],
    "penalty in each": lambda v, z, p: v + (z**2).mean(),
    "penalty": lambda v, z, p: jnp.append(v[1:], (z**2).mean()),
    "decay": lambda v, z, p: v.at[1].set((p["w"] ** 2).sum()),
    "nothing": lambda v, z, p: v,
}


def draw(seed):
    """The names of a program's parts, and `losses(params, z, ids)`."""
    rng, names = np.random.default_rng(seed), []

    def pick(table):
        names.append(str(rng.choice(list(table))))
        return table[names[-1]]

    def chain(most, *tables):
        steps = [pick(tables[rng.integers(len(tables))]) for _ in range(rng.integers(most + 1))]

        def run(h, p):
            for step in steps:
                h = step(h, p)
            return h

        return run

    before, head = chain(2, ANY_SHAPE, ARRAYS, LAYERS), pick(HEADS)
    inside, after = chain(2, ANY_SHAPE, ARRAYS, LAYERS), chain(1, ANY_SHAPE, ARRAYS)
    ending = pick(ENDINGS)

    def losses(p, z, ids):
        return ending(after(head(before(z, p), p, ids, lambda h: inside(h, p)), p), z, p)

    return names, losses
