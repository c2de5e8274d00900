"""The transformation that owns a whole step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_count
from fbls_jax._base._cycle import is_due
from fbls_jax._base._tasks import task_names
from fbls_jax._base._trees import as_prefix, find_states, keep_if, once, widen
from fbls_jax.jacobian._jacobian import LatentUpdate
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.search._linesearch import ScaleByLatentLinesearchState
from fbls_jax.transforms._inputs import as_jacobian
from fbls_jax.transforms._packing import MultitaskState, pack
from fbls_jax.transforms._rounding import carry_remainders, init_remainders
from fbls_jax.transforms._skip import undo_unless
from fbls_jax.transforms._state import CombineTasksState


def multitask(
    weighting: optax.GradientTransformation,
    optimizer: optax.GradientTransformation,
    search: optax.GradientTransformation | None = None,
    *,
    search_every: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """A task weighting, an ordinary optimiser and a search, as one transformation.

    It is called as `update(jac, state, params)`. A step whose losses or gradients are not finite,
    or whose gradient is zero, leaves the parameters and the optimiser as they were. The optimiser
    works in at least float32, and steps too small for half-precision parameters add up.

    `update` takes `task_mask=`, and `search=`, a Python bool that says whether this step searches
    and does the parts' `periodic` work. Left out, branches in the program decide that. The parts
    get the answer as `search=`, the tasks in the step as `task_mask=`, and `screened=True`, which
    says that they need not look for a step to skip.

    Args:
        weighting: `balance_tasks`, `min_norm` or `combine_tasks`.
        optimizer: any transformation from a gradient to a step downhill, such as `optax.adam`.
        search: `scale_by_latent_linesearch`, or `None` to take the optimiser's step as it is.
        search_every: the steps between searches, after the first 16. It overrides the search's own.

    Returns:
        A transformation whose state is a `MultitaskState`.

    Examples:
        >>> from fbls_jax import linearize_losses, min_norm
        >>> tx, x = multitask(min_norm(2), optax.sgd(0.5)), jnp.array([1.0, 2.0])
        >>> _, jac = linearize_losses(lambda x: x**2 / 2, x)
        >>> print(tx.update(jac, tx.init(x), x)[0])
        [-0.4 -0.2]
    """
    check_count("search_every", search_every)
    weigh, direct = map(optax.with_extra_args_support, (weighting, optimizer))
    scale = None if search is None else optax.with_extra_args_support(search)

    def init_fn(params: optax.Params) -> MultitaskState:
        weighted = weigh.init(params)
        if not isinstance(weighted, CombineTasksState):
            raise TypeError(
                f"weighting has a state of type {type(weighted).__name__}: pass fb.min_norm(...) "
                "or fb.combine_tasks(...), and put every other transformation in `optimizer`."
            )
        searched = None if scale is None else scale.init(params)
        # A monotone search promises the very step that it tested.
        monotone = any(s.memory is None for s in _searches(searched))
        state = MultitaskState(
            weighting=weighted,
            optimizer=direct.init(jax.tree.map(widen, params)),
            search=searched,
            remainders={} if monotone else init_remainders(params),
            cycle=jnp.array([0, search_every], jnp.int32),
            skipped_in_a_row=jnp.zeros((), jnp.int32),
        )
        return pack(state)

    def update_fn(
        updates: Any,
        state: MultitaskState,
        params: optax.Params | None = None,
        *,
        search: bool | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, MultitaskState]:
        _check_inputs(state, params, search)
        jacobian, state = as_jacobian(updates), state.unpacked()
        due = search
        if search is None:
            due = search_every == 1 or is_due(state.cycle[0], search_every)
        extra_args |= {"jacobian": jacobian, "search": due}

        gradient, weighted = weigh.update(updates, state.weighting, params, **extra_args)
        finite = weighted.nonfinite_count == state.weighting.nonfinite_count
        taken = once(finite & (weighted.stationarity > 0))
        names = None if jacobian is None else task_names(jacobian.losses)
        active = dict(zip(names, weighted.active, strict=True)) if names else weighted.active
        extra_args |= {"task_mask": active, "screened": True}

        gradient, wide_params = jax.tree.map(widen, (gradient, params))
        step, directed = direct.update(gradient, state.optimizer, wide_params, **extra_args)
        searched = None
        if scale is not None:
            step, searched = scale.update(step, state.search, params, **extra_args)
        if isinstance(step, LatentUpdate):
            raise ValueError(
                "pull_back=False leaves a LatentUpdate, which only a search with "
                'latent_model="identity" can map onto the parameters: pass one as `search`.'
            )

        fault = jnp.where(finite, SearchStatus.NO_STEP, SearchStatus.NONFINITE).astype(jnp.int32)
        inner = undo_unless(taken, fault, (directed, searched), (state.optimizer, state.search))
        step, remainders = carry_remainders(keep_if(taken, step), state.remainders, params)
        for searched in _searches(inner[1]):
            taken &= searched.status == SearchStatus.ACCEPTED
        cycle = jnp.stack([optax.safe_increment(state.cycle[0]), jnp.int32(search_every)])
        skipped = jnp.where(taken, 0, optax.safe_increment(state.skipped_in_a_row))
        return step, pack(MultitaskState(weighted, inner[0], inner[1], remainders, cycle, skipped))

    return optax.GradientTransformationExtraArgs(as_prefix(init_fn), update_fn)


def _searches(state: optax.OptState) -> list[ScaleByLatentLinesearchState]:
    return find_states(state, ScaleByLatentLinesearchState)


def _check_inputs(state: Any, params: Any, search: Any) -> None:
    if not isinstance(state, MultitaskState):
        raise TypeError(
            f"The state is a {type(state).__name__}, not a MultitaskState. If it is a checkpoint "
            "of this optimiser, pass it through fb.upgrade_state(saved, tx, params). If it is "
            "another's, such as Adam's, start again from tx.init(params)."
        )
    if params is None:
        raise ValueError("params=None: call tx.update(jac, opt_state, params).")
    if search is not None and not isinstance(search, bool):
        raise TypeError(
            f"search={search!r} is not a Python bool. It picks the program to compile: list it in "
            "jit's static_argnames, or leave it out."
        )
