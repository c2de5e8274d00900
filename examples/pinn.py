"""A physics-informed network solves Burgers' equation, and finds its viscosity from measurements.

The equation is uₜ + u·uₓ = ν·uₓₓ for t in [0, 1] and x in [−1, 1], with u = −sin(πx) at the start
and u = 0 at the edges. The true ν is 0.05, and the first guess is ten times that.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fbls_jax as fb
from examples import training
from examples.data.pdes import EQUATIONS, VISCOSITY, d0, d1
from examples.networks.pinn import PINN
from examples.training import Run, plots

SIZES = {
    "steps": (6000, 20000),
    "batch_size": (256, 1024),
    "width": (32, 128),
    "depth": (3, 4),
    "measurements": (100, 100),
}
BURGERS = EQUATIONS["burgers"]


def losses_fn(field: Any, params: Any, points: jax.Array, measured: Any) -> dict[str, jax.Array]:
    """Every loss differentiates the whole network, so there is no latent to mark."""
    u, viscosity = functools.partial(field, params), jnp.exp(params["log_viscosity"])
    t, x = BURGERS.place(points)
    errors = {
        "equation": d0(u)(t, x) + u(t, x) * d1(u)(t, x) - viscosity * d1(d1(u))(t, x),
        "start": u(0 * t, x) + jnp.sin(jnp.pi * x),
        "edges": u(t, jnp.sign(x)),
        "measurements": u(*measured[:2]) - measured[2],
    }
    return {name: jnp.mean(error**2) for name, error in errors.items()}


def train(args: Any, data: dict[str, Any], run: Run) -> Any:
    model = PINN(1, args.width, args.depth)
    variables = model.init(jax.random.key(args.seed), jnp.ones(1), jnp.ones(1))
    params = {"network": variables["params"], "log_viscosity": jnp.log(jnp.float32(0.5))}

    def field(params: Any, t: jax.Array, x: jax.Array) -> Any:
        return model.apply({"params": params["network"]}, t, x)

    def score(params: Any, split: str) -> dict[str, Any]:
        t, x, u = data[split]
        return {
            "relative error": np.linalg.norm(jax.jit(field)(params, t, x) - u) / np.linalg.norm(u),
            "viscosity": np.exp(params["log_viscosity"]),
        }

    schedule = optax.cosine_decay_schedule(1.0, args.steps)
    tx = run.baseline(4) or fb.fbls(4, schedule)
    step = fb.make_step(functools.partial(losses_fn, field), tx)

    params, opt_state = run.resume(params, tx.init(params))
    for _ in run:
        points = run.rng.random((args.batch_size, 2), np.float32)
        params, opt_state, losses = step(params, opt_state, points, data["measured"])
        run.record(losses, score, params, opt_state)
    return functools.partial(field, params)


def make_data(measurements: int, noise: float) -> dict[str, np.ndarray]:
    """Rows of t, x and u from a numerical solver. The test points form a grid, for the plot."""
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), axis=-1).reshape(-1, 2)
    points = np.concatenate([rng.random((measurements + 4096, 2)), grid])
    t, x = BURGERS.place(points)
    rows = np.array([t, x, BURGERS.solution(t, x)], np.float32)
    rows[2, :measurements] += noise * rng.normal(size=measurements)
    parts = np.split(rows, [measurements, -len(grid)], axis=1)
    return dict(zip(("measured", "validation", "test"), parts, strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = training.make_parser("pinn", __doc__, **SIZES)
    parser.add_argument("--noise", type=training.rate, default=0, help="of the measurements")
    args = training.parse(parser, argv)
    data = make_data(args.measurements, args.noise)

    choices = {"balance_every": (100, None, 25, 400, 1600), "b2": (None, 0.999)}
    with jax.default_matmul_precision("highest"):  # Accelerators would round the products.
        fit = functools.partial(train, args, data)
        solution, runs = training.compare(fit, args, 0.01, choices)
        t, x, u = data["test"]
        error = np.abs(solution(t, x) - u)
    estimate = training.report(runs).loc["viscosity"].iloc[0]
    print(f"\nViscosity: {estimate:.6f} by {args.optimizer}, and {VISCOSITY} in truth")

    figure, (left, middle, right) = plots.make_figure(3)
    figure.colorbar(left.pcolormesh(*(each.reshape(101, 101) for each in (t, x, error))))
    left.plot(*data["measured"][:2], "w.", markersize=2)
    left.set(title="The error, and the measured points", xlabel="t", ylabel="x")
    plots.curves(middle, runs, "relative error", title="Relative L2 error", yscale="log")
    right.axhline(VISCOSITY, color="black", linewidth=0.8, label="truth")
    plots.curves(right, runs, "viscosity", title="Viscosity")
    plots.save(figure, args.output / "pinn.png")


if __name__ == "__main__":
    training.run_main(main)
