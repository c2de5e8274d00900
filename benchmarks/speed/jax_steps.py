"""Training steps in JAX, through each interface.

Every one returns the losses and BatchNorm's statistics, and donates its parameters and its state.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import fbls_jax as fb
from benchmarks.muon import muon
from benchmarks.speed.workloads import Workload
from benchmarks.timing import without_gc

RATE = 0.1  # The first trial of the searches on plain gradients.


class Optimizer(NamedTuple):
    """`build(num_tasks, params)` makes the transformation.

    Attributes:
      summed: it is given the gradient of the summed loss, and the others a Jacobian.
      periodic: it searches only on some steps, and so has two programs.
    """

    build: Callable[[int, Any], Any]
    summed: bool = False
    periodic: bool = False


def _fbls(**options: Any) -> Optimizer:
    schedule = optax.cosine_decay_schedule(1.0, 100_000)
    return Optimizer(lambda n, _: fb.fbls(n, schedule, **options), periodic=True)


def _sgd_after(**options: Any) -> Optimizer:
    return Optimizer(lambda n, _: optax.chain(fb.min_norm(n, **options), optax.sgd(RATE / 10)))


def _adam_after(weighting: Any) -> Optimizer:
    return Optimizer(lambda n, _: optax.chain(fb.combine_tasks(n, weighting), optax.adam(1e-3)))


LOSS_WEIGHTINGS = ("uncertainty", "dwa", "famo", "smooth_tchebycheff")

OPTIMIZERS = {
    "adam": Optimizer(lambda n, _: optax.adam(1e-3), summed=True),
    "muon": Optimizer(lambda n, params: muon(1e-3, params), summed=True),
    "fbls": _fbls(),
    "fbls_adam": _fbls(optimizer=optax.scale_by_adam()),
    **{name: _adam_after(getattr(fb.weightings, name)()) for name in LOSS_WEIGHTINGS},
    "sgd": Optimizer(lambda n, _: optax.sgd(RATE / 10 / n), summed=True),
    "fbls_sgd": Optimizer(lambda n, _: fb.fbls_sgd(n, RATE)),
    "mgda_ub": _sgd_after(),
    "mgda": _sgd_after(space="parameter"),
    "classical": Optimizer(lambda n, _: fb.mgda_backtracking(n, RATE)),
    "optax_search": Optimizer(
        lambda n, _: optax.chain(
            optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30, max_learning_rate=RATE)
        ),
        summed=True,
    ),
}


def _marked(workload: Workload, params: Any, *batch: Any) -> tuple[jax.Array, Any]:
    z, stats = workload.encode(params, *batch)
    return workload.heads(params, fb.shared(z) if workload.has_encoder else z, *batch), stats


def _total(workload: Workload, params: Any, *batch: Any) -> tuple[jax.Array, Any]:
    losses, stats = _marked(workload, params, *batch)
    return losses.sum(), (losses, stats)


def _halves(workload: Workload) -> tuple[Any, Any, Any]:
    """The `encoder_fn`, `heads_fn` and `has_aux` that `make_step` takes."""
    if workload.has_encoder:
        return workload.encode, workload.heads, "encoder"
    return None, functools.partial(_marked, workload), True


def _summed(workload: Workload, tx: Any, params: Any, opt_state: Any, *batch: Any) -> Any:
    def total(params: Any) -> tuple[jax.Array, Any]:
        return _total(workload, params, *batch)

    (value, outputs), grads = jax.value_and_grad(total, has_aux=True)(params)
    extra = {"value": value, "grad": grads, "value_fn": lambda p: total(p)[0]}
    updates, opt_state = tx.update(grads, opt_state, params, **extra)
    return optax.apply_updates(params, updates), opt_state, *outputs


def _bare(workload: Workload, tx: Any, params: Any, opt_state: Any, *batch: Any) -> Any:
    encode, heads, _ = _halves(workload)
    if encode is None:
        losses, jac, stats = fb.linearize_losses(lambda p: heads(p, *batch), params, has_aux=True)
    else:
        losses, jac, stats = fb.linearize(
            lambda p: encode(p, *batch), lambda p, z: heads(p, z, *batch), params, has_aux="encoder"
        )
    updates, opt_state = tx.update(jac, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, losses, stats


def _summed_linen(workload: Workload, state: TrainState, *batch: Any) -> Any:
    grads, outputs = jax.grad(_total, argnums=1, has_aux=True)(workload, state.params, *batch)
    return state.apply_gradients(grads=grads), *outputs


def _nnx(workload: Workload, tx: Any, summed: bool, params: Any, stats: Any) -> tuple[Any, Any]:
    """A step and its carry, for the same network with its variables held by an NNX module."""
    from flax import nnx

    module = nnx.Dict(
        params=nnx.data(jax.tree.map(nnx.Param, params)),
        stats=nnx.data(jax.tree.map(nnx.BatchStat, stats)),
    )
    optimizer = nnx.Optimizer(module, tx, wrt=nnx.Param)

    def encode(m: Any, *batch: Any) -> Any:
        z, new = workload.encode(nnx.as_pure(m.params), nnx.as_pure(m.stats), *batch)
        jax.tree.map(lambda value, variable: variable.set_value(value), new, m.stats)
        return z

    def heads(m: Any, z: Any, *batch: Any) -> jax.Array:
        return workload.heads(nnx.as_pure(m.params), z, None, *batch)

    def whole(m: Any, *batch: Any) -> jax.Array:
        return heads(m, encode(m, *batch), *batch)

    if not summed:
        halves = (encode, heads) if workload.has_encoder else (None, whole)
        step = fb.nnx.make_step(halves[0], halves[1], module, optimizer)
        return lambda _, *batch: (step(*batch), {}), ()

    graph, state = nnx.split((module, optimizer))
    leaves, structure = jax.tree.flatten(state)

    def plain(leaves: Any, _: Any, *batch: Any) -> Any:
        def total(m: Any) -> tuple[jax.Array, jax.Array]:
            losses = whole(m, *batch)
            return losses.sum(), losses

        pair = module, optimizer = nnx.merge(graph, jax.tree.unflatten(structure, leaves))
        grads, losses = nnx.grad(total, has_aux=True)(module)
        optimizer.update(module, grads)
        return jax.tree.leaves(nnx.state(pair)), losses, {}

    return jax.jit(plain, donate_argnums=0), (leaves,)


class Step:
    """Calling it queues a step on the next batch.

    `form` is jax, marked or sharded, through `fb.make_step`; linen or nnx, through theirs; or bare,
    for `tx.update` in one program.
    """

    def __init__(
        self,
        workload: Workload,
        variables: Any,
        batches: Sequence[Any],
        name: str,
        form: str = "jax",
    ) -> None:
        build, summed, self.periodic = OPTIMIZERS[name]
        self.stats = jax.tree.map(jnp.copy, variables)
        params = self.stats.pop("params")
        tx, (encode, heads, has_aux) = build(workload.num_tasks, params), _halves(workload)
        if form == "marked":
            encode, heads, has_aux = None, functools.partial(_marked, workload), True
        self.fn: Any
        self.carry: Any
        self.programs = []
        if form == "nnx":
            self.fn, self.carry = _nnx(workload, tx, summed, params, self.stats)
        elif form == "linen":
            plain = jax.jit(functools.partial(_summed_linen, workload), donate_argnums=0)
            self.fn = plain if summed else fb.linen.make_step(encode, heads, has_aux=has_aux)
            state = TrainState.create(apply_fn=None, params=params, tx=tx)
            self.carry = jax.tree.map(jnp.copy, (state.replace(step=jnp.int32(0)),))
        else:
            start, state = time.perf_counter(), jax.block_until_ready(jax.jit(tx.init)(params))
            self.init_seconds = time.perf_counter() - start
            self.carry = jax.tree.map(jnp.copy, (params, state))
            if summed or form == "bare":
                whole = functools.partial(_summed if summed else _bare, workload, tx)
                self.fn = jax.jit(whole, donate_argnums=(0, 1))
                self.programs = [self.fn]
            else:
                self.fn = fb.make_step(encode, heads, tx, has_aux=has_aux)
                searches = (True, False) if self.periodic else (True,)
                self.programs = [self.fn.program(search) for search in searches]
        if form == "sharded":
            mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
            everywhere = jax.NamedSharding(mesh, jax.P())
            self.carry, self.stats = jax.device_put((self.carry, self.stats), everywhere)
            batches = jax.device_put(batches, jax.NamedSharding(mesh, jax.P("data")))
        self.example, self.batches = batches[0], itertools.cycle(batches)

    @without_gc()
    def compile(self, program: Any) -> dict[str, float]:
        """Compiles one of `programs`. Returns the seconds taken, and its peak and scratch bytes."""
        start = time.perf_counter()
        compiled = program.lower(*self.carry, self.stats, *self.example).compile()
        seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        scratch = memory.temp_size_in_bytes
        peak = held + scratch - memory.alias_size_in_bytes
        return {"compile": seconds, "bytes": peak, "scratch": scratch}

    def __call__(self) -> jax.Array:
        *self.carry, losses, self.stats = self.fn(*self.carry, self.stats, *next(self.batches))
        return losses
