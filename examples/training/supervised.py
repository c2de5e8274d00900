"""Training a Linen model on a data set, epoch by epoch."""

import argparse
import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd

import fbls_jax as fb
from examples.data.dataset import Dataset
from examples.training.compare import compare, report
from examples.training.loop import Run
from examples.training.metrics import Predictions
from examples.training.options import DEFAULT_RATES, Options
from examples.training.runs import RunError


def batch_indices(size: int, options: Options, step: int) -> np.ndarray:
    """The examples of a step. They depend on nothing else, so a resumed run repeats exactly."""
    epoch, batch = divmod(step, size // options.batch_size)
    return _shuffled(size, options.seed, epoch)[batch * options.batch_size :][: options.batch_size]


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A model, its data and its tasks. The test data stand in for validation data too.

    Attributes:
      name: says what is trained, with any setting of the model. A run resumes only under the
        same name.
      model: has the methods `encode` and `heads`.
      tasks: the names of the tasks.
      losses_fn: maps the heads' outputs and the targets to a loss per task.
      metrics_fn: scores the predictions on the test set. The first score is to be high.
      task_mask_fn: maps a batch's targets to whether each task has any labels.
    """

    name: str
    model: nn.Module
    tasks: Sequence[str]
    train: Dataset
    test: Dataset
    losses_fn: Callable[[Any, Any], Any]
    metrics_fn: Callable[[Predictions], dict[str, float]]
    task_mask_fn: Callable[[Any], jax.Array] | None = None

    def loss_fn(self, params: Any, stats: Any, x: Any, y: Any) -> tuple[Any, Any]:
        """The losses, and BatchNorm's new statistics if the model has any."""
        apply = functools.partial(self.model.apply, {"params": params, **stats})
        z, stats = apply(x, method="encode", mutable="batch_stats")
        return self.losses_fn(apply(fb.shared(z), method="heads"), y), stats

    def fit(self, run: Run) -> None:
        tasks, mask_fn, run.tasks = len(self.tasks), self.task_mask_fn, list(self.tasks)
        run.epoch = len(self.train) // run.options.batch_size
        tx = run.baseline(tasks) or fb.fbls(tasks, optax.cosine_decay_schedule(1.0, run.steps))
        mask = (lambda stats, x, y: mask_fn(y)) if mask_fn else None
        step = fb.make_step(self.loss_fn, tx, has_aux=True, task_mask_fn=mask)
        predict, indices = jax.jit(self.model.apply), np.arange(len(self.test))
        parts = np.split(indices, indices[run.options.batch_size :: run.options.batch_size])

        def score(params: Any, split: str) -> dict[str, float]:
            variables, batches = {"params": params, **stats}, map(self.test.take, parts)
            return self.metrics_fn((jax.device_get(predict(variables, x)), y) for x, y in batches)

        # The default generator makes a ResNet's initialisers four times slower to compile.
        key = jax.random.key(run.options.seed, impl="rbg")
        stats = dict(jax.jit(self.model.init)(key, self.train.take(np.arange(1))[0]))
        params = stats.pop("params")
        params, opt_state, stats = run.resume(params, jax.jit(tx.init)(params), stats)
        for i in run:
            batch = self.train.take(batch_indices(len(self.train), run.options, i))
            params, opt_state, losses, stats = step(params, opt_state, stats, *batch)
            run.record(losses, score, params, opt_state, stats)

    def run(self, args: argparse.Namespace, **options: Any) -> tuple[pd.DataFrame, dict[str, Run]]:
        """Does what the flags ask, and prints the results."""
        _, shown = compare(self.fit, args, DEFAULT_RATES["adam"], experiment=self, **options)
        return report(shown, f"Test results on {self.name}"), shown

    @property
    def settings(self) -> dict[str, str]:
        """Tells data sets apart by their size and first example, wherever their files are."""
        checksum = zlib.crc32(self.train.take(np.arange(1))[0].tobytes())
        data = f"{len(self.train)} examples, checksum {checksum:08x}"
        return {"experiment": self.name, "data": data}

    def sized(self, options: Options) -> Options:
        """With the length in steps, and a test after each epoch by default."""
        if not (epoch := len(self.train) // options.batch_size):
            raise RunError(
                f"--batch-size is {options.batch_size}, but there are only {len(self.train)} "
                "training examples."
            )
        steps = options.steps or (options.epochs or 1) * epoch
        return options._replace(steps=steps, eval_every=options.eval_every or epoch)
