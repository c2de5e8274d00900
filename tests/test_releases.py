"""What earlier releases wrote, and what their manuals told users to write."""

import functools
import os
import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import fbls_jax as fb
from tests import problem, write_checkpoints
from tests.problem import assert_same_bits
from tests.test_docs import ROOT, run_page
from tests.write_checkpoints import OPTIMIZERS, STEPS, WIDE

VERSIONS = {1: "0b64353", 2: "a31814d"}


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def release(version, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", VERSIONS[version]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def checkpoints(release):
    command = [sys.executable, write_checkpoints.__file__, release]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(release)}, check=True)
    return release


def read(folder, name, kind):
    if kind == "msgpack":
        return flax.serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / name)


def assert_holds(state, old):
    """Version 2's arrays are in the state, but for four that are set or measured anew."""
    new = flax.serialization.to_state_dict(state)
    places = {k: list(x) for k, x in old.pop("stores", {}).items()}
    if places and old["search"]["memory"]:  # The radius is the third real from the end.
        del places["reals"][-3], places["integers"][-2]
    for name, store in places.items():
        kept = iter(new["stores"][name].tolist())
        assert all(entry.tolist() in kept for entry in store)  # In order, among the new entries.
    for path, saved in jax.tree.leaves_with_path(old):
        if path[-1].key not in ("radius", "new_heads", "floor", "trained"):
            assert_same_bits(functools.reduce(lambda x, step: x[step.key], path, new), saved)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resumes_with_its_statistics_and_no_spike(version, checkpoints, name):
    tx, saved = OPTIMIZERS[name](), read(checkpoints, name, "msgpack")
    params, old = saved["params"], saved["state"]
    state = fb.upgrade_state(old, tx, params)
    assert_same_bits(state, fb.upgrade_state(read(checkpoints, name, "orbax")["state"], tx, params))
    if version == 2:
        assert_holds(state, dict(old))
    else:
        assert_same_bits(fb.diagnostics(state)["weights"], old["0"]["weights"])
    if version == 1 and name != "fbls_sgd":
        adam = old["1"] if name == "fbls" else old["1"]["0"]
        assert optax.tree.get(state, "count") == STEPS
        assert_same_bits([optax.tree.get(state, k) for k in ("mu", "nu")], [adam["mu"], adam["nu"]])
        assert_same_bits(fb.diagnostics(state)["gradient_norms"], old["0"]["history"]["mean_norms"])

    step, held_out = problem.jitted(tx), problem.make_batch(seed=1, size=512)
    losses = [problem.losses_of(params, held_out).sum()]
    for batch in zip(*problem.make_batches(STEPS, seed=2), strict=True):
        params, state, _ = step(params, state, batch)
        losses.append(problem.losses_of(params, held_out).sum())
    assert max(losses) < 1.5 * losses[0] and losses[-1] < losses[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_saved_from_an_nnx_optimizer_loads_alike(checkpoints, name):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    tx, saved = OPTIMIZERS[name](), read(checkpoints, name, "msgpack")
    params = nnx.state(nnx.Dict(jax.tree.map(nnx.Param, saved["params"])), nnx.Param)
    state = fb.upgrade_state(read(checkpoints, f"{name}_nnx", "orbax")["opt_state"], tx, params)
    assert_same_bits(state, fb.upgrade_state(saved["state"], tx, saved["params"]))
    write_checkpoints.nnx_optimizer(tx, saved["params"], state)


def test_a_model_with_no_split_resumes_with_its_tasks_on_one_scale(checkpoints):
    saved, tx = read(checkpoints, "fbls", "msgpack"), OPTIMIZERS["fbls"]()
    state = fb.upgrade_state(saved["state"], tx, saved["params"])
    step = fb.make_step(lambda p: problem.losses_of(p, problem.make_batch()), tx)
    assert fb.diagnostics(step(saved["params"], state)[1])["weights"].min() > 0.1


def test_large_network_keeps_its_moments_and_gains_eigenbases(checkpoints):
    saved = read(checkpoints, "large", "msgpack")
    direction = fb.upgrade_state(saved, fb.fbls(2), write_checkpoints.LARGE).optimizer[1]
    assert (direction.mu["small"] == 1).all()
    assert (direction.sides["1"]["rows"].basis == jax.numpy.eye(4)).all()


def test_sides_that_are_now_in_blocks_keep_their_moments_and_covariances(version, checkpoints):
    if version == 1:
        pytest.skip("it had no eigenbases")
    saved = read(checkpoints, "wide", "msgpack")
    old, new = saved["optimizer"]["1"], fb.upgrade_state(saved, fb.fbls(1), WIDE).optimizer[1]
    rows = old["sides"]["0"]["rows"]
    np.testing.assert_allclose(new.mu, rows["basis"][0] @ old["mu"], atol=1e-6)
    np.testing.assert_allclose(new.nu.sum(0), old["nu"].sum(0), rtol=1e-4)
    blocks = [rows["covariance"][0, at, at] for at in (slice(100), slice(100, 200))]
    assert_same_bits(new.sides["0"]["rows"].covariance, np.stack(blocks))
    assert_same_bits(new.sides["0"]["columns"].basis, old["sides"]["0"]["columns"]["basis"])


def test_another_optimizers_checkpoint_is_refused(checkpoints):
    saved = read(checkpoints, "fbls", "msgpack")
    with pytest.raises(ValueError, match=r"saved/\S+ is not an array of shape \(3,"):
        fb.upgrade_state(saved["state"], fb.fbls(3), saved["params"])
    with pytest.raises(ValueError, match="optimiser's state alone"):
        fb.upgrade_state(saved, fb.fbls(2), saved["params"])


def test_manual_still_runs(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [release / "README.md", *(release / "docs").rglob("*.md")]
    assert len(pages) > 10
    for page in pages:
        run_page(page)
