"""Adam and the L1 projection, compared with independent implementations."""

import numpy as np
import pytest
import torch

from feint.optim.adam import Adam
from feint.optim.norms import project_onto_l1_box


def test_adam_matches_torch_and_counts_steps_per_coordinate():
    gradients = np.random.default_rng(0).standard_normal((10, 2))
    expected = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer, adam, actual = torch.optim.Adam([expected], lr=0.1), Adam((3,), np.float64), np.zeros(2)
    for gradient in gradients:
        expected.grad = torch.tensor(gradient)
        optimizer.step()
        actual -= 0.1 * adam.compute_direction(gradient, np.array([0, 1]))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-6)
    assert adam.compute_direction(np.array([-7.0]), np.array([2])) == pytest.approx(-1)


@pytest.mark.parametrize("seed", range(20))
def test_l1_box_projection_matches_bisection_on_threshold(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-0.3, 1.3, (2, 4, 5)).clip(0, 1)
    perturbation, radius = rng.standard_normal(x.shape) * (rng.random(x.shape) < 0.6), rng.uniform(0, 8)

    def apply_threshold(threshold):
        return np.clip(perturbation - np.clip(perturbation, -threshold, threshold), -x, 1 - x)

    low, high = 0, 10
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if np.abs(apply_threshold(middle)).sum() > radius else (low, middle)
    assert np.allclose(project_onto_l1_box(perturbation, -x, 1 - x, radius), apply_threshold(high), atol=1e-9)
