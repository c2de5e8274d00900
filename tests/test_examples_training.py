"""The shared training loop and flags, on a tiny model with BatchNorm."""

import argparse
import dataclasses
import shutil

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest

from examples import multimnist, training
from examples.data.dataset import Arrays
from examples.training import runs
from examples.training.supervised import batch_indices
from fbls_jax.models import HardSharing

X = np.random.default_rng(0).normal(2, 1, (22, 3)).astype(np.float32)
DATA = Arrays(X, X[:, :2] - X[:, 2:])
OPTIONS = training.Options(epochs=3, batch_size=5, eval_every=5)


class Bottom(nn.Module):
    @nn.compact
    def __call__(self, x):
        train = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        return nn.Dense(4)(nn.BatchNorm(not train, momentum=0.9)(x))


def losses_fn(outputs, y):
    return [((output[:, 0] - y[:, task]) ** 2).mean() for task, output in enumerate(outputs)]


def metrics_fn(predictions):
    outputs, targets = training.metrics.gather(predictions)
    return {"error": np.abs(outputs[..., 0] - targets).mean(), "examples": len(targets)}


MODEL = HardSharing(Bottom(), towers=[nn.Dense(1), nn.Dense(1)])
EXPERIMENT = training.Experiment("Toy", MODEL, ("a", "b"), DATA, DATA, losses_fn, metrics_fn)


def train(experiment, options, directory):
    args = argparse.Namespace(**options._asdict(), output=directory, compare=False, adam_rates=None)
    return experiment.run(args)[1][options.label].table("metrics")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run, beside which `interrupted` is its folder as it stood during its last test."""
    directory = tmp_path_factory.mktemp("runs") / "finished"

    def copy_then_score(predictions):
        shutil.rmtree(directory.with_name("interrupted"), ignore_errors=True)
        shutil.copytree(directory, directory.with_name("interrupted"))
        return metrics_fn(predictions)

    experiment = dataclasses.replace(EXPERIMENT, metrics_fn=copy_then_score)
    return directory, train(experiment, OPTIONS, directory)


def test_each_epoch_is_a_new_shuffle_without_repeats():
    epochs = np.reshape([batch_indices(22, OPTIONS, step) for step in range(8)], (2, 20))
    assert [len(set(epoch)) for epoch in epochs] == [20, 20]
    assert (epochs[0] != epochs[1]).any()


def test_a_run_writes_its_metrics_and_plot(finished):
    directory, _ = finished
    metrics, steps = (pd.read_csv(directory / f"{name}.csv") for name in ("metrics", "steps"))
    assert metrics.step.tolist() == [5, 10, 12]
    assert metrics.epoch.tolist() == [1.25, 2.5, 3]
    assert metrics.examples.tolist() == [22] * 3
    assert steps.step.tolist() == list(range(1, 13))
    assert {"loss/a", "loss/b", "weight/a", "weight/b", "step_size"} <= set(steps)
    assert (directory / "training.png").read_bytes().startswith(b"\x89PNG")


def test_batch_statistics_advance_once_a_step(finished):
    expected = np.zeros(3)
    for step in range(12):
        expected = 0.9 * expected + 0.1 * X[batch_indices(22, OPTIONS, step)].mean(axis=0)
    with runs._checkpoints(finished[0]) as checkpoints:
        stats = checkpoints.restore(12)["state"]["stats"]["batch_stats"]
    np.testing.assert_allclose(stats["bottom"]["BatchNorm_0"]["mean"], expected, rtol=1e-5)


def test_an_interrupted_run_resumes_exactly(finished):
    directory = finished[0].with_name("interrupted")
    assert len(runs.restore_history(directory)["steps"]) == 10
    metrics = train(EXPERIMENT, OPTIONS, directory)
    assert metrics.error.tolist() == finished[1].error.tolist()
    assert (directory / "steps.csv").read_text() == (finished[0] / "steps.csv").read_text()


def test_a_finished_run_is_not_trained_again(finished):
    directory, metrics = finished
    untrainable = dataclasses.replace(EXPERIMENT, losses_fn=None)
    pd.testing.assert_frame_equal(train(untrainable, OPTIONS, directory), metrics)


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        ({}, {"seed": 1}, "seed was 0 and is now 1"),
        ({"name": "Wider"}, {}, "experiment was 'Toy' and is now 'Wider'"),
        ({"train": Arrays(-X, X)}, {}, "data was '22 examples"),
        ({}, {"batch_size": 23}, "--batch-size is 23.* only 22"),
    ],
)
def test_other_settings_leave_a_run_alone(finished, experiment, options, message):
    directory, _ = finished
    before = {path: path.read_bytes() for path in directory.glob("*.*")}
    with pytest.raises(runs.RunError, match=message):
        train(
            dataclasses.replace(EXPERIMENT, **experiment),
            OPTIONS._replace(**options),
            directory,
        )
    assert {path: path.read_bytes() for path in directory.glob("*.*")} == before


def test_a_run_that_keeps_skipping_stops_with_the_cause(tmp_path):
    broken = dataclasses.replace(EXPERIMENT, train=Arrays(X, np.nan * DATA.targets))
    with pytest.raises(runs.RunError, match="not moved for 50 steps: a loss or a gradient is NaN"):
        train(broken, training.Options("mgda_ub", steps=99, batch_size=5, eval_every=99), tmp_path)


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(runs.RunError, match="neither a run nor an empty folder"):
        train(EXPERIMENT, OPTIONS, tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning-rate 0.1", "fbls takes no --learning-rate"),
        ("--optimizer adam --learning-rate 0", "must be a positive number, got '0'"),
        ("--steps 0", "must be a positive integer, got '0'"),
        ("--steps 1 --epochs 1", "not allowed with"),
        ("--seed -1", "must be 0 or a positive integer"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit):
        multimnist.main(flags.split())
    assert message in capsys.readouterr().err


def test_a_bad_file_ends_with_a_message_and_no_traceback(tmp_path):
    with pytest.raises(SystemExit, match=r"error: Cannot read .*train-images-idx3-ubyte"):
        training.run_main(lambda: multimnist.main(["--data", str(tmp_path)]))
