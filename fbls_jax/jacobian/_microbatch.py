"""Gradient accumulation that keeps the whole batch's task weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fbls_jax._base._checks import check_count


def microbatched(
    encoder_fn: Callable[[Any, Any], Any], microbatch_size: int
) -> Callable[[Any, Any], Any]:
    """Runs `encoder_fn(params, batch)` one micro-batch at a time, forwards and backwards.

    Only the latents are kept for the whole batch, so the task weights and the search are those of
    the whole batch. The backward pass recomputes each micro-batch's activations and accumulates its
    gradient, which costs one more forward pass.

    Args:
        encoder_fn: every array in its `batch` and in its result has the examples on its first axis.
        microbatch_size: the examples per micro-batch. It must divide the batch size.

    Returns:
        A function with the same arguments and result as `encoder_fn`.
    """
    check_count("microbatch_size", microbatch_size)

    def split(x: jax.Array) -> jax.Array:
        if not x.ndim or len(x) % microbatch_size:
            raise ValueError(
                f"microbatch_size={microbatch_size} does not divide the first axis of a batch "
                f"array of shape {x.shape}: choose a divisor of the batch size."
            )
        return x.reshape(-1, microbatch_size, *x.shape[1:])

    def join(z: jax.Array) -> jax.Array:
        if z.shape[1:2] != (microbatch_size,):
            raise ValueError(
                f"encoder_fn returned an array of shape {z.shape[1:]} for microbatch_size="
                f"{microbatch_size}: return only arrays with the examples on their first axis."
            )
        return z.reshape(-1, *z.shape[2:])

    def encode(params: Any, batch: Any) -> Any:
        one = jax.checkpoint(functools.partial(encoder_fn, params), prevent_cse=False)
        return jax.tree.map(join, jax.lax.map(one, jax.tree.map(split, batch)))

    return encode
