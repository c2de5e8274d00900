"""The precision that suits the device."""

from typing import Any

import jax
import jax.numpy as jnp


def compute_dtype() -> Any:
    """bfloat16 on an accelerator, and float32 on a CPU, where bfloat16 is slower."""
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
