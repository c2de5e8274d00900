"""The table of weightings, which has a row for each method, and the times of their steps."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from benchmarks.markdown import table
from benchmarks.quality.methods import WEIGHTINGS, Method, load_methods
from benchmarks.quality.steps import Run
from benchmarks.quality.store import Store
from benchmarks.quality.train import Trainer
from benchmarks.timing import time_interleaved

PROBLEMS = ("sarcos", "conflict", "near_copies", "mixed_digits", "heat")

_FOLDER = "step_times"
_CYCLE = 16  # Steps from one search to the next.
_ENDLESS = 100_000  # Steps of a schedule that outlasts the timing.


def _untuned(method: Method, rate: float) -> Method:
    """With constant settings, as a user has them. Those in the state would slow each call."""
    knob = method.knob.values[0] if method.knob else 0
    return Method(
        lambda s: method.build(s._replace(rate=rate, knob=knob)), method.summed, periods=()
    )


def time_steps(store: Store, subjects: Sequence[str]) -> None:
    """Saves each method's seconds a step, from one interleaved run."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # As in training.
    problem, methods = store.problem, load_methods(store.plugins)
    setup, steps = problem.load(store.sources), {}
    for name in ("plain_sum", *subjects, *WEIGHTINGS):
        method = _untuned(methods[name], problem.rates[0])
        steps[name] = Trainer(problem, setup, method, _ENDLESS).stepper(Run())
    seconds = time_interleaved(steps, cycles=dict.fromkeys(steps, _CYCLE))
    path = store.out / _FOLDER / f"{store.name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(seconds))


def _label(name: str, method: Method) -> str:
    options = {"rate": method.start, "β₂": method.has_b2}
    tuned = [option for option, is_tuned in options.items() if is_tuned]
    tuned += [f"`{method.knob.name}`"] if method.knob else []
    title = "The plain sum" if name == "plain_sum" else f"`{name}`"
    return f"{title} ({', '.join(tuned) or 'nothing'})"


def by_method(
    scores: Mapping[Store, Mapping[str, float]], out: Path, methods: Mapping[str, Method]
) -> str:
    """Each method's scores, their geometric mean, and whatever times `time_steps` has saved."""
    frame = pd.DataFrame({store.name: row for store, row in scores.items()})
    others = frame[[store.name for store in scores if not store.problem.pde]]
    frame["Mean, no PDE"] = np.exp(np.log(others).mean(axis=1, skipna=False))
    for path in sorted((out / _FOLDER).glob("*.json")):
        seconds = pd.Series(json.loads(path.read_text()))
        frame[f"Time, {path.stem}"] = seconds / seconds["plain_sum"]
    rows = {_label(name, methods[name]): row.dropna().to_dict() for name, row in frame.iterrows()}
    return table("Method (what was tuned)", rows)
