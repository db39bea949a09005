import numpy as np
import pytest

from feint.classifiers.methods.square import sample_windows
from feint.optim.norms import compute_norm
from tests.classifiers.methods.helpers import HyperplaneClassifier, run_random_search_attack


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("eps", [1e-5, 1])
def test_queries_satisfy_constraints_for_saturated_input_and_extreme_eps(norm, eps):
    model = HyperplaneClassifier((3, 6, 7), distance=100)
    model.x = model.x.round()
    assert run_random_search_attack(model, norm, eps, budget=400).queries == 400
    assert model.queried_inputs.min() >= 0 and model.queried_inputs.max() <= 1
    perturbations = model.compute_perturbations(model.queried_inputs)
    assert max(compute_norm(perturbation, norm) for perturbation in perturbations) <= eps


@pytest.mark.parametrize(
    ("norm", "distance", "eps"), [("linf", 0.02, 0.021), ("l2", 0.1, 0.15), ("l1", 0.2, 0.4)]
)
@pytest.mark.parametrize("options", [{}, {"targets": [1]}, {"access": "top-k", "k": 2}])
def test_square_succeeds_when_eps_slightly_exceeds_margin(norm, distance, eps, options):
    model = HyperplaneClassifier((1, 6, 8), norm=norm, distance=distance)
    record = run_random_search_attack(model, norm, eps, budget=3000, **options)
    assert record.status == "fooled"
    assert distance <= record.distance <= eps


def test_l2_eps_of_one_quantization_level_gives_nonzero_perturbations():
    model = HyperplaneClassifier((12, 14, 3), np.uint8, distance=100)
    assert run_random_search_attack(model, "l2", 1 / 255, budget=50).queries == 50
    distances = np.sort(np.linalg.norm(model.compute_perturbations(model.queried_inputs), axis=1))
    assert np.allclose(distances[2:], 1 / 255)  # the stochasticity test queries the clean input again


def test_linf_initialization_is_vertical_stripes():
    model = HyperplaneClassifier((3, 6, 7), distance=100)
    run_random_search_attack(model, "linf", 0.1, budget=2)
    perturbation = model.compute_perturbations(model.queried_inputs[1:]).reshape(3, 6, 7)
    assert np.allclose(np.abs(perturbation), 0.1, atol=1e-6)
    assert np.allclose(perturbation, perturbation[:, :1], atol=1e-6)


@pytest.mark.parametrize(
    ("horizon", "step", "expected_side"), [(10_000, 0, 32), (10_000, 51, 16), (1000, 51, 8)]
)
def test_window_size_follows_published_schedule(horizon, step, expected_side):
    rng = np.random.default_rng(0)
    windows = sample_windows((3, 64, 64), rng, area_fraction=0.25, horizon=horizon, odd=False)
    rows, columns, _ = [next(windows) for _ in range(step + 1)][-1]
    assert rows.stop - rows.start == columns.stop - columns.start == expected_side
