"""Custom rules, tasks that are masked or absent, and what the tasks' gradients cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_sum

import fbls_jax as fb
from tests.problem import assert_close
from tests.programs import array_sizes
from tests.random_heads import with_rule

Z = np.array([0.3, 0.7], "f")


def gradients(heads, z=Z):
    def run(z):
        return fb.linearize(lambda z: z, lambda _, z: heads(z), z)[1].task_gradients("latent")[0]

    return np.asarray(jax.jit(run)(z))


def test_rule_whose_helper_returns_a_constant():
    def backward(x, g):
        cos, first = jax.jit(lambda x, g: (jnp.cos(x), g * jnp.cos(x)))(x, g[0])
        return (first + 2 * g[1] * cos,)

    pair = jax.custom_vjp(lambda x: (jnp.sin(x), 2 * jnp.sin(x)))
    pair.defvjp(lambda x: (pair(x), x), backward)
    assert_close(gradients(lambda z: [x.sum() for x in pair(z)]), np.outer([1, 2], np.cos(Z)))


def test_rule_with_a_collective_under_vmap():
    def loss(row):
        return (with_rule(lambda x, g: lax.psum(g, "t"))(row) ** 2).sum()

    actual = gradients(jax.vmap(loss, axis_name="t"), np.array([[1, 2], [3, 4]], "f"))
    assert actual.tolist() == [[[2, 4], [2, 4]], [[6, 8], [6, 8]]]


@pytest.mark.parametrize("heads", [lambda z: z**2, lambda z: [(z**2).sum()]])
def test_rule_that_adds_an_auxiliary_loss(heads):
    attach = jax.custom_vjp(lambda x, loss: x)
    attach.defvjp(lambda x, loss: (x, None), lambda _, g: (g, jnp.ones(())))
    actual = gradients(lambda z: heads(attach(z, 10 * (z**2).sum())))
    assert_close(actual.sum(0), np.array([6.6, 15.4]))


def test_rule_that_prints_and_an_empty_group():
    printing = with_rule(lambda x, g: (jax.debug.print("{}", g), g)[1])
    actual = gradients(lambda z: jnp.concatenate([printing(z) ** 2, z[:0] ** 2]))
    assert_close(actual, np.diag(2 * Z))


@pytest.mark.parametrize(
    "join",
    [
        lambda v, penalty: [*v, penalty],
        lambda v, penalty: {"a": v[0], "b": v[1], "c": penalty},
        lambda v, penalty: jnp.array([v[0], v[1], penalty]) * np.array([1, 2, 3]),
        lambda v, penalty: jnp.append(v, penalty),
        lambda v, penalty: jnp.zeros(3).at[0].set(v[0]).at[-1].set(penalty).at[1].add(v[1]) / 2,
        lambda v, penalty: jnp.tile(v, 2)[:3].at[2].set(penalty),
        lambda v, penalty: jnp.hstack([v[::-1], penalty]).astype(jnp.bfloat16),
        lambda v, penalty: jnp.pad(v, (0, 1)) + jnp.pad(penalty[None], (2, 0)),
    ],
)
def test_a_penalty_does_not_read_the_latent(join):
    def check(p):
        def heads(p, z):
            return join(segment_sum(z**2, np.array([1, 0]), 2), (p**2).sum())

        assert fb.linearize(jnp.sin, heads, p)[1].reads_latent.tolist() == [True, True, False]

    jax.eval_shape(check, Z)


def regression(tasks, rows, width):
    rng = np.random.default_rng(0)
    shapes = {"enc": (3, width), "w": (width, tasks), "b": (tasks,)}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return jax.tree.map(np.float32, (params, *(rng.normal(size=(rows, n)) for n in (3, tasks))))


def derivatives(heads, params, x, mask=None):
    _, jac = fb.linearize(lambda p: x @ p["enc"], heads, params)
    gramian, combine = jac.reduce("latent", mask)
    return gramian, combine(jnp.ones(jac.num_tasks)), jac.slopes(jac.latent, params)


ORDER = np.array([2, 0, 1])
# Each takes the predictions and the labels, of shape (4, 3), and returns each column's error.
INDEXED = {
    "vector": lambda f, y: ((f - y) ** 2).mean(0),
    "columns": lambda f, y: [e[:, i].mean() for e in [(f - y) ** 2] for i in range(3)],
    "recomputed": lambda f, y: [((f - y) ** 2)[:, i].mean() for i in range(3)],
    "permuted": lambda f, y: ((f - y)[:, ORDER] ** 2).mean(0)[np.argsort(ORDER)],
    "segments": lambda f, y: segment_sum(((f - y) ** 2).ravel(), np.arange(12) % 3, 3) / 4,
    "where": lambda f, y: [jnp.mean((f - y) ** 2, where=np.arange(3) == i) for i in range(3)],
    "map": lambda f, y: lax.map(lambda a: ((a[0] - a[1]) ** 2).mean(), (f.T, y.T)),
    "cond": lambda f, y: lax.cond(f[0, 0] < 99, lambda: ((f - y) ** 2).mean(0), lambda: f[0]),
    "products": lambda f, y: jnp.einsum("rt,rt->t", f - y, f - y) / 4,
}


@pytest.mark.parametrize("losses", INDEXED.values(), ids=list(INDEXED))
def test_nan_labels_reach_only_their_own_task(losses):
    params, x, y = regression(3, 4, 5)
    z = x @ params["enc"]
    mask = np.array([True, False, True])
    error = (z @ params["w"] + params["b"] - y) / 2 * mask
    latent = np.einsum("rt,dt->trd", error, params["w"])
    y[:, 1] = np.nan

    @jax.jit
    def run(mask):
        return derivatives(lambda p, z: losses(z @ p["w"] + p["b"], y), params, x, mask)

    with jax.default_matmul_precision("highest"):
        (gramian, gradient, slopes), unmasked = run(mask), run(np.ones(3, bool))
    assert_close(gramian, np.einsum("srd,trd->st", latent, latent), 1e-4)
    assert_close(gradient, {"enc": x.T @ latent.sum(0), "w": z.T @ error, "b": error.sum(0)}, 1e-4)
    assert_close(slopes[mask], (error * (2 * z @ params["w"] + params["b"])).sum(0)[mask], 1e-4)
    assert np.isnan(np.diag(unmasked[0])).tolist() == [False, True, False]
    assert np.isnan(unmasked[1]["enc"]).all()


@pytest.mark.parametrize("kink", [lambda z: jnp.sqrt(0 * z), lambda z: 0 * jnp.sqrt(z - z)])
def test_a_nan_in_the_derivative_of_a_finite_loss_shows(kink):
    actual = gradients(lambda z: [z.sum(), (z + kink(z)).sum()])
    assert np.isnan(actual).tolist() == [[False, False], [True, True]]


def test_an_absent_task_has_gradient_zero():
    params, x, y = regression(3, 4, 5)
    ids = np.array([2, 0, 0, 2])

    def heads(p, z):
        errors = ((z * p["w"].T[ids]).sum(1) + p["b"][ids] - y[:, 0]) ** 2
        return segment_sum(errors, ids, 3) / np.bincount(ids)

    gramian, gradient, slopes = jax.jit(lambda: derivatives(heads, params, x))()
    assert all(np.isfinite(a).all() for a in jax.tree.leaves((gramian, gradient, slopes)))
    for by_task in (np.diag(gramian), gradient["b"], gradient["w"][0], slopes):
        assert (by_task != 0).tolist() == [True, False, True]


TASKS, ROWS, WIDTH = 8, 256, 64
IDS = np.arange(ROWS) % TASKS


def row_errors(p, z):
    return (jnp.tanh(z @ p["w"] + p["b"]) ** 2).mean(1)


LEAN = {
    "slices": lambda p, z: [row_errors(p, z[32 * t : 32 * t + 32]).sum() for t in range(TASKS)],
    "split": lambda p, z: [row_errors(p, part).sum() for part in jnp.split(z, TASKS)],
    "sliced errors": lambda p, z: [e[t::TASKS].sum() for e in [row_errors(p, z)] for t in IDS[:8]],
    "segments": lambda p, z: segment_sum(row_errors(p, z), IDS, TASKS),
    "and a penalty": lambda p, z: [*segment_sum(row_errors(p, z), IDS, TASKS), (z**2).sum()],
    "selected heads": lambda p, z: segment_sum((z * p["w"].T[IDS]).sum(1) ** 2, IDS, TASKS),
    "selected outputs": lambda p, z: segment_sum(
        jnp.take_along_axis(z @ p["w"], IDS[:, None], 1)[:, 0] ** 2, IDS, TASKS
    ),
    "masked means": lambda p, z: jnp.where(np.eye(TASKS)[IDS].T, row_errors(p, z), 0).mean(1),
    "output layer": lambda p, z: ((z @ p["w"] + p["b"]) ** 2).mean(0),
    "separate outputs": lambda p, z: [((z @ w[:, None]) ** 2).mean() for w in p["w"].T],
}


@pytest.mark.parametrize("heads", LEAN.values(), ids=list(LEAN))
def test_no_array_is_larger_than_the_latent(heads):
    params, x, _ = regression(TASKS, ROWS, WIDTH)
    assert max(array_sizes(lambda p: derivatives(heads, p, x), params)) == ROWS * WIDTH


def test_a_list_of_latents_is_not_stacked():
    def run(zs):
        _, jac = fb.linearize(lambda zs: zs, lambda _, zs: [(z**2).sum() for z in zs], zs)
        gramian, combine = jac.reduce("latent")
        return combine(gramian[0]), jac.slopes(zs, zs)

    assert max(array_sizes(run, [np.ones((ROWS, WIDTH), "f")] * TASKS)) == ROWS * WIDTH


@pytest.mark.parametrize("name", ["segments", "masked means", "output layer"])
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_rows_split_over_devices(name):
    params, x, _ = regression(TASKS, 16, 4)
    ids = np.random.default_rng(0).integers(TASKS, size=16)
    losses = {
        "segments": lambda p, z, ids: segment_sum(row_errors(p, z), ids, TASKS) / len(z),
        "masked means": lambda p, z, ids: row_errors(p, z) @ jax.nn.one_hot(ids, TASKS) / len(z),
        "output layer": lambda p, z, ids: LEAN["output layer"](p, z),
    }[name]

    def run(p, x, ids, axis_name=None):
        _, jac = fb.linearize(
            lambda p: x @ p["enc"], lambda p, z: losses(p, z, ids), p, axis_name=axis_name
        )
        gramian, combine = jac.reduce("latent", np.arange(TASKS) != 1)
        return gramian, combine(jnp.arange(8.0)), jac.slopes(jac.latent, p)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("d"), jax.P("d")), "out_specs": jax.P()}
    split = jax.shard_map(lambda *a: run(*a, "d"), mesh=mesh, **specs)
    assert_close(jax.jit(split)(params, x, ids), jax.jit(run)(params, x, ids), 1e-3)
