"""Loading optimiser state that an earlier release saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax._base import _constants
from fbls_jax._base._matrices import Layout, split
from fbls_jax.search._linesearch import ScaleByLatentLinesearchState
from fbls_jax.search._memory import SearchMemory
from fbls_jax.transforms._balance import BalanceState
from fbls_jax.transforms._direction import ScaleByMatrixAdamState
from fbls_jax.transforms._eigenbasis import Side, change_basis
from fbls_jax.transforms._packing import MultitaskState, pack
from fbls_jax.transforms._state import CombineTasksState


def upgrade_state(saved: Any, tx: optax.GradientTransformation, params: Any) -> optax.OptState:
    """The state for `tx`, from a checkpoint of this release or any earlier one.

    Step counts, moments and the tasks' statistics carry over. An `fbls` run of release 0.1 resumes
    at a low rate, which the search then raises.

    Args:
        saved: the optimiser's state, as Orbax or `flax.serialization.msgpack_restore` reads it
            without a target.
        tx: the optimiser, built as for the run that saved it.
        params: the parameters of the same checkpoint.

    Returns:
        A state like that of `tx.init(params)`.
    """
    saved = jax.tree.map(lambda x: x["value"] if _is_boxed(x) else x, saved, is_leaf=_is_boxed)
    return _fill(tx.init(params), saved, "")


def _is_boxed(x: Any) -> bool:
    """Whether `x` is an NNX variable as Orbax saves it."""
    return isinstance(x, Mapping) and x.keys() == {"value"} and hasattr(x["value"], "shape")


def _fill(fresh: Any, saved: Any, where: str) -> Any:
    """`fresh` with the values of `saved`, which holds every container as a dict or a list."""
    if not jax.tree.leaves(fresh):
        return fresh
    if isinstance(fresh, jax.Array | np.ndarray):
        if (
            isinstance(saved, Mapping | list | tuple)
            or saved is None
            or np.shape(saved) != fresh.shape
        ):
            raise _mismatch(where, f"is not an array of shape {fresh.shape}")
        placed = isinstance(fresh, jax.Array) and fresh.committed
        return jnp.array(
            saved, fresh.dtype, device=getattr(fresh, "sharding", None) if placed else None
        )
    children, structure = jax.tree.flatten_with_path(fresh, is_leaf=lambda x: x is not fresh)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    boxed = names == ["value"] and hasattr(saved, "shape")
    entries = {"value": saved} if boxed else _entries(saved, where)
    if isinstance(fresh, MultitaskState) and "cycle" not in entries:
        return pack(_multitask_from_1(fresh.unpacked(), entries, where))
    if isinstance(fresh, MultitaskState) and _is_version_2(fresh, entries, where):
        return _multitask_from_2(fresh, entries, where)
    if isinstance(fresh, CombineTasksState) and _lacks(entries, fresh, "active"):
        entries = _weighting_from_1(fresh, entries, where)
    if isinstance(fresh, ScaleByLatentLinesearchState) and _lacks(entries, fresh, "steps"):
        entries = _search_from_1(fresh, entries, where)
    if isinstance(fresh, SearchMemory) and "new_heads" in entries:
        return _memory_from_2(fresh, _fill(_Memory2.like(fresh), entries, where))
    if isinstance(fresh, ScaleByMatrixAdamState) and "trained" in entries:
        return _direction_from_2(fresh, entries, where)
    if extra := [k for k, v in entries.items() if k not in names and jax.tree.leaves(v)]:
        raise _mismatch(where, f"has the entries {extra}, which this optimiser has no place for")
    filled = (
        _fill(x, entries.get(k), f"{where}/{k}") for k, (_, x) in zip(names, children, strict=True)
    )
    return jax.tree.unflatten(structure, filled)


def _lacks(saved: dict[str, Any], fresh: Any, field: str) -> bool:
    """Whether `fresh` keeps an array in a field that `saved` does not have."""
    return field not in saved and bool(jax.tree.leaves(getattr(fresh, field)))


def _entries(saved: Any, where: str) -> dict[str, Any]:
    if hasattr(saved, "_asdict"):
        saved = saved._asdict()
    if isinstance(saved, Mapping):
        return {str(key): value for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        return {str(i): value for i, value in enumerate(saved)}
    raise _mismatch(where, "is missing" if saved is None else "is not a dict or a list")


def _mismatch(where: str, fault: str) -> ValueError:
    return ValueError(
        f"saved{where} {fault}. Pass the optimiser's state alone, with the optimiser and the "
        "parameters of the run that saved it."
    )


class _Memory2(NamedTuple):
    """Version 2's `SearchMemory`."""

    radius: jax.Array
    ceiling: jax.Array
    size: jax.Array
    new_heads: jax.Array
    last_losses: jax.Array
    loss_jitter: jax.Array

    @classmethod
    def like(cls, memory: SearchMemory) -> _Memory2:
        one, losses = memory.ceiling, memory.last_losses
        return cls(one, one, one, one > 0, losses, losses)


def _memory_from_2(fresh: SearchMemory, old: _Memory2) -> SearchMemory:
    """Heads that were under the ceiling stay there until the limit has risen."""
    kept = {name: getattr(old, name) for name in ("ceiling", "size", "last_losses", "loss_jitter")}
    return fresh._replace(limit=jnp.where(old.new_heads, 1, old.ceiling), **kept)


def _is_version_2(fresh: MultitaskState, saved: dict[str, Any], where: str) -> bool:
    """Whether the stores are packed otherwise than today's."""
    if fresh.stores is None:
        return False
    stores = _entries(saved.get("stores"), f"{where}/stores")
    older = pack(_as_version_2(fresh.unpacked())).stores or {}
    shapes = [{k: np.shape(x) for k, x in s.items()} for s in (stores, older, fresh.stores)]
    return shapes[0] == shapes[1] != shapes[2]


def _as_version_2(state: MultitaskState) -> MultitaskState:
    weighting, kind = state.weighting, SearchMemory
    if isinstance(weighting.weighting_state, BalanceState):
        weighting = weighting._replace(weighting_state=())
    search = jax.tree.map(
        lambda x: _Memory2.like(x) if isinstance(x, kind) else x,
        state.search,
        is_leaf=lambda x: isinstance(x, kind),
    )
    return state._replace(weighting=weighting, search=search)


def _multitask_from_2(fresh: MultitaskState, saved: dict[str, Any], where: str) -> MultitaskState:
    """Version 2 had no `BalanceState`, and another memory of the search."""
    fresh = fresh.unpacked()
    old = _fill(pack(_as_version_2(fresh)), saved, where).unpacked()
    if isinstance(own := fresh.weighting.weighting_state, BalanceState):
        old = old._replace(weighting=old.weighting._replace(weighting_state=own))
    search = jax.tree.map(
        lambda new, x: _memory_from_2(new, x) if isinstance(new, SearchMemory) else x,
        fresh.search,
        old.search,
        is_leaf=lambda x: isinstance(x, SearchMemory),
    )
    return pack(old._replace(search=search))


def _direction_from_2(
    fresh: ScaleByMatrixAdamState, saved: dict[str, Any], where: str
) -> ScaleByMatrixAdamState:
    """Version 2 rotated whole sides of up to 256, and none in a large network.

    Where today's blocks differ, the moments go back to the array's own coordinates, and each block
    keeps its part of the covariance. The next search measures the floor anew.
    """
    names = "count", "mu", "nu"
    state = fresh._replace(
        **{k: _fill(getattr(fresh, k), saved.get(k), f"{where}/{k}") for k in names}
    )
    (mu, structure), nu = jax.tree.flatten(state.mu), jax.tree.leaves(state.nu)
    sides = {key: dict(own) for key, own in fresh.sides.items()}
    for key, own in _entries(saved.get("sides") or {}, f"{where}/sides").items():
        i, layout = int(key), Layout.guess(mu[int(key)].shape)
        for name, side in _entries(own, f"{where}/sides/{key}").items():
            old = Side(**{k: jnp.asarray(x) for k, x in _entries(side, where).items()})
            new = sides.get(key, {}).get(name)
            if new is not None and new.basis.shape == old.basis.shape:
                sides[key][name] = _fill(new, side, f"{where}/sides/{key}/{name}")
                continue
            mu[i] = change_basis(layout, {name: old.basis.mT}, mu[i])
            nu[i] = change_basis(layout, {name: old.basis.mT**2}, nu[i])
            if new is not None:
                width = new.basis.shape[-1]
                blocks = split(split(old.covariance, 1, width), 2, width)
                count = len(new.basis) // layout.shape[0]
                blocks = blocks.reshape(-1, count, count, width, width)
                diagonal = jnp.einsum("sbbij->sbij", blocks).reshape(new.basis.shape)
                sides[key][name] = new._replace(covariance=diagonal)
    mu, nu = (jax.tree.unflatten(structure, leaves) for leaves in (mu, nu))
    return state._replace(mu=mu, nu=nu, sides=sides)


def _weighting_from_1(
    fresh: CombineTasksState, saved: dict[str, Any], where: str
) -> dict[str, Any]:
    saved = {**saved, "active": fresh.active, "review": fresh.review}
    if isinstance(fresh.weighting_state, BalanceState):
        saved["weighting_state"] = fresh.weighting_state
    if fresh.history is not None:
        history = _entries(saved.get("history"), f"{where}/history")
        history.pop("phase", None)
        turn = np.int32(_constants.LONG_MEMORY * np.any(history.get("steps")))
        saved["history"] = {**history, "presence": fresh.history.presence, "turn": turn}
    return saved


def _search_from_1(
    fresh: ScaleByLatentLinesearchState, saved: dict[str, Any], where: str
) -> dict[str, Any]:
    saved = {**saved, "learning_rate": saved.get("step_size"), "steps": fresh.steps}
    if fresh.memory is not None:
        memory = _entries(saved.get("memory"), f"{where}/memory")
        saved["steps"], size = memory.pop("steps_taken"), memory.pop("start") * memory["ceiling"]
        saved["memory"] = {
            **memory,
            "size": size,
            "radius": 1,
            "new_heads": False,
        }
    return saved


def _multitask_from_1(fresh: MultitaskState, saved: dict[str, Any], where: str) -> MultitaskState:
    """Version 1's optimisers were chains of a weighting, an optimiser and a search."""
    if not saved.keys() <= {"0", "1", "2"}:
        raise _mismatch(where, f"has the entries {list(saved)}, and is no optimiser's state")
    weighting = _fill(fresh.weighting, saved.get("0"), f"{where}/0")
    search = _fill(fresh.search, saved.get("2"), f"{where}/2")
    adam = _entries(saved.get("1") or {}, f"{where}/1")
    if "mu" not in adam:
        optimizer = _fill(fresh.optimizer, adam, f"{where}/1")
        return fresh._replace(weighting=weighting, optimizer=optimizer, search=search)
    if search is None or search.memory is None:
        raise _mismatch(
            where, "is the state of fbls, and this optimiser has no search like its own"
        )
    kinds = ScaleByMatrixAdamState | optax.ScaleByAdamState

    def with_moments(state: Any) -> Any:
        if not isinstance(state, kinds):
            return state
        names = "count", "mu", "nu"
        return state._replace(
            **{k: _fill(getattr(state, k), adam.get(k), f"{where}/1/{k}") for k in names}
        )

    optimizer = jax.tree.map(with_moments, fresh.optimizer, is_leaf=lambda x: isinstance(x, kinds))
    # The ceiling bounded a rate in absolute units, and now bounds one relative to each array.
    low = search.memory.ceiling * _constants.LARGEST_CUT**2
    steps = jnp.array(adam["count"], jnp.int32)
    search = search._replace(
        steps=steps,
        memory=search.memory._replace(ceiling=low, size=jnp.copy(low), limit=jnp.ones_like(low)),
    )
    return fresh._replace(
        weighting=weighting, optimizer=optimizer, search=search, cycle=fresh.cycle.at[0].set(steps)
    )
