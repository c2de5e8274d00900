"""The task balance of `fbls`."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base import _constants
from fbls_jax._base._checks import check_count
from fbls_jax._base._cycle import Due, when
from fbls_jax._base._trees import once, scalar_dtype, squared_norm
from fbls_jax.transforms import _survey
from fbls_jax.transforms._inputs import Measured, Tasks, refuse_masking
from fbls_jax.transforms._penalties import plain_coefficient, recount_noise
from fbls_jax.transforms._priorities import check_priorities, priorities_at
from fbls_jax.transforms._state import CombineTasksState, Review, conclude, initial_state
from fbls_jax.weightings._gram import as_gramian
from fbls_jax.weightings._normalization import GradientHistory, reciprocal
from fbls_jax.weightings._shares import resolve_conflicts, shares


class BalanceState(NamedTuple):
    """What `balance_tasks` remembers beyond the tasks' norms and correlations.

    Attributes:
        level: the running mean of the combined gradient's norm, over the sum of the shares.
        age: with no split, the steps since the tasks' gradients were last measured.
        met: which tasks had labels then.
        surrogate: which have ever been seen with a gradient and a loss of zero.
        strikes: the steps in a row that each loss has spoilt by blowing up, or has then sat out.
    """

    level: jax.Array
    age: jax.Array
    met: jax.Array
    surrogate: jax.Array
    strikes: jax.Array


def balance_tasks(
    num_tasks: int, *, priorities: Any = None, penalties: Any = None
) -> optax.GradientTransformationExtraArgs:
    """The task balance of `fbls`: it needs no weights, and ignores the losses' units.

    The shared parameters get Σ wₜgₜ/nₜ, where nₜ is the running mean of the norm of task t's
    gradient gₜ. The shares wₜ start equal, and then:

    - Among tasks with heads of their own, one whose gradient has fallen further gets more, since
      the same gain is then a larger part of its error. Among tasks that read one output it gets
      less, or it could hold the model at a trivial solution.
    - `frank_wolfe`, on the negative correlations alone, raises the tasks that cancel each other.
    - A task that is in few batches gets more in those.

    Heads get their tasks' own gradients. If that sum is longer than its running mean, the whole
    gradient is cut by that ratio. A task that blows up spoils ten steps, and then sits out until
    its loss comes back; while its gradient is not finite, only the searching steps may move.
    A model with no split takes one backward pass a step, and
    measures its tasks' gradients on some of the steps that search. `update` takes the arguments
    that `combine_tasks` describes.

    Args:
        num_tasks: the number of losses.
        priorities: a positive number or an Optax schedule for each task, structured like the
            losses. It multiplies the task's share. A schedule may reach zero, where the task trains
            only its own head, or nothing in a model with no split.
        penalties: as for `combine_tasks`.

    Returns:
        A transformation whose state is a `CombineTasksState`.

    Examples:
        >>> tx = balance_tasks(2, priorities=[3, 1])
        >>> stacked = jnp.array([[1.0, 0.0], [0.0, 1000.0]])
        >>> print(tx.update(stacked, tx.init(jnp.zeros(2)))[0])
        [0.75 0.25]
    """
    check_count("num_tasks", num_tasks)
    check_priorities(priorities)

    def init_fn(params: optax.Params) -> CombineTasksState:
        refuse_masking(params)
        zeros = jnp.zeros(num_tasks, scalar_dtype(params))
        own = BalanceState(zeros.sum(), jnp.zeros((), jnp.int32), zeros > 0, zeros > 0, zeros + 0)
        relief, info = jax.eval_shape(resolve_conflicts, jnp.diag(zeros))
        state = initial_state(zeros, own, (relief, info, own))
        review = Review(jnp.ones_like(zeros), jnp.zeros_like(zeros))
        return state._replace(history=GradientHistory.init(num_tasks, zeros.dtype), review=review)

    def weigh(
        tasks: Tasks, state: Any, scales: jax.Array, balanced: jax.Array, present: jax.Array
    ) -> tuple[Any, jax.Array]:
        """Counts the step and fills in the shares. Also gives each loss's coefficient."""
        history, relief = state.history.attend(balanced), jnp.maximum(state.review.solution, 1)
        own_head = jnp.asarray(False if tasks.jacobian is None else tasks.jacobian.has_own_head)
        weights = shares(history, relief, own_head, balanced)
        weights *= priorities_at(state.history.turn, priorities, weights, tasks.named)
        weights *= reciprocal(weights.sum()) * history.rarity()
        plain = plain_coefficient(weights * scales, jnp.where(balanced, history.mean_norms, 0))
        coefficients = jnp.where(balanced, weights * scales, jnp.where(present, plain, 0))
        active = _active(tasks, state, present)
        return state._replace(weights=weights, history=history, active=active), coefficients

    def split_step(tasks: Tasks, state: Any, search: Due) -> tuple[Any, Any]:
        """The latent's gradients are cheap, so every step measures them."""
        measured = tasks.measure("latent", state.history.turn, state.weights.dtype)
        stepped, scales, balanced = _observe(tasks, state, measured, 1)
        stepped, coefficients = weigh(tasks, stepped, scales, balanced, measured.present)
        gradient = measured.combine(coefficients, True)
        stepped, cut = _clip(stepped, _shared_norm(tasks, gradient))
        finite = measured.finite & jnp.isfinite(stepped.weights).all()
        stepped = when(search, lambda state: _review(tasks, state, measured), stepped)
        return conclude(gradient, stepped, state, finite, scale=cut)

    def unsplit_step(tasks: Tasks, state: Any, search: Due) -> tuple[Any, Any]:
        """One backward pass, by the norms that some of the searching steps measure."""
        assert tasks.jacobian is not None and tasks.losses is not None
        due = search
        if search is not False:
            due = _survey.is_due(tasks.jacobian, state.history.turn, state.weighting_state.age)
            due &= True if search is None else search
        stepped = when(due, lambda state: _measure_all(tasks, state), state)
        own, (present, finite) = stepped.weighting_state, tasks.attendance()
        balanced = _active(tasks, stepped, present) & _is_labelled(tasks, own)
        history = _survey.guess_unknown(stepped.history, tasks.losses, balanced)
        stepped, coefficients = weigh(
            tasks,
            stepped._replace(history=history),
            reciprocal(history.mean_norms),
            balanced,
            present,
        )
        gradient, scale = tasks.weighted_gradient(coefficients, present)
        size = (scale * _shared_norm(tasks, gradient)).astype(state.weights.dtype)
        history = _survey.follow_missed(
            stepped.history, stepped.weights, balanced & ~own.met, size, _memory(history, 1)
        )
        own = own._replace(age=optax.safe_increment(own.age))
        stepped, cut = _clip(stepped._replace(history=history, weighting_state=own), size)
        finite &= jnp.isfinite(stepped.weights).all()
        return conclude(gradient, stepped, state, finite, scale=cut * scale)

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
        tasks = Tasks.read(updates, params, num_tasks, penalties, task_mask, losses)
        if tasks.jacobian is None:
            return split_step(tasks, state, search)
        # The cube leaves room for a gradient's square, which overflows before the loss does.
        strikes, huge = state.weighting_state.strikes, ~jnp.isfinite(tasks.jacobian.values**3)
        out = huge & (strikes >= _constants.SHORT_MEMORY) & ~huge.all(where=tasks.mask)
        step = unsplit_step if tasks.jacobian.latent is None else split_step
        gradient, new = step(tasks.without(out, thoroughly=search is not False), state, search)
        spoilt = huge & (out | (new.nonfinite_count != state.nonfinite_count))
        own = new.weighting_state._replace(strikes=jnp.where(spoilt, strikes + 1, 0))
        return gradient, new._replace(weighting_state=own)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _active(tasks: Tasks, state: Any, present: jax.Array) -> jax.Array:
    return present & ~tasks.penalty & (state.review.noise == 0)


def _is_labelled(tasks: Tasks, own: BalanceState) -> jax.Array:
    """With no gradient to go by, a loss of zero is taken for a batch without labels."""
    return own.surrogate | (tasks.losses != 0)


def _memory(history: GradientHistory, spacing: Any) -> jax.Array:
    """How many of each task's gradients its mean norm spans, if `spacing` steps lie between."""
    steps = _constants.SHORT_MEMORY + _constants.MEMORY_SHARE * history.turn
    steps = jnp.minimum(steps, _constants.LONG_MEMORY) * history.presence
    return jnp.maximum(steps / spacing, _constants.FEWEST_NORMS)


def _observe(
    tasks: Tasks, state: Any, measured: Measured, spacing: Any
) -> tuple[Any, jax.Array, jax.Array]:
    """Takes in the gradients. Also gives their normalising factors, and which tasks had one."""
    found = _active(tasks, state, measured.present) & (measured.norms > 0)
    gramian, _ = as_gramian(measured.gramian, found)
    history, scales = state.history.observe(gramian, _memory(state.history, spacing), spacing)
    return state._replace(history=history), scales, found


def _review(tasks: Tasks, state: Any, measured: Measured) -> Any:
    """Solves for the conflicts, and looks for losses that are only rounding."""
    relief, info = resolve_conflicts(state.history.correlations())
    noise = recount_noise(state.review.noise, tasks.jacobian, measured.norms)
    return state._replace(review=Review(relief, noise), weighting_info=info)


def _measure_all(tasks: Tasks, state: Any) -> Any:
    measured, own = tasks.measure("parameter", None, state.weights.dtype), state.weighting_state
    observed, _, found = _observe(tasks, state, measured, jnp.maximum(own.age, 1))
    own = own._replace(surrogate=own.surrogate | found & (tasks.losses == 0))
    met = _active(tasks, state, measured.present) & _is_labelled(tasks, own)
    own = own._replace(age=jnp.zeros_like(own.age), met=met)
    reviewed = _review(tasks, observed._replace(weighting_state=own), measured)
    return optax.tree.where(measured.finite, reviewed, state)


def _shared_norm(tasks: Tasks, gradient: Any) -> jax.Array:
    """Leaves out the heads, whose gradients are in their losses' units."""
    shared = itertools.repeat(True) if tasks.jacobian is None else tasks.jacobian.shared
    return jnp.sqrt(squared_norm(list(itertools.compress(jax.tree.leaves(gradient), shared))))


def _clip(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
    """Takes in the combined gradient's norm, and gives the factor that cuts it to its mean.

    A task that has come far has a large coefficient, so one hard example would shake all the rest.
    """
    level = state.weighting_state.level
    size = (size * reciprocal(state.weights.sum())).astype(level.dtype)
    memory = jnp.minimum(state.history.turn, _constants.LONG_MEMORY).astype(level.dtype)
    mean = level + (jnp.minimum(size, _constants.LARGEST_NORM * level) - level) / memory
    level = jnp.where(level > 0, jnp.where(size > 0, mean, level), size)
    own = state.weighting_state._replace(level=level)
    return state._replace(weighting_state=own), once(jnp.where(size > level, level / size, 1))
