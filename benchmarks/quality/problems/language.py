"""A transformer that predicts the next four bytes of Python source."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.data import text


class Bytes(Setup):
    """Each of the four bytes' losses counts. `options` are those of `ByteTransformer`."""

    num_tasks = 4

    def __init__(self, width: int, depth: int, context: int, batch: int, **options: Any) -> None:
        from flax import nnx  # Some pairs of JAX and Flax releases cannot import it.

        from examples.networks.byte_transformer import ByteTransformer

        def build(key: Any) -> ByteTransformer:
            return ByteTransformer(width, depth, context, rngs=nnx.Rngs(key), **options)

        graph, _ = nnx.split(nnx.eval_shape(lambda: build(0)))
        self._init = lambda key: nnx.to_pure_dict(nnx.state(build(key)))
        self._model = lambda params: nnx.merge(graph, params)
        self.batch, self.window = batch, np.arange(context + self.num_tasks)
        self.data, *held_back = text.split(text.standard_library())
        self.validation, self.test = (self._spread(part, 1024 * batch // 32) for part in held_back)

    def _spread(self, part: np.ndarray, count: int) -> list[np.ndarray]:
        starts = np.linspace(0, len(part) - len(self.window), count, dtype=int)
        return np.split(part[starts[:, None] + self.window], 16)

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self._init(key), {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        starts = jax.random.randint(key, (self.batch, 1), 0, len(data) - len(self.window))
        return data[starts + self.window].astype(jnp.int32)

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        return self._model(params).encode(batch[:, : -self.num_tasks]), {}

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return self._model(params).losses(z, batch)
