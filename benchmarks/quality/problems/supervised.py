"""Linen networks on examples that are held in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.problems.base import Setup
from examples.data.dataset import Arrays

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def classes(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    return jnp.stack([cross_entropy(logits, y[:, t]).mean() for t, logits in enumerate(outputs)])


def binary(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(jnp.hstack(outputs), y).mean(0)


def squares(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    return ((jnp.hstack(outputs) - y) ** 2).mean(0)


def class_and_image(outputs: list[jax.Array], y: jax.Array) -> jax.Array:
    label = cross_entropy(outputs[0], y[:, 0].astype(int)).mean()
    return jnp.stack([label, ((outputs[1] - y[:, 1:]) ** 2).mean()])


class Supervised(Setup):
    """`model` has `encode` and `heads`, and `losses_fn(outputs, targets)` gives a vector.

    Of the two `splits`, the second is halved for validation and test. `scores_fn` is like
    `losses_fn`, which it defaults to.
    """

    def __init__(
        self,
        splits: Sequence[Arrays],
        model: Any,
        losses_fn: Callable[[Any, jax.Array], jax.Array],
        batch: int,
        scores_fn: Callable[[Any, jax.Array], jax.Array] | None = None,
    ) -> None:
        self.model, self.batch = model, batch
        self.losses_fn, self.scores_fn = losses_fn, scores_fn or losses_fn
        train, rest = splits
        halves = np.arange(2 * min(len(rest) // 2, 5000)).reshape(2, -1)
        self.data = train.inputs, train.targets
        self.validation, self.test = ([(*rest.take(half), None)] for half in halves)
        x, y = train.take(np.arange(2))
        outputs, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
        self.num_tasks = len(jax.eval_shape(losses_fn, outputs, y))

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        variables = self.model.init(key, data[0][:1])
        return variables.pop("params"), variables

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        rows_key, dropout_key = jax.random.split(key)
        rows = jax.random.randint(rows_key, (self.batch,), 0, len(data[0]))
        return data[0][rows], data[1][rows], dropout_key

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        x, _, key = batch
        mode = {"mutable": "batch_stats", "rngs": {"dropout": key}} if train else {"mutable": []}
        return self.model.apply({"params": params, **variables}, x, method="encode", **mode)

    def outputs(self, params: Any, z: Any, batch: Any) -> Any:
        """What `losses_fn` and `scores_fn` are given."""
        return self.model.apply({"params": params}, z, method="heads")

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return self.losses_fn(self.outputs(params, z, batch), batch[1])

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return self.scores_fn(self.outputs(params, z, batch), batch[1])
