"""What an example's own loop needs round it: a progress bar, a clock and a record."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import fbls_jax as fb
from examples.training.runs import check_progress

_POINTS = 20  # Of a curve.
_CHECK_EVERY = 10  # A check waits for the device.


class Monitor:
    """Yields the step numbers of one run. Its clock counts compiling, and not scoring.

    Attributes:
      history: rows of the step, the seconds, the mean losses since the last row, and the
        validation scores. With `score_often` false only the last row has those.
      test: the final scores on the test data.
    """

    def __init__(self, label: str, steps: int, *, score_often: bool = True) -> None:
        self.label, self.steps, self.score_often = label, steps, score_often
        self.history: list[dict[str, float]] = []
        self.test: dict[str, float] = {}
        self._losses: list[Any] = []

    def __iter__(self) -> Iterator[int]:
        self._start = time.perf_counter()
        with tqdm(desc=self.label, total=self.steps, unit="step", mininterval=1) as self._bar:
            for index in range(self.steps):
                self._done = index + 1
                yield index
                self._bar.update()

    def record(self, opt_state: Any, losses: Any, score: Callable[..., Any], *args: Any) -> None:
        """Call after each step. `score(*args, split)` gives named figures, the main one first."""
        done, last = self._done, self._done == self.steps
        self._losses.append(losses)
        if not self.label.startswith("Adam") and done % _CHECK_EVERY == 0:
            check_progress(fb.diagnostics(opt_state), done)
        if done % max(self.steps // _POINTS, 1) and not last:
            return
        means = jax.tree.map(lambda *each: np.mean(each, 0), *jax.device_get(self._losses))
        named = means.items() if isinstance(means, Mapping) else enumerate(means)
        paused, self._losses = time.perf_counter(), []
        row = {"step": done, "seconds": paused - self._start}
        row |= {f"loss/{name}": float(loss) for name, loss in named}
        if self.score_often or last:
            scores = {name: float(x) for name, x in score(*args, "validation").items()}
            self._bar.set_postfix(dict(list(scores.items())[:1]), refresh=False)
            row |= scores
        if last:
            self.test = {name: float(x) for name, x in score(*args, "test").items()}
        self.history.append(row)
        self._start += time.perf_counter() - paused
