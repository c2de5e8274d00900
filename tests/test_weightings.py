"""Each weighting's defining conditions, over one corpus of hard matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import exact_directions
from fbls_jax import weightings

TASKS = 6
NAMES = sorted(set(weightings.__all__) & set(dir(exact_directions)) - {"frank_wolfe"})


def make_corpus():
    rng = np.random.default_rng(0)
    base = rng.normal(size=(TASKS, 8))
    plane = rng.normal(size=(2, 8))
    angles = np.linspace(0, 2 * np.pi, TASKS, endpoint=False) + 0.2 * rng.random(TASKS)
    shapes = {
        "random": base,
        "agreeing": base + 3,
        "conflicting": base - 0.8 * base.mean(0),
        "zero_rows": base * np.array([1, 0, 1, 1, 0, 1])[:, None],
        "repeated": base[[0, 1, 2, 0, 1, 2]],
        "planar": np.c_[np.cos(angles / 3), np.sin(angles / 3)] @ plane,
        "stationary": np.c_[np.cos(angles), np.sin(angles)] @ plane,
        "opposed": np.r_[-2 * base[1:2], base[1:]],
    }
    spread = rng.permutation(np.geomspace(1e-2, 1e2, TASKS))[:, None]
    scales = {"unit": 1, "spread": spread, "tiny": 1e-12, "huge": 1e12}
    return {f"{a}-{b}": g * s for a, g in shapes.items() for b, s in scales.items()}


CORPUS = make_corpus()
INDEPENDENT = ("random", "agreeing", "conflicting", "zero_rows")
DESCENDABLE = (*INDEPENDENT, "repeated", "planar")


def corpus(kinds=""):
    names = [name for name in CORPUS if name.startswith(kinds)]
    return pytest.mark.parametrize("grads", [CORPUS[name] for name in names], ids=names)


@functools.cache
def compiled(name):
    return jax.jit(getattr(weightings, name))


def solve(name, grads, mask=None, **options):
    """The weights in float64, the direction and the info. One compilation serves many tests."""
    mask = np.ones(len(grads), bool) if mask is None else mask
    options = {"cagrad": {"c": 0.5}, "fairgrad": {"alpha": 2.0}}.get(name, {}) | options
    weights, info = compiled(name)((grads @ grads.T).astype(np.float32), mask=mask, **options)
    assert weights.dtype == jnp.float32
    weights = np.asarray(weights, float)
    return weights, weights[mask] @ grads[mask], info


def norms(grads):
    return np.linalg.norm(grads, axis=-1)


def nonzero(grads):
    return grads[norms(grads) > 0]


def projections(grads, direction):
    return nonzero(grads) @ direction / norms(nonzero(grads))


def assert_near(actual, expected, rtol=1e-3, scale=0.0):
    assert norms(actual - expected) <= rtol * max(norms(expected), scale)


@pytest.mark.parametrize("name", ["fixed", "upgrad", "dualproj", "pcgrad", "aligned_mtl", "config"])
@corpus()
def test_direction_matches_float64(name, grads):
    rows = nonzero(grads) if name == "config" else grads
    weights, direction, _ = solve(name, grads)
    exact = getattr(exact_directions, name)(rows)
    assert_near(direction, exact, scale=0.01 * np.abs(weights) @ norms(grads))


@pytest.mark.parametrize("name", NAMES)
@corpus(("random", "conflicting"))
def test_masked_tasks_are_as_if_absent(name, grads):
    mask = np.array([True, False, True, True, False, True])
    weights, direction, _ = solve(name, np.where(mask[:, None], grads, np.nan), mask)
    assert not weights[~mask].any()
    assert_near(direction, getattr(exact_directions, name)(grads[mask]))


@pytest.mark.parametrize("name", NAMES)
def test_nothing_to_weigh(name):
    assert not solve(name, CORPUS["random-unit"], np.zeros(TASKS, bool))[0].any()
    assert np.isfinite(solve(name, np.zeros((TASKS, 8)))[0]).all()


@pytest.mark.parametrize("name", ["upgrad", "dualproj", "cagrad", "nash_mtl", "fairgrad"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_solvers_report_nonfinite_input(name, value):
    grads = np.abs(CORPUS["random-unit"])
    grads[2, 0] = value
    with np.errstate(invalid="ignore"):
        assert not solve(name, grads)[2].converged


@pytest.mark.parametrize("name", ["upgrad", "dualproj"])
@corpus()
def test_dual_cone_methods_conflict_with_no_task(name, grads):
    weights, direction, info = solve(name, grads)
    assert info.converged
    assert projections(grads, direction).min() >= -1e-5 * weights @ norms(grads)
    assert weights.min() >= 1 / TASKS - 1e-6


@corpus()
def test_dualproj_moves_only_along_tight_constraints(grads):
    weights, direction, _ = solve("dualproj", grads)
    slack = (weights - np.float32(1 / TASKS)) * (grads @ direction)
    assert np.abs(slack).max() <= 1e-5 * (weights @ norms(grads)) ** 2


@pytest.mark.parametrize("c", [1.1, 5.0])
@corpus(("stationary", "opposed"))
def test_cagrad_harms_no_task_when_it_can_stand_still(grads, c):
    _, direction, info = solve("cagrad", grads, c=c)
    assert info.converged
    assert projections(grads, direction).min() >= -1e-4 * norms(grads).max()


@pytest.mark.parametrize("c", [0.1, 0.5, 2.0])
@corpus()
def test_cagrad_closes_its_duality_gap(grads, c):
    weights, direction, info = solve("cagrad", grads, c=c)
    mean, extra = grads.mean(0), weights - np.float32(1 / TASKS)
    radius = c * norms(mean)
    assert info.converged
    assert extra.min() >= 0
    assert norms(direction - mean) <= 1.001 * radius
    # Every point of the simplex bounds what the worst-off task can get.
    points = [extra @ grads / extra.sum()] if extra.any() else []
    points += [exact_directions.frank_wolfe(nonzero(grads))]
    bound = min(point @ mean + radius * norms(point) for point in points)
    tolerance = 1e-3 * (abs(bound) + norms(mean) * norms(nonzero(grads)))
    assert (nonzero(grads) @ direction >= bound - tolerance).all()


def test_cagrad_with_no_radius_is_the_mean():
    np.testing.assert_allclose(solve("cagrad", CORPUS["random-unit"], c=0.0)[0], 1 / TASKS)


@corpus()
def test_imtl_g_has_equal_projections(grads):
    weights, direction, info = solve("imtl_g", grads)
    np.testing.assert_allclose(weights.sum(), 1, atol=1e-5 * np.abs(weights).sum())
    np.testing.assert_allclose(
        projections(grads, direction), info.projection, atol=1e-5 * np.abs(weights) @ norms(grads)
    )


@pytest.mark.parametrize("opposed", [False, True])
def test_imtl_g_on_parallel_gradients_in_any_order(opposed):
    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths, line = rng.uniform(0.1, 3, TASKS), rng.normal(size=8)
        lengths[0] *= -1 if opposed else 1
        expected = 0 * line if opposed else line / np.mean(1 / lengths)
        direction = solve("imtl_g", np.outer(rng.permutation(lengths), line))[1]
        np.testing.assert_allclose(direction, expected, atol=2e-5)


@corpus((*INDEPENDENT, "repeated"))
def test_config_has_equal_positive_projections(grads):
    direction = solve("config", grads)[1]
    along = projections(grads, direction)
    assert along.min() > 0
    np.testing.assert_allclose(along, along.mean(), rtol=1e-3)
    np.testing.assert_allclose(grads.sum(0) @ direction, direction @ direction, rtol=1e-3)


@corpus(DESCENDABLE)
def test_nash_mtl_solves_the_bargaining_equations(grads):
    weights, direction, info = solve("nash_mtl", grads)
    assert info.converged
    np.testing.assert_allclose(weights * (grads @ direction), norms(grads) > 0, rtol=2e-3)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 2.0, 10.0])
@corpus(DESCENDABLE)
def test_fairgrad_solves_its_equations(grads, alpha):
    weights, direction, info = solve("fairgrad", grads, alpha=alpha)
    assert info.converged
    for weight, grad in zip(weights[norms(grads) > 0], nonzero(grads), strict=True):
        # wₜ·(gₜ·d)ᵅ = 1, for some wₜ and gₜ·d within rounding of the ones returned.
        blur = 1e-5 * weights @ norms(grads)
        signs = np.array([-1, 1])
        gain = np.maximum(grad @ direction + signs * blur * norms(grad), 0)
        low, high = (weight + signs * blur / norms(grad)) * gain**alpha
        assert low <= 1.01 and high >= 0.99


@pytest.mark.parametrize("name", ["nash_mtl", "fairgrad"])
@corpus(("stationary", "opposed"))
def test_fair_methods_harm_no_task_when_gradients_cancel(name, grads):
    weights, direction, info = solve(name, grads)
    assert info.converged
    assert projections(grads, direction).min() >= -1e-5 * weights @ norms(grads)


def test_fairgrad_reports_too_few_iterations():
    _, info = jax.jit(lambda g: weightings.fairgrad(g, max_iterations=1))(np.eye(2) + 3)
    assert (info.iterations, info.converged) == (1, False)


@pytest.mark.parametrize("rank", [30, 40])
def test_aligned_mtl_keeps_short_gradients_among_many(rank):
    rng = np.random.default_rng(1)
    grads = rng.normal(size=(40, rank)) @ np.linalg.qr(rng.normal(size=(rank, rank)))[0]
    grads = grads if rank < 40 else grads + 10 * np.eye(40)
    grads *= rng.permutation(np.geomspace(1, 1e4, 40))[:, None]
    assert_near(solve("aligned_mtl", grads)[1], exact_directions.aligned_mtl(grads), rtol=1e-2)


def test_aligned_mtl_of_one_task():
    assert solve("aligned_mtl", np.array([[3.0]]))[0] == 1


def test_pcgrad_draws_each_order():
    grads = np.array([[1.0, 0.0], [-1.0, 1.0], [-1.0, -2.0]])
    init, update = weightings.with_key(weightings.pcgrad)

    def step(count, _):
        weights, _, count = update(grads @ grads.T, count, mask=None, losses=None)
        return count, weights

    def surgery(task, order):
        point = grads[task]
        for other in order:
            point = point - min(point @ grads[other], 0) * grads[other] / norms(grads[other]) ** 2
        return point

    others = [[1, 2], [0, 2], [0, 1]]
    first, second, third = ([surgery(t, o), surgery(t, o[::-1])] for t, o in enumerate(others))
    possible = np.array([a + b + c for a in first for b in second for c in third])
    drawn = np.asarray(jax.lax.scan(step, init(3), length=100)[1]) @ grads
    distances = norms(drawn[:, None] - possible)
    assert distances.min(0).max() < 1e-5
    assert distances.min(1).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fixed", [3, 2]),
        ("dualproj", [3, 2]),
        ("upgrad", [3, 2]),
        ("aligned_mtl", [3, 1]),
        ("config", [1.5, 0.5]),
    ],
)
def test_preference_on_orthogonal_gradients(name, expected):
    weighting = functools.partial(getattr(weightings, name), preference=[3.0, 1.0])
    weights, _ = jax.jit(weighting)(np.diag([1.0, 4.0]))
    np.testing.assert_allclose(weights * np.array([1, 2]), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: weightings.upgrad(g, preference=[1.0]), r"preference has shape \(1,\)"),
        (lambda g: weightings.fixed(g, preference=[1.0, -1.0]), r"preference\[1\]=-1.0"),
        (lambda g: weightings.cagrad(g, c=-1), "c=-1"),
        (lambda g: weightings.fairgrad(g, alpha=0), "alpha=0"),
        (lambda g: weightings.nash_mtl(g, max_iterations=0), "max_iterations=0"),
        (lambda g: weightings.config(g[:1]), "gramian has shape"),
        (lambda g: weightings.pcgrad(g, mask=[True]), "mask has shape"),
        (lambda g: weightings.gradnorm(alpha=-1), "alpha=-1"),
        (lambda g: weightings.gradnorm().update(g, None, mask=None, losses=None), "losses=None"),
        (lambda g: weightings.moving_average(weightings.fixed, decay=1), "decay=1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, np.eye(2))


@pytest.mark.parametrize("name", NAMES)
def test_lowers_for_accelerators_without_callbacks(name):
    traced = compiled(name).trace(np.eye(TASKS, dtype=np.float32))
    assert "callback" not in traced.lower(lowering_platforms=("tpu", "cuda")).as_text()
