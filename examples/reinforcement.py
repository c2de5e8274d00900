"""Multi-task deep Q-learning: one network plays several random decision processes at once.

It learns from a replay buffer of its own ε-greedy play, where each row has a task id. Its score is
the regret: the share of the best possible return that its greedy policy misses.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fbls_jax as fb
from examples.data import mdps
from examples.networks.towers import q_network
from examples.training import compare, plots, run_main
from examples.training.adam import Adam
from examples.training.monitor import Monitor

SIZES = {
    "steps": (5000, 50000),
    "batch_size": (256, 1024),
    "tasks": (10, 50),
    "states": (50, 200),
    "width": (128, 512),
}
EXPLORE, RESTART, TARGET_EVERY = 0.3, 0.1, 100


def train(args: Any, world: mdps.World, monitor: Monitor, adam: Adam | None) -> None:
    model, rng = q_network(args.width, mdps.ACTIONS), np.random.default_rng(args.seed)
    everything = world.observe(*np.indices((args.tasks, args.states))).astype(np.float32)
    params = model.init(jax.random.key(args.seed), everything[0])

    def action_values(params: Any, observation: jax.Array) -> jax.Array:
        return model.apply(params, observation)[0]

    def loss_fn(params: Any, observation: jax.Array, task: Any, action: Any, target: Any) -> Any:
        # Every task uses every layer, so the action values are the latent. A shared layer after the
        # mark would get the plain sum of the gradients.
        q = fb.shared(action_values(params, observation))
        # The rest only sorts the rows by task. Reduce each row to one loss before doing that.
        errors = (jnp.take_along_axis(q, action[:, None], axis=1)[:, 0] - target) ** 2
        rows = jnp.bincount(task, length=args.tasks)
        return jax.ops.segment_sum(errors, task, args.tasks) / jnp.maximum(rows, 1)

    values, best = jax.jit(action_values), world.returns()

    def score(params: Any, split: str) -> dict[str, float]:
        """Exact, from the processes' own tables, so both splits are the same."""
        q = np.asarray(values(params, everything.reshape(args.tasks * args.states, -1)))
        earned = world.returns(q.argmax(-1).reshape(args.tasks, -1))
        regret = (best - earned) / np.maximum(best, 1e-9)
        return {"regret": regret.mean(), "worst task's": regret.max(), "return": earned.mean()}

    if adam is None:
        tx: Any = fb.fbls(args.tasks, optax.cosine_decay_schedule(1.0, args.steps))
        step: Any = fb.make_step(loss_fn, tx)
    else:
        tx = adam.optimizer(args.steps)
        step = adam.make_step(loss_fn, tx)

    opt_state = tx.init(params)
    replay = np.zeros((args.steps, args.tasks), "i4, i4, f4, i4")
    players, state = np.arange(args.tasks), np.zeros(args.tasks, int)
    for i in monitor:
        # Play one move in every task, and now and then start again from a random state.
        greedy = np.asarray(values(params, everything[players, state])).argmax(-1)
        explore, restart = rng.random((2, args.tasks)) < [[EXPLORE], [RESTART]]
        action = np.where(explore, rng.integers(mdps.ACTIONS, size=args.tasks), greedy)
        reward, following = world.step(rng, players, state, action)
        replay[i] = np.rec.fromarrays([state, action, reward, following])
        state = np.where(restart, rng.integers(args.states, size=args.tasks), following)

        # Learn from past moves of any task, with targets from an older copy of the network.
        if i % TARGET_EVERY == 0:
            older = jax.tree.map(jnp.copy, params)
        when, task = rng.integers([[i + 1], [args.tasks]], size=(2, args.batch_size))
        seen, action, reward, following = (replay[name][when, task] for name in replay.dtype.names)
        later = np.asarray(values(older, everything[task, following])).max(-1)
        batch = everything[task, seen], task, action, reward + mdps.DISCOUNT * later
        params, opt_state, losses = step(params, opt_state, *batch)
        monitor.record(opt_state, losses, score, params)


def main(argv: Sequence[str] | None = None) -> None:
    args = compare.parse(compare.make_parser("reinforcement", __doc__, SIZES), SIZES, argv)
    world = mdps.random_world(args.tasks, args.states)

    fit = functools.partial(train, args, world)
    _, runs = compare.run(fit, args, Adam(4.6e-3), {"b2": (0.99, 0.999)})
    print(f"\nThe best possible return is {world.returns().mean():.4g}")

    figure, (left, right) = plots.make_figure(2)
    plots.curves(left, runs, "step", "regret", title="Mean regret", yscale="log")
    plots.curves(right, runs, "step", "worst task's", title="The worst task's", yscale="log")
    plots.save(figure, args.output / "reinforcement.png")


if __name__ == "__main__":
    run_main(main)
