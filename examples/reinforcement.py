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
from examples import training
from examples.data import mdps
from examples.networks.towers import q_network
from examples.training import Run, plots

SIZES = {
    "steps": (5000, 50000),
    "batch_size": (256, 1024),
    "tasks": (10, 50),
    "states": (50, 200),
    "width": (128, 512),
}
EXPLORE, RESTART, TARGET_EVERY = 0.3, 0.1, 100


def train(args: Any, world: mdps.World, run: Run) -> None:
    model = q_network(args.width, mdps.ACTIONS)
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

    schedule = optax.cosine_decay_schedule(1.0, args.steps)
    tx = run.baseline(args.tasks) or fb.fbls(args.tasks, schedule)
    step = fb.make_step(loss_fn, tx)

    players, moves = np.arange(args.tasks, dtype="i4"), (args.steps, args.tasks)
    play = [np.zeros(moves, dtype) for dtype in ("i4", "i4", "f4", "i4")], 0 * players, params
    params, opt_state, play = run.resume(params, tx.init(params), play)
    replay, state, older = jax.tree.map(np.array, play)
    for i in run:
        rng = run.rng
        # Play one move in every task, and now and then start again from a random state.
        greedy = np.asarray(values(params, everything[players, state])).argmax(-1)
        explore, restart = rng.random((2, args.tasks)) < [[EXPLORE], [RESTART]]
        action = np.where(explore, rng.integers(mdps.ACTIONS, size=args.tasks), greedy)
        reward, following = world.step(rng, players, state, action)
        for column, value in zip(replay, (state, action, reward, following), strict=True):
            column[i] = value
        state = np.where(restart, rng.integers(args.states, size=args.tasks), following)

        # Learn from past moves of any task, with targets from an older copy of the network.
        if i % TARGET_EVERY == 0:
            older = jax.tree.map(jnp.copy, params)
        when, task = rng.integers([[i + 1], [args.tasks]], size=(2, args.batch_size))
        seen, action, reward, following = (column[when, task] for column in replay)
        later = np.asarray(values(older, everything[task, following])).max(-1)
        batch = everything[task, seen], task, action, reward + mdps.DISCOUNT * later
        params, opt_state, losses = step(params, opt_state, *batch)
        run.record(losses, score, params, opt_state, (replay, state, older))


def main(argv: Sequence[str] | None = None) -> None:
    args = training.parse(training.make_parser("reinforcement", __doc__, **SIZES), argv)
    world = mdps.random_world(args.tasks, args.states)

    fit = functools.partial(train, args, world)
    _, runs = training.compare(fit, args, 4.6e-3, {"b2": (None, 0.999)})
    training.report(runs)
    print(f"\nThe best possible return is {world.returns().mean():.4g}")

    figure, (left, right) = plots.make_figure(2)
    plots.curves(left, runs, "regret", title="Mean regret", yscale="log")
    plots.curves(right, runs, "worst task's", title="The worst task's", yscale="log")
    plots.save(figure, args.output / "reinforcement.png")


if __name__ == "__main__":
    training.run_main(main)
