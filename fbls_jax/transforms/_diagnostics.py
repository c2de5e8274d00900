"""Reading an optimiser's state, for logging."""

from typing import Any

import jax
import optax

from fbls_jax._base._tasks import task_names
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.search._linesearch import ScaleByLatentLinesearchState
from fbls_jax.transforms._combine import CombineTasksState


def find_states(opt_state: optax.OptState, kind: type) -> list[Any]:
    """The states of one kind, wherever they are nested."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def diagnostics(opt_state: optax.OptState, losses: Any = None) -> dict[str, Any]:
    """What the last step did, from the state of any chain. Works under `jit`, `vmap` and `scan`.

    Args:
        opt_state: the optimiser's state.
        losses: if this is the dict of losses, the weights come back under its names.

    Returns:
        A dict. A task weighting contributes `weights`, `stationarity` and `nonfinite_count`. A
        search contributes `step_size`, `num_trials`, `accepted` and `status`, a `SearchStatus`.
    """
    report: dict[str, Any] = {}
    names = task_names(losses)
    for state in find_states(opt_state, CombineTasksState):
        weights = state.weights[...]
        if names is not None:
            weights = dict(zip(names, jax.numpy.unstack(weights, axis=-1), strict=True))
        report |= {
            "weights": weights,
            "stationarity": state.stationarity[...],
            "nonfinite_count": state.nonfinite_count[...],
        }
    for state in find_states(opt_state, ScaleByLatentLinesearchState):
        report |= {
            "step_size": state.step_size[...],
            "num_trials": state.num_trials[...],
            "accepted": state.status[...] == SearchStatus.ACCEPTED,
            "status": state.status[...],
        }
    if not report:
        raise ValueError(
            f"opt_state={jax.tree.structure(opt_state)} holds no task weighting and no search: "
            "pass the state of a chain that has fb.min_norm or fb.scale_by_latent_linesearch."
        )
    return report
