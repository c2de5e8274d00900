"""Trains whatever is missing under --out, then prints the tables.

Each run is saved as it ends, so the command can be stopped and started again. A figure whose runs
or tuning are unfinished is left blank. After changing an optimiser, delete its folders, such as
runs/quality/fbls*.
"""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.markdown import table
from benchmarks.quality import weightings
from benchmarks.quality.methods import load_methods
from benchmarks.quality.problems import LARGE, SMALL
from benchmarks.quality.problems.base import Sources
from benchmarks.quality.store import Entry, Missing, Store, run_job
from benchmarks.quality.tables import TABLES, Columns
from benchmarks.workers import run_jobs, share_gpu

Row = dict[str, float]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="the folder of data sets that docs/benchmarks.md describes",
    )
    add("--fashion", type=Path, help="Fashion-MNIST's IDX files")
    add("--model", default=Sources.model, help="a BERT model's folder, or its name on the hub")
    add("--out", type=Path, default=Path("runs/quality"), help="--large uses OUT/large")
    add("--large", action="store_true", help="the sizes for a GPU")
    add("--problems", nargs="+", choices=SMALL | LARGE, metavar="NAME", help="in this order")
    add("--development", action="store_true", help="leave out the held-out problems")
    add("--tables", nargs="+", choices=TABLES, default=["default", "cost"])
    add("--seeds", type=int, default=3)
    add("--tuning-seeds", type=int, help="how many of them choose a rival's settings; default: all")
    add("--subjects", nargs="*", default=["fbls"], help="the methods that the tables judge")
    add("--methods", nargs="*", help="train only these; with no name, just print the tables")
    add("--plugins", nargs="+", default=[], help="modules with more methods, in a dict METHODS")
    add("--workers", type=int, default=1, help="processes, which take turns on a GPU")
    add("--deadline", type=float, help="seconds after which training is stopped")
    add("--time", nargs="+", default=[], metavar="NAME", help="time the weightings on these")
    args = parser.parse_args(argv)
    suite, methods = LARGE if args.large else SMALL, load_methods(args.plugins)
    problems, named = args.time + (args.problems or []), args.subjects + (args.methods or [])
    for names, known in ((problems, suite), (named, methods)):
        if unknown := set(names) - set(known):
            parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}")
    if args.tables == ["weightings"] and not args.large:
        args.problems = args.problems or weightings.PROBLEMS
    args.problems = [
        n for n in args.problems or suite if not (args.development and suite[n].held_out)
    ]
    return args


def _is_missing(store: Store, entry: Entry) -> bool:
    with contextlib.suppress(Missing):
        store.result(entry)
        return False
    return True


def _train(stores: Sequence[Store], args: argparse.Namespace) -> None:
    programs: dict[tuple[Store, str, float], list[Entry]] = {}
    for store in stores:
        columns = [c for t in args.tables for c in TABLES[t](store.problem, args.subjects).values()]
        for entry in dict.fromkeys(
            e for column in columns for e in (column.over, column.entry) if e
        ):
            if (args.methods is None or entry.method in args.methods) and _is_missing(store, entry):
                programs.setdefault((store, entry.method, entry.length), []).append(entry)
    jobs = {
        f"{store.name}, {method}, length {length:g}": functools.partial(run_job, store, *entries)
        for (store, method, length), entries in programs.items()
    }
    run_jobs(jobs, args.workers, args.deadline)


def _row(store: Store, columns: Columns) -> Row:
    row = {}
    for title, column in columns.items():
        with contextlib.suppress(Missing):
            row[title] = column.read(store)
    return row


def _with_means(rows: Mapping[Store, Row]) -> dict[str, Row]:
    """Adds geometric means, for the columns of ratios that have no blank."""

    def mean(members: Mapping[Store, Row]) -> Row:
        logs = np.log(pd.DataFrame(members.values()).filter(regex=r"^[^(]"))
        return np.exp(logs.mean(skipna=False)).dropna().to_dict()

    shown: dict[str, Row] = {}
    for title, held_out in (("development", False), ("held out", True)):
        if group := {s: row for s, row in rows.items() if s.problem.held_out == held_out}:
            shown |= {s.name: row for s, row in group.items()} | {f"**Mean, {title}**": mean(group)}
    if others := {s: row for s, row in rows.items() if not s.problem.pde}:
        shown["**Mean, all but the PDEs**"] = mean(others)
    return shown


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    share_gpu()
    out, sources = (
        args.out / "large" if args.large else args.out,
        Sources(args.data, args.fashion, args.model),
    )
    stores = [
        Store(name, out, args.seeds, args.large, sources, tuple(args.plugins), args.tuning_seeds)
        for name in args.problems
    ]
    _train(stores, args)
    for name in args.time:
        weightings.time_steps(dataclasses.replace(stores[0], name=name), args.subjects)
    for title in args.tables:
        if title == "weightings":
            text = weightings.by_method(stores, args.subjects)
        else:
            rows = {s: _row(s, TABLES[title](s.problem, args.subjects)) for s in stores}
            text = table("Problem", _with_means({s: row for s, row in rows.items() if row}))
        print(f"## {title}\n\n{TABLES[title].__doc__}\n\n{text}\n")


if __name__ == "__main__":
    main()
