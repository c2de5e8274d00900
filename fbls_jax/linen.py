"""Steps with Flax Linen's `TrainState`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax.core import unfreeze
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

from fbls_jax import _make_step
from fbls_jax._base._trees import squared_norm
from fbls_jax._make_step import HasAux, Model, TrainStep, find_cycle
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._restrict import restrict
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.transforms._diagnostics import diagnostics

_STATS = "batch_stats"


def apply_jacobian[State: TrainState](
    state: State,
    jacobian: Jacobian,
    *,
    task_mask: Any = None,
    search: bool | None = None,
    extra_args: Mapping[str, Any] | None = None,
    **fields: Any,
) -> State:
    """The counterpart of `state.apply_gradients`, for a Jacobian.

    Args:
        state: a `TrainState`, or an instance of a subclass.
        jacobian: from `fb.linearize` at `state.params`.
        task_mask: false for each task to leave out of this step.
        search: as for `multitask`.
        extra_args: further arguments of the optimiser's `update`, such as `value`.
        **fields: other fields to replace, such as `batch_stats`.

    Returns:
        The state after one step.
    """
    fp8 = isinstance(state.params, Mapping) and OVERWRITE_WITH_GRADIENT in state.params
    params: Any = state.params
    if fp8:  # These variables take their own gradients as new values, and are not optimised.
        ones = jax.numpy.ones_like(jacobian.values)
        _, pullback = jax.vjp(lambda p: jacobian.evaluate(p, *jacobian.encode(p)), params)
        overwritten = pullback(ones)[0][OVERWRITE_WITH_GRADIENT]
        jacobian, params = restrict(jacobian, "params"), params["params"]
    extra = {"task_mask": task_mask, "search": search, **(extra_args or {})}
    params, opt_state = _make_step.apply_jacobian(
        state.tx, jacobian, state.opt_state, params, **extra
    )
    if fp8:
        params = {"params": params, OVERWRITE_WITH_GRADIENT: overwritten}
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state, **fields)


def make_step(
    encoder_fn: Callable[..., Any] | None = None,
    heads_fn: Callable[..., Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    has_aux: HasAux = False,
    task_mask_fn: Callable[..., Any] | None = None,
    donate: bool = True,
    jacrev: bool = False,
    **jit_options: Any,
) -> TrainStep:
    """`fb.make_step` for a `TrainState`, whose `params` the one or two functions are given.

    If the state has a field `batch_stats`, pass it in the batch, and return the new statistics
    anywhere in `aux`. The step writes them to the state, unless they are not finite. If `aux` holds
    several trees of that structure, it takes the one under the key `"batch_stats"`.

    Returns:
        `step(state, *batch) -> (state, losses)`, and then `aux` with `has_aux`.
    """
    model = Model.of([loss_fn, encoder_fn, heads_fn], has_aux, task_mask_fn, jacrev)

    def step(search: Any, state: Any, /, *batch: Any, **keywords: Any) -> tuple[Any, ...]:
        jac, extra, outputs = model.linearize(state.params, batch, keywords)
        fields = _new_statistics(state, outputs[-1] if has_aux else None)
        return apply_jacobian(state, jac, search=search, extra_args=extra, **fields), *outputs

    options = {"donate_argnums": (0,) if donate else (), **jit_options}
    return _Step(step, lambda args: find_cycle(args[0].opt_state), **options)


@jax.jit
def adjust_scale(scaler: DynamicScale, opt_state: optax.OptState) -> DynamicScale:
    """The `DynamicScale` for the next step, given the state after one with its `scale`.

    Args:
        scaler: the step had `loss_scale=scaler.scale`.
        opt_state: of `fbls`, or of `multitask` with a search.

    Returns:
        The same, backed off if that step overflowed, and grown after enough that did not.
    """
    log = diagnostics(opt_state)
    if not {"status", "skipped_in_a_row"} <= log.keys():
        raise ValueError(
            "opt_state cannot tell an overflow from a gradient of zero: use fb.fbls, or "
            "fb.multitask with a search. Or lower the scale when `nonfinite_count` rises."
        )
    overflow = log["status"] == SearchStatus.NONFINITE
    # It reads overflows only from a gradient of its own.
    return scaler.value_and_grad(lambda x: x * jax.numpy.where(overflow, jax.numpy.nan, 0))(0.0)[0]


def _new_statistics(state: Any, aux: Any) -> dict[str, Any]:
    old: Any = getattr(state, _STATS, None)
    structure: Any = jax.tree.structure(unfreeze(old))

    def is_like(node: Any) -> bool:
        return isinstance(node, Mapping) and structure == jax.tree.structure(unfreeze(node))  # type: ignore[arg-type]

    if isinstance(aux, Mapping) and _STATS in aux:
        aux = aux[_STATS]
    found = [pair for pair in jax.tree.leaves_with_path(aux, is_leaf=is_like) if is_like(pair[1])]
    found = [pair for pair in found if jax.tree_util.DictKey(_STATS) in pair[0]] or found
    if len(found) != 1:
        return {}
    new = found[0][1]
    new = jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
    return {_STATS: optax.tree.where(jax.numpy.isfinite(squared_norm(new)), new, old)}


class _Step(TrainStep):
    def __call__(self, state: Any, /, *batch: Any, **keywords: Any) -> Any:  # type: ignore[override]
        if hasattr(state, _STATS):  # The batch holds these too, so the state may not donate them.
            state = state.replace(**{_STATS: _copied(getattr(state, _STATS))})
        return super().__call__(state, *batch, **keywords)


@jax.jit
def _copied(tree: Any) -> Any:
    return jax.tree.map(jax.numpy.copy, tree)
