"""The compiled training step, which picks between its two programs on the host."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import optax

from fbls_jax._base._trees import find_states
from fbls_jax.jacobian._linearize import linearize, linearize_losses
from fbls_jax.search._memory import is_due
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
        """Wraps `fn(*args, search=...)`. `cycle_of` finds the `cycle` in its inputs or outputs."""
        self._programs = {
            search: jax.jit(functools.partial(fn, search=search), **jit_options)
            for search in (False, True, None)
        }
        self._cycle_of = cycle_of
        self._returned: Callable[[], Any] = lambda: None
        self._count, self._search_every = 0, 1

    def program(self, search: bool) -> Any:
        """One of the two jitted functions, for example to lower it."""
        return self._programs[search]

    def __call__(self, *args: Any) -> Any:
        cycle = self._cycle_of(args)
        if cycle is None or cycle.ndim != 1 or isinstance(cycle, jax.core.Tracer):
            return self._programs[None](*args)
        fresh = cycle is not self._returned()
        if fresh:
            self._count, self._search_every = np.asarray(cycle).tolist()
        outputs = self._programs[is_due(self._count, self._search_every)](*args)  # type: ignore[index]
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


def linearize_batch(
    encoder_fn: Callable[..., Any] | None,
    heads_fn: Callable[..., Any],
    params: Any,
    batch: tuple[Any, ...],
    *,
    using: tuple[Callable[..., Any], Callable[..., Any]] = (linearize, linearize_losses),
    **options: Any,
) -> tuple[Any, ...]:
    """`linearize` or `linearize_losses`, for functions that take the batch as last arguments."""
    if encoder_fn is None:
        return using[1](lambda p: heads_fn(p, *batch), params, **options)
    return using[0](
        lambda p: encoder_fn(p, *batch), lambda p, z: heads_fn(p, z, *batch), params, **options
    )


def make_step(
    encoder_fn: Callable[..., Any] | None,
    heads_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: HasAux = False,
    task_mask_fn: Callable[..., Any] | None = None,
    donate: bool = True,
    **jit_options: Any,
) -> TrainStep:
    """Compiles a training step that never makes the host wait for the device between searches.

    Args:
        encoder_fn: `encoder_fn(params, *batch) -> z`, or `None` for a model with no encoder.
        heads_fn: `heads_fn(params, z, *batch) -> losses`; with no encoder it takes no `z`.
        tx: any transformation that takes a Jacobian, such as `fbls`.
        has_aux: as for `linearize`.
        task_mask_fn: `task_mask_fn(*batch)` is false for each task to leave out of the step.
        donate: reuse the memory of the `params` and `opt_state` passed in, which deletes them.
        **jit_options: for `jax.jit`, such as `in_shardings` and `out_shardings`.

    Returns:
        `step(params, opt_state, *batch) -> (params, opt_state, losses)`, and then `aux` with
        `has_aux`. The batch is any arrays or pytrees, such as data, keys and batch statistics.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fbls_jax import fbls_sgd
        >>> tx, x = fbls_sgd(2, 0.25), jnp.array(3.0)
        >>> step = make_step(None, lambda x, target: (x - target) ** 2, tx)
        >>> x, opt_state, losses = step(x, tx.init(x), jnp.array([0.0, 1.0]))
        >>> print(x, losses)
        2.0 [9. 4.]
    """
    update = optax.with_extra_args_support(tx).update

    def step(params: Any, opt_state: Any, *batch: Any, search: bool | None) -> tuple[Any, ...]:
        losses, jac, *aux = linearize_batch(encoder_fn, heads_fn, params, batch, has_aux=has_aux)
        mask = task_mask_fn(*batch) if task_mask_fn else None
        updates, opt_state = update(
            jac, opt_state, params, jacobian=jac, task_mask=mask, search=search
        )
        return optax.apply_updates(params, updates), opt_state, losses, *aux

    options = {"donate_argnums": (0, 1) if donate else (), **jit_options}
    return TrainStep(step, lambda args: find_cycle(args[1]), **options)
