"""The optimisers under comparison."""

import functools
from typing import Any
from unittest import mock

import optax

import fbls_jax as fb
from benchmarks.quality.train import Method
from fbls_jax import _aliases


def _cosine(steps: int) -> optax.Schedule:
    return optax.cosine_decay_schedule(1.0, steps)


def _warm_cosine(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)


def _adam(tasks: int, steps: int, rate: Any) -> optax.GradientTransformation:
    return optax.adam(lambda step: rate * _warm_cosine(steps)(step))


def _searched(normalization: Any, tasks: int, steps: int, rate: Any) -> Any:
    return optax.chain(
        fb.min_norm(tasks, normalization=normalization),
        _adam(tasks, steps, rate),
        fb.scale_by_latent_linesearch(tasks),
    )


def _fbls(tasks: int, steps: int, rate: Any) -> optax.GradientTransformation:
    return fb.fbls(tasks, _cosine(steps))


# Each ablation is `fbls` itself with one element replaced, so it cannot drift from the default.
def _without_search(tasks: int, steps: int, rate: Any) -> optax.GradientTransformation:
    element = optax.stateless(lambda lazy, _: optax.tree.scale(rate, lazy.compute()))
    with mock.patch.object(_aliases, "scale_by_latent_linesearch", return_value=element):
        return _fbls(tasks, steps, rate)


def _reweighted(weighting: Any, normalization: Any, tasks: int, steps: int, rate: Any) -> Any:
    element = fb.combine_tasks(tasks, weighting, normalization=normalization)
    with mock.patch.object(_aliases, "running_min_norm", return_value=element):
        return _fbls(tasks, steps, rate)


METHODS = {
    "adam": Method(_adam, summed=True),
    "prodigy": Method(
        lambda _, steps, rate: optax.contrib.prodigy(_warm_cosine(steps), safeguard_warmup=True),
        summed=True,
    ),
    "prodigy_no_warmup": Method(lambda _, steps, rate: optax.contrib.prodigy(_cosine(steps)), True),
    "mgda_ub": Method(lambda n, steps, rate: optax.chain(fb.min_norm(n), _adam(n, steps, rate))),
    "fbls_sgd": Method(lambda n, _, rate: fb.fbls_sgd(n, rate)),
    "classical": Method(lambda n, _, rate: fb.mgda_backtracking(n, rate)),
    "fbls": Method(_fbls),
    "fbls_no_schedule": Method(lambda n, *_: fb.fbls(n)),
    "fbls_no_search": Method(_without_search),
    "fbls_no_min_norm": Method(functools.partial(_reweighted, fb.weightings.fixed, "running")),
    "fbls_no_normalization": Method(functools.partial(_reweighted, fb.frank_wolfe, "none")),
    "search": Method(functools.partial(_searched, "none")),
    "search_normalized": Method(functools.partial(_searched, "running")),
}
