"""GPT-2 as a sentence encoder in plain JAX, which reads Hugging Face's weights.

Reference: Radford et al., Language Models are Unsupervised Multitask Learners, 2019.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.networks.encoder import SECOND, attend, dense, norm

SUPPORTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_DENSE = {"out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}


class GPT2(NamedTuple):
    """The architecture, without dropout. The token `padding` is ignored, and follows the text."""

    width: int
    num_heads: int
    epsilon: float
    padding: int = -1

    def encode(self, params: Any, tokens: jax.Array, adapters: Any = None) -> jax.Array:
        """Maps tokens `(batch, length)` to the mean of their features, `(batch, width)`."""
        tables, words = params["embeddings"], jnp.maximum(tokens, 0) % SECOND
        x = tables["words"][words] + tables["positions"][: tokens.shape[1]]
        for i, layer in enumerate(params["layers"]):
            own = adapters[i] if adapters else {}
            y = norm(layer["attention_norm"], x, self.epsilon)
            x += attend(layer, own, y, self.num_heads, is_causal=True)
            y = dense(layer, own, "up", norm(layer["mlp_norm"], x, self.epsilon))
            x += dense(layer, own, "down", jax.nn.gelu(y))
        x = norm(params["norm"], x, self.epsilon)
        return x.mean(axis=1, where=(tokens != self.padding)[..., None])


def convert(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[GPT2, dict[str, Any]]:
    """The architecture and its parameters, from those of `config.json` and `model.safetensors`."""
    saved = {name.removeprefix("transformer."): array for name, array in arrays.items()}

    def pair(prefix: str, weight: str) -> dict[str, np.ndarray]:
        return {weight: saved[f"{prefix}.weight"], "bias": saved[f"{prefix}.bias"]}

    def layer(prefix: str) -> dict[str, Any]:
        joined = pair(f"{prefix}.attn.c_attn", "kernel")
        thirds = {
            name: {key: np.split(x, 3, axis=-1)[i] for key, x in joined.items()}
            for i, name in enumerate(("query", "key", "value"))
        }
        return (
            thirds
            | {name: pair(f"{prefix}.{at}", "kernel") for name, at in _DENSE.items()}
            | {name: pair(f"{prefix}.{at}", "scale") for name, at in _NORMS.items()}
        )

    params = {
        "embeddings": {"words": saved["wte.weight"], "positions": saved["wpe.weight"]},
        "layers": [layer(f"h.{i}") for i in range(config["n_layer"])],
        "norm": pair("ln_f", "scale"),
    }
    return GPT2(config["n_embd"], config["n_head"], config.get("layer_norm_epsilon", 1e-5)), params
