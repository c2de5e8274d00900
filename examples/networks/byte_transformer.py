"""A language model on bytes, in Flax NNX, with a head for each of the next few.

Reference: Gloeckle et al., Better & Faster Large Language Models via Multi-token Prediction, 2024.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from examples.networks.precision import compute_dtype

BYTES = 256


class Block(nnx.Module):
    """Causal attention and a GELU layer, each normalised beforehand."""

    def __init__(self, width: int, init: Any, dtype: Any, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, kernel_init=init, dtype=dtype, rngs=rngs)
        self.num_heads = max(width // 64, min(width // 16, 4), 1)
        self.attention_norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.mlp_norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.num_heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class ByteTransformer(nnx.Module):
    """A pre-norm transformer with float32 parameters, which computes in `compute_dtype()`.

    Args:
      width: of the residual stream.
      depth: the number of blocks.
      context: the longest input.
      num_tasks: head k, from 0, predicts the byte k + 1 places ahead.
      lecun: start from Flax's defaults, which are LeCun-normal, in place of N(0, 0.02).
      tied: the next byte's head is the embedding table.
      scan: the blocks' parameters are stacked, and run by `nnx.scan`.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        context: int,
        num_tasks: int = 4,
        *,
        lecun: bool = False,
        tied: bool = False,
        scan: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        dtype = compute_dtype()
        init = nnx.initializers.lecun_normal() if lecun else nnx.initializers.normal(0.02)
        table = nnx.initializers.normal(width**-0.5 if lecun else 0.02)
        self.num_tasks, self.tied, self.scan = num_tasks, tied, scan
        self.embed = nnx.Embed(BYTES, width, embedding_init=table, dtype=dtype, rngs=rngs)
        self.positions = nnx.Embed(context, width, embedding_init=table, dtype=dtype, rngs=rngs)
        keys = jax.random.split(rngs.params(), depth)

        def block(key: jax.Array) -> Block:
            return Block(width, init, dtype, nnx.Rngs(key))

        self.blocks: Any = nnx.vmap(block)(keys) if scan else nnx.List(map(block, keys))
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.outputs = nnx.List(
            nnx.Linear(width, BYTES, kernel_init=init, dtype=dtype, rngs=rngs)
            for _ in range(num_tasks - tied)
        )

    def encode(self, tokens: jax.Array) -> jax.Array:
        """Maps bytes `(batch, length)` to a latent `(batch, length, width)`."""
        x = self.embed(tokens.astype(jnp.int32)) + self.positions(jnp.arange(tokens.shape[1]))
        if self.scan:
            run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.norm(run(x, self.blocks))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def heads(self, z: jax.Array) -> list[jax.Array]:
        """Returns each task's float32 logits, `(batch, length, 256)`."""
        heads: Any = [self.embed.attend, *self.outputs] if self.tied else self.outputs
        return [head(z).astype(jnp.float32) for head in heads]

    def losses(self, z: jax.Array, window: jax.Array) -> jax.Array:
        """Each head's cross-entropy. `window` is the encoded bytes and `num_tasks` more."""
        targets, length = window.astype(jnp.int32), z.shape[1]
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels
        return jnp.stack(
            [
                cross_entropy(logits, targets[:, ahead : ahead + length]).mean()
                for ahead, logits in enumerate(self.heads(z), 1)
            ]
        )
