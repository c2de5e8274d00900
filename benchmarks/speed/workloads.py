"""The networks that are timed, with their losses and batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.data.pdes import EQUATIONS
from examples.networks.lenet import LeNet
from examples.networks.mlp import MLP
from examples.networks.pinn import PINN
from examples.networks.pspnet import PSPNet
from examples.networks.resnet import ResNet18
from examples.networks.towers import Net
from examples.networks.transformer import Transformer

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """A model with `encode` and `heads`; or, if `losses` is `None`, one that returns its losses.

    `make_batch(rng, size)` gives random inputs, and targets that are a simple function of them.
    """

    kind: str
    model: Any
    num_tasks: int
    losses: Callable[[Any, Any], Any] | None
    make_batch: Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
    batch_sizes: tuple[int, ...]

    @property
    def has_encoder(self) -> bool:
        return self.losses is not None

    def init(self, key: jax.Array, x: jax.Array) -> dict[str, Any]:
        return self.model.init(key, x)

    def encode(self, params: Any, stats: Any, x: jax.Array, y: Any) -> tuple[Any, Any]:
        """Returns the latent and BatchNorm's new statistics."""
        if self.losses is None:
            return x, stats
        variables = {"params": params, **stats}
        return self.model.apply(variables, x, method="encode", mutable="batch_stats")

    def heads(self, params: Any, z: Any, stats: Any, x: jax.Array, y: Any) -> jax.Array:
        if self.losses is None:
            return jnp.stack(list(self.model.apply({"params": params}, z).values()))
        return jnp.asarray(self.losses(self.model.apply({"params": params}, z, method="heads"), y))


class _Language(Workload):
    """`model` is the width, depth and context of a `ByteTransformer`, which has its own losses."""

    has_encoder = True

    def _build(self, key: Any) -> Any:
        from flax import nnx

        from examples.networks.byte_transformer import ByteTransformer

        return ByteTransformer(*self.model, rngs=nnx.Rngs(key))

    @functools.cached_property
    def _merge(self) -> Callable[[Any], Any]:
        from flax import nnx

        return functools.partial(nnx.merge, nnx.graphdef(nnx.eval_shape(lambda: self._build(0))))

    def init(self, key: jax.Array, x: jax.Array) -> dict[str, Any]:
        from flax import nnx

        return {"params": nnx.to_pure_dict(nnx.state(self._build(key)))}

    def encode(self, params: Any, stats: Any, x: jax.Array, y: Any) -> tuple[Any, Any]:
        return self._merge(params).encode(x), stats

    def heads(self, params: Any, z: Any, stats: Any, x: jax.Array, y: Any) -> jax.Array:
        return self._merge(params).losses(z, y)


class _Slices(Net):
    """Each head reads its own equal share of the rows."""

    def heads(self, z: jax.Array) -> list[jax.Array]:
        shares = jnp.split(z, len(self.towers))
        return [tower(rows) for tower, rows in zip(self.tower, shares, strict=True)]


class _Burgers(nn.Module):
    width: int

    @nn.compact
    def __call__(self, points: jax.Array) -> dict[str, jax.Array]:
        field = PINN(1, self.width)
        field(*points.T)  # Its parameters may not be made under `jvp`.
        return EQUATIONS["burgers"].losses(field, points)


class _Unsplit(nn.Module):
    """`mlp`'s network and losses, as one function of the inputs."""

    num_tasks: int

    @nn.compact
    def __call__(self, x: jax.Array) -> dict[int, jax.Array]:
        outputs = Net(MLP((512, 512, 128), activate_final=True), [(32, 1)] * self.num_tasks)(x)
        return {t: ((y[:, 0] - jnp.tanh(x[:, t])) ** 2).mean() for t, y in enumerate(outputs)}


class _Residual(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[:, :16]
        for _ in range(self.depth):
            x += jnp.tanh(nn.Dense(16)(x)) / self.depth
        return x


class StackedNet(nn.Module):
    """`Net` with its heads stacked by `vmap`."""

    encoder: nn.Module
    num_tasks: int

    def setup(self) -> None:
        options: Any = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        self.tower = nn.vmap(MLP, in_axes=None, axis_size=self.num_tasks, **options)((32, 1))

    def encode(self, x: jax.Array) -> jax.Array:
        return self.encoder(x)

    def heads(self, z: jax.Array) -> jax.Array:
        return self.tower(z)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.heads(self.encode(x))


def _digits(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.random((size, 28, 28, 1), np.float32)
    return x, x[:, :20, :, 0].reshape(size, 2, 10, -1).sum(-1).argmax(-1)


def _pictures(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.standard_normal((size, 32, 32, 3), np.float32)
    return x, np.eye(10, dtype=np.float32)[x[:, :30].reshape(size, 10, -1).sum(-1).argmax(-1)]


def _scenes(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.standard_normal((size, 4, 8, 3), np.float32).repeat(16, 1).repeat(16, 2)
    return x, np.concatenate([np.clip(9 + 4 * x[..., :1], 0, 18).round(), x], axis=-1)


def _tokens(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.integers(0, 16, (size, 32))
    return x, x[:, :3]


def _points(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.random((size, 2), np.float32)
    return x, x


def _windows(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    window = rng.integers(0, 4, (size, 1028), np.int32).cumsum(1, np.int32) % 256
    return window[:, :-4], window


def _classes(outputs: Any, y: jax.Array) -> list[jax.Array]:
    return [cross_entropy(logits, y[:, task]).mean() for task, logits in enumerate(outputs)]


def _binary(logits: jax.Array, y: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, y.T).mean(1)


def _dense(outputs: Any, y: jax.Array) -> list[jax.Array]:
    labels = cross_entropy(outputs[0], y[..., 0].astype(int)).mean()
    return [
        labels,
        jnp.abs(outputs[1] - y[..., 1:3]).mean(),
        jnp.abs(outputs[2] - y[..., 3:]).mean(),
    ]


def mlp(
    num_tasks: int, stacked: bool, width: int = 512, batch_sizes: tuple[int, ...] = (32, 512)
) -> Workload:
    """An encoder of 256–`width`–`width`–128, and heads of 128–32–1."""
    encoder = MLP((width, width, 128), activate_final=True)
    model = StackedNet(encoder, num_tasks) if stacked else Net(encoder, [(32, 1)] * num_tasks)

    def losses(outputs: Any, y: jax.Array) -> jax.Array:
        return ((jnp.asarray(outputs)[..., 0] - y.T) ** 2).mean(1)

    def make_batch(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((size, 256), np.float32)
        return x, np.tanh(x[:, :num_tasks] + x[:, -1:])

    return Workload(
        "stacked" if stacked else "separate", model, num_tasks, losses, make_batch, batch_sizes
    )


def own_rows(num_tasks: int, sliced: bool) -> Workload:
    """`mlp`'s encoder, where each row belongs to one task: by its place, or by an id."""
    encoder = MLP((512, 512, 128), activate_final=True)

    def by_place(outputs: Any, y: jax.Array) -> jax.Array:
        return ((jnp.asarray(outputs)[..., 0] - y[:, 0].reshape(num_tasks, -1)) ** 2).mean(1)

    def by_id(outputs: Any, y: jax.Array) -> jax.Array:
        ids = y[:, 1].astype(int)
        errors = jnp.take_along_axis(outputs[0], ids[:, None], axis=1)[:, 0] - y[:, 0]
        return jax.ops.segment_sum(errors**2, ids, num_tasks) * (num_tasks / len(ids))

    def make_batch(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((size, 256), np.float32)
        ids = np.arange(size) * num_tasks // size
        ids = ids if sliced else rng.permutation(ids)
        return x, np.column_stack([np.tanh(x[np.arange(size), ids]), ids]).astype(np.float32)

    model = _Slices(encoder, [(1,)] * num_tasks) if sliced else Net(encoder, [(num_tasks,)])
    losses = by_place if sliced else by_id
    return Workload("own_rows", model, num_tasks, losses, make_batch, (16 * num_tasks,))


def many_arrays(count: int) -> Workload:
    """A narrow, deep network with `count` parameter arrays, whose compilation is timed."""
    model = Net(_Residual(count // 2 - 2), [(1,)] * 2)
    return dataclasses.replace(mlp(2, False, batch_sizes=(8,)), kind="deep", model=model)


WORKLOADS = {
    "lenet": Workload("lenet", LeNet(), 2, _classes, _digits, (32, 256)),
    "resnet": Workload("resnet", ResNet18(10, 16), 10, _binary, _pictures, (4, 16)),
    "dense": Workload("dense", PSPNet(width=8), 3, _dense, _scenes, (2, 8)),
    "resnet_full": Workload("resnet", ResNet18(10, 64), 10, _binary, _pictures, (8, 128)),
    "dense_full": Workload("dense", PSPNet(width=64), 3, _dense, _scenes, (2, 8)),
    "transformer": Workload(
        "transformer", Net(Transformer(16, 64, 2), [(16,)] * 3), 3, _classes, _tokens, (8, 128)
    ),
    "deep_mlp": dataclasses.replace(
        mlp(3, False), kind="deep", model=Net(MLP((64,) * 12, activate_final=True), [(1,)] * 3)
    ),
    "deep_transformer": Workload(
        "deep", Net(Transformer(16, 64, 12), [(16,)] * 3), 3, _classes, _tokens, (8, 32)
    ),
    "pinn": Workload("pinn", _Burgers(64), 3, None, _points, (64, 1024)),
    **{f"stacked_{n}": mlp(n, stacked=True) for n in (2, 10, 12, 40, 200)},
    **{f"separate_{n}": mlp(n, stacked=False) for n in (2, 10, 40, 200)},
    **{
        f"unsplit_{n}": Workload(
            "unsplit", _Unsplit(n), n, None, mlp(n, False).make_batch, (32, 512)
        )
        for n in (2, 8, 40)
    },
    "own_rows_segments": own_rows(50, sliced=False),
    "own_rows_slices": own_rows(50, sliced=True),
    "large_transformer": _Language("language", (768, 12, 1024), 4, None, _windows, (8,)),
}

# The kinds that have no counterpart in PyTorch.
JAX_ONLY = ("language", "own_rows", "deep", "unsplit")

# Each differs from the first by a factor of ten in one respect.
SCALING = {
    "base": mlp(20, True, 512, (128,)),
    "tasks": mlp(200, True, 512, (128,)),
    "batch": mlp(20, True, 512, (1280,)),
    "parameters": mlp(20, True, 2130, (128,)),
}
