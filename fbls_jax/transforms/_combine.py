"""The chain element that turns a Jacobian into one gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._checks import check_choice, check_count
from fbls_jax._base._cycle import Due, when
from fbls_jax._base._trees import scalar_dtype
from fbls_jax.jacobian._jacobian import Space
from fbls_jax.transforms._inputs import Tasks, refuse_masking
from fbls_jax.transforms._loss_weights import weigh_losses
from fbls_jax.transforms._penalties import plain_coefficient, recount_noise
from fbls_jax.transforms._priorities import check_priorities, is_scheduled, priorities_at
from fbls_jax.transforms._state import CombineTasksState, Review, conclude, initial_state
from fbls_jax.weightings import _gram
from fbls_jax.weightings._frank_wolfe import frank_wolfe
from fbls_jax.weightings._gram import StatefulWeighting, Weighting
from fbls_jax.weightings._loss_weighting import LossWeighting
from fbls_jax.weightings._normalization import (
    GradientHistory,
    Normalization,
    instant_scales,
    reciprocal,
    rescale,
)
from fbls_jax.weightings._tracking import track


def combine_tasks(
    num_tasks: int,
    weighting: Weighting | StatefulWeighting | LossWeighting,
    *,
    space: Space = "latent",
    normalization: Normalization = "none",
    penalties: Any = None,
    pull_back: bool = True,
    zero_nonfinite: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Combines the task gradients with the weights of a weighting. First in a chain.

    With gₜ the normalised gradients and w the weights, the shared parameters get Σ wₜgₜ. The heads'
    parameters get their tasks' own gradients, neither weighted nor normalised. A
    `LossWeighting` weights the heads too, takes no normalisation, and is the same in either space.

    `update` takes a `Jacobian`, or gradients stacked on a leading task axis, all of which count as
    shared. Its extra arguments are `task_mask`, false for each task to leave out of this step, and
    `losses`, which stacked gradients need for the options that read the losses. A task whose loss
    is NaN and whose gradient is zero, as for a mean over no rows, is left out too.

    Args:
        num_tasks: the number of losses.
        weighting: `weighting(gramian) -> (weights, info)`, a `StatefulWeighting` or a
            `LossWeighting`. With a `task_mask` or a normalisation it is also given `mask=`.
        space: weigh the gradients of the `"latent"`, for one encoder backward pass in all, or those
            of the shared `"parameter"`s, for one per task.
        normalization: divide each task's gradient by nothing (`"none"`), its norm (`"l2"`), the
            loss's magnitude (`"loss"`), or both (`"loss+"`). `"running"` is for mini-batches: it
            divides by a running mean of the norm, gives the weighting the running correlations,
            lowers a task's weight as its norm falls, and raises a rare task's. Under any
            normalisation, a task whose gradient is zero gets no weight.
        penalties: the positions or names of losses that are not balanced. Each stands to the tasks
            together as it would in a plain sum. A loss that does not read the latent is always one.
        pull_back: if false, return the encoder's part in latent coordinates, for a search with
            `latent_model="identity"` to pull back. Only an optimiser with no state may follow.
        zero_nonfinite: return zeros when a loss or a gradient is not finite. If false, return NaN,
            for `optax.apply_if_finite` to see.

    Returns:
        A transformation whose state is a `CombineTasksState`.
    """
    return _combine(
        num_tasks, weighting, space, normalization, pull_back, zero_nonfinite, None, penalties
    )


def min_norm(
    num_tasks: int,
    *,
    space: Space = "latent",
    normalization: Normalization = "none",
    priorities: Any = None,
    penalties: Any = None,
    pull_back: bool = True,
    zero_nonfinite: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`combine_tasks` with `frank_wolfe`: MGDA-UB in latent space, MGDA in parameter space.

    Args:
        num_tasks: the number of losses.
        space: as for `combine_tasks`.
        normalization: as for `combine_tasks`.
        priorities: a positive number or an Optax schedule for each task, structured like the
            losses. The direction then maximises minₜ gₜ·d / priorityₜ: twice the priority asks for
            twice the rate of descent. Where a schedule is zero, the task gets no weight.
        penalties: as for `combine_tasks`.
        pull_back: as for `combine_tasks`.
        zero_nonfinite: as for `combine_tasks`.

    Returns:
        A transformation whose state is a `CombineTasksState`.

    Examples:
        >>> tx = min_norm(2)
        >>> stacked = jnp.array([[1.0, 0.0], [0.0, 2.0]])
        >>> gradient, state = tx.update(stacked, tx.init(jnp.zeros(2)))
        >>> print(gradient)
        [0.8 0.4]

    References:
        Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization",
        2012. Sener and Koltun, "Multi-task learning as multi-objective optimization", 2018.
    """
    return _combine(
        num_tasks,
        frank_wolfe,
        space,
        normalization,
        pull_back,
        zero_nonfinite,
        priorities,
        penalties,
    )


def _combine(
    num_tasks: int,
    weighting: Weighting | StatefulWeighting | LossWeighting,
    space: Space,
    normalization: Normalization,
    pull_back: bool,
    zero_nonfinite: bool,
    priorities: Any,
    penalties: Any,
) -> optax.GradientTransformationExtraArgs:
    """`combine_tasks` with `priorities`, which mean what they say only for a min-norm weighting."""
    check_count("num_tasks", num_tasks)
    check_choice("space", space, ("latent", "parameter"))
    check_choice("normalization", normalization, ("none", "l2", "running", "loss", "loss+"))
    if not pull_back and space != "latent":
        raise ValueError(f'pull_back=False needs space="latent", not space={space!r}.')
    check_priorities(priorities)
    if isinstance(weighting, LossWeighting):
        if normalization != "none":
            raise ValueError(
                f"normalization={normalization!r} is for weightings of the Gram matrix. This one "
                "sets each task's scale from its loss: leave out normalization=."
            )
        return weigh_losses(num_tasks, weighting, penalties, pull_back, zero_nonfinite)
    solver, running = _gram.as_stateful(weighting), normalization == "running"

    def init_fn(params: optax.Params) -> CombineTasksState:
        refuse_masking(params)
        zeros = jnp.zeros(num_tasks, scalar_dtype(params))
        own = solver.init(num_tasks)
        solve = functools.partial(solver.update, mask=None, losses=zeros)
        state = initial_state(zeros, own, jax.eval_shape(solve, jnp.diag(zeros), own))
        if is_scheduled(priorities):  # The solver has no state, so the count takes its place.
            state = state._replace(weighting_state=jnp.zeros((), jnp.int32))
        if not running:
            return state
        review = Review(jnp.ones_like(zeros), jnp.zeros_like(zeros))
        return state._replace(history=GradientHistory.init(num_tasks, zeros.dtype), review=review)

    def weigh(
        gramian: jax.Array, state: Any, mask: Any, losses: Any, named: Any, search: Due
    ) -> CombineTasksState:
        """Fills in the weights, from the normalised Gram matrix."""
        info, own = state.weighting_info, state.weighting_state
        if priorities is not None:
            now = priorities_at(own, priorities, state.weights, named)
            inverse, mask = jnp.where(now == 0, 0, 1 / now), mask & (now != 0)
            gramian = rescale(gramian, inverse)
            own = optax.safe_increment(own) if is_scheduled(priorities) else own
        if state.review is not None and weighting is frank_wolfe:
            known = (state.history.steps > 0) & (state.review.noise == 0)
            solution, info = when(
                search, lambda _: frank_wolfe(gramian, mask=known), (state.review.solution, info)
            )
            weights = track(gramian, solution, mask)
            state = state._replace(review=state.review._replace(solution=solution))
        else:
            weights, info, own = solver.update(gramian, own, mask=mask, losses=losses)
        weights = (weights if mask is None else jnp.where(mask, weights, 0)).astype(gramian.dtype)
        if priorities is not None:
            weights = weights * inverse * reciprocal((weights * inverse).sum())
        if state.history is not None:
            weights = state.history.adjust(weights)
        return state._replace(weights=weights, weighting_info=info, weighting_state=own)

    def update_fn(
        updates: Any,
        state: CombineTasksState,
        params: optax.Params | None = None,
        *,
        task_mask: Any = None,
        losses: Any = None,
        search: Due = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, CombineTasksState]:
        tasks = Tasks.read(updates, params, num_tasks, penalties, task_mask, losses, space)
        jacobian, dtype, history = tasks.jacobian, state.weights.dtype, state.history
        measured = tasks.measure(space, None if history is None else history.turn, dtype)
        present, finite = measured.present, measured.finite
        if tasks.losses is not None:
            losses = jnp.where(present, tasks.losses, 0).astype(dtype)

        active = present & ~tasks.penalty
        active &= True if state.review is None else state.review.noise == 0
        gramian = _gram.as_gramian(measured.gramian, active)[0]
        norms = jnp.where(active, measured.norms, 0)
        balanced = active if normalization == "none" else active & (norms > 0)
        if history is None:
            scales = instant_scales(normalization, norms, losses)
            gramian, balanced = rescale(gramian, scales), balanced & (scales > 0)
        else:
            history, scales = history.observe(gramian, _constants.SHORT_MEMORY)
            history = history.attend(balanced)
            gramian, norms = history.correlations(), jnp.where(balanced, history.mean_norms, 0)
        # A user's weighting need not take `mask=` until some option can leave a task out.
        whole = tasks.mask is None and normalization == "none" and not tasks.penalty.any()
        whole &= weighting is not frank_wolfe
        stepped = state._replace(active=active, history=history)
        stepped = weigh(gramian, stepped, None if whole else balanced, losses, tasks.named, search)
        if stepped.review is not None:
            noise = when(
                search, lambda n: recount_noise(n, jacobian, measured.norms), stepped.review.noise
            )
            stepped = stepped._replace(review=stepped.review._replace(noise=noise))

        own = stepped.weights * scales
        plain = jnp.where(present, plain_coefficient(own, norms), 0)
        gradient = measured.combine(jnp.where(balanced, own, plain), pull_back)
        return conclude(gradient, stepped, state, finite, jacobian, pull_back, zero_nonfinite)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
