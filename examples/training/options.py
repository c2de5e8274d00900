"""How to train: the optimiser and the length of a run."""

import dataclasses
from collections.abc import Callable

import optax

import fbls_jax as fb


def _adam(learning_rate: float, steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 20, steps))


# Each takes the number of tasks, the rate and the number of steps.
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "fbls": lambda tasks, rate, steps: fb.fbls(tasks, optax.cosine_decay_schedule(1.0, steps)),
    "fbls_sgd": lambda tasks, rate, steps: fb.fbls_sgd(tasks, rate),
    "mgda_backtracking": lambda tasks, rate, steps: fb.mgda_backtracking(tasks, rate),
    "mgda_ub": lambda tasks, rate, steps: fb.multitask(fb.min_norm(tasks), optax.sgd(rate)),
    "adam": lambda tasks, rate, steps: _adam(rate, steps),
}
DEFAULT_RATES = {"fbls_sgd": 1.0, "mgda_backtracking": 1.0, "mgda_ub": 0.1, "adam": 3e-3}


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags that decide a run's result. `steps`, if given, takes the place of `epochs`."""

    optimizer: str = "fbls"
    learning_rate: float | None = None
    seed: int = 0
    epochs: int = 1
    steps: int | None = None
    batch_size: int = 256
    eval_every: int | None = None

    @property
    def label(self) -> str:
        """The optimiser with its rate, such as `adam-0.01`."""
        return self.optimizer + (f"-{self.learning_rate:g}" if self.learning_rate else "")

    def make_optimizer(self, num_tasks: int, steps: int) -> optax.GradientTransformation:
        rate = self.learning_rate or DEFAULT_RATES.get(self.optimizer)
        return OPTIMIZERS[self.optimizer](num_tasks, rate, steps)
