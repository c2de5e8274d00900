"""Per-task gradients against `jax.jacrev`, and their cost as tasks are added."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.programs import array_sizes


def data(num_tasks):
    rng = np.random.default_rng(0)
    shapes = {"enc": (5, 6), "w": (num_tasks, 6, 16), "v": (num_tasks, 16, 3), "o": (6, num_tasks)}
    params = {name: rng.normal(size=shape).astype("f") / 2 for name, shape in shapes.items()}
    return params, rng.normal(size=(7, 5)).astype("f"), rng.integers(0, 3, (num_tasks, 7))


def head(w, v, z, y):
    logits = jax.nn.standardize(jax.nn.gelu(z @ w)) @ v
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def vmapped(p, z, y, head=head):
    return jax.vmap(head, (0, 0, None, 0))(p["w"], p["v"], z, y)


def separate(p, z, y):
    return [head(w, v, z, labels) for w, v, labels in zip(p["w"], p["v"], y, strict=True)]


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

LINEAR_COST = {
    "list": separate,
    "stacked list": lambda *a: jnp.stack(separate(*a)),
    "array of list": lambda *a: jnp.array(separate(*a)),
    "vmap": vmapped,
    "vmap to dict": lambda *a: {f"t{i:03}": loss for i, loss in enumerate(vmapped(*a))},
    "vmap reversed": lambda *a: list(vmapped(*a))[::-1],
    "vmap of checkpoint": lambda *a: vmapped(*a, head=jax.checkpoint(head)),
    "einsum": lambda p, z, y: (jnp.einsum("bd,tdh->bht", z, p["w"]) ** 2).mean((0, 1)),
}
OTHERS = {
    "one output layer": lambda p, z, y: (doubled(z @ p["o"] - y.T) ** 2).mean(0),
    "columns": lambda p, z, y: [(c**2).mean() for c in jnp.tanh(z @ p["o"]).T],
    "mixed": lambda p, z, y: jnp.append(vmapped(p, z, y)[1:], (z**2).sum()),
    "shared penalty": lambda p, z, y: vmapped(p, z, y) + (z**2).mean() + (p["enc"] ** 2).sum(),
    "coupled": lambda p, z, y: jnp.cumsum(jax.nn.softmax(z @ p["o"]) ** 2, 1).mean(0),
    "merged axes": lambda p, z, y: jnp.sin((z @ p["w"]).reshape(-1, 8)).reshape(len(y), -1).sum(1),
    "gathered": lambda p, z, y: jnp.sin(z @ p["o"])[:, np.array([2, 0, 0, 1])].sum(0),
    "scan": lambda p, z, y: jax.lax.map(lambda a: head(a[0], a[1], z, a[2]), (p["w"], p["v"], y)),
    "repeated and constant": lambda p, z, y: [z.sum(), z.sum(), 1.0, p["o"].sum()],
    "slices": lambda p, z, y: [
        (z[:, 0] * z[:, 1]).sum(),
        z[0].sum(),
        z[:, 1].sum(),
        z[:, 2:].sum(),
    ],
    "halves": lambda p, z, y: jnp.multiply(*jnp.split(z @ p["w"], 2, -1))[:, 1:].sum((1, 2)),
}


@pytest.mark.parametrize("heads", (LINEAR_COST | OTHERS).values(), ids=list(LINEAR_COST | OTHERS))
def test_derivatives_match_jacrev(heads):
    params, x, y = data(4)
    weights = jnp.array([0.5, 2.0, -1.0, 3.0])

    def encode(p):
        return jnp.tanh(x @ p["enc"])

    @jax.jit
    def both(params):
        z = encode(params)
        _, jac = fb.linearize(encode, lambda p, z: heads(p, z, y), params)
        ours = (
            jac.task_gradients("latent")[0],
            jac.reduce("latent")[1](weights),
            jac.slopes([z], params),
        )

        def losses(p, z):
            return jnp.hstack(jax.tree.leaves(heads(p, z, y)))

        return ours, (
            jax.jacrev(losses, 1)(params, z),
            jax.grad(lambda p: losses(p, z).sum())(params)
            | {"enc": jax.grad(lambda p: weights @ losses(p, encode(p)))(params)["enc"]},
            jax.jacrev(lambda s: losses(*optax.tree.scale(s, (params, z))))(1.0),
        )

    for ours, expected in zip(*map(jax.tree.leaves, both(params)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("heads", LINEAR_COST.values(), ids=list(LINEAR_COST))
def test_work_and_program_grow_linearly(heads):
    def cost(num_tasks):
        params, x, y = data(num_tasks)

        def gradients(params):
            _, jac = fb.linearize(lambda p: x @ p["enc"], lambda p, z: heads(p, z, y), params)
            return jac.task_gradients("latent")

        sizes = array_sizes(gradients, params)
        return np.array([sum(sizes), len(sizes)])

    assert (cost(12) <= 4.2 * cost(3)).all()


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("weighting", [None, fb.weightings.dwa()])
def test_plain_jacrev_trains_alike_without_the_backward_interpreter(split, weighting, monkeypatch):
    def loss_fn(p, x, y):
        z = problem.encode(p, x)
        return problem.heads(p, fb.shared(z) if split else z, y)

    def train(**options):
        tx = problem.fbls_on_adam(3, weighting=weighting)
        step = fb.make_step(loss_fn=loss_fn, tx=tx, **options)
        carry = problem.make_params(3), tx.init(problem.make_params(3))
        for batch in zip(*problem.make_batches(12, num_tasks=3), strict=True):
            *carry, _ = step(*carry, *batch)
        return carry[0]

    expected = train()
    for name in "task_rows", "pull_weights":
        monkeypatch.delattr(f"fbls_jax.jacobian._linearize.{name}")
    problem.assert_close(train(jacrev=True), expected)
