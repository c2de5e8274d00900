"""Results kept on disk as they finish, and the choice of a rival's settings from them."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.quality.methods import Method, load_methods
from benchmarks.quality.problems import LARGE, SMALL
from benchmarks.quality.problems.base import Problem, Setup, Sources
from benchmarks.quality.train import Run, Trainer
from benchmarks.workers import device_lock, log
from examples.training.tuning import best_rate, index_of, rate_at


class Entry(NamedTuple):
    """A method under one set of conditions. `length` multiplies the problem's steps."""

    method: str
    length: float = 1.0
    loss_scale: float = 1.0
    latent_scale: float = 1.0
    knob: float = 0.0


class Result(NamedTuple):
    """A row of test scores for each seed, infinite if it diverged, and the runs' mean time."""

    by_seed: np.ndarray
    seconds: float
    state_bytes: int
    rate: float
    b2: float
    knob: float

    @property
    def scores(self) -> np.ndarray:
        """Each score's geometric mean over the seeds."""
        return np.exp(np.log(self.by_seed).mean(0))

    @property
    def score(self) -> float:
        """The geometric mean of the test scores."""
        return float(np.exp(np.log(self.scores).mean()))


class Missing(Exception):
    """A run is not on disk."""


def _log_scores(record: Mapping[str, Any], split: str) -> np.ndarray:
    scores = np.array(record[split])
    return np.log(scores) if np.isfinite(scores).all() else np.full_like(scores, np.inf)


@functools.lru_cache(maxsize=1)
def _load(problem: Problem, sources: Sources) -> Setup:
    return problem.load(sources)


@dataclasses.dataclass(frozen=True)
class Store:
    """The runs of one problem. Each is a file under `out/method/`."""

    name: str
    out: Path
    seeds: int = 1
    large: bool = False
    sources: Sources = dataclasses.field(default_factory=Sources)
    plugins: tuple[str, ...] = ()
    tuning_seeds: int | None = None

    @property
    def problem(self) -> Problem:
        return (LARGE if self.large else SMALL)[self.name]

    def _method(self, entry: Entry) -> Method:
        return load_methods(self.plugins)[entry.method]

    def _path(self, entry: Entry, run: Run) -> Path:
        settings = ",".join(f"{x:g}" for x in (entry.length, *(run if run.knob else run[:-1])))
        return self.out / entry.method / f"{self.name},{settings}.json"

    def _read(self, entry: Entry, run: Run) -> dict[str, Any]:
        try:
            return json.loads(self._path(entry, run).read_text())
        except FileNotFoundError:
            raise Missing(self._path(entry, run)) from None

    def result(self, entry: Entry) -> Result:
        """The entry's figures at its tuned settings. Raises `Missing` if any run is absent."""
        return self._tuned(entry, self._read)

    def complete(self, *entries: Entry) -> None:
        """Trains whatever `entries` lack. They share a method and a length, and so a program."""

        @functools.cache
        def trainer() -> Trainer:
            steps = round(self.problem.steps * entries[0].length)
            setup = _load(self.problem, self.sources)
            made = Trainer(self.problem, setup, self._method(entries[0]), steps)
            made.compile()
            return made

        def read_or_train(entry: Entry, run: Run) -> dict[str, Any]:
            if not (path := self._path(entry, run)).exists():
                train, shared = trainer(), jax.default_backend() != "cpu"
                path.parent.mkdir(parents=True, exist_ok=True)
                with device_lock(self.out) if shared else contextlib.nullcontext():
                    record = train(run)
                path.with_suffix(".partial").write_text(json.dumps(record))
                path.with_suffix(".partial").replace(path)
                score = np.exp(_log_scores(record, "test").mean())
                log(f"{entry.method} {path.stem}: {score:.4g} in {record['seconds']:.1f} s")
            return self._read(entry, run)

        for entry in entries:
            self._tuned(entry, read_or_train)

    def _tuned(self, entry: Entry, fetch: Callable[[Entry, Run], dict[str, Any]]) -> Result:
        """Tunes on validation data: a PDE's balancing, the rate, the method's own option, β₂."""
        method = self._method(entry)
        run = Run(loss_scale=entry.loss_scale, latent_scale=entry.latent_scale, knob=entry.knob)

        def records(seeds: int, **change: Any) -> list[dict[str, Any]]:
            return [fetch(entry, run._replace(seed=seed, **change)) for seed in range(seeds)]

        def loss(**change: Any) -> float:
            tried = records(self.tuning_seeds or self.seeds, **change)
            return sum(_log_scores(record, "validation").mean() for record in tried)

        if method.start:
            run = run._replace(rate=rate_at(index_of(method.start(self.problem))))
        if method.knob:
            run = run._replace(knob=method.knob.values[0])
        if method.balances(self.problem):
            run = run._replace(period=min(method.periods, key=lambda period: loss(period=period)))
        if method.start:
            run = run._replace(rate=best_rate(lambda rate: loss(rate=rate), run.rate))
        if method.knob:
            run = run._replace(knob=min(method.knob.values, key=lambda knob: loss(knob=knob)))
        if method.knob and method.start:
            run = run._replace(rate=best_rate(lambda rate: loss(rate=rate), run.rate))
        if method.has_b2 and not self.large:
            run = run._replace(b2=min((0.99, 0.999), key=lambda b2: loss(b2=b2)))
        best = records(self.seeds)
        scores = np.exp([_log_scores(record, "test") for record in best])
        seconds = float(np.exp(np.log([record["seconds"] for record in best]).mean()))
        return Result(scores, seconds, best[0]["state_bytes"], run.rate, run.b2, run.knob)


def run_job(store: Store, *entries: Entry) -> None:
    """`store.complete`, with the settings of a process that does nothing else."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Faster for small steps.
    store.complete(*entries)
    jax.clear_caches()
