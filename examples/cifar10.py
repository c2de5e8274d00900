"""Trains ResNet-18 on CIFAR-10 as ten tasks, each telling one class from the rest.

Always answering "no" scores 90% on each task, so it reports the accuracy of the most confident
head, and each task's area under the ROC curve.
"""

from collections.abc import Sequence
from pathlib import Path

import jax
import optax

from examples import training
from examples.data import cifar10
from examples.networks import ResNet18
from examples.training import metrics

TASKS = cifar10.CLASSES


def losses_fn(logits: jax.Array, labels: jax.Array) -> jax.Array:
    is_class = jax.nn.one_hot(labels, len(TASKS), axis=0)
    return optax.sigmoid_binary_cross_entropy(logits, is_class).mean(axis=1)


def metrics_fn(predictions: metrics.Predictions) -> dict[str, float]:
    logits, labels = metrics.gather(predictions)
    aucs = metrics.auc(TASKS, logits, labels[:, None] == range(len(TASKS)))
    return {"accuracy": (logits.argmax(axis=1) == labels).mean(), **aucs}


def make_experiment(data: Path, width: int) -> training.Experiment:
    name, model = f"CIFAR-10, width {width}", ResNet18(len(TASKS), width)
    return training.Experiment(name, model, TASKS, *cifar10.load(data), losses_fn, metrics_fn)


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("cifar10", __doc__, epochs=30, batch_size=256, width=64)
    parser.add_argument("--data", type=Path, required=True, help="a folder of .bin files")
    args = training.parse(parser, argv)
    make_experiment(args.data, args.width).run(args)


if __name__ == "__main__":
    training.run_main(main)
