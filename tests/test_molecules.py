"""The molecular data, networks and scores, and the example that uses them."""

import gzip

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from scipy.spatial.transform import Rotation
from sklearn.metrics import roc_auc_score

from benchmarks.quality.problems.chemistry import misordered
from examples import molecules
from examples.data import ethanol, periodic, qm9
from examples.data.dataset import DataError
from examples.networks.molecular import AtomSum, MessagePassing, Potential, describe
from examples.networks.pinn import PINN

RNG = np.random.default_rng(0)


def made_up(count=200):
    """Molecules of up to five atoms, whose targets are sums over the elements."""
    z = RNG.choice([1, 6, 7, 8, 9], (count, 5)) * (np.arange(5) < RNG.integers(2, 6, (count, 1)))
    return {"z": z, "pos": RNG.normal(size=(count, 5, 3)), "y": RNG.normal(size=(10, 11))[z].sum(1)}


def test_the_example_learns_under_both_balances(tmp_path):
    np.savez(tmp_path / "qm9.npz", **made_up())
    flags = "--steps 300 --width 16 --batch-size 16 --molecules 160 --held-back 20"
    molecules.main([*flags.split(), f"--data={tmp_path}/qm9.npz", f"--output={tmp_path}/out"])
    for name in ".", "plain_sum":  # The mean alone would give about 0.8.
        assert pd.read_csv(tmp_path / "out" / name / "test.csv")["relative error"][0] < 0.3
    assert (tmp_path / "out/molecules.png").read_bytes().startswith(b"\x89PNG")


def test_the_package_gives_methanes_known_values():
    z, pos, y = qm9._read_package()
    assert z.shape == (130_831, 29) and z[0, :6].tolist() == [6, 1, 1, 1, 1, 0]
    assert np.linalg.norm(pos[0, 0] - pos[0, 1]) == pytest.approx(1.09, abs=0.01)
    assert y[0, [0, 6]] == pytest.approx([0, -17.17], abs=0.01)  # No dipole, and 396 kcal/mol.


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {"z": a["z"], "y": a["y"]}, "no array named pos"),
        (lambda a: a | {"y": a["y"][:, :3]}, r"shapes are .* \(200, 3\)"),
        (lambda a: a | {"z": 16 + 0 * a["z"]}, "z holds 16"),
        (lambda a: a | {"y": np.nan * a["y"]}, "NaN"),
        (lambda a: a, "200 molecules .* too few"),
        (None, "not an .npz file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, cause):
    path = tmp_path / "qm9.npz"
    np.savez(path, **change(made_up())) if change else path.write_text("mu,alpha\n")
    with pytest.raises(DataError, match=cause):
        qm9.load(path, 1000, 10)


@pytest.mark.parametrize(("network", "features"), [(AtomSum, describe), (MessagePassing, np.array)])
def test_networks_ignore_pose_order_and_padding(network, features):
    z, pos = np.array([[6], [1], [8]]), RNG.normal(size=(3, 3))
    atoms = np.float32(np.hstack([z, pos])[None])
    moved = np.hstack([z, Rotation.random(random_state=0).apply(pos) + 5])[::-1]
    moved = np.float32(np.vstack([moved, [[0, 5, 5, 5]]])[None])
    model = network(2, 8)
    (expected,), params = jax.jit(model.init_with_output)(jax.random.key(0), features(atoms))
    np.testing.assert_allclose(
        jax.jit(model.apply)(params, features(moved))[0], expected, atol=1e-5
    )
    assert (
        abs(jax.jit(model.apply)(params, features(atoms * [1, 2, 2, 2]))[0] - expected).max() > 1e-4
    )


def test_forces_are_the_energys_slope_downhill():
    with jax.enable_x64():
        places, change = RNG.normal(size=(2, 1, 9, 3))
        (_, forces), params = jax.jit(Potential().init_with_output)(jax.random.key(0), places)
        up, down = (
            jax.jit(Potential().apply)(params, places + h * change)[0] for h in (1e-6, -1e-6)
        )
        np.testing.assert_allclose((down - up)[0] / 2e-6, forces @ change.ravel(), rtol=1e-5)


def test_ethanols_energies_keep_their_small_differences(tmp_path):
    frame = '9\nLattice="1 0" energy={} pbc="F"\n' + "C  1 2 3 4 5 6\n" * 9
    for name, energies in ("train", (-4209.00001, -4209.00003)), ("test", (-4209.0,)):
        text = "".join(map(frame.format, energies))
        (tmp_path / f"{name}.xyz.gz").write_bytes(gzip.compress(text.encode()))
    train, test = ethanol.load(tmp_path)
    np.testing.assert_allclose(
        [*train.targets[:, 0], test.targets[0, 0]], [1e-5, -1e-5, 2e-5], 1e-4
    )
    assert train.inputs[0, 0].tolist() == [1, 2, 3] and train.targets[0, 1:4].tolist() == [4, 5, 6]


def test_auc_leaves_out_blank_labels_and_assays_of_one_class():
    scores, y = RNG.normal(size=(50, 3)), RNG.choice([0, 1, np.nan], (50, 3))
    y[:, 2] *= 0
    aucs = [roc_auc_score(y[rows, t], scores[rows, t]) for t, rows in enumerate(y.T[:2] >= 0)]
    assert misordered([scores], y) == pytest.approx(1 - np.mean(aucs), 1e-5)


@pytest.mark.parametrize(
    ("name", "solution"),
    [
        ("allen_cahn", lambda t, x: jax.numpy.tanh(x * (5 / 2e-4) ** 0.5)),
        ("kdv", lambda t, x: 0.3 / jax.numpy.cosh(0.1**0.5 / 0.044 * (x - 0.1 * t)) ** 2),
    ],
)
def test_a_front_and_a_soliton_satisfy_their_equations(tmp_path, name, solution):
    grid = np.linspace(0, 1, 5)
    savemat(tmp_path / f"{name}.mat", {"t": grid, "x": grid, "usol": grid[:, None] - 2 * grid})
    equation, (t, x) = periodic.load(tmp_path, name), RNG.random((2, 64)) * [[1], [0.02]]
    with jax.enable_x64():
        assert abs(equation.errors(solution, t, x)["equation"]).max() < 1e-10
    np.testing.assert_allclose(equation.solution(t, x), t - 2 * x, atol=1e-4)


def test_the_fourier_network_is_periodic():
    model, t = PINN(1, 8, 2, fourier=1), np.float32([0.3, 0.3])
    (left, right), _ = model.init_with_output(jax.random.key(0), t, np.float32([-1, 1]))
    assert left == pytest.approx(float(right), abs=1e-5)
