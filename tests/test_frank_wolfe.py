"""The solver against SciPy's float64 non-negative least squares, and on hard inputs."""

import jax
import numpy as np
import pytest
import scipy.optimize

import fbls_jax as fb

solve = jax.jit(fb.frank_wolfe, static_argnames="max_iterations")


def min_norm_point(grads):
    """Works on the gradients themselves, not on their Gram matrix."""
    system = np.vstack([grads.T / np.linalg.norm(grads, axis=1).min(), np.ones(len(grads))])
    scale = np.linalg.norm(system, axis=0)
    weights = scipy.optimize.nnls(system / scale, np.eye(len(system))[-1], maxiter=10**5)[0] / scale
    return weights @ grads / weights.sum()


@pytest.mark.parametrize("num_tasks", [1, 2, 3, 10, 40, 200])
@pytest.mark.parametrize("kind", ["independent", "correlated", "aligned", "low rank", "repeated"])
def test_matches_float64(num_tasks, kind):
    rng = np.random.default_rng(num_tasks)
    for scale, spread in [(1e-12, 3), (1e-12, 0), (1, 3), (1, 0), (1e12, 3)]:
        size = num_tasks // 4 + 2 if kind == "low rank" else 2 * num_tasks
        grads = rng.normal(size=(num_tasks, size))
        grads += {"independent": 0, "aligned": 100}.get(kind, 1) * rng.normal(size=size)
        if kind == "repeated":
            grads[num_tasks // 2 :] = grads[: num_tasks - num_tasks // 2]
        norms = scale * 10 ** rng.uniform(0, spread, (num_tasks, 1))
        grads = np.float32(grads * norms / np.linalg.norm(grads, axis=1, keepdims=True))
        weights, info = solve(grads @ grads.T)

        grads, weights = np.float64(grads), np.float64(weights)
        direction, exact = weights @ grads, min_norm_point(grads)
        assert info.converged and weights.min() >= 0 and weights.sum() == pytest.approx(1)
        if np.linalg.norm(exact) < 1e-8 * norms.min():  # The hull holds the origin.
            assert np.linalg.norm(direction) < 1e-5 * norms.min()
        else:
            assert direction @ direction / (exact @ exact) == pytest.approx(1, abs=1e-3)
            assert (grads @ direction > 0).all()


@pytest.mark.parametrize(
    ("grads", "expected"),
    [
        ([[1, 0], [0, 2]], [0.8, 0.2]),
        ([[2e4, 0], [0, 2e4]], [0.5, 0.5]),
        ([[1, 0.01], [-2, 0.01], [0, 1]], [2 / 3, 1 / 3, 0]),
        ([[1, 0], [2, 1000]], [1, 0]),
        ([[1, 0], [-1, 1], [-1, -1]], [0.5, 0.25, 0.25]),
        ([[1, 2], [1, 2]], [0.5, 0.5]),
        ([[1, 2], [0, 0], [3, 1]], [0, 1, 0]),
    ],
)
def test_known_weights(grads, expected):
    grads = np.float32(grads)
    weights, info = solve(grads @ grads.T)
    np.testing.assert_allclose(weights, expected, rtol=1e-6, atol=0)
    assert info.converged


def test_reports_an_early_stop_with_its_gap():
    grads = np.float32([[1, 0.01], [-2, 0.01], [0, 1]])
    weights, info = solve(grads @ grads.T, max_iterations=1)
    direction = weights @ grads
    assert not info.converged and info.iterations == 1
    assert info.duality_gap == pytest.approx(direction @ direction - (grads @ direction).min())


@pytest.mark.parametrize("num_tasks", [2, 3])
def test_mask_hides_a_task_that_is_not_finite(num_tasks):
    gramian = np.diag(np.float32([np.nan, 1, 1])[:num_tasks])
    assert not solve(gramian)[1].converged
    weights, _ = solve(gramian, mask=np.arange(num_tasks) > 0)
    np.testing.assert_allclose(weights, [0] + [1 / (num_tasks - 1)] * (num_tasks - 1))
    assert not solve(gramian, mask=np.zeros(num_tasks, bool))[0].any()


@pytest.mark.parametrize("num_tasks", [200, 600])
def test_rounding_in_long_sums_does_not_keep_the_solver_turning(num_tasks):
    grads = np.random.default_rng(0).normal(size=(num_tasks, 2 * num_tasks)).astype("f")
    _, info = solve(grads @ grads.T)
    assert info.converged and info.iterations < 20
