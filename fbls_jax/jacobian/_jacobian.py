"""The lazy Jacobian that `linearize` returns, and that chain elements query."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fbls_jax._base._checks import check_choice
from fbls_jax._base._programs import has_reverse_only_rule
from fbls_jax._base._tasks import task_names
from fbls_jax._base._trees import squared_norm, total
from fbls_jax.jacobian import _gramian, _rows
from fbls_jax.jacobian._blocks import Owned, Stack, scaled
from fbls_jax.jacobian._programs import reached_outputs

Space = Literal["latent", "parameter"]
Latent = list[jax.Array]

_MISUSE = (
    "A Jacobian is not a gradient: only fb.fbls, fb.multitask or a chain that starts with "
    "fb.min_norm can take one. To keep your optimiser, use fb.multitask(fb.balance_tasks(T), "
    "optimiser). To clip first, pass fbls(clip=...). For optax.partition, "
    "optax.masked or freezing, pass fbls(multipliers=...) or fbls(optimizer=...). For "
    "optax.MultiSteps use fb.microbatched. fbls already skips steps that are not finite, as "
    "optax.apply_if_finite would. In your own chain, put all these after fb.min_norm. Create the "
    "Jacobian inside the jitted step."
)


class LatentUpdate(NamedTuple):
    """An update whose encoder part is still in latent coordinates."""

    latent: Latent
    heads: chex.ArrayTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Jacobian:
    """The derivatives of each task's loss, factored at the latent. Made by `linearize`.

    It is not a pytree and lives for one traced step. A latent here is the list of the
    floating-point leaves of the encoder's output. Of its methods, only `task_gradients` will stay
    as it is from one release to the next.

    Attributes:
        losses: the losses, in the structure that the user's function gave them.
        values: the same as a vector, of at least float32.
        latent: the encoder's output; `None` if there is no encoder.
        reads_latent: for each task, whether its loss may depend on the latent. With no encoder,
            all do.
    """

    losses: Any
    values: jax.Array
    latent: Latent | None
    params: chex.ArrayTree
    axis_name: Hashable | None
    # encode(params) -> (latent, constants); evaluate(params, latent, constants) -> values
    encode: Callable[[Any], tuple[Latent, Any]]
    evaluate: Callable[[Any, Latent, Any], jax.Array]
    constants: Any
    encoder_vjp: Callable[[Latent], tuple[Any]]
    # heads_vjp(weights, masked) -> the cotangents of (latent, params)
    heads_vjp: Callable[[jax.Array, bool], tuple[Latent, Any]]
    latent_rows: list[_rows.Rows]
    # With no encoder these cost a backward pass per task, so they are traced only where they are
    # used, which may be inside a branch.
    head_rows: Callable[[], list[_rows.Rows]]
    reads_latent: np.ndarray

    @property
    def num_tasks(self) -> int:
        """The number of losses."""
        return len(self.values)

    def check_num_tasks(self, num_tasks: int) -> None:
        """Requires that an optimiser was built for this many losses."""
        if num_tasks != self.num_tasks:
            names = task_names(self.losses)
            raise ValueError(
                f"num_tasks={num_tasks}, but the Jacobian has {self.num_tasks} losses"
                f"{f', {names}' if names else ''}. If one is a total or a figure to log, return it "
                f"as an auxiliary output, with has_aux. If all are to be minimised, build the "
                f"optimiser with num_tasks={self.num_tasks}."
            )

    def psum(self, tree: Any) -> Any:
        """Sums over the devices of `axis_name`, if there is one."""
        return tree if self.axis_name is None else jax.lax.psum(tree, self.axis_name)

    def evaluate_whole(self, params: chex.ArrayTree) -> jax.Array:
        """With no encoder, the losses at other parameters."""
        return self.evaluate(params, [], self.constants)

    def task_gradients(self, space: Space) -> Any:
        """Each task's gradient, stacked on a leading axis. Complex ones point uphill, as in Optax.

        In parameter space this has the structure of `params`, with `None` for each leaf that the
        encoder does not read. Without an encoder every parameter is shared, in both spaces.
        """
        check_choice("space", space, ("latent", "parameter"))
        tasks, own = range(self.num_tasks), self.head_rows()
        leaves, structure = jax.tree.flatten(self.params)
        stacked: list[Any]
        if self.latent is None:
            stacked = [r.stack(tasks, p) for r, p in zip(own, leaves, strict=True)]
        else:
            latent = [r.stack(tasks, z) for r, z in zip(self.latent_rows, self.latent, strict=True)]
            if space == "latent":
                return _conj(latent)
            pulled = jax.tree.leaves(jax.vmap(self.encoder_vjp)(latent))
            stacked = [
                (gradient + rows.stack(tasks) if rows.blocks else gradient) if shared else None
                for gradient, rows, shared in zip(pulled, own, self.shared, strict=True)
            ]
        return _conj(self.psum(jax.tree.unflatten(structure, stacked)))

    @functools.cached_property
    def shared(self) -> list[bool]:
        """For each leaf of `params`, whether the encoder reads it."""
        if self.latent is None:
            return [True] * len(jax.tree.leaves(self.params))
        return reached_outputs(self.encoder_vjp, self.latent)

    @functools.cached_property
    def has_own_head(self) -> Any:
        """For each task, whether its head has parameters that no other task can read.

        A loss that does not read the latent, such as a weight penalty, is no task.
        """
        flags = np.zeros(self.num_tasks, bool)
        seen: Any = False  # In the values, where the blocks do not tell.
        if self.latent is not None:
            for rows, shared in zip(self.head_rows(), self.shared, strict=True):
                match [block for block in rows.blocks if self.reads_latent[[*block.tasks]].any()]:
                    case [Owned(mixture=None) as block] if not shared:
                        flags[[*block.tasks]] = True
                    case [Stack(value=stack)] if not shared and len(stack) == self.num_tasks:
                        used = (stack != 0).reshape(len(stack), -1) & self.reads_latent[:, None]
                        seen |= used.any(1) & (used.sum(0) <= 1).all()
        return flags | seen

    def reduce(
        self,
        space: Space,
        mask: jax.Array | None = None,
        turn: jax.Array | None = None,
        guarded: bool = True,
    ) -> tuple[jax.Array, Callable[..., chex.ArrayTree]]:
        """The Gram matrix, and `combine(weights, pull_back=True) -> gradient`.

        The weights apply to the shared parameters. The heads get their tasks' own gradients.
        `turn` allows sampled cosines, as in `weightings._gram.gramian`. Unless `guarded`, a masked
        task's NaN may reach the gradient.
        """
        check_choice("space", space, ("latent", "parameter"))
        present = jnp.asarray(np.ones(self.num_tasks) if mask is None else mask, bool)
        present = present.astype(self.values.dtype)
        leaves, structure = jax.tree.flatten(self.params)
        through_latent = space == "latent" and self.latent is not None
        rows = self._shared_rows(through_latent)
        own = [] if self.latent is None else self.head_rows()
        if mask is not None and guarded:
            rows, own = ([r.masked(present) for r in part] for part in (rows, own))
        gramian = _gramian.gramian(rows, present, turn)

        def heads(weights: jax.Array, i: int, start: jax.Array | None = None) -> jax.Array:
            """The gradient of leaf i that bypasses the latent, plus `start`, over all devices."""
            terms = [] if start is None else [start]
            if own[i].blocks:
                terms.append(own[i].weighted(weights if self.shared[i] else present))
            if not terms:
                return jnp.zeros_like(leaves[i])
            return _conj(self.psum(total(terms).astype(leaves[i].dtype)))

        def in_latent_space(weights: jax.Array, pull_back: bool = True) -> Any:
            assert self.latent is not None
            weights = scaled(present, weights)
            direction = [_weighted(r, weights, z) for r, z in zip(rows, self.latent, strict=True)]
            starts = jax.tree.leaves(self.encoder_vjp(direction)) if pull_back else []
            gradients = [
                heads(weights, i, starts[i] if pull_back and shared else None)
                for i, shared in enumerate(self.shared)
            ]
            gradient = jax.tree.unflatten(structure, gradients)
            return gradient if pull_back else LatentUpdate(_conj(direction), gradient)

        def in_parameter_space(weights: jax.Array, pull_back: bool = True) -> Any:
            weights = scaled(present, weights)
            gradients = [
                _conj(_weighted(rows[i], weights, leaves[i])) if shared else heads(weights, i)
                for i, shared in enumerate(self.shared)
            ]
            return jax.tree.unflatten(structure, gradients)

        if through_latent:
            return self.psum(gramian), in_latent_space
        return gramian, in_parameter_space

    def weighted_gradient(self, weights: jax.Array, masked: bool, pull_back: bool = True) -> Any:
        """The gradient of Σ weights[t]·Lₜ, heads included, from one ordinary backward pass.

        A mean over no rows adds nothing. With `masked`, a weight of zero removes even a NaN.
        """
        latent, gradient = self.heads_vjp(weights.astype(self.values.dtype), masked)
        if self.latent is not None and not pull_back:
            return _conj(LatentUpdate(latent, self.psum(gradient)))
        if self.latent is not None:
            gradient = optax.tree.add(gradient, *self.encoder_vjp(latent))
        return _conj(self.psum(gradient))

    def _shared_rows(self, through_latent: bool) -> list[_rows.Rows]:
        """The gradients that the weights apply to: the latent's, or each parameter's if shared."""
        if through_latent:
            return self.latent_rows
        if self.latent is None and self.axis_name is None:
            return self.head_rows()
        tasks = tuple(range(self.num_tasks))
        stacked = iter(jax.tree.leaves(_conj(self.task_gradients("parameter"))))
        return [_rows.Rows((Stack(next(stacked), tasks),) if x else ()) for x in self.shared]

    def pull_back(self, update: LatentUpdate) -> tuple[chex.ArrayTree, jax.Array]:
        """Maps an update onto the parameters with one encoder `vjp`, and says if that is finite."""
        if self.latent is None:
            return update.heads, jnp.asarray(True)
        (shared,) = self.encoder_vjp(_conj(optax.tree.cast_like(update.latent, self.latent)))
        read = jax.tree.unflatten(jax.tree.structure(self.params), self.shared)
        pulled = jax.tree.map(lambda g, is_read: self.psum(g) if is_read else None, shared, read)
        summed = jax.tree.map(lambda u, g: u if g is None else u + _conj(g), update.heads, pulled)
        return summed, jnp.isfinite(squared_norm(pulled))

    def push_forward(self, updates: chex.ArrayTree) -> Latent:
        """The latent's derivative along `updates`, from one `jax.jvp` of the encoder."""
        tangent = optax.tree.cast_like(updates, self.params)
        return jax.jvp(lambda p: self.encode(p)[0], (self.params,), (tangent,))[1]

    def slopes(self, latent_tangent: Latent, params_tangent: chex.ArrayTree) -> jax.Array:
        """Each loss's derivative when the latent and the heads' parameters move as given."""
        tangents = [*latent_tangent, *jax.tree.leaves(params_tangent)]
        rows = [*self.latent_rows, *self.head_rows()]
        return self.psum(_rows.slopes(rows, tangents, jnp.zeros_like(self.values)))

    def forward_slopes(self, tangent: chex.ArrayTree, mask: jax.Array | None = None) -> jax.Array:
        """`slopes` with no encoder, from one forward pass for all the tasks if JAX allows one."""
        losses = self.evaluate_whole
        if has_reverse_only_rule(losses, self.params):
            return self.slopes([], tangent)
        _, slopes = jax.jvp(losses, (self.params,), (optax.tree.cast_like(tangent, self.params),))
        # Forward mode meets 0·∞ where reverse mode does not, as in the root of a ReLU.
        sound = jnp.isfinite(slopes).all(where=mask)
        return jax.lax.cond(sound, lambda: slopes, lambda: self.slopes([], tangent))

    def __repr__(self) -> str:
        # Errors from `jax.tree.map` and `jax.jit` quote this.
        return f"<Jacobian of {self.num_tasks} tasks. {_MISUSE}>"

    def __contains__(self, key: Any) -> bool:
        # `TrainState.apply_gradients` looks for its FP8 collection before it calls the optimiser.
        return False

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"`updates` is a Jacobian where an array was expected. {_MISUSE}")

    __array__ = __neg__ = __abs__ = __pow__ = __truediv__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = astype = conj = _refuse
    real = __jax_array__ = property(_refuse)


def _weighted(rows: _rows.Rows, weights: jax.Array, like: jax.Array) -> jax.Array:
    return rows.weighted(weights).astype(like.dtype) if rows.blocks else jnp.zeros_like(like)


def _conj(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, tree)
