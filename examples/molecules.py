"""One network predicts eleven properties of QM9's molecules, under `fbls` and under a plain sum.

Both runs have the same direction and rate, so they differ in the balance of the tasks alone.
`--full` trains a message-passing network for 300 epochs, as multi-task papers do.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import fbls_jax as fb
from examples import training
from examples.data import qm9
from examples.networks.molecular import AtomSum, MessagePassing, describe
from examples.training import Run, plots

SIZES = {
    "steps": (14_000, 275_000),
    "batch_size": (64, 120),
    "width": (96, 64),
    "molecules": (110_000, 110_000),
    "held_back": (4000, 10_000),
}
SUM = "plain sum"


def train(args: Any, data: qm9.Molecules, run: Run) -> None:
    network: Any = MessagePassing if args.full else AtomSum
    model = network(len(qm9.TARGETS), args.width)
    features: Any = (lambda atoms: atoms) if args.full else describe
    params = model.init(jax.random.key(args.seed), features(data.train.inputs[:1]))
    summed = run.label == SUM
    run.tasks = [SUM] if summed else list(qm9.TARGETS)

    def loss_fn(params: Any, atoms: jax.Array, y: jax.Array) -> jax.Array:
        z = fb.shared(model.apply(params, features(atoms), method="encode"))
        losses = ((model.apply(params, z, method="heads")[0] - y) ** 2).mean(0)
        return losses.sum(keepdims=True) if summed else losses

    predict = jax.jit(lambda params, atoms: model.apply(params, features(atoms))[0])

    def score(params: Any, split: str) -> dict[str, float]:
        """Mean absolute errors; first their geometric mean, in units of the targets' spreads."""
        held = getattr(data, split)
        batches = np.split(held.inputs, range(250, len(held), 250))
        errors = abs(np.concatenate([predict(params, x) for x in batches]) - held.targets).mean(0)
        names = (f"{name}, {unit}" for name, (unit, _) in qm9.TARGETS.items())
        each = dict(zip(names, errors * data.spreads, strict=True))
        return {"relative error": np.exp(np.log(errors).mean()), **each}

    tasks = 1 if summed else len(qm9.TARGETS)
    schedule = optax.cosine_decay_schedule(1.0, args.steps)
    tx = run.baseline(tasks) or fb.fbls(tasks, schedule)
    step = fb.make_step(loss_fn, tx)

    params, opt_state = run.resume(params, tx.init(params))
    for _ in run:
        batch = data.train.take(run.rng.integers(len(data.train), size=args.batch_size))
        params, opt_state, losses = step(params, opt_state, *batch)
        run.record(losses, score, params, opt_state)


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("molecules", __doc__, **SIZES)
    parser.add_argument("--data", type=Path, help="an .npz file of z, pos and y (default: qm9pack)")
    args = training.parse(parser, argv)
    data = qm9.load(args.data, args.molecules, args.held_back)

    _, runs = training.compare(functools.partial(train, args, data), args, 2.2e-3, also=[SUM])
    table = training.report(runs)

    ours, plain = table.iloc[1:-1, :2].to_numpy().T
    figure, (left, right) = plots.make_figure(2)
    left.barh(list(qm9.TARGETS), ours / plain)
    left.axvline(1, color="black", linewidth=0.8)
    left.invert_yaxis()
    left.set(title=f"Test error of {args.optimizer}, over the sum's")
    plots.curves(right, runs, "relative error", title="Mean relative error", yscale="log")
    plots.save(figure, args.output / "molecules.png")


if __name__ == "__main__":
    training.run_main(main)
