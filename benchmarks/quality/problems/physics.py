"""Physics-informed networks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.data.pdes import Equation
from examples.networks.pinn import PINN


class Physics(Setup):
    """Trains on `batch` new points a step. Scored by the solution's relative L2 error."""

    has_encoder = False
    precision = "highest"
    data = None

    def __init__(
        self, equation: Equation, width: int, depth: int, batch: int, fourier: float = 0.0
    ) -> None:
        self.model: Any = PINN(equation.outputs, width, depth, fourier)
        self.batch, self.equation = batch, equation
        points = np.random.default_rng(0).random((2, 4096, 2), np.float32)
        self.validation, self.test = (
            [(at, equation.solution(*at))] for at in map(equation.place, points)
        )
        params, _ = jax.eval_shape(self.init, None, jax.random.key(0))
        self.num_tasks = len(jax.eval_shape(self.losses, params, None, points[0]))

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self.model.init(key, jnp.ones(1), jnp.ones(1))["params"], {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        return jax.random.uniform(key, (self.batch, 2))

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        field = functools.partial(self.model.apply, {"params": params})
        return jnp.stack(list(self.equation.losses(field, batch).values()))

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        at, solution = batch
        error = self.model.apply({"params": params}, *at) - solution
        return (jnp.linalg.norm(error) / jnp.linalg.norm(solution))[None]
