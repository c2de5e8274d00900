"""Multi-task optimisation for JAX, as pure Optax transformations."""

import importlib
from types import ModuleType

from fbls_jax import weightings
from fbls_jax._aliases import fbls, fbls_sgd, mgda_backtracking
from fbls_jax._base._cycle import periodic
from fbls_jax._make_step import TrainStep, make_step
from fbls_jax._upgrade import upgrade_state
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._linearize import linearize, linearize_losses
from fbls_jax.jacobian._marks import shared
from fbls_jax.jacobian._microbatch import microbatched
from fbls_jax.search._backtracking import SearchStatus
from fbls_jax.search._linesearch import (
    ScaleByLatentLinesearchState,
    scale_by_latent_linesearch,
)
from fbls_jax.search._schedules import warmup_schedule
from fbls_jax.transforms._balance import balance_tasks
from fbls_jax.transforms._combine import CombineTasksState, combine_tasks, min_norm
from fbls_jax.transforms._diagnostics import diagnostics
from fbls_jax.transforms._direction import ScaleByMatrixAdamState, scale_by_matrix_adam
from fbls_jax.transforms._groups import decay_moving_weights, scale_by_multipliers
from fbls_jax.transforms._multitask import multitask
from fbls_jax.transforms._packing import MultitaskState
from fbls_jax.transforms._size import ScaleByInitialSizeState, scale_by_initial_size
from fbls_jax.transforms._skip import skip_nonfinite
from fbls_jax.weightings._frank_wolfe import FrankWolfeInfo, frank_wolfe

__all__ = [
    "CombineTasksState",
    "FrankWolfeInfo",
    "Jacobian",
    "MultitaskState",
    "ScaleByInitialSizeState",
    "ScaleByLatentLinesearchState",
    "ScaleByMatrixAdamState",
    "SearchStatus",
    "TrainStep",
    "balance_tasks",
    "combine_tasks",
    "decay_moving_weights",
    "diagnostics",
    "fbls",
    "fbls_sgd",
    "frank_wolfe",
    "linearize",
    "linearize_losses",
    "make_step",
    "mgda_backtracking",
    "microbatched",
    "min_norm",
    "multitask",
    "periodic",
    "scale_by_initial_size",
    "scale_by_latent_linesearch",
    "scale_by_matrix_adam",
    "scale_by_multipliers",
    "shared",
    "skip_nonfinite",
    "upgrade_state",
    "warmup_schedule",
    "weightings",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that the optimisers neither wait for Flax nor break with it.
    if name in ("linen", "models", "nnx", "pareto"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
