"""The compiled training steps.

Each is `step(params, opt_state, variables, batch, run) -> params, opt_state, losses, changed`,
where `changed` holds the new values of some of the untrained `variables`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fbls_jax as fb
from benchmarks.quality.problems.base import Setup
from examples.training.adam import rebalance


class Run(NamedTuple):
    """What varies between the runs of one program. Results are reported in the original units."""

    seed: int = 0
    rate: float = 1.0
    b2: float = 0.99
    loss_scale: float = 1.0  # Of one task, which the seed picks.
    latent_scale: float = 1.0
    period: int = 0  # Steps between a PDE's balancings.
    knob: float = 0.0  # The method's own option, if it has one to tune.


Build = Callable[[Run], optax.GradientTransformation]


def encode(
    setup: Setup, params: Any, variables: Any, batch: Any, run: Run, train: bool = True
) -> Any:
    """The latent in the run's units, and the changed variables."""
    z, changed = setup.encode(params, variables, batch, train)
    return jax.tree.map(lambda leaf: (leaf * run.latent_scale).astype(leaf.dtype), z), changed


def _heads(setup: Setup, params: Any, z: Any, variables: Any, batch: Any, run: Run) -> jax.Array:
    scaled = jnp.arange(setup.num_tasks) == run.seed % setup.num_tasks
    return jnp.where(scaled, run.loss_scale, 1) * setup.losses(params, z, batch)


def multi_task_step(setup: Setup, build: Build, mix: Any = None) -> Callable[..., Any]:
    """The step of an optimiser that takes a Jacobian. Any rate to tune is part of its state."""

    def heads_fn(params: Any, z: Any, variables: Any, batch: Any, run: Run) -> jax.Array:
        losses = _heads(setup, params, z, variables, batch, run)
        return jnp.sum(mix(len(losses), run.knob) * losses, keepdims=True) if mix else losses

    tx = build(Run())
    if setup.has_encoder:
        return fb.make_step(functools.partial(encode, setup), heads_fn, tx, has_aux="encoder")
    return fb.make_step(None, lambda p, *inputs: (heads_fn(p, None, *inputs), {}), tx, has_aux=True)


def summed_step(setup: Setup, build: Build) -> Callable[..., Any]:
    """The step of a plain optimiser on the sum, weighted by `variables["weights"]` if present."""

    def total(params: Any, variables: Any, batch: Any, run: Run) -> Any:
        z, changed = encode(setup, params, variables, batch, run)
        losses = _heads(setup, params, z, variables, batch, run)
        return jnp.sum(variables.get("weights", 1) * losses), (losses, changed)

    def step(params: Any, opt_state: Any, variables: Any, batch: Any, run: Run) -> Any:
        grads, (losses, changed) = jax.grad(total, has_aux=True)(params, variables, batch, run)
        updates, opt_state = build(run).update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, losses, changed

    return jax.jit(step, donate_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=0)
def balance(setup: Setup, params: Any, variables: Any, batch: Any, run: Run) -> jax.Array:
    """The next weights of a PDE's losses."""
    rows = jax.jacrev(lambda p: _heads(setup, p, None, variables, batch, run))(params)
    return rebalance(variables["weights"], rows)
