"""The command line."""

import argparse
import datetime
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from examples.data.dataset import DataError
from examples.training.options import DEFAULT_RATES
from examples.training.runs import RunError

Size = int | tuple[int, int]  # A default, or that and the one under --full.


def count(text: str) -> int:
    """The type of a flag that takes a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def whole(text: str) -> int:
    """The type of a flag that takes 0 or a positive integer."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be 0 or a positive integer, got {text!r}")
    return int(text)


def rate(text: str) -> float:
    """The type of a flag that takes a positive number."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")
    return float(text)


def make_parser(name: str, description: str | None, **sizes: Size) -> argparse.ArgumentParser:
    """A parser with the shared flags and one for each size, to which others can be added."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, length = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--optimizer", choices=["fbls", *DEFAULT_RATES], default="fbls", help="default: fbls")
    add("--learning-rate", type=rate, help=f"or a search's bound (default: {DEFAULT_RATES})")
    add("--compare", action="store_true", help="also tune Adam, which takes several runs")
    add("--adam-rates", "--adam-rate", type=rate, nargs="+", help="compare with Adam at only these")
    if any(isinstance(size, tuple) for size in sizes.values()):
        add("--full", action="store_true", help="the full size, for an accelerator")
    for size, default in {"steps": None, **sizes}.items():
        text = "{}, or {} with --full".format(*default) if isinstance(default, tuple) else default
        text = f"default: {text}" if default else "in place of --epochs"
        flag = "--" + size.replace("_", "-")
        (length if size in ("steps", "epochs") else add)(flag, type=count, help=text)
    add("--seed", type=whole, default=0, help="of the initial weights and the batches")
    add("--eval-every", type=count, help="steps between scores and checkpoints")
    add(
        "--output",
        type=Path,
        default=Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]),
        help="folder for the results; a run found there is resumed (default: a new one in runs/)",
    )
    parser.set_defaults(sizes=sizes)
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the flags, with a value for every size."""
    args = parser.parse_args(argv)
    for size, default in vars(args).pop("sizes").items():
        default = default[args.full] if isinstance(default, tuple) else default
        setattr(args, size, getattr(args, size) or default)
    if args.learning_rate and args.optimizer not in DEFAULT_RATES:
        parser.error(f"--optimizer {args.optimizer} takes no --learning-rate")
    return args


def run_main(main: Callable[[], object]) -> None:
    """Calls `main`, and reports a problem that the user can mend without a traceback."""
    try:
        main()
    except (DataError, RunError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. To resume, give the same flags and the run's folder as --output.")
