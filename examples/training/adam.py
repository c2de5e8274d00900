"""The rival of `--compare`: Adam on the summed loss, and the search for its settings."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_FURTHEST = 9  # Rates that a search may add to its first three.


class Adam(NamedTuple):
    """With clipping at 1, a warm-up over 5% of the run, and cosine decay.

    Attributes:
      rate: the peak of the schedule.
      b2: the decay of the second moment.
      balance_every: the steps between balancings of the losses, or 0 for the plain sum.
    """

    rate: float
    b2: float = 0.99
    balance_every: int = 0

    def __str__(self) -> str:
        balanced = f", balanced every {self.balance_every}" if self.balance_every else ""
        return f"Adam, rate {self.rate:g}, b2 {self.b2:g}{balanced}"

    def optimizer(self, steps: int) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0, self.rate, steps // 20, steps)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=self.b2))

    def make_step(self, loss_fn: Any, tx: Any) -> Callable[..., Any]:
        """A plain step, with the arguments and the results of `fb.make_step`'s."""
        weighted = functools.partial(_weighted_sum, loss_fn)
        counter, weights = itertools.count(), jnp.ones((), jnp.float32)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(params: Any, opt_state: Any, weights: Any, *batch: Any) -> Any:
            grads, losses = jax.grad(weighted, has_aux=True)(params, weights, *batch)
            updates, opt_state = tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, losses

        @jax.jit
        def balance(params: Any, weights: Any, *batch: Any) -> jax.Array:
            rows = jax.jacrev(lambda p: _vector(weighted(p, 1, *batch)[1]))(params)
            return rebalance(weights, rows)

        def step(params: Any, opt_state: Any, *batch: Any) -> Any:
            nonlocal weights
            if self.balance_every and next(counter) % self.balance_every == 0:
                weights = balance(params, weights, *batch)
            return update(params, opt_state, weights, *batch)

        return step

    def make_nnx_step(self, loss_fn: Any, model: Any, optimizer: Any) -> Any:
        """The same for `fb.nnx.make_step`, with no balancing."""
        from flax import nnx  # Some pairs of JAX and Flax releases cannot import it.

        weighted = functools.partial(_weighted_sum, loss_fn)
        graph, state = nnx.split((model, optimizer))

        @functools.partial(jax.jit, donate_argnums=0)
        def update(state: Any, *batch: Any) -> Any:
            model, optimizer = nnx.merge(graph, state)
            grads, losses = nnx.grad(weighted, has_aux=True)(model, 1, *batch)
            optimizer.update(model, grads)
            return nnx.state((model, optimizer)), losses

        def step(*batch: Any) -> Any:
            nonlocal state
            state, losses = update(state, *batch)
            nnx.update(model, state[0])
            return losses

        return step


def _vector(losses: Any) -> jax.Array:
    return jnp.hstack(jax.tree.leaves(losses))


def _weighted_sum(loss_fn: Any, params: Any, weights: Any, *batch: Any) -> Any:
    losses = loss_fn(params, *batch)
    return jnp.sum(weights * _vector(losses)), losses


def rebalance(weights: jax.Array, rows: Any) -> jax.Array:
    """Moves the weights a tenth of the way to those that give the Jacobian's rows one norm.

    Reference: Wang et al., An Expert's Guide to Training Physics-informed Neural Networks, 2023.
    """
    norms = jax.vmap(optax.tree.norm)(rows)
    return 0.9 * weights + 0.1 * norms.mean() / (norms + 1e-5 * norms.mean())


def rate_at(index: int) -> float:
    """A grid with three rates a decade: ..., 0.001, 0.0022, 0.0046, 0.01, ..."""
    return float(f"{10 ** (index / 3):.2g}")


def index_of(rate: float) -> int:
    """The place on that grid nearest to `rate`."""
    return round(3 * math.log10(rate))


def best_rate(loss: Callable[[float], float], start: float) -> float:
    """Widens the grid from `start` until the best rate has a worse one on each side."""
    centre = index_of(start)
    losses = {index: loss(rate_at(index)) for index in (centre, centre - 1, centre + 1)}
    for _ in range(_FURTHEST):
        best = min(sorted(losses), key=losses.__getitem__)  # A tie goes to the lower rate.
        if not (unseen := {best - 1, best + 1} - set(losses)):
            break
        losses |= {index: loss(rate_at(index)) for index in unseen}
    return rate_at(min(sorted(losses), key=losses.__getitem__))


def tune(
    loss: Callable[[Adam], float], adam: Adam, choices: Mapping[str, Sequence[Any]], rate: bool
) -> Adam:
    """Picks the rate if `rate`, then each field in `choices`, then the rate again.

    It asks `loss` for some settings more than once.
    """

    def with_best_rate(adam: Adam) -> Adam:
        if not rate:
            return adam
        return adam._replace(rate=best_rate(lambda r: loss(adam._replace(rate=r)), adam.rate))

    adam = with_best_rate(adam)
    for field, values in choices.items():
        adam = min((adam._replace(**{field: value}) for value in values), key=loss)
    return with_best_rate(adam)
