"""The optimiser's state as a stored format."""

import os
import subprocess
import sys
from pathlib import Path

import flax.serialization
import jax
import orbax.checkpoint as ocp
import pytest

import fbls_jax as fb
from tests import problem


def advance(carry, first, last):
    step = problem.jitted(fb.fbls(2))
    for seed in range(first, last):
        carry = step(*carry, problem.make_batch(seed=seed))[:2]
    return carry


def fresh():
    params = problem.make_params()
    return params, fb.fbls(2).init(params)


def save(path, carry):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, carry)


def restore(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, fresh())


@pytest.mark.skipif(problem.for_device(False, True), reason="Each process picks its own kernels")
def test_run_resumed_in_a_new_process_is_the_same(tmp_path):
    save(tmp_path / "first", advance(fresh(), 0, 37))
    env = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": jax.config.jax_default_matmul_precision}
    subprocess.run([sys.executable, "-m", "tests.test_checkpoint", tmp_path], check=True, env=env)
    problem.assert_same_bits(restore(tmp_path / "second"), advance(fresh(), 0, 70))


@pytest.mark.parametrize("make", [fb.fbls, fb.mgda_backtracking])
def test_upgrade_leaves_the_present_layout_as_it_is(make):
    tx, params = make(2), problem.make_params(dtype="bfloat16")
    state = jax.tree.map(lambda x: (x + 1).astype(x.dtype), tx.init(params))
    saved = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    problem.assert_same_bits(fb.upgrade_state(saved, tx, params), state)


def test_layout_is_the_released_one():
    """A change here breaks users' checkpoints, and needs a migration."""
    params = {"w": jax.numpy.zeros((5, 3)), "b": jax.numpy.zeros(3, "bfloat16")}
    optimizers = fb.fbls(2), fb.fbls_sgd(2, 1.0), fb.mgda_backtracking(2)
    names = "fbls", "fbls_sgd", "mgda_backtracking"
    states = {name: tx.init(params) for name, tx in zip(names, optimizers, strict=True)}
    # The order of the unpacked fields is that of their entries in the stores.
    layout = [
        f"{name}{jax.tree_util.keystr(path)} {leaf.dtype}{list(leaf.shape)}"
        for name, state in states.items()
        for part in (state.unpacked(), {"stores": state.stores})
        for path, leaf in jax.tree.leaves_with_path(part)
    ]
    assert layout == Path(__file__).with_name("state_layout.txt").read_text().splitlines()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    save(folder / "second", advance(restore(folder / "first"), 37, 70))
