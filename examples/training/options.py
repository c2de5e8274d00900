"""How to train: the optimiser and the length of a run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fbls_jax as fb

DEFAULT_RATES = {"fbls_sgd": 1.0, "mgda_backtracking": 1.0, "mgda_ub": 0.1, "adam": 3e-3}


class Options(NamedTuple):
    """What decides a run's result. `steps`, if given, takes the place of `epochs`.

    `b2` is Adam's, 0.99 by default. `balance_every` is as for `on_the_sum`.
    """

    optimizer: str = "fbls"
    learning_rate: float | None = None
    b2: float | None = None
    balance_every: int | None = None
    seed: int = 0
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 256
    eval_every: int | None = None

    @property
    def label(self) -> str:
        """The optimiser with its settings, such as `adam-0.01`."""
        parts = {"-": self.learning_rate, "-b2-": self.b2, "-balanced-": self.balance_every}
        return self.optimizer + "".join(f"{name}{x:g}" for name, x in parts.items() if x)

    def baseline(self, num_tasks: int, steps: int) -> Any:
        """The optimiser, or `None` if that is `fbls`."""
        rate = self.learning_rate or DEFAULT_RATES.get(self.optimizer, 0)
        match self.optimizer:
            case "fbls_sgd" | "mgda_backtracking":
                return getattr(fb, self.optimizer)(num_tasks, rate)
            case "mgda_ub":
                return fb.multitask(fb.min_norm(num_tasks), optax.sgd(rate))
            case "adam":
                adam = optax.adam(warmup_cosine(rate, steps), b2=self.b2 or 0.99)
                return on_the_sum(adam, num_tasks, self.balance_every or None)


def warmup_cosine(rate: Any, steps: int, decay: bool = True) -> optax.Schedule:
    """A rival's schedule: a warm-up over 5% of the run, then cosine decay."""
    warmup = max(steps // 20, 1)
    shape = optax.warmup_cosine_decay_schedule(0, 1, warmup, max(steps, 2), float(not decay))
    return lambda step: rate * shape(step)


def on_the_sum(
    optimizer: optax.GradientTransformation, num_tasks: int, balance_every: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Gives a plain optimiser the summed loss's gradient, from one backward pass, clipped at 1.

    Every `balance_every` steps, the losses' weights move a tenth of the way to those that give
    their gradients one norm, as in Wang et al., An Expert's Guide to Training Physics-informed
    Neural Networks, 2023.
    """

    def init(params: Any) -> Any:
        state = optimizer.init(params)
        return state if balance_every is None else (state, jnp.ones(num_tasks), jnp.int32(0))

    def update(_: Any, state: Any, params: Any = None, *, jacobian: Any, **extra: Any) -> Any:
        def step(state: Any, weights: jax.Array) -> Any:
            gradient = jacobian.weighted_gradient(weights, False)
            clipped, _ = optax.clip_by_global_norm(1.0).update(gradient, optax.EmptyState())
            return optimizer.update(clipped, state, params)

        def balanced(weights: jax.Array) -> jax.Array:
            norms = jax.vmap(optax.tree.norm)(jacobian.task_gradients("parameter"))
            return 0.9 * weights + 0.1 * norms.mean() / (norms + 1e-5 * norms.mean())

        if balance_every is None:
            return step(state, jnp.ones(num_tasks))
        state, weights, count = state
        weights = jax.lax.cond(count % balance_every == 0, balanced, lambda w: w, weights)
        updates, state = step(state, weights)
        return updates, (state, weights, count + 1)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
