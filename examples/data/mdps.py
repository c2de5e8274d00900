"""Random Markov decision processes that share their states, with exact solutions to score by."""

from typing import Any, NamedTuple

import numpy as np

ACTIONS, DISCOUNT = 4, 0.8
_SUCCESSORS, _FEATURES = 2, 16
_SWEEPS = 100  # Leave an error of 0.8¹⁰⁰.


class World(NamedTuple):
    """A process for each task.

    Attributes:
      successors: `(tasks, states, actions, 2)`, the equally likely states that follow.
      rewards: `(tasks, states, actions)`.
      features: `(states, 16)`, what an agent sees of a state.
    """

    successors: np.ndarray
    rewards: np.ndarray
    features: np.ndarray

    def observe(self, task: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The state's features, followed by the one-hot task."""
        return np.concatenate([self.features[state], np.eye(len(self.rewards))[task]], axis=-1)

    def step(self, rng: np.random.Generator, task: Any, state: Any, action: Any) -> tuple[Any, Any]:
        """Takes each action. Returns the rewards and the next states."""
        outcome = rng.integers(_SUCCESSORS, size=len(task))
        return self.rewards[task, state, action], self.successors[task, state, action, outcome]

    def action_values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """The return of each action, and then of `policy`, a table of actions, or of the best."""
        values, tasks = np.zeros(self.rewards.shape), np.arange(len(self.rewards))
        for _ in range(_SWEEPS):
            following = _follow(values, policy)[tasks[:, None, None, None], self.successors]
            values = self.rewards + DISCOUNT * following.mean(-1)
        return values

    def returns(self, policy: np.ndarray | None = None) -> np.ndarray:
        """Each task's expected discounted return from a random state."""
        return _follow(self.action_values(policy), policy).mean(1)


def _follow(values: np.ndarray, policy: np.ndarray | None) -> np.ndarray:
    if policy is None:
        return values.max(-1)
    return np.take_along_axis(values, policy[..., None], axis=-1)[..., 0]


def random_world(tasks: int, states: int) -> World:
    """Always the same for a size. A quarter of the actions pay, up to 1."""
    rng, shape = np.random.default_rng(0), (tasks, states, ACTIONS)
    successors = rng.integers(0, states, (*shape, _SUCCESSORS))
    rewards = rng.random(shape) * (rng.random(shape) < 0.25)
    return World(successors, rewards, rng.normal(size=(states, _FEATURES)) / _FEATURES**0.5)
