"""The training loop: its progress, clocks, scores and checkpoints."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import fbls_jax as fb
from examples.training import runs
from examples.training.options import Options

_POINTS = 20  # Scores in a run, by default.
_MOST_LOGGED = 50_000
_CLOCKS = "seconds", "cpu_seconds", "compile_seconds"
_compilations: list[str] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compilations.append(event) if "backend_compile" in event else None
)


class Run:
    """One run, from where its folder left off. With no folder it is silent, and logs no step.

        params, opt_state = run.resume(params, tx.init(params))
        for i in run:
            params, opt_state, losses = step(params, opt_state, *draw(run.rng))
            run.record(losses, score, params, opt_state)

    Attributes:
      history: rows of `"steps"`, with the losses, weights and rate; of `"metrics"`, with the clocks
        and the validation scores; and of `"test"`, with the scores at the end.
      epoch: the steps in one, if there is such a thing.
      tasks: the names of the losses, if they are no dict.
      rng: random numbers that depend only on the seed and the step, so that resuming is exact.
    """

    def __init__(self, options: Options, directory: Path | None = None, label: str = "") -> None:
        self.options, self.directory, self.label = options, directory, label or options.label
        self.steps, self.epoch, self.tasks = options.steps or 0, 0, list[str]()
        self.eval_every = options.eval_every or max(self.steps // _POINTS, 1)
        self.history: runs.History = {"steps": [], "metrics": [], "test": []}
        self.history |= runs.restore_history(directory) if directory else {}
        self._last = {"step": 0, **dict.fromkeys(_CLOCKS, 0.0)}
        for row in self.history["metrics"][-1:]:
            self._last = {name: row.get(name, 0.0) for name in self._last}
            scores = {name: x for name, x in row.items() if name not in (*self._last, "epoch")}
            self.history["test"] = self.history["test"] or [scores]  # Until there is a test.
        self.done, self._logs = int(self._last["step"]), list[Any]()

    def baseline(self, num_tasks: int) -> Any:
        """The optimiser that the flags ask for, or `None` if that is `fbls`."""
        return self.options.baseline(num_tasks, self.steps)

    def resume(self, *state: Any) -> Any:
        """The parameters, the optimiser's state and any other: as given, or from the checkpoint."""
        if not (self.done and self.directory):
            return state
        restored = runs.restore_state(self.directory, _named(state))
        return [restored[name] for name in _named(state)]

    @property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, self.done])

    def table(self, name: str) -> pd.DataFrame:
        return pd.DataFrame(self.history[name])

    def __iter__(self) -> Iterator[int]:
        options = {"unit": "step", "mininterval": 1, "disable": not self.directory}
        with tqdm(desc=self.label, initial=self.done, total=self.steps, **options) as self._bar:
            self._lap()
            while self.done < self.steps:
                yield self.done
                self._bar.update()

    def record(self, losses: Any, score: Callable[..., Mapping[str, Any]], *state: Any) -> None:
        """Ends a step. `score(params, split)` gives named figures, the main one first."""
        self.done += 1
        if self.directory and self.done % (1 + self.steps // _MOST_LOGGED) == 0:
            self._logs.append((self.done, _log(losses, state[1])))
            for step, log in self._logs[-2:-1]:  # The device stays busy with the last step.
                runs.check_progress(log, step)
        due = self.done % self.eval_every == 0 or self.done == self.steps
        if due or len(_compilations) != self._compiled:
            jax.block_until_ready(losses)
        compiled, (wall, cpu) = len(_compilations) != self._compiled, self._lap()
        for name, lap in zip(_CLOCKS, (0, 0, wall) if compiled else (wall, cpu, 0), strict=True):
            self._last[name] += lap
        if due:
            self._checkpoint(score, state)
            self._lap()

    def _lap(self) -> np.ndarray:
        """The wall and CPU seconds since the last call."""
        now = np.array([time.perf_counter(), time.process_time()])
        lap, self._clock, self._compiled = now - getattr(self, "_clock", 0), now, len(_compilations)
        return lap

    def _checkpoint(self, score: Callable[..., Mapping[str, Any]], state: Any) -> None:
        def scores(split: str) -> dict[str, float]:
            return {name: float(x) for name, x in score(state[0], split).items()}

        logs, self._logs = jax.device_get(self._logs), []
        for step, log in logs:
            runs.check_progress(log, step)
            self.history["steps"].append({"step": step, **_row(log, self.tasks)})
        validation = scores("validation")
        self._bar.set_postfix(dict(list(validation.items())[:3]), refresh=False)
        epoch = {"epoch": self.done / self.epoch} if self.epoch else {}
        self.history["metrics"].append({**self._last, "step": self.done, **epoch, **validation})
        if self.done == self.steps:
            self.history["test"] = [scores("test")]
        if self.directory:
            runs.save(self.directory, self.done, _named(state), self.history)


def _named(state: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(("params", "opt_state", "stats"), state, strict=False))


def _log(losses: Any, opt_state: Any) -> dict[str, Any]:
    if not isinstance(opt_state, fb.MultitaskState):
        return {"loss": losses}
    return _diagnose(losses, opt_state._replace(optimizer=None, remainders={}))


@jax.jit
def _diagnose(losses: Any, opt_state: Any) -> dict[str, Any]:
    log = fb.diagnostics(opt_state, losses)
    return {"loss": losses, "weight": log.pop("weights"), **log}


def _row(log: dict[str, Any], tasks: Sequence[str]) -> dict[str, Any]:
    """Flattens a step's log, with a column for each task where they have their own figures."""
    row: dict[str, Any] = {}
    for name, value in log.items():
        if isinstance(value, Mapping):
            row |= {f"{name}/{task}": x.item() for task, x in value.items()}
        elif np.ndim(value):
            each = zip(tasks or range(len(value)), value, strict=True)
            row |= {f"{name}/{task}": x.item() for task, x in each}
        else:
            row[name] = value.item()
    return row
