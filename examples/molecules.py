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
from examples.data import qm9
from examples.networks.molecular import AtomSum, MessagePassing, describe
from examples.training import compare, plots, run_main
from examples.training.adam import Adam
from examples.training.monitor import Monitor

SIZES = {
    "steps": (14_000, 275_000),
    "batch_size": (64, 120),
    "width": (96, 64),
    "molecules": (110_000, 110_000),
    "held_back": (4000, 10_000),
}
SUM = "plain sum"


def train(args: Any, data: qm9.Molecules, monitor: Monitor, adam: Adam | None) -> None:
    network: Any = MessagePassing if args.full else AtomSum
    model, rng = network(len(qm9.TARGETS), args.width), np.random.default_rng(args.seed)
    features: Any = (lambda atoms: atoms) if args.full else describe
    params = model.init(jax.random.key(args.seed), features(data.train.inputs[:1]))
    summed = monitor.label == SUM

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

    if adam is None:
        schedule = optax.cosine_decay_schedule(1.0, args.steps)
        tx: Any = fb.fbls(1 if summed else len(qm9.TARGETS), schedule)
        step: Any = fb.make_step(loss_fn, tx)
    else:
        tx = adam.optimizer(args.steps)
        step = adam.make_step(loss_fn, tx)

    opt_state = tx.init(params)
    for _ in monitor:
        batch = data.train.take(rng.integers(len(data.train), size=args.batch_size))
        params, opt_state, losses = step(params, opt_state, *batch)
        monitor.record(opt_state, losses, score, params)


def main(argv: Sequence[str] | None = None) -> None:
    parser = compare.make_parser("molecules", __doc__, SIZES)
    parser.add_argument("--data", type=Path, help="an .npz file of z, pos and y (default: qm9pack)")
    args = compare.parse(parser, SIZES, argv)
    data = qm9.load(args.data, args.molecules, args.held_back)

    _, runs = compare.run(functools.partial(train, args, data), args, Adam(2.2e-3), also=[SUM])

    ours, plain = (runs[label].iloc[-1, -len(qm9.TARGETS) :] for label in ("fbls", SUM))
    figure, (left, right) = plots.make_figure(2)
    left.barh(list(qm9.TARGETS), ours / plain)
    left.axvline(1, color="black", linewidth=0.8)
    left.invert_yaxis()
    left.set(title="Held-out error of fbls, over the sum's")
    plots.curves(right, runs, "step", "relative error", title="Mean relative error", yscale="log")
    plots.save(figure, args.output / "molecules.png")


if __name__ == "__main__":
    run_main(main)
