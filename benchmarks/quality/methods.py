"""The optimisers under comparison."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

import fbls_jax as fb
from benchmarks.muon import muon
from benchmarks.quality.problems.base import Problem
from benchmarks.quality.soap import scale_by_soap
from examples.training.options import warmup_cosine


class Setting(NamedTuple):
    """What an optimiser is built from. The last three are traced, and `params` may be shapes."""

    problem: Problem
    params: Any
    num_tasks: int
    penalties: tuple[int, ...]
    steps: int
    decay: bool
    rate: Any
    b2: Any
    knob: Any

    def cosine(self) -> optax.Schedule | float:
        """From 1 to 0, or just 1 where no decay is allowed."""
        return optax.cosine_decay_schedule(1.0, self.steps) if self.decay else 1.0

    def schedule(self) -> optax.Schedule:
        """A warm-up to `rate` over 5% of the run, then cosine decay where it is allowed."""
        return warmup_cosine(self.rate, self.steps, self.decay)


class Knob(NamedTuple):
    """A method's own option, and the values that it is tuned over. The first is its default."""

    name: str
    values: tuple[float, ...]


class Method(NamedTuple):
    """An optimiser, and how it is run.

    Attributes:
      build: makes the transformation.
      summed: it is given the clipped gradient of the summed loss, balanced first on a PDE.
      start: gives the rate where its tuning starts. An untuned method has none.
      has_b2: its β₂ is tuned too.
      periods: the steps between balancings that it is tuned over. Balancing often can drive a
        PDE's solution to zero. With none, it does not balance.
      decay: whether it may follow a decaying schedule.
      knob: its own option, which is tuned too.
      mix: `mix(num_tasks, knob)` gives weights, and the losses' weighted sum is its only task.
      averaged: `averaged(opt_state, params)` gives the parameters to score.
    """

    build: Callable[[Setting], optax.GradientTransformation]
    summed: bool = False
    start: Callable[[Problem], float] | None = None
    has_b2: bool = False
    periods: tuple[int, ...] = (25, 400)
    decay: bool = True
    knob: Knob | None = None
    mix: Callable[[int, Any], Any] | None = None
    averaged: Callable[[Any, Any], Any] = lambda _, params: params

    def balances(self, problem: Problem) -> bool:
        """Whether the losses are balanced by their gradients' norms before they are summed."""
        return problem.pde and self.summed and bool(self.periods)


def _adam(s: Setting) -> optax.GradientTransformation:
    return optax.adamw(s.schedule(), b2=s.b2, weight_decay=s.problem.weight_decay)


def _adamw(s: Setting) -> optax.GradientTransformation:
    return optax.adamw(s.schedule(), b2=s.b2, weight_decay=s.knob)


def _muon(s: Setting) -> optax.GradientTransformation:
    decay = s.problem.weight_decay
    return muon(s.schedule(), s.params, adam_b2=s.b2, weight_decay=decay, adam_weight_decay=decay)


def _soap(s: Setting) -> optax.GradientTransformation:
    return optax.chain(scale_by_soap(b2=s.b2), optax.scale_by_learning_rate(s.schedule()))


def _rival(build: Callable[[Setting], Any], which_rate: int, has_b2: bool = True) -> Method:
    return Method(
        build,
        summed=True,
        start=lambda problem: problem.rates[which_rate],
        has_b2=has_b2,
    )


def _fbls(s: Setting, **options: Any) -> optax.GradientTransformation:
    schedule = [s.cosine()] if s.decay else []
    return fb.fbls(s.num_tasks, *schedule, penalties=s.penalties, **options)


RIVALS = {
    "adam": _rival(_adam, 0)._replace(periods=(25, 100, 400, 1600)),
    "adamw": _rival(_adamw, 0, has_b2=False)._replace(knob=Knob("decay", (0.1, 1, 3))),
    "muon": _rival(_muon, 1, has_b2=False),
    "soap": _rival(_soap, 1),
}


def _schedule_free(s: Setting) -> optax.GradientTransformation:
    return optax.contrib.schedule_free_adamw(s.rate, max(s.steps // 20, 1), b2=s.b2)


def _prodigy(s: Setting) -> optax.GradientTransformation:
    return optax.contrib.prodigy(s._replace(rate=1.0).schedule(), safeguard_warmup=True)


def _schedule_free_average(state: Any, params: Any) -> Any:
    own = state.inner_state
    own = own if isinstance(own, optax.contrib.ScheduleFreeState) else own[0]
    return optax.contrib.schedule_free_eval_params(own, params)


# Prodigy needs no rate. ScheduleFree needs no schedule, and its rate is tuned as Adam's is.
RATE_FREE = {
    "prodigy": _rival(_prodigy, 0, has_b2=False)._replace(start=None),
    "schedule_free": _rival(_schedule_free, 0, has_b2=False)._replace(
        averaged=_schedule_free_average
    ),
}

PUBLISHED = {
    "mgda_ub": Method(
        lambda s: optax.chain(fb.min_norm(s.num_tasks), _adam(s)), start=lambda p: p.rates[0]
    ),
    "fbls_sgd": Method(lambda s: fb.fbls_sgd(s.num_tasks, s.rate), start=lambda _: 0.1),
    "classical": Method(lambda s: fb.mgda_backtracking(s.num_tasks, s.rate), start=lambda _: 0.1),
}


def _without_search(s: Setting) -> optax.GradientTransformation:
    multiplier = fb.warmup_schedule(optax.cosine_decay_schedule(1.0, s.steps) if s.decay else None)
    rule = optax.chain(
        fb.scale_by_matrix_adam(),
        fb.scale_by_initial_size(),
        optax.scale_by_learning_rate(lambda step: 0.1 * multiplier(step)),
    )
    return fb.multitask(fb.balance_tasks(s.num_tasks), rule, search_every=16)


# `fbls` with one part taken away or replaced.
ABLATIONS = {
    "no_search": Method(_without_search),
    "sum": Method(_fbls, mix=lambda tasks, _: 1),
    "adam_direction": Method(lambda s: _fbls(s, optimizer=optax.scale_by_adam(b2=0.99))),
}


# For one task alone, whose place from 1 is the knob; and for the best weight of a second task.
FIXED_WEIGHTS = {
    "single_task": Method(_fbls, mix=lambda tasks, knob: jnp.arange(1, tasks + 1) == knob),
    "best_ratio": Method(
        _fbls,
        knob=Knob("ratio", (1, 0.1, 0.3, 3, 10)),
        mix=lambda tasks, knob: jnp.where(jnp.arange(tasks) == 1, knob, 1),
    ),
}


def _weighted(weighting: Any) -> Method:
    return Method(lambda s: _fbls(s, weighting=weighting))


def _measuring_again(method: Method) -> Method:
    """Evaluates each step's batch again after the step, and hands those losses to the next."""

    def build(s: Setting) -> optax.GradientTransformation:
        tx = optax.with_extra_args_support(method.build(s))

        def update(jac: Any, state: Any, params: Any, **extra: Any) -> Any:
            updates, inner = tx.update(jac, state[0], params, losses_after=state[1], **extra)
            moved = optax.apply_updates(params, updates)
            return updates, (inner, jac.evaluate(moved, *jac.encode(moved)))

        return optax.GradientTransformationExtraArgs(
            lambda params: (tx.init(params), jnp.ones(s.num_tasks)),
            update,  # type: ignore[arg-type]
        )

    return method._replace(build=build)


_w = fb.weightings
_GRAM = "fixed frank_wolfe dualproj upgrad cagrad imtl_g config aligned_mtl nash_mtl fairgrad"
_STATEFUL = "uncertainty dwa famo smooth_tchebycheff gradnorm"
# Each with its default options, in the place of the default balance.
WEIGHTINGS = {
    **{name: _weighted(getattr(_w, name)()) for name in _STATEFUL.split()},
    "famo_same_batch": _measuring_again(_weighted(_w.famo())),
    **{name: _weighted(getattr(_w, name)) for name in _GRAM.split()},
    "moving_average": _weighted(_w.moving_average(_w.frank_wolfe)),
    "pcgrad": _weighted(_w.with_key(_w.pcgrad)),
}


def load_methods(plugins: Sequence[str] = ()) -> dict[str, Method]:
    """Every method, with the `METHODS` of the modules `plugins`, and a `_no_schedule` of each."""
    methods = {**RIVALS, "fbls": Method(_fbls), **ABLATIONS, **PUBLISHED, **WEIGHTINGS}
    methods |= FIXED_WEIGHTS | RATE_FREE
    for plugin in plugins:
        methods |= importlib.import_module(plugin).METHODS
    return methods | {f"{name}_no_schedule": m._replace(decay=False) for name, m in methods.items()}
