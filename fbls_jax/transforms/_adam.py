"""The optimiser inside `fbls`: Adam with Nesterov momentum, and a memory that grows."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._trees import widen
from fbls_jax.search._linesearch import LazyUpdate

# Under the root. Far below Adam's usual, since the heads' gradients keep their losses' units.
_EPS = 1e-32


def growing_nadamw(
    multiplier: optax.Schedule, weight_decay: float, mask: Any
) -> optax.GradientTransformationExtraArgs:
    """Proposes a `LazyUpdate` to the search, and ignores a step that is not finite.

    Each moment remembers about the last tenth of the run, up to 20 and 1,000 steps. That forgets
    the large gradients of the start, and later averages over rare ones. The moments are kept in at
    least float32. They need no bias correction, since the first steps are a ramp.
    """
    decay = optax.add_decayed_weights(weight_decay, mask)

    def init_fn(params: optax.Params) -> optax.ScaleByAdamState:
        return optax.scale_by_adam().init(jax.tree.map(widen, params))

    def update_fn(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, optax.ScaleByAdamState]:
        tenth = state.count.astype(jnp.float32) / 10
        fast, slow = 1 / jnp.minimum(2 + tenth, 20), 1 / jnp.minimum(10 + tenth, 1000)
        grads = jax.tree.map(widen, updates)
        stepped = optax.ScaleByAdamState(
            optax.safe_increment(state.count),
            optax.incremental_update(grads, state.mu, fast),
            # Not g², which XLA would write to memory to share it with the gradient's norm.
            jax.tree.map(lambda g, v: (slow * g * g.conj()).real + (1 - slow) * v, grads, state.nu),
        )
        finite = getattr(extra_args.get("jacobian"), "finite", True)
        new = optax.tree.where(finite, stepped, state)
        rate = multiplier(state.count)

        def compute() -> optax.Updates:
            ahead = optax.incremental_update(grads, new.mu, fast)
            step = jax.tree.map(lambda m, v: m * jax.lax.rsqrt(v + _EPS), ahead, new.nu)
            step, _ = decay.update(step, decay.init(params), params)
            return optax.tree.cast_like(optax.tree.scale(-rate, step), updates)

        return LazyUpdate(compute, jnp.isfinite(rate)), new

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
