"""Trains a dilated ResNet on Cityscapes: segmentation, instance offsets and disparity.

On MTAN's copy the tasks are 7-class segmentation and depth. It reports mean intersection over
union, and each regression's mean L1 error, over the labelled pixels of the validation split.
"""

import collections
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import training
from examples.data import cityscapes, streets
from examples.data.cityscapes import Labels
from examples.networks import PSPNet, pspnet
from examples.training import metrics

# What an output of 1 stands for, so that each head works with numbers of about that size.
UNITS = {"instance": 8.0, "disparity": 16.0, "depth": 0.1}


def losses_fn(
    tasks: Sequence[str], outputs: Sequence[jax.Array], targets: Mapping[str, Labels]
) -> list[jax.Array]:
    losses = []
    for task, output in zip(tasks, outputs, strict=True):
        values, valid = targets[task]
        if task == "segmentation":
            errors = optax.softmax_cross_entropy_with_integer_labels(output, values * valid)
        else:
            errors = jnp.abs(output - values / UNITS[task]).sum(axis=-1)
        losses.append(jnp.sum(errors, where=valid) / jnp.maximum(valid.sum(), 1))
    return losses


def task_mask_fn(tasks: Sequence[str], targets: Mapping[str, Labels]) -> jax.Array:
    return jnp.stack([targets[task].valid.any() for task in tasks])


def metrics_fn(channels: Mapping[str, int], predictions: metrics.Predictions) -> dict[str, float]:
    """Pools the pixels of the whole split. A class in no label and no prediction is left out."""
    classes = channels["segmentation"]
    confusion = np.zeros((classes, classes), np.int64)
    errors: dict[str, float] = collections.defaultdict(float)
    pixels: dict[str, int] = collections.defaultdict(int)
    for outputs, targets in predictions:
        for task, output in zip(channels, outputs, strict=True):
            values, valid = targets[task]
            if task == "segmentation":
                np.add.at(confusion, (values[valid], output.argmax(axis=-1)[valid]), 1)
            else:
                errors[task] += np.abs(output[valid] * UNITS[task] - values[valid]).sum(dtype=float)
                pixels[task] += valid.sum()
    intersection = confusion.diagonal()
    union = confusion.sum(axis=0) + confusion.sum(axis=1) - intersection
    return {"miou": np.mean(intersection[union > 0] / union[union > 0])} | {
        f"{task}_error": errors[task] / count if count else np.nan for task, count in pixels.items()
    }


def make_experiment(
    name: str, data: Path, size: tuple[int, int] | None, width: int
) -> training.Experiment:
    train, val = cityscapes.load(data, size)
    tasks = tuple(train.channels)
    return training.Experiment(
        f"{name}, width {width}",
        PSPNet(tuple(train.channels.values()), width),
        tasks,
        train,
        val,
        functools.partial(losses_fn, tasks),
        functools.partial(metrics_fn, train.channels),
        functools.partial(task_mask_fn, tasks),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("cityscapes", __doc__, epochs=20, batch_size=8, width=64)
    parser.add_argument("--data", type=Path, help="a folder in the official layout or MTAN's")
    parser.add_argument(
        "--synthetic", type=training.count, metavar="N", help="train on N generated scenes instead"
    )
    parser.add_argument(
        "--size",
        type=training.count,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="default: 256 512; 128 256 for MTAN's copy; 64 128 for generated scenes",
    )
    args = training.parse(parser, argv)
    if (args.data is None) == (args.synthetic is None):
        parser.error("give either --data or --synthetic")
    size = args.size and tuple(args.size)
    if size and any(side % pspnet.STRIDE for side in size):
        parser.error(f"--size must be multiples of {pspnet.STRIDE}, got {size}")

    with tempfile.TemporaryDirectory() as scratch:
        name, data = "Cityscapes", args.data
        if args.synthetic:
            name, data, size = "Synthetic scenes", Path(scratch), size or streets.SIZE
            streets.write(data, args.synthetic)
        make_experiment(name, data, size, args.width).run(args)


if __name__ == "__main__":
    training.run_main(main)
