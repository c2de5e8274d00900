"""Training runs of one method on one problem."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fbls_jax as fb
from benchmarks.quality.methods import Method, Setting
from benchmarks.quality.problems.base import Problem, Setup
from examples import training
from examples.training.options import on_the_sum

_WARM_UP = 18  # Steps by which a searching optimiser has used each of its programs.
_CHECKPOINTS = 100  # To stop early at.
_DRAWN = 64  # Batches that a timed step goes through.


class Run(NamedTuple):
    """What varies between the runs of one program. Results are reported in the original units."""

    seed: int = 0
    rate: float = 1.0
    b2: float = 0.99
    loss_scale: float = 1.0  # Of one task, which the seed picks.
    latent_scale: float = 1.0
    period: int = 0  # Steps between a PDE's balancings.
    knob: float = 0.0  # The method's own option, if it has one to tune.


def _on_device(run: Run) -> Run:
    return jax.device_put(jax.tree.map(float, run)._replace(seed=run.seed))


class Trainer:
    """One set of programs, which trains with any seed, rate and units."""

    def __init__(self, problem: Problem, setup: Setup, method: Method, steps: int) -> None:
        self.setup, self.steps, self.averaged = setup, steps, method.averaged
        self.stops_early = problem.stops_early
        self.data, self.splits = jax.device_put(
            (setup.data, {"validation": setup.validation, "test": setup.test})
        )
        shapes, _ = jax.eval_shape(setup.init, self.data, jax.random.key(0))
        decay, tasks = problem.decay and method.decay, 1 if method.mix else setup.num_tasks

        def at(rate: Any, b2: Any, knob: Any, period: Any) -> optax.GradientTransformation:
            fixed = problem, shapes, tasks, () if method.mix else setup.penalties, steps, decay
            tx = method.build(Setting(*fixed, rate, b2, knob))
            period = period if method.balances(problem) else None
            return on_the_sum(tx, tasks, period) if method.summed else tx

        def build(run: Run) -> optax.GradientTransformation:
            """Whatever is tuned is part of the state."""
            make = optax.inject_hyperparams(at) if method.start or method.summed else at
            return make(run.rate, run.b2, run.knob, run.period)

        def init(data: Any, run: Run) -> Any:
            init_key, key = jax.random.split(jax.random.key(run.seed))
            params, variables = setup.init(data, init_key)
            # Donated arrays may not share a buffer, with each other or with the data.
            trained = jax.tree.map(jnp.copy, (params, build(run).init(params)))
            return *trained, variables, (jax.random.key_data(key), jnp.int32(0))

        def draw(data: Any, params: Any, stream: Any) -> Any:
            key = jax.random.fold_in(jax.random.wrap_key_data(stream[0]), stream[1])
            batch = setup.draw(data, params, key, stream[1] / steps)
            return batch, (stream[0], stream[1] + setup.epochs)

        def encode(params: Any, variables: Any, batch: Any, run: Run, train: bool) -> Any:
            z, changed = setup.encode(params, variables, batch, train)
            return jax.tree.map(lambda x: (x * run.latent_scale).astype(x.dtype), z), changed

        def loss_fn(params: Any, variables: Any, batch: Any, run: Run) -> Any:
            z, changed = encode(params, variables, batch, run, True)
            scaled = jnp.arange(setup.num_tasks) == run.seed % setup.num_tasks
            losses = setup.losses(params, fb.shared(z), batch) * jnp.where(
                scaled, run.loss_scale, 1
            )
            if method.mix:
                losses = jnp.sum(method.mix(len(losses), run.knob) * losses, keepdims=True)
            return losses, changed

        def scores(params: Any, variables: Any, batch: Any, run: Run) -> jax.Array:
            return setup.scores(params, encode(params, variables, batch, run, False)[0], batch)

        self.init, self.draw, self.scores = jax.jit(init), jax.jit(draw), jax.jit(scores)
        self.step = fb.make_step(loss_fn, build(Run()), has_aux=True)
        self._warm_up = min(steps, 2 if method.summed else _WARM_UP)

    def compile(self) -> None:
        """Runs a few steps, so that a later run need not hold the device while it compiles."""
        self(Run(rate=1e-4, period=1, knob=0.5), self._warm_up)

    def stepper(self, run: Run) -> Callable[[], jax.Array]:
        """A function that takes the run's next step, on batches drawn beforehand."""
        run, drawn = _on_device(run), []
        with self._precision():
            *carry, variables, stream = self.init(self.data, run)
            for _ in range(_DRAWN):
                batch, stream = self.draw(self.data, carry[0], stream)
                drawn.append(batch)
        batches = itertools.cycle(drawn)

        def step() -> jax.Array:
            with self._precision():
                *carry[:], losses, _ = self.step(*carry, variables, next(batches), run)
            return losses

        for _ in range(self._warm_up):
            step()
        return step

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        precision = self.setup.precision
        return jax.default_matmul_precision(precision) if precision else contextlib.nullcontext()

    def __call__(self, run: Run, steps: int | None = None) -> dict[str, Any]:
        """Returns the scores, the time and the memory. Fewer `steps` are scored on one batch."""
        every = self.steps // _CHECKPOINTS if self.stops_early else self.steps
        loop = training.Run(training.Options(steps=steps or self.steps, eval_every=every))
        run, checkpoints = _on_device(run), []

        def scores(params: Any, split: str) -> list[float]:
            params, batches = self.averaged(opt_state, params), self.splits[split][: steps and 1]
            return np.mean([self.scores(params, variables, b, run) for b in batches], 0).tolist()

        def score(params: Any, split: str) -> dict[str, float]:
            if split == "validation":
                checkpoints.append({name: scores(params, name) for name in self.splits})
            return {}

        with self._precision():
            params, opt_state, variables, stream = jax.block_until_ready(self.init(self.data, run))
            for i in loop:
                if i % self.setup.epochs == 0:
                    batch, stream = self.draw(self.data, params, stream)
                params, opt_state, losses, new = self.step(params, opt_state, variables, batch, run)
                variables = {**variables, **new}
                loop.record(losses, score, params, opt_state)
        return min(checkpoints, key=lambda each: np.prod(each["validation"])) | {
            "seconds": loop.history["metrics"][-1]["seconds"],
            "state_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(opt_state)),
            "device": jax.devices()[0].device_kind,
        }
