import numpy as np

from tests.classifiers.methods.helpers import HyperplaneClassifier, run_decision_based_attack


def test_frequency_reduction_lowers_distance_on_low_frequency_model():
    model = HyperplaneClassifier((1, 24, 40), distance=0.5)
    model.weights = np.tile(np.cos(np.pi * (np.arange(40) + 0.5) / 40), 24)
    model.margin = 0.5 * np.linalg.norm(model.weights)
    reduced, full = (
        run_decision_based_attack(model, f"ttba:reduction={n}", "l2", budget=500) for n in (8, 1)
    )
    assert 0.5 <= reduced.distance < 0.55 < full.distance
