"""The chain element that chooses the step size by backtracking on every task's loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._checks import check_choice, check_count, check_range
from fbls_jax._base._cycle import Due, is_due, when
from fbls_jax._base._trees import any_nonzero, as_prefix, keep_if, once, scalar_dtype, squared_norm
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.search._backtracking import Backtracking, Outcome, SearchStatus, is_refusal
from fbls_jax.search._latent_models import LatentModel, Line, model_line
from fbls_jax.search._memory import SearchMemory
from fbls_jax.search._pretrained import as_bits, look_trained
from fbls_jax.search._radius import Radius, measure_move
from fbls_jax.search._step import Step, check_inputs


class ScaleByLatentLinesearchState(NamedTuple):
    """State of `scale_by_latent_linesearch`.

    Attributes:
        step_size: the size that the last step took, before the schedule; zero if it was refused.
        learning_rate: the same times the schedule, which is what multiplied the update.
        num_trials: the trials that it took; zero if no search was due.
        status: its `SearchStatus`.
        steps: the steps so far whose losses were finite.
        memory: `None` for a monotone search.
    """

    step_size: jax.Array
    learning_rate: jax.Array
    num_trials: jax.Array
    status: jax.Array
    steps: jax.Array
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
    pretrained_radius: float | None = None,
    pretrained: bool | None = None,
    schedule: optax.Schedule | None = None,
    search_every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    r"""Scales an update by a step size that passes Armijo's rule for every task. Last in a chain.

    The size η shrinks until, for each task t with slope sₜ along the update,

        Lₜ(η) ≤ Lₜ(0) + β·η·sₜ + slackₜ.

    Trials run only the heads, on a model of the latent. If none passes, the update is zero and the
    state's `status` says why. `update` needs `params` and `jacobian=`, and takes `task_mask=`,
    and `search=`, a bool that says whether to search on this step. A task whose loss is NaN and
    has no slope, as for a mean over no rows, is not tested.

    A monotone search has no slack and no memory, and refuses an update that points uphill for any
    task. That suits exact losses, but misjudges mini-batches. There, each slack is three times the
    loss's usual change between steps; an uphill task may rise by about twice its slope's forecast,
    so long as another descends; and the first trial is the most that the latent radius allows.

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
            most this fraction of its spread, before the schedule. It narrows to a third over 330
            steps, or with no `schedule` to a ninth over 1,800. With no latent, it holds for the
            last of the largest layers. `None` sets no limit.
        pretrained_radius: takes the place of `latent_radius` for trained weights. If it is given,
            heads that do not look trained are spared what the radius takes off the step. And
            `latent_radius` then shrinks, as far as this, with the encoder's smallest matrix over a
            usual start, or all the way with no latent or after a move of over 1.
        pretrained: whether they are trained. By default `init` judges by their singular values.
        schedule: a multiplier of the step. Unlike one inside the optimiser, the radius cannot undo
            its decay.
        search_every: unless monotone, search only this often after the first 16 steps.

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
    check_choice("pretrained", pretrained, (None, False, True))
    for name, value in ("latent_radius", latent_radius), ("pretrained_radius", pretrained_radius):
        if value is not None:
            check_range(name, value, 0, open_low=True)
    if monotone is None:
        monotone = verify or latent_model in ("identity", "exact")

    def check_untested(name: str, value: Any, remedy: str) -> None:
        if monotone or verify:
            raise ValueError(
                f"{name}={value} would leave steps of a monotone or verified search untested: "
                f"pass {remedy}."
            )

    if search_every > 1:
        check_untested("search_every", search_every, "search_every=1")
    rule = Backtracking(slope_rtol, decrease_factor, max_backtracking_steps, verify, monotone)
    radius = Radius(latent_radius, pretrained_radius, schedule)

    def init_fn(params: optax.Params) -> ScaleByLatentLinesearchState:
        dtype, looks = scalar_dtype(params), None
        if pretrained_radius is not None and not monotone:
            unjudged = jnp.zeros(len(jax.tree.leaves(params)), bool)
            looks = as_bits(unjudged if pretrained is False else look_trained(params))
        sizes = (jnp.zeros((), dtype) for _ in range(2))
        counts = (jnp.zeros((), jnp.int32) for _ in range(3))
        memory = None if monotone else SearchMemory.init(num_tasks, dtype, looks)
        return ScaleByLatentLinesearchState._make([*sizes, *counts, memory])

    def searched(
        state: ScaleByLatentLinesearchState,
        memory: SearchMemory,
        first: Outcome,
        peak: jax.Array,
        step: Step,
    ) -> tuple[Outcome, SearchMemory]:
        # Measured before the schedule, whose small steps would drown in the latent's rounding.
        probe = (max_learning_rate * memory.ceiling).astype(peak.dtype)
        given = step.mask | step.absent
        line = model_line(step.jacobian, step.updates, step.on_params, latent_model, probe, given)
        # The NaN of a bad batch has a slope, while that of a mean over no rows has none.
        mask = step.mask | step.absent & (line.slopes != 0)
        # Slack would let an optimiser with the wrong sign creep uphill.
        slack = jnp.where(state.status == SearchStatus.NOT_DESCENT, 0, memory.slack())
        outcome = rule.search(line, first._replace(step_size=peak * memory.ceiling), mask, slack)
        if monotone:
            return outcome, memory
        trained = step.pretrained > 0
        straight, rises = _forecast(line, probe, first.losses, mask, slack)
        move = measure_move(step.jacobian, trained, line, probe, step.watched)
        spare = radius.room(move, state.steps, trained, step.jacobian)
        early = (state.steps < _constants.FIRST_SEARCHES) & (peak < max_learning_rate)
        memory = memory.revised(jnp.where(straight, jnp.inf, spare), early & rises)
        memory = memory._replace(pretrained=step.pretrained)
        return outcome, memory.after(outcome, state.status, peak)

    def update_fn(
        updates: optax.Updates,
        state: ScaleByLatentLinesearchState,
        params: optax.Params | None = None,
        *,
        jacobian: Jacobian | None = None,
        task_mask: Any = None,
        search: Due = None,
        screened: bool = False,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByLatentLinesearchState]:
        jac = check_inputs(updates, params, jacobian, latent_model)
        jac.check_num_tasks(num_tasks)
        if search is None:
            search = search_every == 1 or is_due(state.steps, search_every)
        if search is not True:
            check_untested("search", False, "search=True, and search_every=1 to fb.multitask")
        dtype, losses = state.step_size.dtype, jac.values
        memory = state.memory or SearchMemory.init(num_tasks, dtype)
        multiplier = jnp.asarray(1 if schedule is None else schedule(state.steps), dtype)
        peak = jnp.asarray(max_learning_rate, dtype) * multiplier
        step = Step.of(jac, updates, task_mask, memory, pretrained)
        moving, finite = jnp.array(True), step.finite & jnp.isfinite(peak)
        if not screened:
            moving, finite = any_nonzero(updates), finite & jnp.isfinite(squared_norm(updates))

        status = jnp.where(is_refusal(state.status), state.status, SearchStatus.OUT_OF_TRIALS)
        first = Outcome(peak * memory.size, losses, jnp.int32(0), jnp.int32(SearchStatus.ACCEPTED))
        remembered = first.marked(status, memory.size == 0), memory
        outcome, kept = when(
            search, lambda _: searched(state, memory, first, peak, step), remembered
        )
        faulty = outcome.status == SearchStatus.NONFINITE
        outcome = outcome.marked(SearchStatus.NO_STEP, (peak <= 0) | ~moving)
        outcome = outcome.marked(SearchStatus.NONFINITE, ~finite | faulty)

        accepted = outcome.status == SearchStatus.ACCEPTED
        rate = once(jnp.where(accepted, outcome.step_size, 0))
        kept = kept.observe(losses.astype(dtype), step.mask)
        # A step that does not search takes no norm of the update, so each entry guards itself.
        scaled = jax.tree.map(lambda u: (rate * u).astype(u.dtype), step.on_params)
        update = jax.tree.map(lambda u: keep_if((rate > 0) & jnp.isfinite(u), u), scaled)
        sound = moving & step.finite & ~(faulty & step.absent.any())
        return update, ScaleByLatentLinesearchState(
            step_size=jnp.where(accepted, rate / multiplier, 0),
            learning_rate=rate,
            num_trials=outcome.num_trials,
            status=outcome.status,
            steps=jnp.where(sound, optax.safe_increment(state.steps), state.steps),
            memory=None if monotone else optax.tree.where(sound & finite, kept, memory),
        )

    return optax.GradientTransformationExtraArgs(as_prefix(init_fn), update_fn)


def _forecast(
    line: Line, size: jax.Array, losses: jax.Array, mask: jax.Array, slack: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether every loss still follows a straight line at `size`; and whether every one rises.

    A straight step is too short whatever the radius says, as happens when a latent starts at zero.
    """
    forecast, rounding = size * line.slopes, line.rounding * jnp.abs(losses)
    change, moving = line.losses_at(size) - losses, mask & (forecast != 0)
    straight = jnp.abs(change - forecast) < _constants.STRAIGHT * jnp.abs(forecast) - rounding
    rises = ~(change <= slack + rounding)
    return straight.all(where=moving) & moving.any(), rises.all(where=moving) & moving.any()
