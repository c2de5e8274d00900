"""What to train, and one step of training it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import fbls_jax as fb
from examples.data.dataset import Dataset
from examples.training.metrics import Predictions


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A model, its data and its tasks.

    Attributes:
      name: says what is trained, with any setting of the model. A run resumes only under the
        same name.
      model: has the methods `encode` and `heads`.
      tasks: the names of the tasks.
      losses_fn: maps the heads' outputs and the targets to a loss per task.
      metrics_fn: scores the predictions on the test set.
      task_mask_fn: maps a batch's targets to whether each task has any labels.
    """

    name: str
    model: nn.Module
    tasks: Sequence[str]
    train: Dataset
    test: Dataset
    losses_fn: Callable[[Any, Any], Any]
    metrics_fn: Callable[[Predictions], dict[str, float]]
    task_mask_fn: Callable[[Any], jax.Array] | None = None


class State(NamedTuple):
    params: Any
    stats: Any  # BatchNorm's running statistics, if the model has any.
    opt_state: optax.OptState

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, **self.stats}


def init(model: nn.Module, tx: optax.GradientTransformation, key: jax.Array, x: Any) -> State:
    stats = dict(model.init(key, x))
    params = stats.pop("params")
    return State(params, stats, tx.init(params))


Step = Callable[[State, Any, Any], tuple[State, dict[str, Any]]]


def multi_task_step(experiment: Experiment, tx: Any) -> Step:
    """Updates the state with an optimiser of `fbls_jax`, and returns the values to log."""
    apply, mask_fn = experiment.model.apply, experiment.task_mask_fn
    update = fb.make_step(
        lambda p, stats, x, y: apply(
            {"params": p, **stats}, x, method="encode", mutable="batch_stats"
        ),
        lambda p, z, stats, x, y: experiment.losses_fn(apply({"params": p}, z, method="heads"), y),
        tx,
        has_aux="encoder",
        task_mask_fn=(lambda stats, x, y: mask_fn(y)) if mask_fn else None,
    )

    @jax.jit
    def to_log(losses: Any, opt_state: optax.OptState) -> dict[str, Any]:
        log = fb.diagnostics(opt_state)
        return {"loss": jnp.asarray(losses), "weight": log.pop("weights"), **log}

    def step(state: State, x: Any, y: Any) -> tuple[State, dict[str, Any]]:
        params, opt_state, losses, stats = update(state.params, state.opt_state, state.stats, x, y)
        return State(params, stats, opt_state), to_log(losses, opt_state)

    return step


def summed_loss_step(experiment: Experiment, tx: Any) -> Step:
    """The baseline: like `multi_task_step`, with a plain optimiser on the sum of the losses."""

    def total_loss(params: Any, stats: Any, x: Any, y: Any) -> tuple[jax.Array, Any]:
        outputs, stats = experiment.model.apply(
            {"params": params, **stats}, x, mutable="batch_stats"
        )
        losses = jnp.asarray(experiment.losses_fn(outputs, y))
        return losses.sum(), (losses, stats)

    def step(state: State, x: Any, y: Any) -> tuple[State, dict[str, Any]]:
        grads, (losses, stats) = jax.grad(total_loss, has_aux=True)(state.params, state.stats, x, y)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), stats, opt_state), {"loss": losses}

    return jax.jit(step, donate_argnums=0)
