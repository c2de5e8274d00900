"""A Jacobian with respect to a part of the parameters."""

import dataclasses
import itertools
from typing import Any

import jax

from fbls_jax.jacobian._jacobian import Jacobian


def restrict(jacobian: Jacobian, key: str) -> Jacobian:
    """The Jacobian of `params[key]`, with the other entries of `params` held constant."""
    params: Any = jacobian.params
    kept = [path[0].key == key for path, _ in jax.tree.leaves_with_path(params)]

    def heads_vjp(weights: jax.Array, masked: bool) -> Any:
        latent, gradient = jacobian.heads_vjp(weights, masked)
        return latent, gradient[key]

    return dataclasses.replace(
        jacobian,
        params=params[key],
        encode=lambda part: jacobian.encode({**params, key: part}),
        evaluate=lambda part, *rest: jacobian.evaluate({**params, key: part}, *rest),
        encoder_vjp=lambda latent: (jacobian.encoder_vjp(latent)[0][key],),
        heads_vjp=heads_vjp,
        head_rows=lambda: list(itertools.compress(jacobian.head_rows(), kept)),
    )
