"""A BERT encoder in plain JAX, which reads Hugging Face's weights, and LoRA for it.

References: Devlin et al., BERT, 2019. Hu et al., LoRA, 2021.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.data.dataset import DataError, reading

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SECOND = 2**24  # Added to the ids of the second text of a pair.

_EXPECTED = f"a BERT model with config.json, model.safetensors and tokenizer.json, such as {MINILM}"
_SUPPORTED = {
    "model_type": "bert",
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


def fetch(model: str | Path, filename: str) -> Path:
    """A file of a model, which is a local folder or a name on the Hugging Face hub."""
    from huggingface_hub import errors, hf_hub_download

    if Path(model).is_dir():
        if not (path := Path(model) / filename).is_file():
            raise DataError(f"The folder {model} has no {filename}. Expected {_EXPECTED}.")
        return path
    try:
        return Path(hf_hub_download(str(model), filename))
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise DataError(
            f"{model} is not a folder, and the Hugging Face hub gave no {filename} for it: "
            f"{str(error).strip().splitlines()[0]} Expected {_EXPECTED}."
        ) from error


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
        x = self._norm(tables["norm"], x)
        for i, layer in enumerate(params["layers"]):
            x = self._layer(layer, adapters[i] if adapters else {}, x, present)
        return x.mean(axis=1, where=present[..., None])

    def _norm(self, params: Any, x: jax.Array) -> jax.Array:
        standard = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
            x.var(-1, keepdims=True) + self.epsilon
        )
        return standard * params["scale"] + params["bias"]

    def _layer(self, params: Any, adapters: Any, x: jax.Array, present: jax.Array) -> jax.Array:
        def dense(name: str, x: jax.Array) -> jax.Array:
            y = x @ params[name]["kernel"] + params[name]["bias"]
            if name in adapters:
                y += x @ adapters[name]["kernel_a"] @ adapters[name]["kernel_b"]
            return y

        q, k, v = (
            dense(name, x).reshape(*x.shape[:2], self.num_heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None])
        x = self._norm(params["attention_norm"], x + dense("out", mixed.reshape(x.shape)))
        hidden = jax.nn.gelu(dense("up", x), approximate=False)
        return self._norm(params["mlp_norm"], x + dense("down", hidden))


def load(model: str | Path = MINILM) -> tuple[Bert, dict[str, Any]]:
    """Returns the architecture and the float32 parameters of a folder or a name on the hub."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    with reading(model, _EXPECTED):
        config = json.loads(fetch(model, "config.json").read_bytes())
        for key, supported in _SUPPORTED.items():
            if config.get(key, supported) != supported:
                raise ValueError(f"its {key} is {config[key]!r}, and only {supported!r} is built")
        try:
            return _convert(config, load_file(fetch(model, "model.safetensors")))
        except SafetensorError as error:
            raise ValueError(f"model.safetensors is damaged ({error})") from error
        except KeyError as error:
            raise ValueError(f"it has no {error}") from error


def _convert(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Bert, dict[str, Any]]:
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
    return bert, jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), params)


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
