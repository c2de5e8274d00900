"""Partial differential equations in two variables, each with its losses and its solution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

# Maps two coordinates, each `(points,)`, to `(points,)` or `(outputs, points)`, point by point.
Field = Callable[[Any, Any], Any]

VISCOSITY = 0.05
_REYNOLDS = 40


@dataclasses.dataclass(frozen=True)
class Equation:
    """A problem on a rectangle.

    Attributes:
      box: the range of each coordinate.
      errors: maps a field and points inside the box to what should be zero, by name.
      solution: the true field. It can be differentiated where it has a closed form.
      outputs: the number of the field's components.
    """

    box: tuple[tuple[float, float], tuple[float, float]]
    errors: Callable[[Field, Any, Any], dict[str, jax.Array]]
    solution: Field
    outputs: int = 1

    def place(self, points: Any) -> tuple[Any, Any]:
        """The coordinates of `points`, of shape `(batch, 2)` and uniform in [0, 1]."""
        (a0, a1), (b0, b1) = self.box
        return a0 + (a1 - a0) * points[:, 0], b0 + (b1 - b0) * points[:, 1]

    def losses(self, u: Field, points: jax.Array) -> dict[str, jax.Array]:
        """The mean square of each error."""
        return {name: jnp.mean(e**2) for name, e in self.errors(u, *self.place(points)).items()}


def d0(u: Field) -> Field:
    """The derivative along the first coordinate."""
    return lambda a, b: jax.jvp(lambda a: u(a, b), (a,), (jnp.ones_like(a),))[1]


def d1(u: Field) -> Field:
    """The derivative along the second coordinate."""
    return lambda a, b: jax.jvp(lambda b: u(a, b), (b,), (jnp.ones_like(b),))[1]


def _laplacian(u: Field, x: Any, y: Any) -> jax.Array:
    return d0(d0(u))(x, y) + d1(d1(u))(x, y)


def _to_edges(x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """Moves points of [−1, 1]² straight out from the centre to the square's edges."""
    reach = jnp.maximum(jnp.maximum(abs(x), abs(y)), 1e-6)
    return x / reach, y / reach


def _diffusion(start: Callable[[Any], Any], source: Field) -> Equation:
    """uₜ = 0.05·uₓₓ + source(u, uₓ) for t in [0, 1] and x in [−1, 1], with u = 0 at x = ±1."""

    def errors(u: Field, t: Any, x: Any) -> dict[str, jax.Array]:
        change = VISCOSITY * d1(d1(u))(t, x) + source(u(t, x), d1(u)(t, x))
        return {
            "equation": d0(u)(t, x) - change,
            "start": u(0 * t, x) - start(x),
            "edges": u(t, jnp.sign(x)),
        }

    return Equation(((0, 1), (-1, 1)), errors, functools.partial(_solve, start, source))


def _solve(start: Callable[[Any], Any], source: Field, t: Any, x: Any) -> np.ndarray:
    """Solves a `_diffusion` by collocation at 161 Chebyshev points."""
    from scipy.integrate import solve_ivp

    nodes = chebyshev.chebpts2(161)
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, len(nodes) - 1))[:, 1:-1]
    first, second = (
        chebyshev.chebval(nodes[1:-1], chebyshev.chebder(to_series, order)).T for order in (1, 2)
    )
    path = solve_ivp(
        lambda _, u: VISCOSITY * second @ u + source(u, first @ u),
        (0, 1),
        np.asarray(start(nodes[1:-1]), float),
        "LSODA",
        dense_output=True,
        rtol=1e-9,
        atol=1e-10,
    )
    return chebyshev.chebval(np.asarray(x, float), to_series @ path.sol(t), tensor=False)


def _helmholtz_solution(x: Any, y: Any) -> jax.Array:
    return jnp.sin(jnp.pi * x) * jnp.sin(4 * jnp.pi * y)


def _helmholtz(u: Field, x: Any, y: Any) -> dict[str, jax.Array]:
    """Δu + u = q, with u = 0 on the edges."""
    q = (1 - 17 * jnp.pi**2) * _helmholtz_solution(x, y)
    return {"equation": _laplacian(u, x, y) + u(x, y) - q, "edges": u(*_to_edges(x, y))}


def _wave_solution(t: Any, x: Any) -> jax.Array:
    slow, fast = (jnp.sin(k * jnp.pi * x) * jnp.cos(2 * k * jnp.pi * t) for k in (1, 2))
    return slow + fast / 2


def _wave(u: Field, t: Any, x: Any) -> dict[str, jax.Array]:
    """uₜₜ = 4·uₓₓ, from rest, with u = 0 at x = 0 and 1."""
    return {
        "equation": d0(d0(u))(t, x) - 4 * d1(d1(u))(t, x),
        "start": u(0 * t, x) - _wave_solution(0 * t, x),
        "rest": d0(u)(0 * t, x),
        "edges": u(t, jnp.round(x)),
    }


def _kovasznay_solution(x: Any, y: Any) -> jax.Array:
    rate = _REYNOLDS / 2 - (_REYNOLDS**2 / 4 + 4 * jnp.pi**2) ** 0.5
    decay, angle = jnp.exp(rate * x), 2 * jnp.pi * y
    across = rate / (2 * jnp.pi) * decay * jnp.sin(angle)
    return jnp.stack([1 - decay * jnp.cos(angle), across, (1 - decay**2) / 2])


def _kovasznay(field: Field, x: Any, y: Any) -> dict[str, jax.Array]:
    """Steady Navier–Stokes flow at Re = 40, for (u, v, p), which are given on the edges."""
    (u, v, _), d_x, d_y = field(x, y), d0(field)(x, y), d1(field)(x, y)
    transport = u * d_x + v * d_y - _laplacian(field, x, y) / _REYNOLDS
    a, b = _to_edges((x - 0.25) / 0.75, y - 0.5)
    edge = 0.25 + 0.75 * a, 0.5 + b
    return {
        "x momentum": transport[0] + d_x[2],
        "y momentum": transport[1] + d_y[2],
        "continuity": d_x[0] + d_y[1],
        "edges": field(*edge) - _kovasznay_solution(*edge),
    }


EQUATIONS = {
    "burgers": _diffusion(lambda x: -jnp.sin(jnp.pi * x), lambda u, u_x: -u * u_x),
    "heat": _diffusion(lambda x: jnp.sin(2 * jnp.pi * x), lambda u, u_x: 0),
    "helmholtz": Equation(((-1, 1), (-1, 1)), _helmholtz, _helmholtz_solution),
    "wave": Equation(((0, 1), (0, 1)), _wave, _wave_solution),
    "kovasznay": Equation(((-0.5, 1), (-0.5, 1.5)), _kovasznay, _kovasznay_solution, outputs=3),
}
