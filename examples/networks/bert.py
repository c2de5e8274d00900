"""A BERT encoder in plain JAX, which reads Hugging Face's weights.

Reference: Devlin et al., BERT, 2019.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.networks.encoder import SECOND, attend, dense, norm

SUPPORTED = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}
_DENSE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}


class Bert(NamedTuple):
    """The architecture, without dropout. The token `padding` is ignored."""

    width: int
    num_heads: int
    epsilon: float
    padding: int = 0

    def encode(self, params: Any, tokens: jax.Array, adapters: Any = None) -> jax.Array:
        """Maps tokens `(batch, length)` to the mean of their features, `(batch, width)`."""
        present, tables = tokens != self.padding, params["embeddings"]
        types, words = jnp.divmod(jnp.maximum(tokens, 0), SECOND)
        x = tables["words"][words] + tables["positions"][: tokens.shape[1]] + tables["types"][types]
        x = norm(tables["norm"], x, self.epsilon)
        for i, layer in enumerate(params["layers"]):
            own = adapters[i] if adapters else {}
            x += attend(layer, own, x, self.num_heads, mask=present[:, None, None])
            x = norm(layer["attention_norm"], x, self.epsilon)
            hidden = jax.nn.gelu(dense(layer, own, "up", x), approximate=False)
            x = norm(layer["mlp_norm"], x + dense(layer, own, "down", hidden), self.epsilon)
        return x.mean(axis=1, where=present[..., None])


def convert(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Bert, dict[str, Any]]:
    """The architecture and its parameters, from those of `config.json` and `model.safetensors`."""
    saved = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
        for name, array in arrays.items()
    }

    def pair(prefix: str, weight: str) -> dict[str, np.ndarray]:
        return {weight: saved[f"{prefix}.weight"].T, "bias": saved[f"{prefix}.bias"]}

    params = {
        "embeddings": {
            "words": saved["embeddings.word_embeddings.weight"],
            "positions": saved["embeddings.position_embeddings.weight"],
            "types": saved["embeddings.token_type_embeddings.weight"],
            "norm": pair("embeddings.LayerNorm", "scale"),
        },
        "layers": [
            {name: pair(f"encoder.layer.{i}.{at}", "kernel") for name, at in _DENSE.items()}
            | {name: pair(f"encoder.layer.{i}.{at}", "scale") for name, at in _NORMS.items()}
            for i in range(config["num_hidden_layers"])
        ],
    }
    bert = Bert(
        config["hidden_size"], config["num_attention_heads"], config.get("layer_norm_eps", 1e-12)
    )
    return bert, params
