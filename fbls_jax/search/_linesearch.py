"""The chain element that chooses the step size by backtracking on every task's loss."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_choice, check_count, check_range
from fbls_jax._base._tasks import task_mask_vector
from fbls_jax._base._trees import keep_if, scalar_dtype, squared_norm
from fbls_jax.jacobian._jacobian import Jacobian, LatentUpdate
from fbls_jax.search._backtracking import Backtracking, Outcome, SearchStatus
from fbls_jax.search._latent_models import LatentModel, model_line
from fbls_jax.search._memory import SearchMemory, room_left


class LazyUpdate(NamedTuple):
    """An update that is computed where it is used.

    An array that enters a branch is written to memory, even on the steps that skip the branch.
    """

    compute: Callable[[], optax.Updates]
    finite: jax.Array  # Provided that the gradient was.


class ScaleByLatentLinesearchState(NamedTuple):
    """State of `scale_by_latent_linesearch`.

    Attributes:
        step_size: what the last update was multiplied by; zero if it was refused.
        num_trials: the trials that it took; zero if no search was due.
        status: its `SearchStatus`.
        memory: `None` for a monotone search.
    """

    step_size: jax.Array
    num_trials: jax.Array
    status: jax.Array
    memory: SearchMemory | None


def scale_by_latent_linesearch(
    num_tasks: int,
    *,
    latent_model: LatentModel = "secant",
    max_learning_rate: float = 1.0,
    slope_rtol: float = 0.1,
    decrease_factor: float = 0.5,
    max_backtracking_steps: int = 30,
    verify: bool = False,
    monotone: bool | None = None,
    latent_radius: float | None = 0.1,
    search_every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    r"""Scales an update by a step size that passes Armijo's rule for every task. Last in a chain.

    The size η shrinks until, for each task t with slope sₜ along the update,

        Lₜ(η) ≤ Lₜ(0) + β·η·sₜ + slackₜ.

    Trials run only the heads, on a model of the latent. If none passes, the update is zero and the
    state's `status` says why. `update` needs `params` and `jacobian=`, and takes `task_mask=`.

    A monotone search has no slack and no memory, and refuses an update that points uphill for any
    task. That suits exact losses, but misjudges mini-batches. There, each slack is three times the
    loss's usual change between steps; an uphill task may rise by about twice its slope's forecast,
    so long as another descends; and the first trial is remembered from earlier steps.

    Args:
        num_tasks: the number of losses.
        latent_model: where a trial puts the latent z for an update u. `"secant"`: z + η(enc(θ + u)
            − z), for one more forward pass. `"tangent"`: z + ηJu, for one `jax.jvp`. `"identity"`:
            along the latent direction itself, for free; it needs `min_norm(pull_back=False)`.
            `"exact"`: enc(θ + ηu), which is classical backtracking.
        max_learning_rate: the largest η.
        slope_rtol: β.
        decrease_factor: what η is multiplied by after a failed trial.
        max_backtracking_steps: the most trials, and as many again for `verify`.
        verify: test the accepted step on the real encoder, and backtrack on that if it fails.
        monotone: by default, true with `verify` and for the identity and exact models.
        latent_radius: unless monotone, later searches start from a size that moves the latent by at
            most this fraction of its norm. It narrows to a fifth of that over 4,800 steps. `None`
            sets no limit.
        search_every: unless monotone, once the size is steady, search only this often.

    Returns:
        A transformation whose state is a `ScaleByLatentLinesearchState`.

    References:
        Filatov and Merkulov, "Fast line search for multi-task learning", 2021.
    """
    check_count("num_tasks", num_tasks)
    check_choice("latent_model", latent_model, ("secant", "tangent", "identity", "exact"))
    check_range("max_learning_rate", max_learning_rate, 0, open_low=True)
    check_range("slope_rtol", slope_rtol, 0, 1, open_high=True)
    check_range("decrease_factor", decrease_factor, 0, 1, open_low=True, open_high=True)
    check_count("max_backtracking_steps", max_backtracking_steps)
    check_count("search_every", search_every)
    if latent_radius is not None:
        check_range("latent_radius", latent_radius, 0, open_low=True)
    if monotone is None:
        monotone = verify or latent_model in ("identity", "exact")
    if search_every > 1 and (monotone or verify):
        raise ValueError(
            f"search_every={search_every} would leave steps of a monotone or verified search "
            "untested: pass search_every=1."
        )

    rule = Backtracking(slope_rtol, decrease_factor, max_backtracking_steps, verify, monotone)

    def init_fn(params: optax.Params) -> ScaleByLatentLinesearchState:
        dtype = scalar_dtype(params)
        return ScaleByLatentLinesearchState(
            step_size=jnp.zeros((), dtype),
            num_trials=jnp.zeros((), jnp.int32),
            status=jnp.zeros((), jnp.int32),
            memory=None if monotone else SearchMemory.init(num_tasks, dtype),
        )

    def update_fn(
        updates: optax.Updates,
        state: ScaleByLatentLinesearchState,
        params: optax.Params | None = None,
        *,
        jacobian: Jacobian | None = None,
        task_mask: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByLatentLinesearchState]:
        lazy = updates if isinstance(updates, LazyUpdate) else None
        updates = lazy.compute() if lazy else updates
        jac = _check_inputs(updates, params, jacobian, latent_model)
        jac.check_num_tasks(num_tasks)
        given = task_mask_vector(task_mask, num_tasks, jac.losses)
        mask = jnp.ones(num_tasks, bool) if given is None else given
        dtype, losses = state.step_size.dtype, jac.values
        memory = state.memory or SearchMemory.init(num_tasks, dtype)

        update, finite = updates, jnp.isfinite(losses).all(where=mask)
        if isinstance(updates, LatentUpdate):  # The trials do not see the encoder's part.
            update, pulled_finite = jac.pull_back(updates)
            finite &= pulled_finite
        if search_every > 1:  # Nor do they see most steps.
            finite &= lazy.finite if lazy else jnp.isfinite(squared_norm(update))

        size = (max_learning_rate * memory.ceiling * memory.start).astype(dtype)
        first = Outcome(size, losses, jnp.int32(0), jnp.int32(SearchStatus.ACCEPTED))
        unlimited = jnp.full((), jnp.inf, dtype)

        def search() -> tuple[Outcome, jax.Array]:
            proposed, pulled = (lazy.compute(),) * 2 if lazy else (updates, update)
            line = model_line(jac, proposed, pulled, latent_model, first.step_size)
            outcome = rule.search(line, first, mask, memory.slack())
            if latent_radius is None:
                return outcome, unlimited
            radius = memory.radius(latent_radius)
            return outcome, room_left(line, losses, outcome, mask, radius).astype(dtype)

        if search_every == 1:
            outcome, room = search()
        else:
            due = memory.due(search_every)
            outcome, room = jax.lax.cond(due, search, lambda: (first, unlimited))
        outcome = outcome.marked(SearchStatus.NONFINITE, ~finite)

        accepted = outcome.status == SearchStatus.ACCEPTED
        size = jnp.where(accepted, outcome.step_size, 0)
        # A first trial far too large spoils the secant for all the others, step after step.
        stuck = finite & (state.status != SearchStatus.ACCEPTED)
        stuck &= outcome.status != SearchStatus.NOT_DESCENT
        new_memory = optax.tree.where(
            accepted,
            memory.accept(size / max_learning_rate, outcome.num_trials > 1, room),
            memory.refuse(jnp.where(stuck, decrease_factor, 1)),
        ).observe(losses.astype(dtype), mask & finite)
        update = keep_if(accepted, jax.tree.map(lambda u: (size * u).astype(u.dtype), update))
        return update, ScaleByLatentLinesearchState(
            size, outcome.num_trials, outcome.status, None if monotone else new_memory
        )

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _check_inputs(updates: Any, params: Any, jacobian: Any, latent_model: LatentModel) -> Jacobian:
    if not isinstance(jacobian, Jacobian):
        raise ValueError(
            f"jacobian={jacobian!r:.60}, but the line search needs the Jacobian from fb.linearize: "
            "call tx.update(jac, opt_state, params, jacobian=jac)."
        )
    if params is None:
        raise ValueError(
            "params=None, but the line search needs the parameters: call "
            "tx.update(jac, opt_state, params, jacobian=jac)."
        )
    leaves = jax.tree.leaves(updates)
    if any(isinstance(leaf, Jacobian) for leaf in leaves):
        raise ValueError(f"The line search must come last in the chain, but got updates={jacobian}")
    if isinstance(updates, LatentUpdate) != (latent_model == "identity"):
        raise ValueError(
            f'latent_model={latent_model!r} does not fit the updates: "identity", and no other '
            "model, goes with fb.min_norm(..., pull_back=False) and an optimiser that has no "
            'state, such as optax.sgd. After any other, use "secant" or "tangent".'
        )
    own = updates.heads if isinstance(updates, LatentUpdate) else updates
    given, expected = map(jax.tree.structure, (own, jacobian.params))
    if not operator.eq(given, expected):
        raise ValueError(
            f"updates has the structure {given}, but the Jacobian was taken at "
            f"{expected}. Give fb.linearize and tx.update the same "
            "params, and keep the line search outside optax.masked and optax.partition."
        )
    return jacobian
