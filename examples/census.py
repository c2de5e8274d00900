"""Trains the nine architectures on Census-Income, each with `fbls` and with tuned Adam.

The tasks are an income over $50,000 and never having married. Adam minimises the summed loss,
and is shown at whichever of its rates gives the best mean AUC on the test rows.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import optax
import pandas as pd

from examples import training
from examples.data import census
from examples.networks import MLP
from examples.training import metrics
from fbls_jax import models

T = len(census.TASKS)


def layers(*counts: int) -> Any:
    """A dense layer with ReLU, or nested lists of them with the given lengths."""
    return [layers(*counts[1:]) for _ in range(counts[0])] if counts else MLP((32,), True)


MODELS: dict[str, Callable[..., nn.Module]] = {
    "HardSharing": lambda **kw: models.HardSharing(layers(), **kw),
    "AsymmetricSharing": lambda **kw: models.AsymmetricSharing(layers(T), **kw),
    "CustomizedSharing": lambda **kw: models.CustomizedSharing(layers(), layers(T), **kw),
    "MMoE": lambda **kw: models.MMoE(layers(3), **kw),
    "MultiLevelMMoE": lambda **kw: models.MultiLevelMMoE(layers(2, 3), **kw),
    "CGC": lambda **kw: models.CGC(layers(1), layers(T, 1), **kw),
    "PLE": lambda **kw: models.PLE(layers(2, 1), layers(2, T, 1), **kw),
    "CrossStitch": lambda **kw: models.CrossStitch(layers(2, T), **kw),
    "Sluice": lambda **kw: models.Sluice(layers(2, T), **kw),
}


def make_model(name: str) -> nn.Module:
    return MODELS[name](towers=[MLP((16, 1)) for _ in census.TASKS])


def losses_fn(logits: Sequence[jax.Array], labels: jax.Array) -> list[jax.Array]:
    return [
        optax.sigmoid_binary_cross_entropy(task_logits[:, 0], labels[:, task]).mean()
        for task, task_logits in enumerate(logits)
    ]


def metrics_fn(predictions: metrics.Predictions) -> dict[str, float]:
    logits, labels = metrics.gather(predictions)
    return metrics.auc(census.TASKS, logits[..., 0], labels)


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("census", __doc__, epochs=3, batch_size=256)
    parser.add_argument("--data", type=Path, required=True, help="census-income.data or .test")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.set_defaults(adam_rates=[1e-3, 3e-3, 1e-2, 3e-2])
    args = training.parse(parser, argv)
    splits, tables = census.load(args.data), {}
    label = training.Options(args.optimizer, args.learning_rate).label
    for name in args.models:
        experiment = training.Experiment(
            f"Census-Income, {name}", make_model(name), census.TASKS, *splits, losses_fn, metrics_fn
        )
        own = argparse.Namespace(**vars(args) | {"output": args.output / name / label})
        tables[name] = experiment.run(own, others=args.output / name)[0].T
    table = pd.concat(tables, names=["model", "optimizer"])
    table.to_csv(args.output / "summary.csv")
    print(f"\nTest results on Census-Income\n{table.to_string(float_format='{:.4f}'.format)}")


if __name__ == "__main__":
    training.run_main(main)
