"""Q-learning on several random Markov decision processes, with one network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.quality.problems.base import Setup
from examples.networks.towers import Net, relu_layers

_STATES, _ACTIONS, _SUCCESSORS, _FEATURES, _ROWS, _DISCOUNT = 20, 4, 2, 16, 16, 0.8


class QLearning(Setup):
    """Each row has a state's features and a one-hot task. Half the tasks first pay midway.

    Scored by each task's root mean square distance from the exact action values.
    """

    num_tasks = 10

    def __init__(self) -> None:
        rng, shape = np.random.default_rng(0), (self.num_tasks, _STATES, _ACTIONS)
        successors = rng.integers(0, _STATES, (*shape, _SUCCESSORS))
        rewards = rng.random(shape) * (rng.random(shape) < 0.25)
        tasks, states = np.indices(shape[:2])
        features = rng.normal(size=(_STATES, _FEATURES)) / _FEATURES**0.5
        inputs = np.concatenate([features[states], np.eye(self.num_tasks)[tasks]], axis=-1)
        values = np.zeros(shape)
        for _ in range(100):
            following = values.max(-1)[tasks[..., None, None], successors]
            values = rewards + _DISCOUNT * following.mean(-1)
        self.model: Any = Net(relu_layers(128, 128), [(_ACTIONS,)])
        self.data = inputs, successors, rewards
        self.validation = self.test = [(inputs, values)]

    def _values(self, params: Any, z: jax.Array) -> jax.Array:
        (values,) = self.model.apply({"params": params}, z, method="heads")
        return values.reshape(self.num_tasks, -1, _ACTIONS)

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
        return inputs[tasks, state], action, paid + _DISCOUNT * best

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        rows = batch[0].reshape(-1, batch[0].shape[-1])
        return self.model.apply({"params": params}, rows, method="encode"), {}

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        _, action, target = batch
        taken = jnp.take_along_axis(self._values(params, z), action[..., None], axis=-1)[..., 0]
        return ((taken - target) ** 2).mean(1)

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        return jnp.sqrt(((self._values(params, z) - batch[1]) ** 2).mean((1, 2)))
