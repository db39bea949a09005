"""Properties that Square Attack and Sparse-RS share."""

import numpy as np
import pytest

import feint
from feint.optim.norms import compute_norm
from tests.classifiers.methods.helpers import INPUT_FORMATS, HyperplaneClassifier, run_random_search_attack


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.2), ("l2", 0.01), ("l1", 2), ("l0", 3)])
def test_queries_stay_just_inside_eps_ball_and_exhaust_budget(input_format, norm, eps):
    shape, dtype = INPUT_FORMATS[input_format]
    model = HyperplaneClassifier(shape, dtype, distance=100)
    record = run_random_search_attack(model, norm, eps, budget=600)
    assert (record.status, record.queries) == ("held", 600)
    perturbations = model.compute_perturbations(model.queried_inputs[1:]).reshape(-1, *shape)
    if perturbations.ndim < 4:
        perturbations = perturbations[:, None]
    elif shape[2] == 3:
        perturbations = perturbations.transpose(0, 3, 1, 2)
    distances = [compute_norm(perturbation, norm) for perturbation in perturbations]
    assert max(distances) <= eps * (1 + 1e-12)
    assert np.median(distances) > 0.85 * eps


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l2", 0.9), ("l1", 1.5), ("l0", 5)])
@pytest.mark.parametrize("feature_count", [1, 2, 3])
def test_attack_succeeds_on_low_dimensional_input(norm, eps, feature_count):
    model = HyperplaneClassifier((feature_count,), norm="linf", distance=0.2)
    assert run_random_search_attack(model, norm, eps, budget=300).status == "fooled"


@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_missing_eps_is_rejected(norm):
    with pytest.raises(feint.FeintError, match="an eps"):
        run_random_search_attack(HyperplaneClassifier((4,)), norm, None, budget=10)
