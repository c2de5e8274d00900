"""The layers that BERT and GPT-2 have in common, and LoRA for them.

Reference: Hu et al., LoRA, 2021.
"""

from typing import Any

import jax
import jax.numpy as jnp

SECOND = 2**24  # Added to the ids of the second text of a pair.


def norm(params: Any, x: jax.Array, epsilon: float) -> jax.Array:
    standard = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + epsilon)
    return standard * params["scale"] + params["bias"]


def dense(layer: Any, adapters: Any, name: str, x: jax.Array) -> jax.Array:
    y = x @ layer[name]["kernel"] + layer[name]["bias"]
    if name in adapters:
        y += x @ adapters[name]["kernel_a"] @ adapters[name]["kernel_b"]
    return y


def attend(layer: Any, adapters: Any, x: jax.Array, num_heads: int, **masking: Any) -> jax.Array:
    """Self-attention and its output layer. `masking` is for `jax.nn.dot_product_attention`."""
    q, k, v = (
        dense(layer, adapters, name, x).reshape(*x.shape[:2], num_heads, -1)
        for name in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(q, k, v, **masking)
    return dense(layer, adapters, "out", mixed.reshape(x.shape))


def init_adapters(key: jax.Array, params: Any, rank: int = 8) -> list[dict[str, Any]]:
    """LoRA's factors for each layer's queries and values. They start by changing nothing."""

    def factors(key: jax.Array, kernel: jax.Array) -> dict[str, jax.Array]:
        inputs, outputs = kernel.shape
        first = jax.random.uniform(key, (inputs, rank), minval=-1) / inputs**0.5
        return {"kernel_a": first, "kernel_b": jnp.zeros((rank, outputs))}

    keys = iter(jax.random.split(key, 2 * len(params["layers"])))
    return [
        {name: factors(next(keys), layer[name]["kernel"]) for name in ("query", "value")}
        for layer in params["layers"]
    ]
