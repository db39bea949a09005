from itertools import product

import numpy as np
import pytest

from feint.classifiers.methods.admm.iteration import AdmmState, Distortion

ELEMENTWISE_DISTORTIONS = {
    "l2": np.square,
    "l1": np.abs,
    "elastic-net": lambda z: np.abs(z) + z**2,
    "l0": lambda z: z != 0,
}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("l2", [0.05 / 1.2, 0.25, -0.5, 0.05, 0, 0.4]),
        ("l1", [0, 0.2, -0.5, 0.05, 0, 0.38]),
        ("elastic-net", [0, 0.2 / 1.2, -0.5, 0.05, 0, 0.38 / 1.2]),
        ("l0", [0, 0, -0.5, 0, 0, 0.48]),
    ],
)
def test_proximal_operator_matches_hand_computed_values(kind, expected):
    x = np.array([[[0.5, 0.5, 0.5, 0.95, 0, 0.5]]])
    point = np.array([[[0.05, 0.3, -0.9, 0.6, -0.7, 0.48]]])
    low, high = np.maximum(-x, -0.5), np.minimum(1 - x, 0.5)
    z = Distortion(kind, beta=2).apply_proximal_operator(point, 0.1, low, high)
    np.testing.assert_allclose(z.ravel(), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ELEMENTWISE_DISTORTIONS)
@pytest.mark.parametrize("weight", [0.003, 0.1, 1.0])
def test_proximal_operator_is_no_worse_than_grid_search(kind, weight):
    rng, distortion = np.random.default_rng(0), Distortion(kind, beta=2)
    point, low, high = rng.normal(0, 0.7, (1, 1, 400)), -rng.random((1, 1, 400)), rng.random((1, 1, 400))
    z = distortion.apply_proximal_operator(point, weight, low, high)

    def compute_objective(z):
        return weight * ELEMENTWISE_DISTORTIONS[kind](z) + (z - point) ** 2 / 2

    grid = np.concatenate([np.linspace(low, high, 1001), np.zeros((1, *point.shape))])
    assert ((low <= z) & (z <= high)).all()
    assert (compute_objective(z) <= compute_objective(grid).min(axis=0) + 1e-12).all()
    assert distortion(z) == pytest.approx(ELEMENTWISE_DISTORTIONS[kind](z).sum())


def test_l0_proximal_operator_matches_exhaustive_search_over_pixels():
    rng, distortion, weight = np.random.default_rng(1), Distortion("l0"), 0.2
    point, high = rng.normal(0, 0.5, (3, 2, 4)), rng.random((3, 2, 4))
    candidates = [point.clip(-high, high) * np.reshape(mask, (2, 4)) for mask in product([0, 1], repeat=8)]
    expected = min(candidates, key=lambda z: weight * distortion(z) + np.sum((z - point) ** 2) / 2)
    assert 0 < distortion(expected) < 8
    np.testing.assert_array_equal(distortion.apply_proximal_operator(point, weight, -high, high), expected)


@pytest.mark.parametrize("kind", ["l2", "l1", "elastic-net"])
def test_admm_with_exact_gradients_solves_quadratic_problem(kind):
    """With f = |delta - target|² / 2, the solution is the proximal operator of `target` at weight gamma."""
    target, high = np.random.default_rng(2).normal(0, 0.6, (1, 1, 30)), np.full((1, 1, 30), 0.5)
    gamma, rho, distortion = 0.2, 3.0, Distortion(kind)
    state = AdmmState(distortion, (-high, high), np.zeros_like(target))
    for iteration in range(1, 600):
        state.update_z(gamma / rho)
        state.update_dual(state.solve_linearized_delta(state.delta - target, iteration**0.5, rho))
    expected = distortion.apply_proximal_operator(target, gamma, -high, high)
    np.testing.assert_allclose(state.z, expected, atol=1e-6)
    np.testing.assert_allclose(state.delta, state.z, atol=1e-6)
