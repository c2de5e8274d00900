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
from examples import training
from examples.data import text
from examples.networks.byte_transformer import ByteTransformer
from examples.training import Run, plots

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


def train(args: Any, data: dict[str, np.ndarray], run: Run) -> None:
    length = args.context + args.tokens
    shape = args.width, args.depth, args.context, args.tokens
    model = ByteTransformer(*shape, rngs=nnx.Rngs(args.seed))

    def score(_: Any, split: str) -> dict[str, float]:
        starts = np.linspace(0, 1, HELD_OUT_BATCHES[split] * args.batch_size)
        batches = text.windows(data[split], starts.reshape(-1, args.batch_size), length)
        losses = np.mean([evaluate(model, window) for window in batches], axis=0)
        return {f"loss of byte +{ahead}": loss for ahead, loss in enumerate(losses, 1)}

    schedule = optax.cosine_decay_schedule(1.0, args.steps)
    tx = run.baseline(args.tokens) or fb.fbls(args.tokens, schedule)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = fb.nnx.make_step(loss_fn, model, optimizer)

    state = nnx.state(model), optimizer.opt_state  # These hold the variables, and so stay current.
    for node, saved in zip((model, optimizer.opt_state), run.resume(*state), strict=True):
        nnx.update(node, nnx.state(saved))

    for _ in run:
        losses = step(text.windows(data["train"], run.rng.random(args.batch_size), length))
        run.record(losses, score, *state)


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("multi_token", __doc__, **SIZES)
    parser.add_argument("--data", type=Path, help="a text file, which may be .gz, .bz2 or .xz")
    args = training.parse(parser, argv)
    if args.width % 64 and args.width not in (8, 16, 32, 48, 96):
        parser.error("--width must be 8, 16, 32, 48, 96 or a multiple of 64")
    shortest = 20 * (args.context + args.tokens + 1)  # A twentieth must hold a window.
    corpus = text.read(args.data, shortest) if args.data else text.standard_library()
    data = dict(zip(("train", "validation", "test"), text.split(corpus), strict=True))

    _, runs = training.compare(functools.partial(train, args, data), args, 1e-3)
    training.report(runs)

    figure, panels = plots.make_figure(2)
    for axes, timed in zip(panels, (True, False), strict=True):
        plots.curves(axes, runs, "loss of byte +1", timed, ylabel="Held-out loss of the next byte")
    plots.save(figure, args.output / "multi_token.png")


if __name__ == "__main__":
    training.run_main(main)
