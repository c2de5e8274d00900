"""Run against the sources of an earlier release: trains, and saves as users would."""

import contextlib
import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import fbls_jax as fb
from tests import problem

STEPS = 200
LARGE = {"small": np.eye(4, dtype="f"), "long": np.ones(2**18, "f")}
WIDE = np.ones((200, 3), "f")
OPTIMIZERS = {
    "fbls": lambda: fb.fbls(2, optax.cosine_decay_schedule(1.0, 2 * STEPS), weight_decay=1e-3),
    "fbls_sgd": lambda: fb.fbls_sgd(2, 0.25),
    "chain": lambda: optax.chain(
        fb.min_norm(2, normalization="running"),
        optax.adam(0.01),
        fb.scale_by_latent_linesearch(2, search_every=8),
    ),
}


def nnx_optimizer(tx, params, state):
    from flax import nnx

    optimizer = nnx.Optimizer(nnx.Dict(jax.tree.map(nnx.Param, params)), tx, wrt=nnx.Param)
    structure = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = jax.tree.unflatten(structure, jax.tree.leaves(state))
    return nnx.state(optimizer)


if __name__ == "__main__":
    assert not hasattr(fb, "balance_tasks")
    folder = Path(sys.argv[1])
    large = fb.fbls(2).init(LARGE)
    (folder / "large.msgpack").write_bytes(flax.serialization.to_bytes(optax.tree.ones_like(large)))
    tx, gradient = fb.fbls(1), np.random.default_rng(0).normal(size=(1, *WIDE.shape)).astype("f")
    _, jac = fb.linearize_losses(lambda w: (gradient * w).sum((1, 2)), WIDE)
    _, wide = tx.update(jac, tx.init(WIDE), WIDE, jacobian=jac)
    (folder / "wide.msgpack").write_bytes(flax.serialization.to_bytes(wide))
    for name, make in OPTIMIZERS.items():
        params, state, _ = problem.train(make(), problem.make_params(), problem.make_batches(STEPS))
        saved = {"params": params, "state": state}
        (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(saved))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / name, saved)
            with contextlib.suppress(ImportError, AttributeError):  # Some releases lack NNX.
                checkpointer.save(folder / f"{name}_nnx", nnx_optimizer(make(), params, state))
