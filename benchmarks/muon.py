"""Optax's Muon, told which arrays of the benchmarks' networks are inner matrices."""

from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers


def dimension_numbers(params: Any) -> Any:
    """How to read each kernel as a matrix. Vectors, embeddings and output layers get `None`."""

    def choose(path: Any, array: Any) -> MuonDimensionNumbers | None:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        last_of_head = names[0].startswith("tower") and names[1] == max(params[names[0]])
        if not names[-1].startswith("kernel") or names[0] == "outputs" or last_of_head:
            return None
        if any(name.startswith("MultiHead") for name in names):
            axes = ((0, 1), 2) if names[-2] == "out" else (0, (1, 2))
            return MuonDimensionNumbers(*axes)
        # A convolution; or a matrix, whose leading axis, if any, stacks layers or heads.
        return MuonDimensionNumbers((0, 1, 2) if array.ndim == 4 else -2, -1)

    return jax.tree.map_with_path(choose, params)


def muon(learning_rate: Any, params: Any, **options: Any) -> optax.GradientTransformation:
    """Muon on inner matrices and Adam on the rest, scaled so that one rate suits both."""
    return optax.contrib.muon(
        learning_rate,
        muon_weight_dimension_numbers=dimension_numbers(params),
        consistent_rms=0.2,
        **options,
    )
