"""Ready-made optimisers."""

from typing import Any

import jax
import optax

from fbls_jax._base._checks import check_range
from fbls_jax.search._linesearch import scale_by_latent_linesearch
from fbls_jax.transforms._adam import growing_nadamw
from fbls_jax.transforms._combine import min_norm, running_min_norm
from fbls_jax.transforms._warmup import with_warmup


def fbls(
    num_tasks: int,
    schedule: optax.Schedule | None = None,
    *,
    priorities: Any = None,
    weight_decay: float = 0.0,
    mask: Any = None,
    search_every: int = 16,
) -> optax.GradientTransformationExtraArgs:
    """The default for mini-batch training. It needs no learning rate and no loss weights.

    The tasks' latent gradients are divided by their running norms, and combined with min-norm
    weights from their running correlations. Adam with Nesterov momentum turns that into a
    direction. The latent search then picks the rate, up to 0.1, and reports it as the step size. A
    step with a NaN or an infinity changes nothing, and is counted.

    Args:
        num_tasks: the number of losses.
        schedule: a multiplier of the step that peaks at 1, such as
            `optax.cosine_decay_schedule(1.0, steps)`. It needs no warm-up: `fbls` adds one, of a
            fifth of the steps that the schedule takes to halve, up to 2,000. By default the step
            shrinks with the square root of time, which suits a run of unknown length.
        priorities: as for `min_norm`.
        weight_decay: as for `optax.adamw`: the decay is multiplied by the rate.
        mask: as for `optax.adamw`: which parameters decay.
        search_every: the steps between searches, once the rate is steady.

    Returns:
        A transformation, called as `update(jac, state, params, jacobian=jac)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fbls_jax import linearize_losses
        >>> tx, x = fbls(2, optax.cosine_decay_schedule(1.0, 300)), jnp.array([3.0, 3.0])
        >>> @jax.jit
        ... def step(x, state):
        ...     _, jac = linearize_losses(lambda x: [(x[0] - 1) ** 2, 1e4 * (x[1] - 2) ** 2], x)
        ...     updates, state = tx.update(jac, state, x, jacobian=jac)
        ...     return optax.apply_updates(x, updates), state
        >>> state = tx.init(x)
        >>> for _ in range(300):
        ...     x, state = step(x, state)
        >>> print(x.round(1))
        [1. 2.]
    """
    if schedule is not None and not callable(schedule):
        raise TypeError(
            f"schedule={schedule!r} is not a function. fbls takes no learning rate: pass a "
            "multiplier that peaks at 1, such as optax.cosine_decay_schedule(1.0, steps). Under "
            "optax.inject_hyperparams, list 'schedule' in static_args."
        )
    if isinstance(mask, jax.Array):
        raise TypeError(
            f"mask={mask!r} is an array: pass a tree of bools like params, or a function that "
            "returns one. Under optax.inject_hyperparams, list 'mask' in static_args."
        )
    check_range("weight_decay", weight_decay, 0)
    multiplier = with_warmup(schedule or (lambda step: jax.lax.rsqrt(1 + step / 200)))
    return optax.chain(
        running_min_norm(num_tasks, priorities),
        growing_nadamw(multiplier, weight_decay, mask),
        scale_by_latent_linesearch(num_tasks, max_learning_rate=0.1, search_every=search_every),
    )


def fbls_sgd(
    num_tasks: int,
    max_learning_rate: float,
    *,
    slope_rtol: float = 0.1,
    decrease_factor: float = 0.5,
    max_backtracking_steps: int = 30,
) -> optax.GradientTransformationExtraArgs:
    """Fast backtracking line search, as published: one encoder pass each way, whatever the trials.

    With d the min-norm combination of the latent gradients gₜ, it backtracks until for every task

        Lₜ(z − ηd, θₜ − η∇Lₜ) ≤ Lₜ − ηβ(‖∇Lₜ‖² + gₜ·d),

    where ∇Lₜ is the gradient of the head's parameters θₜ. Then θ ← θ − ηJᵀd and θₜ ← θₜ − η∇Lₜ.
    The test does not bound the real loss, so `max_learning_rate` needs tuning.

    Args:
        num_tasks: the number of losses.
        max_learning_rate: the first η of every search.
        slope_rtol: β.
        decrease_factor: what η is multiplied by after a failed trial.
        max_backtracking_steps: the most trials.

    Returns:
        A transformation, called as `update(jac, state, params, jacobian=jac)`.

    References:
        Filatov and Merkulov, "Fast line search for multi-task learning", 2021.
    """
    return optax.chain(
        min_norm(num_tasks, pull_back=False),
        optax.scale(-1),
        scale_by_latent_linesearch(
            num_tasks,
            latent_model="identity",
            max_learning_rate=max_learning_rate,
            slope_rtol=slope_rtol,
            decrease_factor=decrease_factor,
            max_backtracking_steps=max_backtracking_steps,
        ),
    )


def mgda_backtracking(
    num_tasks: int, max_learning_rate: float = 1.0, **search_options: Any
) -> optax.GradientTransformationExtraArgs:
    """MGDA with classical backtracking. No step raises any loss on its own batch.

    With d the min-norm combination of the gradients of the shared parameters θ, it backtracks until
    for every task

        Lₜ(θ − ηd, θₜ − η∇Lₜ) ≤ Lₜ − ηβ(‖∇Lₜ‖² + ∇_θLₜ·d).

    A step costs an encoder backward pass per task, and a forward pass per trial.

    Args:
        num_tasks: the number of losses.
        max_learning_rate: the first η of every search.
        **search_options: `slope_rtol`, `decrease_factor` and `max_backtracking_steps`, as for
            `fbls_sgd`.

    Returns:
        A transformation, called as `update(jac, state, params, jacobian=jac)`.

    References:
        Fliege and Svaiter, "Steepest descent methods for multicriteria optimization", 2000.
    """
    return optax.chain(
        min_norm(num_tasks, space="parameter"),
        optax.scale(-1),
        scale_by_latent_linesearch(
            num_tasks, latent_model="exact", max_learning_rate=max_learning_rate, **search_options
        ),
    )
