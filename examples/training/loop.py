"""The training loop."""

import dataclasses
import functools
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

import fbls_jax as fb
from examples.data.dataset import Dataset
from examples.training import runs
from examples.training.options import Options
from examples.training.plots import plot_run
from examples.training.step import Experiment, State, Step, init, multi_task_step, summed_loss_step

_STEPS_TO_COMPILE = 18  # The first 17 search.


def batch_indices(size: int, options: Options, step: int) -> np.ndarray:
    """The examples of a step. They depend on nothing else, so a resumed run repeats exactly."""
    epoch, batch = divmod(step, size // options.batch_size)
    return _shuffled(size, options.seed, epoch)[batch * options.batch_size :][: options.batch_size]


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def _fingerprint(dataset: Dataset) -> str:
    """Tells data sets apart by their size and first example, wherever their files are."""
    inputs, _ = dataset.take(np.arange(1))
    return f"{len(dataset)} examples, checksum {zlib.crc32(inputs.tobytes()):08x}"


def _row(log: dict[str, np.ndarray], tasks: Sequence[str]) -> dict[str, Any]:
    """Flattens a step's log, with a column per task for each vector."""
    row: dict[str, Any] = {}
    for name, value in log.items():
        columns = [f"{name}/{task}" for task in tasks] if value.ndim else [name]
        row.update(zip(columns, value.ravel().tolist(), strict=True))
    return row


def _test(
    experiment: Experiment, predict: Callable[..., Any], state: State, batch_size: int
) -> dict[str, float]:
    indices = np.arange(len(experiment.test))
    batches = map(experiment.test.take, np.split(indices, indices[batch_size::batch_size]))
    predictions = ((jax.device_get(predict(state.variables, x)), y) for x, y in batches)
    return {name: float(value) for name, value in experiment.metrics_fn(predictions).items()}


def _compile(step: Step, state: State, x: Any, y: Any) -> None:
    """Runs each of the step's programs on a copy, so that the clocks count only training."""
    state = jax.tree.map(jnp.copy, state)
    for _ in range(_STEPS_TO_COMPILE if isinstance(state.opt_state, fb.MultitaskState) else 1):
        state, _ = step(state, x, y)


def _resume(
    experiment: Experiment, options: Options, directory: Path, history: runs.History, steps: int
) -> None:
    """Trains from the end of `history` up to `steps`, adding to it and saving as it goes."""
    size, done = len(experiment.train), len(history["steps"])
    epoch = size // options.batch_size
    tx = options.make_optimizer(len(experiment.tasks), steps)
    x, y = experiment.train.take(batch_indices(size, options, 0))
    # The default generator makes a ResNet's initialisers four times slower to compile.
    key = jax.random.key(options.seed, impl="rbg")
    state = jax.jit(functools.partial(init, experiment.model, tx))(key, x[:1])
    if done:
        saved = runs.restore_state(directory)
        opt_state = fb.upgrade_state(saved["opt_state"], tx, saved["params"])
        state = State(saved["params"], saved["stats"] or {}, opt_state)
    step = (summed_loss_step if options.optimizer == "adam" else multi_task_step)(experiment, tx)
    _compile(step, state, x, y)
    predict = jax.jit(experiment.model.apply)

    with tqdm(desc=options.label, initial=done, total=steps, unit="step", mininterval=1) as bar:
        while done < steps:
            logs: list[dict[str, Any]] = []
            wall, cpu = time.perf_counter(), time.process_time()
            for index in range(done, min(done + (options.eval_every or epoch), steps)):
                # The next batch loads while the device is still busy with the last step.
                batch = experiment.train.take(batch_indices(size, options, index))
                state, log = step(state, *batch)
                if logs:
                    runs.check_progress(jax.block_until_ready(logs[-1]), index)
                logs.append(log)
                bar.update()
            runs.check_progress(jax.block_until_ready(logs[-1]), done + len(logs))
            clocks = {
                "seconds": time.perf_counter() - wall,
                "cpu_seconds": time.process_time() - cpu,
            }
            if history["metrics"]:
                clocks = {name: history["metrics"][-1][name] + t for name, t in clocks.items()}
            for log in jax.device_get(logs):
                done += 1
                history["steps"].append({"step": done, **_row(log, experiment.tasks)})
            metrics = _test(experiment, predict, state, options.batch_size)
            history["metrics"].append({"step": done, "epoch": done / epoch, **clocks, **metrics})
            runs.save(directory, state, history)
            bar.set_postfix(dict(list(metrics.items())[:3]))


def train(experiment: Experiment, options: Options, directory: Path) -> pd.DataFrame:
    """Trains, or resumes the run in `directory`. Returns a row of test metrics per checkpoint."""
    size = len(experiment.train)
    if options.batch_size > size:
        raise runs.RunError(
            f"--batch-size is {options.batch_size}, but there are only {size} training examples."
        )
    steps = options.steps or options.epochs * (size // options.batch_size)
    settings = {"experiment": experiment.name, "data": _fingerprint(experiment.train)}
    runs.claim(directory, settings | dataclasses.asdict(options))
    history = runs.restore_history(directory)
    tqdm.write(f"{experiment.name}: {len(history['steps'])} of {steps} steps done in {directory}")
    if len(history["steps"]) < steps:
        _resume(experiment, options, directory, history, steps)

    log = pd.DataFrame(history["steps"])
    plot_run(log, f"{experiment.name}: {options.label}", directory / "training.png")
    if diverged := (~np.isfinite(log.filter(like="loss/"))).any(axis=1).sum():
        tqdm.write(f"Warning: a loss was not finite in {diverged} of the {steps} steps.")
    return pd.DataFrame(history["metrics"]).set_index(["step", "epoch", "seconds", "cpu_seconds"])


def train_and_report(experiment: Experiment, options: Options, directory: Path) -> None:
    """Trains, then prints the final test metrics and where the results are."""
    metrics = train(experiment, options, directory).iloc[-1]
    print(f"\nTest results on {experiment.name}\n{metrics.to_string(float_format='{:.4f}'.format)}")
    print(f"\nPlot: {directory / 'training.png'}\nMetrics: {directory / 'metrics.csv'}")
