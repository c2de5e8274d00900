"""Ready-made optimisers."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fbls_jax._base import _constants
from fbls_jax._base._checks import check_range
from fbls_jax.search._linesearch import scale_by_latent_linesearch
from fbls_jax.search._schedules import warmup_schedule
from fbls_jax.transforms._balance import balance_tasks
from fbls_jax.transforms._combine import combine_tasks, min_norm
from fbls_jax.transforms._direction import scale_by_matrix_adam
from fbls_jax.transforms._groups import decay_moving_weights, scale_by_multipliers
from fbls_jax.transforms._multitask import multitask
from fbls_jax.transforms._size import scale_by_initial_size
from fbls_jax.weightings._gram import StatefulWeighting, Weighting
from fbls_jax.weightings._loss_weighting import LossWeighting


def fbls(
    num_tasks: int,
    schedule: optax.Schedule | None = None,
    *,
    priorities: Any = None,
    penalties: Any = None,
    weight_decay: float = 0.0,
    mask: Any = None,
    multipliers: Any | Callable[[Any], Any] = None,
    pretrained: bool | None = None,
    optimizer: optax.GradientTransformation | None = None,
    weighting: Weighting | StatefulWeighting | LossWeighting | None = None,
    warmup_steps: int | None = None,
    max_learning_rate: float = _constants.MAX_LEARNING_RATE,
    clip: float | None = None,
    search_every: int = 16,
    weight_dimension_numbers: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The default for mini-batch training. It needs no learning rate and no loss weights.

    `balance_tasks` puts the tasks' gradients on one scale and combines them, with a min-norm solve
    for those that conflict. `scale_by_matrix_adam` turns that into a direction, and
    each array moves by a share of its own initial size. The latent search lowers that share when a
    step would move the latent too far, as it does for pretrained weights, or would raise a loss. A
    step with a NaN or an infinity changes nothing, and is counted.

    Args:
        num_tasks: the number of losses, penalties included.
        schedule: the shape of the rate, such as `optax.cosine_decay_schedule(1.0, steps)`. Its
            scale is ignored, and a warm-up is added. By default the rate falls slowly to a floor,
            which suits a run of unknown length.
        priorities: as for `balance_tasks`.
        penalties: the positions or names of losses that keep their own coefficients, as in a plain
            sum, and are not balanced.
        weight_decay: as for `optax.adamw`: the decay is multiplied by the array's rate. Weights
            that have never had a gradient do not decay.
        mask: as for `optax.adamw`: which parameters decay.
        multipliers: a tree prefix of `params`, or a function that returns one, of numbers that
            scale each part's update. Zero freezes a part exactly.
        pretrained: whether the shared weights are trained already. By default `init` judges each
            matrix.
        optimizer: takes the place of `scale_by_matrix_adam()`. It turns a gradient into a direction
            of about unit size that points uphill, as `optax.scale_by_adam()` does.
        weighting: any of `fb.weightings`, in place of `balance_tasks`. One that reads the Gram
            matrix gets `normalization="running"`.
        warmup_steps: as for `warmup_schedule`.
        max_learning_rate: the largest step, as a share of each array's initial size.
        clip: the largest global norm of the combined gradient. By default 1 under a weighting that
            reads the losses. The others clip by running norms whatever this is.
        search_every: the steps between searches, after the first 16.
        weight_dimension_numbers: each kernel's axes, as for `scale_by_matrix_adam`.

    Returns:
        A transformation, called as `update(jac, state, params)`. See `multitask`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fbls_jax import linearize_losses
        >>> tx, x = fbls(2, optax.cosine_decay_schedule(1.0, 300)), jnp.array([3.0, 3.0])
        >>> @jax.jit
        ... def step(x, state):
        ...     _, jac = linearize_losses(lambda x: [(x[0] - 1) ** 2, 1e4 * (x[1] - 2) ** 2], x)
        ...     updates, state = tx.update(jac, state, x)
        ...     return optax.apply_updates(x, updates), state
        >>> state = tx.init(x)
        >>> for _ in range(300):
        ...     x, state = step(x, state)
        >>> print(x.round(1))
        [1. 2.]
    """
    if isinstance(num_tasks, float) or callable(num_tasks):
        raise TypeError(
            f"num_tasks={num_tasks!r}: fbls takes no learning rate. Call fbls(num_tasks, schedule)."
        )
    for name, value in ("mask", mask), ("multipliers", multipliers):
        if isinstance(value, jax.Array):
            raise TypeError(
                f"{name}={value!r} is an array: pass a tree like params, or a function that "
                f"returns one. Under optax.inject_hyperparams, list {name!r} in static_args."
            )
    if clip is not None:
        check_range("clip", clip, 0, open_low=True)
    elif isinstance(weighting, LossWeighting):
        clip = 1.0  # Such weights lag behind the losses, and so magnify a hard batch.
    if weighting is None:
        tasks = balance_tasks(num_tasks, priorities=priorities, penalties=penalties)
    elif priorities is None:
        scales: Any = "none" if isinstance(weighting, LossWeighting) else "running"
        tasks = combine_tasks(num_tasks, weighting, normalization=scales, penalties=penalties)
    else:
        raise ValueError("priorities belong to the default balance: leave out weighting=.")
    rule = optax.chain(
        optax.identity() if clip is None else optax.clip_by_global_norm(clip),
        optimizer or scale_by_matrix_adam(weight_dimension_numbers=weight_dimension_numbers),
        decay_moving_weights(weight_decay, mask),
        scale_by_initial_size(weight_dimension_numbers),
        scale_by_multipliers(multipliers),
        optax.scale(-1),
    )
    search = scale_by_latent_linesearch(
        num_tasks,
        max_learning_rate=max_learning_rate,
        max_backtracking_steps=_constants.TRIALS,
        latent_radius=_constants.RADIUS,
        pretrained_radius=_constants.PRETRAINED_RADIUS,
        pretrained=pretrained,
        schedule=warmup_schedule(schedule, warmup_steps),
    )
    return multitask(tasks, rule, search, search_every=search_every)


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
        A transformation, called as `update(jac, state, params)`.

    References:
        Filatov and Merkulov, "Fast line search for multi-task learning", 2021.
    """
    return multitask(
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
        A transformation, called as `update(jac, state, params)`.

    References:
        Fliege and Svaiter, "Steepest descent methods for multicriteria optimization", 2000.
    """
    return multitask(
        min_norm(num_tasks, space="parameter"),
        optax.scale(-1),
        scale_by_latent_linesearch(
            num_tasks, latent_model="exact", max_learning_rate=max_learning_rate, **search_options
        ),
    )
