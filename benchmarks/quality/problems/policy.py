"""PPO with an entropy penalty, on a random Markov decision process.

Reference: Schulman et al., Proximal Policy Optimization Algorithms, 2017.
"""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.quality.problems.base import Setup
from examples.data import mdps
from examples.networks.towers import Net, tanh_layers

_STATES, _AGENTS, _HORIZON = 200, 16, 16
_CLIP, _TRACE, _ENTROPY = 0.2, 0.95, 0.01


class PPO(Setup):
    """Scored by the policy's exact return, as the part of the best one's that it misses."""

    num_tasks, penalties, epochs = 3, (2,), 4

    def __init__(self) -> None:
        world = mdps.random_world(1, _STATES)
        self.model: Any = Net(tanh_layers(64, 64), [(mdps.ACTIONS,), (1,)])
        self.data = 4 * world.features, world.successors[0], world.rewards[0]
        self.validation = self.test = [(*self.data, world.returns())]

    def init(self, data: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        params = self.model.init(key, data[0])["params"]
        policy = jax.tree.map(lambda x: 0.01 * x, params["tower_0"])  # As is usual for PPO.
        return params | {"tower_0": policy}, {}

    def encode(self, params: Any, variables: Any, batch: Any, train: bool) -> tuple[Any, Any]:
        return self.model.apply({"params": params}, batch[0], method="encode"), {}

    def _heads(self, params: Any, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, values = self.model.apply({"params": params}, z, method="heads")
        return jax.nn.log_softmax(logits), values[:, 0]

    def draw(self, data: Any, params: Any, key: jax.Array, progress: jax.Array) -> Any:
        features, successors, rewards = data
        logs, values = self._heads(params, self.encode(params, {}, data, False)[0])

        def act(state: jax.Array, keys: jax.Array) -> Any:
            action = jax.random.categorical(keys[0], logs[state])
            following = successors[state, action, jax.random.randint(keys[1], state.shape, 0, 2)]
            surprise = rewards[state, action] + mdps.DISCOUNT * values[following] - values[state]
            return following, (state, action, surprise)

        def look_back(later: jax.Array, surprise: jax.Array) -> Any:
            return (surprise + mdps.DISCOUNT * _TRACE * later,) * 2

        keys = jax.random.split(key, (_HORIZON + 1, 2))
        start = jax.random.randint(keys[0, 0], (_AGENTS,), 0, _STATES)
        _, (state, action, surprise) = jax.lax.scan(act, start, keys[1:])
        _, advantage = jax.lax.scan(look_back, jnp.zeros(_AGENTS), surprise, reverse=True)
        state, action, advantage = state.ravel(), action.ravel(), advantage.ravel()
        target = values[state] + advantage
        return features[state], action, logs[state, action], jax.nn.standardize(advantage), target

    def losses(self, params: Any, z: Any, batch: Any) -> jax.Array:
        (_, action, old, advantage, target), (logs, values) = batch, self._heads(params, z)
        ratio = jnp.exp(jnp.take_along_axis(logs, action[:, None], 1)[:, 0] - old)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP) * advantage)
        entropy = -(jnp.exp(logs) * logs).sum(1).mean()
        return jnp.stack([-gain.mean(), ((values - target) ** 2).mean() / 2, -_ENTROPY * entropy])

    def scores(self, params: Any, z: Any, batch: Any) -> jax.Array:
        (_, successors, rewards, best), policy = batch, jnp.exp(self._heads(params, z)[0])
        moves = (policy[..., None] * jax.nn.one_hot(successors, _STATES).mean(2)).sum(1)
        returns = jnp.linalg.solve(
            jnp.eye(_STATES) - mdps.DISCOUNT * moves, (policy * rewards).sum(1)
        )
        return 1 - returns.mean() / best
