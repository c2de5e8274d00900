"""The table of weightings, which has a row for each method, and the times of their steps."""

import contextlib
import json
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks.markdown import table
from benchmarks.quality.methods import WEIGHTINGS, load_methods
from benchmarks.quality.store import Entry, Missing, Store
from benchmarks.quality.train import Run, Trainer
from benchmarks.timing import time_interleaved

PROBLEMS = ("qm9", "ethanol", "tox21", "allen_cahn_64")

_FOLDER = "step_times"
_CYCLE = 16  # Steps from one search to the next.
_ENDLESS = 100_000  # Steps of a schedule that outlasts the timing.


def time_steps(store: Store, subjects: Sequence[str]) -> None:
    """Saves each method's seconds a step, from one interleaved run."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # As in training.
    problem, methods = store.problem, load_methods(store.plugins)
    setup, steps = problem.load(store.sources), {}
    for name in ("sum", *subjects, *WEIGHTINGS):
        steps[name] = Trainer(problem, setup, methods[name], _ENDLESS).stepper(Run())
    seconds = time_interleaved(steps, cycles=dict.fromkeys(steps, _CYCLE))
    path = store.out / _FOLDER / f"{store.name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(seconds))


def _figures(store: Store, method: str) -> np.ndarray:
    """For each seed, the geometric mean of the scores; or Δm, where there are single-task networks.

    Δm is the mean over the tasks of the error's excess over such a network's, in per cent.
    """
    scores, tasks = store.result(Entry(method)).by_seed, range(store.problem.single_tasks)
    if not tasks:
        return np.exp(np.log(scores).mean(1))
    alone = [store.result(Entry("single_task", knob=t + 1)).by_seed[:, t].mean() for t in tasks]
    return 100 * (scores / alone - 1).mean(1)


def by_method(stores: Sequence[Store], subjects: Sequence[str]) -> str:
    """Each method's figures, and its step's time over the sum's where `time_steps` has saved it."""
    rows: dict[str, dict[str, float | str]] = {}
    for method in (*subjects, "sum", "best_ratio", *WEIGHTINGS):
        row = rows.setdefault(f"`{method}`", {})
        for store in stores:
            with contextlib.suppress(Missing):
                x = _figures(store, method)
                row[store.name] = f"{x.mean():.3g} ± {np.ptp(x) / 2:.2g}"
        for path in sorted((stores[0].out / _FOLDER).glob("*.json")):
            if method in (seconds := json.loads(path.read_text())):
                row[f"Time, {path.stem}"] = seconds[method] / seconds["sum"]
    return table("Weighting", {name: row for name, row in rows.items() if row})
