"""The flags and the runs of an example that has its own loop: `fbls`, and tuned Adam on request."""

import argparse
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from examples.training import flags, runs
from examples.training.adam import Adam, tune
from examples.training.monitor import Monitor

Sizes = Mapping[str, tuple[int, int]]  # Each flag's default, and its default under --full.


def make_parser(name: str, description: str | None, sizes: Sizes) -> argparse.ArgumentParser:
    """A parser with the shared flags and one for each size, to which others can be added."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--compare", action="store_true", help="also tune Adam, which takes several runs")
    add("--adam-rate", type=flags.rate, help="compare with Adam at this rate, and try no other")
    add("--full", action="store_true", help="the full size, for an accelerator")
    for size, (small, full) in sizes.items():
        flag = "--" + size.replace("_", "-")
        add(flag, type=flags.count, help=f"default: {small}, or {full} with --full")
    add("--seed", type=flags.whole, default=0, help="of the initial weights and the batches")
    add(
        "--output",
        type=Path,
        default=flags.new_folder(name),
        help="folder for the results; Adam's runs there are reused (default: a new one in runs/)",
    )
    return parser


def parse(
    parser: argparse.ArgumentParser, sizes: Sizes, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Returns the flags, with a value for every size."""
    args = parser.parse_args(argv)
    for size, defaults in sizes.items():
        setattr(args, size, getattr(args, size) or defaults[args.full])
    return args


def _describe(value: Any) -> Any:
    """A flag's value for JSON. A file counts as another once it has been changed."""
    if isinstance(value, Path):
        return f"{value.resolve()}, modified at {value.stat().st_mtime}"
    return list(map(_describe, value)) if isinstance(value, list) else value


def run(
    train: Callable[[Monitor, Adam | None], Any],
    args: argparse.Namespace,
    adam: Adam,
    choices: Mapping[str, Sequence[Any]] | None = None,
    score_often: bool = True,
    also: Sequence[str] = (),
) -> tuple[Any, dict[str, pd.DataFrame]]:
    """Trains with `fbls` and, if the flags ask, with tuned Adam, and prints the test scores.

    Args:
      train: trains with the given Adam, or with `fbls` for `None`.
      args: the flags.
      adam: where the tuning starts. It minimises the first of the final validation scores.
      choices: the values to try for Adam's fields other than the rate.
      score_often: as for `Monitor`.
      also: labels of further runs without Adam, which `train` tells apart by `monitor.label`.

    Returns:
      What `train` returned for `fbls`, and the history of each optimiser.
    """
    free = "output", "compare", "adam_rate"
    settings = {k: _describe(v) for k, v in vars(args).items() if k not in free}
    runs.claim(args.output, settings | {"full": args.full or None})
    print(f"Results go to {args.output}", flush=True)
    tried: dict[Adam, float] = {}

    def finish(adam: Adam | None, label: str = "fbls") -> tuple[Any, dict[str, Any]]:
        monitor = Monitor(str(adam or label), args.steps, score_often=score_often)
        path = args.output / f"{monitor.label.replace(', ', '-').replace(' ', '_')}.json"
        if adam and path.exists():
            return None, json.loads(path.read_text())
        trained = train(monitor, adam)
        record = {"history": monitor.history, "test": monitor.test}
        path.with_suffix(".partial").write_text(json.dumps(record))
        path.with_suffix(".partial").replace(path)
        return trained, record

    def loss(adam: Adam) -> float:
        _, record = finish(adam)
        tried[adam] = record["history"][-1][next(iter(record["test"]))]
        return tried[adam] if math.isfinite(tried[adam]) else math.inf

    records = {}
    trained, records["fbls"] = finish(None)
    records |= {label: finish(None, label)[1] for label in also}
    if args.compare or args.adam_rate:
        start = adam._replace(rate=args.adam_rate or adam.rate)
        best = tune(loss, start, choices or {}, rate=not args.adam_rate)
        _, records[f"Adam at {best.rate:g}"] = finish(best)
        lines = (f"{'*' if a == best else ' '} {a}: {tried[a]:.4g}" for a in sorted(tried))
        print("\nValidation", *lines, sep="\n")
    table = {k: r["test"] | {"seconds": r["history"][-1]["seconds"]} for k, r in records.items()}
    print(f"\nTest\n{pd.DataFrame(table).to_string(float_format='{:.5g}'.format)}")
    return trained, {label: pd.DataFrame(record["history"]) for label, record in records.items()}
