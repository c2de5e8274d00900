"""Physics-informed networks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.data.pdes import EQUATIONS
from examples.networks.pinn import PINN


class Physics(Setup):
    """Trains on `batch` new points a step. Scored by the solution's relative L2 error."""

    has_encoder = False
    precision = "highest"
    data = None

    def __init__(self, name: str, width: int, depth: int, batch: int) -> None:
        self.model: Any = PINN(name, width, depth)
        self.batch, equation = batch, EQUATIONS[name]
        points = np.random.default_rng(0).random((2, 4096, 2), np.float32)
        self.validation, self.test = (
            [(at, equation.solution(*at))] for at in map(equation.place, points)
        )
        losses, _ = jax.eval_shape(self.model.init_with_output, jax.random.key(0), points[0])
        self.num_tasks = len(losses)

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self.model.init(key, jnp.ones(1), jnp.ones(1), method="field")["params"], {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        return jax.random.uniform(key, (self.batch, 2))

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.stack(list(self.model.apply({"params": params}, batch).values()))

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        at, solution = batch
        error = self.model.apply({"params": params}, *at, method="field") - solution
        return (jnp.linalg.norm(error) / jnp.linalg.norm(solution))[None]
