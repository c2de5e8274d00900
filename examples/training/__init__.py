"""The training loop, the flags and the baselines that every example and the quality suite share."""

from examples.training.compare import compare, report
from examples.training.flags import count, make_parser, parse, rate, run_main, whole
from examples.training.loop import Run
from examples.training.options import Options
from examples.training.supervised import Experiment

__all__ = [
    "Experiment",
    "Options",
    "Run",
    "compare",
    "count",
    "make_parser",
    "parse",
    "rate",
    "report",
    "run_main",
    "whole",
]
