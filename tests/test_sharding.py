"""Meshes, what crosses them, and a run over two processes."""

import math
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fbls_jax as fb
from tests import problem
from tests.problem import assert_close

PARAMS, BATCH = problem.make_params(3), problem.make_batch(3, size=256)


def on_one_device(tx, steps):
    return problem.train(tx, PARAMS, jax.tree.map(lambda a: jnp.stack([a] * steps), BATCH))[0]


def without_eigenbasis(num_tasks):
    return fb.fbls(num_tasks, optimizer=fb.scale_by_matrix_adam(eigenbasis=False))


def traffic(program):
    """The kind and the number of elements of everything that crosses devices."""
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
    return [
        (kind, math.prod(map(int, filter(None, shape.split(",")))))
        for shapes, kind in re.findall(pattern, program)
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    ]


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "shard_map unchecked"])
@pytest.mark.parametrize("make", [problem.fbls_on_adam, lambda n: fb.fbls_sgd(n, 4.0)])
def test_only_the_gradient_and_small_sums_cross_devices(make, mode):
    tx = make(3)
    params, program = problem.run_sharded(tx, PARAMS, BATCH, mode, 40)
    assert_close(params, on_one_device(tx, 40), 1e-3)
    kinds, sizes = zip(*traffic(program), strict=True)
    assert set(kinds) == {"all-reduce"}
    trials = (4 * 3, 30 * 3) if problem.imitating() else ()  # The losses of all of them at once.
    assert sum(n for n in sizes if n > 3 * 3 and n not in trials) == optax.tree.size(PARAMS)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_sampled_correlations_match_one_device(mode):
    tx, params, batch = problem.fbls_on_adam(16), problem.make_params(16), problem.make_batch(16)
    expected = problem.train(tx, params, [jnp.stack([a] * 40) for a in batch])[0]
    assert_close(problem.run_sharded(tx, params, batch, mode, 40)[0], expected, 1e-3)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("make", [fb.fbls, without_eigenbasis, fb.mgda_backtracking])
def test_sharded_parameters(make, mode):
    def heads(p, z, y):
        z = z if mode == "auto" else jax.sharding.reshard(z, jax.P("data"))
        return problem.heads(p, z, y)

    specs = {"encoder": jax.P(None, "model"), "heads": jax.P()}
    steps = 3 if make is fb.fbls else 10  # Its eigenbases magnify differences of rounding.
    params, _ = problem.run_sharded(make(3), PARAMS, BATCH, mode, steps, specs, heads=heads)
    assert params["encoder"].addressable_shards[0].data.shape == (4, 4)
    assert_close(params, on_one_device(make(3), steps), 1e-4)


@pytest.mark.parametrize("encoder", [True, False])
@pytest.mark.parametrize("check_vma", [True, False])
def test_weights_are_solved_on_the_whole_batch(encoder, check_vma):
    def gradient(theta, slopes):
        if encoder:
            _, jac = fb.linearize(lambda p: p[None], lambda p, z: z @ slopes, theta, axis_name="d")
        else:
            _, jac = fb.linearize_losses(lambda p: p * slopes[0], theta, axis_name="d")
        tx = fb.min_norm(2)
        return tx.update(jac, tx.init(theta))[0]

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P()}
    sharded = jax.jit(jax.shard_map(gradient, mesh=mesh, check_vma=check_vma, **specs))
    assert sharded(1.0, jnp.array([[1.0, 3.0], [3.0, 1.0]])) == pytest.approx(2)


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def launch(devices, *args):
        command = [sys.executable, "-m", "examples.distributed", "--steps", "40", *args]
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    pair = ["--coordinator", address, "--num-processes", "2", "--process-id"]
    processes = [launch("2"), launch("1", *pair, "0"), launch("1", *pair, "1")]
    try:
        one, two, _ = (process.communicate(timeout=600)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert "2 process" in two
    one, two = (np.float32(re.findall(r"loss (\S+)", output)) for output in (one, two))
    assert len(one) == 2 and one.max() < 0.4
    np.testing.assert_allclose(two, one, rtol=1e-3)  # Two shards round alike.
