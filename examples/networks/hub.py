"""Pretrained sentence encoders, from a folder or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from examples.data.dataset import DataError, reading
from examples.networks import bert, gpt2

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Encoder = bert.Bert | gpt2.GPT2

_ARCHITECTURES: dict[str, Any] = {"bert": bert, "gpt2": gpt2}
_EXPECTED = (
    f"a BERT or a GPT-2 with config.json, model.safetensors and tokenizer.json, such as {MINILM}"
)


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


def load(model: str | Path = MINILM) -> tuple[Encoder, dict[str, Any]]:
    """Returns the architecture and the float32 parameters of a folder or a name on the hub."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    with reading(model, _EXPECTED):
        config = json.loads(fetch(model, "config.json").read_bytes())
        if (kind := config.get("model_type", "bert")) not in _ARCHITECTURES:
            raise ValueError(f"its model_type is {kind!r}, and only 'bert' and 'gpt2' are built")
        for key, supported in _ARCHITECTURES[kind].SUPPORTED.items():
            if config.get(key, supported) != supported:
                raise ValueError(f"its {key} is {config[key]!r}, and only {supported!r} is built")
        try:
            arrays = load_file(fetch(model, "model.safetensors"))
            encoder, params = _ARCHITECTURES[kind].convert(config, arrays)
        except SafetensorError as error:
            raise ValueError(f"model.safetensors is damaged ({error})") from error
        except KeyError as error:
            raise ValueError(f"it has no {error}") from error
    return encoder, jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), params)
