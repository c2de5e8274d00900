"""Gradient accumulation that keeps the whole batch's task weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fbls_jax._base._checks import check_count
from fbls_jax.jacobian._noise import is_key, with_own_noise


def microbatched(
    encoder_fn: Callable[[Any, Any], Any], microbatch_size: int
) -> Callable[[Any, Any], Any]:
    """Runs `encoder_fn(params, batch)` one micro-batch at a time, forwards and backwards.

    Only the latents are kept for the whole batch, so the task weights and the search are those of
    the whole batch. The backward pass recomputes each micro-batch's activations and accumulates its
    gradient, which costs one more forward pass.

    Of n micro-batches, each takes every nth example. Random numbers drawn for each example, as by
    dropout, are independent from one micro-batch to the next, even from a single key.

    Args:
        encoder_fn: every array in its `batch` and in its result has the examples on its first axis,
            except that `batch` may also hold single random keys.
        microbatch_size: the examples per micro-batch. It must divide the batch size.

    Returns:
        A function with the same arguments and result as `encoder_fn`.
    """
    check_count("microbatch_size", microbatch_size)

    def encode(params: Any, batch: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, batch))
        arrays = {i: x for i, x in enumerate(leaves) if not _is_single_key(x)}
        for x in arrays.values():
            if not x.ndim or len(x) % microbatch_size:
                raise ValueError(
                    f"microbatch_size={microbatch_size} does not divide the first axis of a batch "
                    f"array of shape {x.shape}: choose a divisor of the batch size."
                )

        def on(part: dict[int, jax.Array]) -> Any:
            filled = [part.get(i, x) for i, x in enumerate(leaves)]
            return encoder_fn(params, jax.tree.unflatten(structure, filled))

        def one(part: dict[int, jax.Array], rows: jax.Array) -> Any:
            return jax.tree.map(check, with_own_noise(on, part, rows[0], arrays))

        rows = jnp.arange(max(map(len, arrays.values()), default=0))
        concat = optax.microbatching.AccumulationType.CONCAT
        lean = jax.checkpoint(one, prevent_cse=False)
        return optax.microbatch(lean, (0, 1), microbatch_size, concat)(arrays, rows)

    def check(z: jax.Array) -> jax.Array:
        if jnp.shape(z)[:1] != (microbatch_size,):
            raise ValueError(
                f"encoder_fn returned an array of shape {jnp.shape(z)} for microbatch_size="
                f"{microbatch_size}: return only arrays with the examples on their first axis."
            )
        return z

    return encode


def _is_single_key(x: jax.Array) -> bool:
    return is_key(x) and x.ndim == (x.dtype == jnp.uint32)
