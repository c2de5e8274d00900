"""Multi-token prediction: a Flax NNX transformer, with a head for each of the next few bytes.

It trains on any text file, and by default on the source of Python's standard library.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import fbls_jax as fb
from examples.data import text
from examples.networks.byte_transformer import ByteTransformer
from examples.training import compare, plots, run_main
from examples.training.adam import Adam
from examples.training.monitor import Monitor

SIZES = {
    "steps": (600, 1500),
    "batch_size": (16, 32),
    "context": (64, 256),
    "width": (128, 384),
    "depth": (4, 6),
    "tokens": (4, 4),
}
HELD_OUT_BATCHES = {"validation": 8, "test": 32}


def loss_fn(model: ByteTransformer, window: jax.Array) -> jax.Array:
    """The tasks share the embeddings and every block. Each future byte has a linear head."""
    z = fb.shared(model.encode(window[:, : -model.num_tasks]))
    return model.losses(z, window)


evaluate = nnx.jit(loss_fn)


def train(args: Any, data: dict[str, np.ndarray], monitor: Monitor, adam: Adam | None) -> None:
    rng, length = np.random.default_rng(args.seed), args.context + args.tokens
    shape = args.width, args.depth, args.context, args.tokens
    model = ByteTransformer(*shape, rngs=nnx.Rngs(args.seed))

    def score(split: str) -> dict[str, float]:
        starts = np.linspace(0, 1, HELD_OUT_BATCHES[split] * args.batch_size)
        batches = text.windows(data[split], starts.reshape(-1, args.batch_size), length)
        losses = np.mean([evaluate(model, window) for window in batches], axis=0)
        return {f"loss of byte +{ahead}": loss for ahead, loss in enumerate(losses, 1)}

    if adam is None:
        tx = fb.fbls(args.tokens, optax.cosine_decay_schedule(1.0, args.steps))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = fb.nnx.make_step(loss_fn, model, optimizer)
    else:
        optimizer = nnx.Optimizer(model, adam.optimizer(args.steps), wrt=nnx.Param)
        step = adam.make_nnx_step(loss_fn, model, optimizer)

    for _ in monitor:
        losses = step(text.windows(data["train"], rng.random(args.batch_size), length))
        monitor.record(optimizer.opt_state, losses, score)


def main(argv: Sequence[str] | None = None) -> None:
    parser = compare.make_parser("multi_token", __doc__, SIZES)
    parser.add_argument("--data", type=Path, help="a text file, which may be .gz, .bz2 or .xz")
    args = compare.parse(parser, SIZES, argv)
    if args.width % 64 and args.width not in (8, 16, 32, 48, 96):
        parser.error("--width must be 8, 16, 32, 48, 96 or a multiple of 64")
    shortest = 20 * (args.context + args.tokens + 1)  # A twentieth must hold a window.
    corpus = text.read(args.data, shortest) if args.data else text.standard_library()
    data = dict(zip(("train", "validation", "test"), text.split(corpus), strict=True))

    _, runs = compare.run(functools.partial(train, args, data), args, Adam(1e-3))

    figure, panels = plots.make_figure(2)
    for axes, x in zip(panels, ("seconds", "step"), strict=True):
        plots.curves(axes, runs, x, "loss of byte +1", ylabel="Held-out loss of the next byte")
    plots.save(figure, args.output / "multi_token.png")


if __name__ == "__main__":
    run_main(main)
