"""Each experiment's losses and metrics, and a short run of its script."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import jaccard_score

from benchmarks import thesis
from examples import census, cifar10, cityscapes, multimnist
from examples.data.cityscapes import Labels
from examples.networks import PSPNet, ResNet18, lenet, pspnet, resnet


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script and returns one of its tables.

    To compile quickly, each ResNet has one stage, not four.
    """
    trunk = resnet.Trunk
    for module in (resnet, pspnet):
        monkeypatch.setattr(module, "Trunk", lambda width, **_: trunk(width, (2, 4), (2,)))

    def run(script, flags, table):
        script.main([*flags.split(), "--output", str(tmp_path / "run")])
        return pd.read_csv(tmp_path / "run" / table)

    return run


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_demo_learns_both_digits(run, capsys):
    last = run(multimnist, "--steps 90 --batch-size 32", "metrics.csv").iloc[-1]
    printed = capsys.readouterr().out
    for task in ("top_left", "bottom_right"):
        assert last[f"accuracy/{task}"] > 0.5
        assert f"{last[f'accuracy/{task}']:.5g}" in printed


def test_thesis_comparison(run, in_tmp_path):
    images = np.random.default_rng(0).bytes(8 * 28 * 28)
    for split in ("train", "t10k"):
        header = np.array([0x803, 8, 28, 28], ">u4").tobytes()
        (in_tmp_path / f"{split}-images-idx3-ubyte").write_bytes(header + images)
        header = np.array([0x801, 8], ">u4").tobytes()
        (in_tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(header + bytes(range(8)))
    flags = "multimnist --data . --steps 2 --batch-size 8 --rates 0.001 --baselines mgda_ub"
    summary = run(thesis, flags, "summary.csv").set_index("optimizer")
    # So small a bound always passes, which makes FBLS the same as the constant rate.
    assert summary.loc["fbls_sgd", "mean trials"] == 1
    searched, constant = (
        pd.read_csv(f"run/{name}-0.001/steps.csv").filter(like="loss") for name in summary.index
    )
    np.testing.assert_allclose(searched, constant, rtol=1e-5)
    assert (in_tmp_path / "run/multimnist_mgda_ub.png").exists()


def test_census_shows_the_best_adam_rate(run, in_tmp_path):
    rows = np.full((200, 42), "0", dtype=object)
    rows[:, 0], rows[:, 39] = age, weeks = np.random.default_rng(0).integers(0, 52, (2, 200))
    rows[:, 7] = np.where(age < 25, "Never married", "Divorced")
    rows[:, 41] = np.where(weeks > 30, "50000+.", "- 50000.")
    np.savetxt("people", rows, fmt="%s", delimiter=", ")
    flags = "--data people --models HardSharing --steps 100 --batch-size 32 --eval-every 100"
    summary = run(census, f"{flags} --optimizer adam --adam-rates 1e-9 0.01", "summary.csv")
    assert summary.optimizer.tolist() == ["adam", "adam-0.01"]
    assert (summary[["auc/income", "auc/never_married"]] > 0.95).all(axis=None)


@pytest.mark.parametrize("name", census.MODELS)
def test_each_census_model_gives_a_logit_per_task(name):
    model = census.make_model(name)
    outputs, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), np.ones((5, 7)))
    assert (type(model).__name__, [output.shape for output in outputs]) == (name, [(5, 1)] * 2)


def test_banded_convolution_is_a_convolution():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((2, 7, 9, 3), "f"), rng.random((5, 5, 3, 4), "f")
    windows = np.lib.stride_tricks.sliding_window_view(x, (5, 5), axis=(1, 2))
    expected = np.einsum("bhwcij,ijco->bhwo", windows, kernel)
    np.testing.assert_allclose(lenet.banded_conv(x, kernel), expected, rtol=1e-5)


def test_resnet18_has_the_published_size():
    shapes = jax.eval_shape(ResNet18().init, jax.random.key(0), np.ones((1, 32, 32, 3)))["params"]
    sizes = {name: sum(a.size for a in jax.tree.leaves(tree)) for name, tree in shapes.items()}
    # The usual CIFAR-10 ResNet-18 has 11,173,962 parameters, of which its classifier has 5,130.
    assert sizes == {"trunk": 11_173_962 - 5_130, "towers": 10 * (513 * 256 + 257)}


def test_cifar_gives_no_credit_for_always_answering_no():
    scores = cifar10.metrics_fn([(np.full((10, 10), -9.0), np.arange(10))] * 2)
    assert (scores["accuracy"], scores["auc"]) == (0.1, 0.5)
    scores = cifar10.metrics_fn([(np.eye(10)[::-1] - 9, np.arange(10)[::-1])])
    assert (scores["accuracy"], scores["auc/truck"]) == (1, 1)
    assert np.isnan(cifar10.metrics_fn([(np.full((10, 10), np.nan), np.arange(10))])["auc"])


def test_cifar_trains_every_head(run, in_tmp_path):
    records = np.random.default_rng(0).integers(0, 256, (10, 3073), np.uint8)
    records[:, 0] = range(10)
    records.tofile("data_batch_1.bin")
    records.tofile("test_batch.bin")
    flags = "--data . --width 2 --steps 10 --batch-size 10 --eval-every 10 --optimizer mgda_ub"
    losses = run(cifar10, flags, "steps.csv").filter(like="loss/")
    assert (losses.iloc[-1] < losses.iloc[0]).tolist() == [True] * 10


def test_cityscapes_losses_ignore_invalid_pixels():
    tasks, valid = ("segmentation", "instance", "disparity"), np.array([True, False])
    targets = {
        "segmentation": Labels(np.array([1, -1]), valid),
        "instance": Labels(np.ones((2, 2)), np.zeros(2, bool)),
        "disparity": Labels(np.array([[32.0], [999.0]]), valid),
    }
    outputs = [np.log([[1, 3], [9, 1]]), np.zeros((2, 2)), np.full((2, 1), 0.5)]
    losses = cityscapes.losses_fn(tasks, outputs, targets)
    np.testing.assert_allclose(losses, [-np.log(0.75), 0, 32 / 16 - 0.5], rtol=1e-6)
    assert cityscapes.task_mask_fn(tasks, targets).tolist() == [True, False, True]


def test_cityscapes_metrics_pool_the_valid_pixels_of_all_batches():
    rng = np.random.default_rng(0)
    logits, offsets = rng.normal(size=(2, 50, 5)), rng.normal(size=(2, 50, 2))
    logits[..., 4] = -9  # Class 4 is in no label and no prediction.
    classes, valid = rng.integers(0, 4, (2, 50)), rng.random((2, 50)) < [[0.2], [0.9]]
    batches = [
        (
            [logits[i], np.zeros((50, 2))],
            {"segmentation": Labels(classes[i], v), "instance": Labels(offsets[i], v)},
        )
        for i, v in enumerate(valid)
    ]
    assert cityscapes.metrics_fn({"segmentation": 5, "instance": 2}, batches) == pytest.approx(
        {
            "miou": jaccard_score(classes[valid], logits.argmax(-1)[valid], average="macro"),
            "instance_error": np.linalg.norm(offsets[valid], ord=1, axis=1).mean(),
        }
    )


def test_pspnet_predicts_at_the_size_of_the_image():
    outputs, _ = jax.eval_shape(
        PSPNet().init_with_output, jax.random.key(0), np.ones((1, 16, 32, 3))
    )
    assert [output.shape for output in outputs] == [(1, 16, 32, n) for n in (19, 2, 1)]
    with pytest.raises(ValueError, match=r"multiples of 8, got \(20, 32\)"):
        jax.eval_shape(PSPNet().init, jax.random.key(0), np.ones((1, 20, 32, 3)))


def test_cityscapes_trains_on_synthetic_scenes(run, capsys):
    flags = "--synthetic 4 --size 16 32 --width 2 --batch-size 4 --steps 40 --eval-every 40"
    losses = run(cityscapes, f"{flags} --optimizer mgda_ub", "steps.csv").filter(like="loss/")
    assert (losses.iloc[-1] < losses.iloc[0]).tolist() == [True] * 3
    assert "Test results on Synthetic scenes" in capsys.readouterr().out
