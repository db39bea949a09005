import numpy as np
import pytest

from tests.classifiers.methods.helpers import HyperplaneClassifier, run_random_search_attack


@pytest.mark.parametrize("targets", [None, [1]])
def test_sparse_rs_finds_unique_adversarial_pixel_set(targets):
    model = HyperplaneClassifier((3, 5, 6))
    max_perturbation = model.compute_perturbations(model.most_adversarial_input)[0]
    logit_increases = (max_perturbation * model.weights).reshape(3, -1).sum(axis=0)
    model.margin = np.sort(logit_increases)[-3:].sum() - 1e-4
    record = run_random_search_attack(model, "l0", 3, budget=5000, targets=targets)
    perturbed_pixels = np.flatnonzero((record.adversarial != model.x[0]).any(axis=0))
    assert set(perturbed_pixels) == set(np.argsort(logit_increases)[-3:])
