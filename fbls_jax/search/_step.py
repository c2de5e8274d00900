"""The search's arguments, checked and made ready."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._tasks import task_mask_vector, without_absent
from fbls_jax.jacobian._jacobian import Jacobian, LatentUpdate
from fbls_jax.search._latent_models import LatentModel
from fbls_jax.search._memory import SearchMemory
from fbls_jax.search._pretrained import scale_heads, treated_as_trained


class Step(NamedTuple):
    """An update, made ready for a search.

    Attributes:
        jacobian: at the step's start.
        updates: with the new heads spared the ceiling. It may be a `LatentUpdate`.
        on_params: the same on the parameters.
        watched: the part of that which the radius limits.
        pretrained: the share of the shared parameters that are treated as trained.
        mask: the tasks to test.
        absent: those that are left out since their loss is NaN.
        finite: whether the others' losses are, and the update where it was pulled back.
    """

    jacobian: Jacobian
    updates: Any
    on_params: optax.Updates
    watched: optax.Updates
    pretrained: jax.Array
    mask: jax.Array
    absent: jax.Array
    finite: jax.Array

    @classmethod
    def of(
        cls,
        jac: Jacobian,
        updates: Any,
        task_mask: Any,
        memory: SearchMemory,
        pretrained: bool | None,
    ) -> Step:
        given = task_mask_vector(task_mask, jac.num_tasks, jac.losses)
        present = jnp.ones(jac.num_tasks, bool) if given is None else given
        mask, sound = without_absent(present, jnp.isnan(jac.values))
        tasks, share = (mask, present & ~mask), memory.pretrained
        finite = sound & jnp.isfinite(jac.values).all(where=mask)
        if isinstance(updates, LatentUpdate):  # The trials do not see the encoder's part.
            update, pulled = jac.pull_back(updates)
            return cls(jac, updates, update, update, share, *tasks, finite & pulled)
        heads = None
        if memory.looks_trained is not None:
            share, heads = treated_as_trained(memory.looks_trained, jac, pretrained)
        spared = scale_heads(updates, heads, jac, memory.limit / memory.ceiling)
        watched, share = scale_heads(updates, heads, jac, 0), share.astype(memory.size.dtype)
        return cls(jac, spared, spared, watched, share, *tasks, finite)


def check_inputs(updates: Any, params: Any, jacobian: Any, latent_model: LatentModel) -> Jacobian:
    if not isinstance(jacobian, Jacobian):
        raise ValueError(
            f"jacobian={jacobian!r:.60}, but the line search needs the Jacobian from fb.linearize: "
            "use fb.multitask, or call tx.update(jac, opt_state, params, jacobian=jac)."
        )
    if params is None:
        raise ValueError(
            "params=None, but the line search needs the parameters: call "
            "tx.update(jac, opt_state, params)."
        )
    leaves = jax.tree.leaves(updates)
    if any(isinstance(leaf, Jacobian) for leaf in leaves):
        raise ValueError(f"The line search must come last in the chain, but got updates={jacobian}")
    if isinstance(updates, LatentUpdate) != (latent_model == "identity"):
        raise ValueError(
            f'latent_model={latent_model!r} does not fit the updates: "identity", and no other '
            "model, goes with fb.min_norm(..., pull_back=False) and an optimiser that has no "
            'state, such as optax.sgd. After any other, use "secant" or "tangent".'
        )
    own = updates.heads if isinstance(updates, LatentUpdate) else updates
    given, expected = map(jax.tree.structure, (own, jacobian.params))
    if not operator.eq(given, expected):
        raise ValueError(
            f"updates has the structure {given}, but the Jacobian was taken at "
            f"{expected}. Give fb.linearize and tx.update the same "
            "params, and keep the line search outside optax.masked and optax.partition."
        )
    return jacobian
