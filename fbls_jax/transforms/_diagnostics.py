"""Reading an optimiser's state, for logging."""

from typing import Any

import jax
import optax

from fbls_jax._base._tasks import task_names
from fbls_jax._base._trees import find_states
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.search._linesearch import ScaleByLatentLinesearchState
from fbls_jax.transforms._combine import CombineTasksState
from fbls_jax.transforms._packing import MultitaskState, unpack_all


def diagnostics(opt_state: optax.OptState, losses: Any = None) -> dict[str, Any]:
    """What the last step did, from the state of any chain. Works under `jit`, `vmap` and `scan`.

    Args:
        opt_state: the optimiser's state.
        losses: if this is the dict of losses, the per-task figures come back under its names.

    Returns:
        A dict. A task weighting contributes `weights`, `stationarity` and `nonfinite_count`, and
        under running normalisation `gradient_norms`, the tasks' running means. A search contributes
        `step_size`, `learning_rate`, `num_trials`, `accepted` and `status`, a `SearchStatus`;
        in `fbls` also `pretrained`, the share of the shared parameters treated as trained.
        `multitask` and the ready-made optimisers contribute `skipped_in_a_row`.
    """
    report: dict[str, Any] = {}
    names, opt_state = task_names(losses), unpack_all(opt_state)

    def named(values: jax.Array) -> Any:
        return (
            dict(zip(names, jax.numpy.unstack(values, axis=-1), strict=True)) if names else values
        )

    for state in find_states(opt_state, CombineTasksState):
        if state.history is not None:
            report["gradient_norms"] = named(state.history.mean_norms[...])
        report |= {
            "weights": named(state.weights[...]),
            "stationarity": state.stationarity[...],
            "nonfinite_count": state.nonfinite_count[...],
        }
    for state in find_states(opt_state, ScaleByLatentLinesearchState):
        report |= {
            "step_size": state.step_size[...],
            "learning_rate": state.learning_rate[...],
            "num_trials": state.num_trials[...],
            "accepted": state.status[...] == SearchStatus.ACCEPTED,
            "status": state.status[...],
        }
        if state.memory is not None and state.memory.looks_trained is not None:
            report["pretrained"] = state.memory.pretrained[...]
    for state in find_states(opt_state, MultitaskState):
        report["skipped_in_a_row"] = state.skipped_in_a_row[...]
    if not report:
        raise ValueError(
            f"opt_state={jax.tree.structure(opt_state)} holds no task weighting and no search: "
            "pass the state of a chain that has fb.min_norm or fb.scale_by_latent_linesearch."
        )
    return report
