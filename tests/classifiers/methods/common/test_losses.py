from types import SimpleNamespace

import numpy as np

from feint.classifiers.methods.common.losses import create_objective, create_smoothed_objective, get_margin
from tests.classifiers.methods.helpers import run_generator


def test_objective_replaces_hidden_and_invalid_losses_with_batch_maximum():
    result = SimpleNamespace(margin=np.array([1.0, np.inf, 3.0, -50.0]), valid=np.array([1, 1, 1, 0], bool))
    losses, _ = run_generator(create_objective(get_margin)(np.zeros((4, 1))), lambda points: result)
    assert losses.tolist() == [1, 3, 3, 3]


def test_smoothed_objective_uses_same_noise_for_all_points():
    noise, points = np.array([[-1.0], [0.5], [2.0]]), np.array([[0.0], [-1.0], [5.0]])
    objective = create_smoothed_objective(lambda result: result > 0, noise)
    losses, (batch,) = run_generator(objective(points), np.ravel)
    assert len(batch) == 9
    np.testing.assert_allclose(losses, [2 / 3, 1 / 3, 1])
