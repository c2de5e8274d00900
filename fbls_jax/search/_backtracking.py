"""One backtracking search, on a model of the line and then, if asked, on the real encoder."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._programs import entries
from fbls_jax.search._latent_models import Line

_ENTRIES_PER_WAIT = 2**29  # About what a GPU computes in the time of one wait for the host.


class SearchStatus(enum.IntEnum):
    """How a search ended. With any status but `ACCEPTED` the parameters did not move."""

    ACCEPTED = 0
    """The step passed; or no search was due, and the remembered size was used."""
    OUT_OF_TRIALS = 1
    """No trial passed. Lower `max_learning_rate` or raise `max_backtracking_steps`."""
    NOT_DESCENT = 2
    """The update points uphill. Is its sign flipped? Is the point Pareto stationary?"""
    UNVERIFIED = 3
    """A step passed on the latent model, and none on the real encoder."""
    NONFINITE = 4
    """A loss, a gradient or the rate was NaN or infinite."""
    NO_STEP = 5
    """The gradient or the rate was zero. Is every task masked, or has the schedule ended?"""


def is_refusal(status: jax.Array) -> jax.Array:
    """Whether a search tested the step, and found it wanting."""
    return (status == SearchStatus.OUT_OF_TRIALS) | (status == SearchStatus.NOT_DESCENT)


class Outcome(NamedTuple):
    """Where a search stands: the size to try next or the one accepted, and the last losses."""

    step_size: jax.Array
    losses: jax.Array
    num_trials: jax.Array
    status: jax.Array

    def marked(self, status: SearchStatus | jax.Array, where: jax.Array | bool) -> Outcome:
        """With `status`, if `where` is true."""
        return self._replace(status=jnp.where(where, jnp.int32(status), self.status))


class Backtracking(NamedTuple):
    """The settings of a search, named as in `scale_by_latent_linesearch`."""

    slope_rtol: float
    decrease_factor: float
    max_backtracking_steps: int
    verify: bool
    monotone: bool

    def search(self, line: Line, first: Outcome, mask: jax.Array, slack: jax.Array) -> Outcome:
        """Backtracks from `first`, which holds the current losses, testing the tasks in `mask`."""
        slopes = jnp.where(mask, line.slopes, 0)
        lenient = (slopes < 0).any() & (not self.monotone)
        share = jnp.where(slopes < 0, self.slope_rtol, jnp.where(lenient, 2 - self.slope_rtol, 0))
        uphill = ~lenient & ((slopes > 0) & (slack == 0)).any()
        if not self.monotone:
            # A task with no gradient has no scale by which to judge a rise.
            slack = jnp.where(slopes == 0, jnp.inf, slack + line.rounding * abs(first.losses))

        def passes(size: jax.Array, losses: jax.Array, base: jax.Array | int) -> jax.Array:
            bounds = (first.losses - base) + size * share * slopes + slack
            return (jnp.isfinite(losses) & (losses - base <= bounds)).all(where=mask)

        outcome = (
            first.marked(SearchStatus.OUT_OF_TRIALS, True)
            .marked(SearchStatus.NOT_DESCENT, uphill)
            .marked(SearchStatus.NONFINITE, ~jnp.isfinite(slopes + first.losses).all(where=mask))
        )
        on_model = functools.partial(passes, base=0)
        outcome = self._loop(line.losses_at, on_model, outcome, SearchStatus.OUT_OF_TRIALS)
        if not self.verify:
            return outcome
        # Compares changes, so that a step too small to alter a loss does not pass by rounding.
        for_real = functools.partial(passes, base=first.losses)
        outcome = outcome.marked(SearchStatus.UNVERIFIED, outcome.status == SearchStatus.ACCEPTED)
        return self._loop(line.real_losses_at, for_real, outcome, SearchStatus.UNVERIFIED)

    def _loop(
        self,
        losses_at: Callable[[jax.Array], jax.Array],
        passes: Callable[[jax.Array, jax.Array], jax.Array],
        start: Outcome,
        pending: SearchStatus,
    ) -> Outcome:
        """While the status is `pending`, shrinks the step until it passes or the trials run out."""
        most = self.max_backtracking_steps
        limit = start.num_trials + most

        def trial(size: jax.Array) -> tuple[jax.Array, jax.Array]:
            losses = losses_at(size)
            return losses, passes(size, losses)

        def turn(width: int, state: Outcome) -> Outcome:
            sizes = [state.step_size]
            for _ in range(width):
                sizes.append((self.decrease_factor * sizes[-1]).astype(sizes[0].dtype))
            if width == 1:
                losses, passed = (x[None] for x in trial(sizes[0]))
            else:
                losses, passed = jax.vmap(trial)(jnp.stack(sizes[:-1]))
            passed &= jnp.arange(width) < limit - state.num_trials
            found, left = passed.any(), jnp.minimum(limit - state.num_trials, width)
            used = jnp.where(found, passed.argmax() + 1, left).astype(state.num_trials.dtype)
            size = jnp.stack(sizes)[used - found]
            state = Outcome(size, losses[used - 1], state.num_trials + used, state.status)
            return state.marked(SearchStatus.ACCEPTED, found)

        def loop(width: int) -> Outcome:
            if width == most:
                return optax.tree.where(start.status == pending, turn(width, start), start)
            return jax.lax.while_loop(
                lambda state: (state.status == pending) & (state.num_trials < limit),
                functools.partial(turn, width),
                start,
            )

        widths = trials_at_once(losses_at, start.step_size, most)
        if len(set(widths.values())) == 1:
            return loop(widths["cpu"])
        loops = {platform: functools.partial(loop, width) for platform, width in widths.items()}
        return jax.lax.platform_dependent(**loops)


def trials_at_once(losses_at: Callable[..., Any], size: jax.Array, most: int) -> dict[str, int]:
    """How many sizes to try in a turn of the loop, by platform. An accelerator waits at each."""
    width = max(1, min(most, _ENTRIES_PER_WAIT // max(entries(losses_at, size), 1)))
    try:
        jax.eval_shape(jax.vmap(losses_at), jnp.full(width, size))
    except NotImplementedError, ValueError:  # Such as a callback, which need not support `vmap`.
        width = 1
    return {"cpu": 1, "default": width}
