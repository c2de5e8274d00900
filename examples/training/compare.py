"""An example's runs: the one that its flags ask for, and tuned Adam on request."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from examples.training import plots, runs
from examples.training.loop import Run
from examples.training.options import Options
from examples.training.tuning import tune

_FREE = "output", "compare", "adam_rates"


def _describe(value: Any) -> Any:
    """A flag's value for JSON. A file counts as another once it has been changed."""
    if isinstance(value, Path):
        return f"{value.resolve()}, modified at {value.stat().st_mtime}"
    return list(map(_describe, value)) if isinstance(value, list) else value


def compare(
    train: Callable[[Run], Any],
    args: argparse.Namespace,
    adam_rate: float,
    choices: Mapping[str, Sequence[Any]] | None = None,
    also: Sequence[str] = (),
    experiment: Any = None,
    others: Path | None = None,
) -> tuple[Any, dict[str, Run]]:
    """Trains or resumes the run in `args.output`, and any others in folders within it.

    Args:
      train: makes one run.
      args: the flags.
      adam_rate: where the tuning starts. It minimises the first of the last validation scores.
      choices: the values to try for Adam's other `Options`.
      also: labels of further runs without Adam, which `train` tells apart by `run.label`.
      experiment: an `Experiment`, which then sets the length, and whose first score is maximised.
      others: where the other runs' folders go instead.

    Returns:
      What `train` returned for the first run, and the runs by label, with the best of Adam's.
    """
    options = Options(**{name: x for name, x in vars(args).items() if name in Options._fields})
    settings = {name: _describe(x) for name, x in vars(args).items() if name not in _FREE}

    def start(options: Options, directory: Path, label: str = "") -> Run:
        runs.claim(directory, (experiment.settings if experiment else settings) | options._asdict())
        return Run(experiment.sized(options) if experiment else options, directory, label)

    if experiment:
        experiment.sized(options)  # Before any folder is made.
    first = start(options, args.output)
    print(f"{first.done} of {first.steps} steps done in {args.output}", flush=True)
    trained, tried = train(first), dict[Options, Run]()
    log = first.table("steps")
    plots.plot_run(log, first.label, args.output / "training.png")
    if diverged := (~np.isfinite(log.filter(like="loss/"))).any(axis=1).sum():
        print(f"Warning: a loss was not finite in {diverged} of the {first.steps} steps.")

    def finish(options: Options, label: str) -> Run:
        run = start(options, (others or args.output) / label.replace(" ", "_"), label)
        if run.done < run.steps:
            train(run)
        return run

    def score(adam: Options) -> float:
        run = tried[adam] = tried.get(adam) or finish(adam, adam.label)
        return run.history["metrics"][-1][next(iter(run.history["test"][0]))]

    def loss(adam: Options) -> float:
        return np.nan_to_num(score(adam) * (-1 if experiment else 1), nan=math.inf)

    shown = {first.label: first, **{label: finish(options, label) for label in also}}
    if args.compare or args.adam_rates:
        adam = options._replace(optimizer="adam", learning_rate=adam_rate)
        best = tune(loss, adam, choices or {}, args.adam_rates)
        shown[best.label] = tried[best]
        lines = (f"{'*' if a == best else ' '} {a.label}: {score(a):.4g}" for a in tried)
        print("\nAdam's runs", *lines, sep="\n")
    return trained, shown


def report(shown: Mapping[str, Run], title: str = "Test results") -> pd.DataFrame:
    """Prints and returns each run's test scores and training time."""
    rows = {}
    for label, run in shown.items():
        rows[label] = run.history["test"][0] | {"seconds": run.history["metrics"][-1]["seconds"]}
    table = pd.DataFrame(rows)
    print(f"\n{title}\n{table.to_string(float_format='{:.5g}'.format)}")
    return table
