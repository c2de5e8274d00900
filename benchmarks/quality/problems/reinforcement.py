"""Q-learning on several random Markov decision processes, with one network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.data import mdps
from examples.networks.towers import q_network

_STATES, _ROWS = 20, 16


class QLearning(Setup):
    """Each row has a state's features and a one-hot task. Half the tasks first pay midway.

    Scored by each task's root mean square distance from the exact action values.
    """

    num_tasks = 10

    def __init__(self) -> None:
        world = mdps.random_world(self.num_tasks, _STATES)
        inputs = world.observe(*np.indices((self.num_tasks, _STATES)))
        self.model: Any = q_network(128, mdps.ACTIONS)
        self.data = inputs, world.successors, world.rewards
        self.validation = self.test = [(inputs, world.action_values())]

    def _values(self, params: Any, z: jax.Array) -> jax.Array:
        (values,) = self.model.apply({"params": params}, z, method="heads")
        return values.reshape(self.num_tasks, -1, mdps.ACTIONS)

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        return self.model.init(key, data[0][0])["params"], {}

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        inputs, successors, rewards = data
        tasks, choices = jnp.arange(self.num_tasks)[:, None], successors.shape[1:]
        drawn = jax.random.randint(key, (self.num_tasks, _ROWS), 0, np.prod(choices))
        state, action, outcome = jnp.unravel_index(drawn, choices)
        following = inputs[tasks, successors[tasks, state, action, outcome]]
        best = self._values(params, self.encode(params, {}, (following,), False)[0]).max(-1)
        paid = rewards[tasks, state, action] * ((tasks % 2 == 0) | (progress >= 0.5))
        return inputs[tasks, state], action, paid + mdps.DISCOUNT * best

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        rows = batch[0].reshape(-1, batch[0].shape[-1])
        return self.model.apply({"params": params}, rows, method="encode"), {}

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        _, action, target = batch
        taken = jnp.take_along_axis(self._values(params, z), action[..., None], axis=-1)[..., 0]
        return ((taken - target) ** 2).mean(1)

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.sqrt(((self._values(params, z) - batch[1]) ** 2).mean((1, 2)))
