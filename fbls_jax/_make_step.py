"""The compiled training step, which picks between its two programs on the host."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax

from fbls_jax._base._cycle import is_due
from fbls_jax._base._tasks import task_mask_vector
from fbls_jax._base._trees import find_states
from fbls_jax.jacobian._jacobian import Jacobian
from fbls_jax.jacobian._linearize import linearize, linearize_losses
from fbls_jax.transforms._packing import MultitaskState

HasAux = bool | Literal["encoder", "heads"]


class TrainStep:
    """Calls the searching program when a search is due, and else the one that has no branch.

    It counts the steps on the host. The count is read from the device only when the optimiser's
    state is not the one that the last call returned, as at the start or after a restore.
    """

    def __init__(
        self, fn: Callable[..., Any], cycle_of: Callable[[Any], Any], **jit_options: Any
    ) -> None:
        """Wraps `fn(search, *args)`. `cycle_of` finds the `cycle` in its inputs or outputs."""
        self._programs = {
            search: jax.jit(functools.partial(fn, search), **jit_options)
            for search in (False, True, None)
        }
        self._cycle_of = cycle_of
        self._returned: Callable[[], Any] = lambda: None
        self._count, self._search_every = 0, 1

    def program(self, search: bool) -> Any:
        """One of the two jitted functions, for example to lower it."""
        return self._programs[search]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        cycle = self._cycle_of(args)
        if cycle is None or cycle.ndim != 1 or isinstance(cycle, jax.core.Tracer):
            return self._programs[None](*args, **keywords)
        fresh = cycle is not self._returned()
        if fresh:
            self._count, self._search_every = np.asarray(cycle).tolist()
        search = bool(is_due(self._count, self._search_every))
        outputs = self._programs[search](*args, **keywords)
        self._count += 1
        cycle = self._cycle_of(outputs)
        if fresh:  # The optimiser may have been built anew, with another period.
            self._search_every = np.asarray(cycle)[1].item()
        self._returned = weakref.ref(cycle)
        return outputs


def find_cycle(state: Any) -> Any:
    """The `cycle` of the `MultitaskState` in `state`, if there is one."""
    found = [state] if isinstance(state, MultitaskState) else find_states(state, MultitaskState)
    return found[0].cycle if found else None


class Model(NamedTuple):
    """A user's functions, which take the batch as their last arguments."""

    encoder_fn: Callable[..., Any] | None
    heads_fn: Callable[..., Any]
    has_aux: HasAux
    task_mask_fn: Callable[..., Any] | None
    jacrev: bool

    @classmethod
    def of(cls, fns: Sequence[Any], *options: Any) -> Model:
        """From one loss function, or from an encoder and heads. `None` stands for no function."""
        fns = [fn for fn in fns if fn is not None]
        if not 1 <= len(fns) <= 2 or not callable(fns[-1]):
            raise TypeError(
                f"make_step was given {[type(fn).__name__ for fn in fns]} for its functions: pass "
                "loss_fn, or encoder_fn and heads_fn, and then its other arguments."
            )
        return cls(fns[0] if len(fns) == 2 else None, fns[-1], *options)

    def linearize(
        self,
        params: Any,
        batch: Sequence[Any],
        keywords: dict[str, Any],
        using: tuple[Callable[..., Any], Callable[..., Any]] = (linearize, linearize_losses),
        **options: Any,
    ) -> tuple[Jacobian, dict[str, Any], tuple[Any, ...]]:
        """The Jacobian, the optimiser's extra arguments, and the losses with any `aux`."""
        keywords = dict(keywords)
        extra = keywords.pop("extra_args", {})
        options |= {"loss_scale": keywords.pop("loss_scale", None), "jacrev": self.jacrev}

        def on_batch(fn: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: fn(*args, *batch, **keywords)

        fns = [on_batch(fn) for fn in (self.encoder_fn, self.heads_fn) if fn is not None]
        losses, jac, *aux = using[len(fns) == 1](*fns, params, has_aux=self.has_aux, **options)
        mask = self.task_mask_fn and on_batch(self.task_mask_fn)()
        present = task_mask_vector(mask, jac.num_tasks, losses)
        value = jac.values.sum(where=present)
        return jac, {"task_mask": mask, "value": value, **extra}, (losses, *aux)


def apply_jacobian(
    tx: optax.GradientTransformation, jac: Jacobian, opt_state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """The parameters and the optimiser's state after a step."""
    takes_mask = isinstance(tx, optax.GradientTransformationExtraArgs)
    if extra.get("task_mask") is not None and not takes_mask:
        raise ValueError(
            "tx takes no extra arguments, so it would ignore the task mask. Remove the wrapper, "
            "such as optax.lookahead, or make a masked task's loss a mean over no rows."
        )
    update = optax.with_extra_args_support(tx).update
    updates, opt_state = update(jac, opt_state, params, jacobian=jac, **extra)
    return optax.apply_updates(params, updates), opt_state


def make_step(
    encoder_fn: Callable[..., Any] | None = None,
    heads_fn: Any = None,
    tx: optax.GradientTransformation | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    has_aux: HasAux = False,
    task_mask_fn: Callable[..., Any] | None = None,
    donate: bool = True,
    jacrev: bool = False,
    **jit_options: Any,
) -> TrainStep:
    """Compiles a training step that never makes the host wait for the device between searches.

    Call it as `make_step(loss_fn, tx)`, where `loss_fn(params, *batch) -> losses` marks its latent
    with `shared` if it has one; or as `make_step(encoder_fn, heads_fn, tx)`.

    Args:
        encoder_fn: `encoder_fn(params, *batch) -> z`; or the one loss function.
        heads_fn: `heads_fn(params, z, *batch) -> losses`.
        tx: any transformation that takes a Jacobian, such as `fbls`.
        loss_fn: the one loss function, by keyword.
        has_aux: as for `linearize` or `linearize_losses`.
        task_mask_fn: `task_mask_fn(*batch)` is false for each task to leave out of the step.
        donate: reuse the memory of the `params` and `opt_state` passed in, which deletes them.
        jacrev: as for `linearize`.
        **jit_options: for `jax.jit`, such as `in_shardings` and `out_shardings`.

    Returns:
        `step(params, opt_state, *batch) -> (params, opt_state, losses)`, and then `aux` with
        `has_aux`. The batch is any arrays or pytrees, by position or by keyword. The keyword
        `extra_args` is a dict for the optimiser, whose `value` is by default the losses' sum.
        The keyword `loss_scale` is as for `linearize`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fbls_jax import fbls_sgd
        >>> tx, x = fbls_sgd(2, 0.25), jnp.array(3.0)
        >>> step = make_step(lambda x, target: (x - target) ** 2, tx)
        >>> x, opt_state, losses = step(x, tx.init(x), jnp.array([0.0, 1.0]))
        >>> print(x, losses)
        2.0 [9. 4.]
    """
    *fns, optimizer = (loss_fn, encoder_fn, heads_fn, tx)[: 3 if tx is None else 4]
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "make_step has no optimiser from Optax: call make_step(loss_fn, tx). For an "
            "nnx.Optimizer use fb.nnx.make_step, and for a TrainState fb.linen.make_step."
        )
    model = Model.of(fns, has_aux, task_mask_fn, jacrev)

    def step(search: Any, params: Any, opt_state: Any, /, *batch: Any, **keywords: Any) -> Any:
        trained = params.fast if isinstance(params, optax.LookaheadParams) else params
        jac, extra, outputs = model.linearize(trained, batch, keywords)
        return *apply_jacobian(optimizer, jac, opt_state, params, search=search, **extra), *outputs

    options = {"donate_argnums": (0, 1) if donate else (), **jit_options}
    return TrainStep(step, lambda args: find_cycle(args[1]), **options)
