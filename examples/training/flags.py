"""The command line."""

import argparse
import dataclasses
import datetime
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from examples.data.dataset import DataError
from examples.training.options import DEFAULT_RATES, OPTIMIZERS, Options
from examples.training.runs import RunError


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


def new_folder(name: str) -> Path:
    """A path under runs/ that is named after the present time."""
    return Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"[:-3])


def make_parser(
    name: str,
    description: str | None,
    *,
    data_help: str,
    epochs: int,
    batch_size: int = 256,
    data_required: bool = True,
    choose_optimizer: bool = True,
    width: bool = False,
) -> argparse.ArgumentParser:
    """Returns a parser with the shared flags, to which an experiment can add its own."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=data_required, help=data_help)
    if choose_optimizer:
        add("--optimizer", choices=OPTIMIZERS, default="fbls", help="default: %(default)s")
        add(
            "--learning-rate",
            type=rate,
            help=f"the rate, or a search's upper bound; fbls has none (default: {DEFAULT_RATES})",
        )
    if width:
        add("--width", type=count, default=64, help="of the ResNet (default: 64; try 8 on a CPU)")
    add("--seed", type=int, default=0, help="of the initial weights and the order of batches")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=count, default=epochs, help="default: %(default)s")
    length.add_argument("--steps", type=count, help="train for this many batches instead")
    add("--batch-size", type=count, default=batch_size, help="default: %(default)s")
    add("--eval-every", type=count, help="steps between tests and checkpoints (default: an epoch)")
    add(
        "--output",
        type=Path,
        default=new_folder(name),
        help="folder for the results; a run found there is resumed (default: a new one in runs/)",
    )
    return parser


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> tuple[argparse.Namespace, Options]:
    """Returns all the flags, and those of them that the training loop takes."""
    args = parser.parse_args(argv)
    names = {field.name for field in dataclasses.fields(Options)}
    options = Options(**{name: value for name, value in vars(args).items() if name in names})
    if options.learning_rate and options.optimizer not in DEFAULT_RATES:
        parser.error(f"--optimizer {options.optimizer} takes no --learning-rate")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, got {options.seed}")
    return args, options


def run_main(main: Callable[[], object]) -> None:
    """Calls `main`, and reports a problem that the user can mend without a traceback."""
    try:
        main()
    except (DataError, RunError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. To resume, give the same flags and the run's folder as --output.")
