"""Allen–Cahn and Korteweg–de Vries, for t in [0, 1] and periodic x in [−1, 1].

The reference solutions are those of Wang et al., in https://github.com/sifanexisted/jaxpi2.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.io import loadmat

from examples.data.dataset import reading
from examples.data.pdes import Equation, Field, d0, d1


def _allen_cahn(u: Field, t: Any, x: Any) -> dict[str, jax.Array]:
    return {
        "equation": d0(u)(t, x) - 1e-4 * d1(d1(u))(t, x) + 5 * u(t, x) ** 3 - 5 * u(t, x),
        "start": u(0 * t, x) - x**2 * jnp.cos(jnp.pi * x),
    }


def _kdv(u: Field, t: Any, x: Any) -> dict[str, jax.Array]:
    return {
        "equation": d0(u)(t, x) + u(t, x) * d1(u)(t, x) + 0.022**2 * d1(d1(d1(u)))(t, x),
        "start": u(0 * t, x) - jnp.cos(jnp.pi * x),
    }


ERRORS = {"allen_cahn": _allen_cahn, "kdv": _kdv}


def load(folder: Path, name: str) -> Equation:
    """The equation, with the solution in `folder/name.mat`. The network must be periodic itself."""
    with reading(path := folder / f"{name}.mat", "a MATLAB file with t, x and usol"):
        grid = loadmat(str(path))
    solution = RegularGridInterpolator((grid["t"][0], grid["x"][0]), grid["usol"], "cubic")
    return Equation(((0, 1), (-1, 1)), ERRORS[name], lambda t, x: solution(np.stack([t, x], -1)))
