"""The state of `multitask`, whose small arrays are stored as three.

The host pays for each array on every call. Stored apart, the two dozen counts and statistics of
`fbls` would take longer to hand to a GPU than a small network's whole step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax.transforms._state import CombineTasksState


class PackedReal(NamedTuple):
    """Marks the place of the next entry of `reals`. It has no field, so any checkpoint holds it."""


class PackedInteger(NamedTuple):
    """Marks the place of the next entry of `integers`."""


class PackedFlag(NamedTuple):
    """The same, for a boolean."""


class PackedReals(NamedTuple):
    """Marks the place of the next row of `per_task`."""


class PackedFlags(NamedTuple):
    """The same, for booleans."""


_STORES = {
    PackedReal: "reals",
    PackedInteger: "integers",
    PackedFlag: "integers",
    PackedReals: "per_task",
    PackedFlags: "per_task",
}


class MultitaskState(NamedTuple):
    """State of `multitask`. Read `weighting`, `search` and `skipped_in_a_row` from `unpacked()`.

    Attributes:
        weighting: the task weighting's state.
        optimizer: the optimiser's.
        search: the search's, or `None`.
        remainders: what rounding has withheld from each half-precision parameter.
        cycle: the calls of `update` so far, and `search_every`. They say which steps search.
        skipped_in_a_row: the steps since the parameters last moved.
        stores: the scalars and per-task vectors of those three fields, stacked in their order. A
            few arrays cost far less to pass to a device than many.
    """

    weighting: CombineTasksState
    optimizer: optax.OptState
    search: optax.OptState
    remainders: dict[str, jax.Array]
    cycle: jax.Array
    skipped_in_a_row: Any
    stores: dict[str, jax.Array] | None = None

    def unpacked(self) -> MultitaskState:
        """The same state with every array in its own field, and no `stores`."""
        if self.stores is None:
            return self
        stores = {name: store[...] for name, store in self.stores.items()}
        entries = {name: iter(parts) for name, parts in _unstack(stores).items()}

        def fill(x: Any) -> Any:
            if not _is_marker(x):
                return x
            value = next(entries[_STORES[type(x)]])
            return value != 0 if isinstance(x, PackedFlag | PackedFlags) else value

        small = self.weighting, self.search, self.skipped_in_a_row
        return _with_small(self, jax.tree.map(fill, small, is_leaf=_is_marker), None)


def pack(state: MultitaskState) -> MultitaskState:
    """The inverse of `unpacked`."""
    real, tasks = state.weighting.weights.dtype, state.weighting.weights.shape
    integer, flag = jnp.dtype(jnp.int32), jnp.dtype(bool)
    markers = {
        (real, ()): PackedReal,
        (integer, ()): PackedInteger,
        (flag, ()): PackedFlag,
        (real, tasks): PackedReals,
        (flag, tasks): PackedFlags,
    }
    entries: dict[str, list[jax.Array]] = {name: [] for name in _STORES.values()}

    def mark(x: Any) -> Any:
        marker = markers.get((jax.typeof(x).dtype, jnp.shape(x)))
        if marker is None:
            return x
        entries[_STORES[marker]].append(x)
        return marker()

    small = jax.tree.map(mark, (state.weighting, state.search, state.skipped_in_a_row))
    return _with_small(state, small, {name: jnp.stack(parts) for name, parts in entries.items()})


def unpack_all(opt_state: optax.OptState) -> optax.OptState:
    """Unpacks each `MultitaskState`, wherever it is nested."""
    return jax.tree.map(
        lambda x: x.unpacked() if isinstance(x, MultitaskState) else x,
        opt_state,
        is_leaf=lambda x: isinstance(x, MultitaskState),
    )


@jax.jit
def _unstack(stores: dict[str, jax.Array]) -> dict[str, tuple[jax.Array, ...]]:
    """Counts the axes from the end, as `vmap` and `scan` put theirs first."""
    return {k: jnp.unstack(x, axis=-2 if k == "per_task" else -1) for k, x in stores.items()}


def _is_marker(x: Any) -> bool:
    return type(x) in _STORES


def _with_small(state: MultitaskState, small: Any, stores: Any) -> MultitaskState:
    weighting, search, skipped = small
    return state._replace(
        weighting=weighting, search=search, skipped_in_a_row=skipped, stores=stores
    )
