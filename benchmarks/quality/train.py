"""Training runs of one method on one problem."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality import steps as step_fns
from benchmarks.quality.methods import Method, Setting
from benchmarks.quality.problems.base import Problem, Setup
from benchmarks.quality.steps import Run

_CURVE_POINTS = 20
_CURVE_STEPS = 8  # That each point of the curve averages.
_WARM_UP = 18  # Steps by which a searching optimiser has used each of its programs.
_DRAWN = 64  # Batches that a timed step goes through.


def _on_device(run: Run) -> Run:
    return jax.device_put(jax.tree.map(float, run)._replace(seed=run.seed))


class Trainer:
    """One set of programs, which trains with any seed, rate and units."""

    def __init__(self, problem: Problem, setup: Setup, method: Method, steps: int) -> None:
        self.setup, self.steps, self.balanced = setup, steps, method.balances(problem)
        self.data, self.splits = jax.device_put(
            (setup.data, {"validation": setup.validation, "test": setup.test})
        )
        shapes, _ = jax.eval_shape(setup.init, self.data, jax.random.key(0))
        decay, tasks = problem.decay and method.decay, 1 if method.mix else setup.num_tasks

        def build(run: Run) -> optax.GradientTransformation:
            def at(rate: Any, b2: Any, knob: Any) -> optax.GradientTransformation:
                fixed = problem, shapes, tasks, () if method.mix else setup.penalties, steps, decay
                return method.build(Setting(*fixed, rate, b2, knob))

            in_state = method.start and not method.summed
            return (optax.inject_hyperparams(at) if in_state else at)(run.rate, run.b2, run.knob)

        def init(data: Any, run: Run) -> Any:
            init_key, key = jax.random.split(jax.random.key(run.seed))
            params, variables = setup.init(data, init_key)
            if self.balanced:
                variables = {**variables, "weights": jnp.ones(setup.num_tasks)}
            # Donated arrays may not share a buffer, with each other or with the data.
            trained = jax.tree.map(jnp.copy, (params, build(run).init(params)))
            return *trained, variables, (jax.random.key_data(key), jnp.int32(0))

        def draw(data: Any, params: Any, stream: Any) -> Any:
            key = jax.random.fold_in(jax.random.wrap_key_data(stream[0]), stream[1])
            batch = setup.draw(data, params, key, stream[1] / steps)
            return batch, (stream[0], stream[1] + setup.epochs)

        def scores(params: Any, variables: Any, batch: Any, run: Run) -> jax.Array:
            z, _ = step_fns.encode(setup, params, variables, batch, run, train=False)
            return setup.scores(params, z, batch)

        self.init, self.draw, self.scores = jax.jit(init), jax.jit(draw), jax.jit(scores)
        if method.summed:
            self.step = step_fns.summed_step(setup, build)
        else:
            self.step = step_fns.multi_task_step(setup, build, method.mix)
        self.averaged = method.averaged
        self._warm_up = min(steps, 2 if method.summed else _WARM_UP)

    def compile(self) -> None:
        """Runs a few steps, so that no later run's time includes a compilation."""
        self._train(Run(rate=1e-4, period=1, knob=0.5), self._warm_up, batches=1)

    def __call__(self, run: Run) -> dict[str, Any]:
        """Returns the scores, each task's training loss along the way, the time and the memory."""
        return self._train(run, self.steps)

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

    def _train(self, run: Run, steps: int, batches: int | None = None) -> dict[str, Any]:
        with self._precision():
            period, run = run.period, _on_device(run)
            params, opt_state, variables, stream = jax.block_until_ready(self.init(self.data, run))
            stride, kept = max(steps // _CURVE_POINTS, 1), []
            start = time.perf_counter()
            for index in range(steps):
                if index % self.setup.epochs == 0:
                    batch, stream = self.draw(self.data, params, stream)
                if self.balanced and index % period == 0:
                    variables["weights"] = step_fns.balance(
                        self.setup, params, variables, batch, run
                    )
                params, opt_state, losses, changed = self.step(
                    params, opt_state, variables, batch, run
                )
                variables = {**variables, **changed}
                if (steps - 1 - index) % stride < _CURVE_STEPS:
                    kept.append((index + 1 + (steps - 1 - index) % stride, losses))
            jax.block_until_ready(params)
            seconds = time.perf_counter() - start
            params = self.averaged(opt_state, params)
            scores = {
                name: np.mean([self.scores(params, variables, b, run) for b in split[:batches]], 0)
                for name, split in self.splits.items()
            }
        ends, history = map(np.array, zip(*jax.device_get(kept), strict=True))
        return {
            **{name: values.tolist() for name, values in scores.items()},
            "curve": {int(end): history[ends == end].mean(0).tolist() for end in np.unique(ends)},
            "seconds": seconds,
            "state_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(opt_state)),
            "device": jax.devices()[0].device_kind,
        }
