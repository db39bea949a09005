"""Properties that HopSkipJump, TtBA, Sign-Flip and ADBA share."""

import numpy as np
import pytest

import feint
from tests.classifiers.methods.helpers import INPUT_FORMATS, HyperplaneClassifier, run_decision_based_attack

TARGETED_CASES = [("hopskipjump", "l2"), ("hopskipjump", "linf"), ("ttba", "l2"), ("sign-flip", "linf")]
UNTARGETED_CASES = [*TARGETED_CASES, ("adba", "linf")]


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
@pytest.mark.parametrize(("method", "norm"), UNTARGETED_CASES)
def test_attack_approaches_exact_margin_and_exhausts_budget(input_format, method, norm):
    distance = 0.25 if norm == "l2" else 0.05
    model = HyperplaneClassifier(*INPUT_FORMATS[input_format], norm=norm, distance=distance)
    method += ":reduction=1" * (method == "sign-flip")  # adjacent weights are uncorrelated
    record = run_decision_based_attack(model, method, norm, budget=3000)
    assert distance <= record.distance < 1.35 * distance
    assert record.queries == 3000


@pytest.mark.parametrize(("method", "norm"), TARGETED_CASES)
def test_targeted_attack_reaches_target_beyond_nearer_class(method, norm):
    model = HyperplaneClassifier((12,), norm=norm, distance=0.1)

    def predict_three_classes(batch):
        scores = model(batch)
        return np.column_stack([scores, 0.6 * (scores[:, 1] + model.margin)])

    threat = feint.Threat(access="label", norm=norm)
    options = {"targets": [1], "starts": feint.Data(model.most_adversarial_input, [1]), "budget": 2000}
    record = feint.evaluate(predict_three_classes, model.x, [0], threat, method=method, **options).records[0]
    expected_distance = 0.15  # class 2 is predicted from 2/3 to 3/2 of the binary model's distance
    assert record.fooled_as == 1
    assert expected_distance <= record.distance < 1.2 * expected_distance


@pytest.mark.parametrize(("method", "norm"), UNTARGETED_CASES)
@pytest.mark.parametrize(("access", "k"), [("scores", None), ("top-k", 1), ("label", 2)])
def test_status_depends_on_whether_eps_exceeds_margin(method, norm, access, k):
    model = HyperplaneClassifier((10,), norm=norm, distance=0.1)
    record = run_decision_based_attack(model, method, norm, budget=2000, eps=0.14, access=access, k=k)
    assert record.status == "fooled"
    record = run_decision_based_attack(model, method, norm, budget=300, eps=0.099, access=access, k=k)
    assert (record.status, record.queries) == ("held", 300)


@pytest.mark.parametrize(("method", "norm"), UNTARGETED_CASES)
@pytest.mark.parametrize("feature_count", [1, 2, 3])
def test_attack_converges_on_low_dimensional_input(method, norm, feature_count):
    model = HyperplaneClassifier((feature_count,), norm=norm, distance=0.1)
    record = run_decision_based_attack(model, method, norm, budget=1000)
    assert 0.1 <= record.distance < 0.11
    assert record.queries == 1000


@pytest.mark.parametrize(("method", "norm"), UNTARGETED_CASES)
def test_attack_finds_class_region_that_contains_no_vertex(method, norm):
    def is_inside_cube(batch):
        return (np.abs(batch - 0.6).max(axis=1) < 0.1).astype(int)

    x, starts = np.full((1, 6), 0.3, np.float32), feint.Data(np.full((1, 6), 0.65, np.float32), [1])
    threat = feint.Threat(access="label", norm=norm)
    run = feint.evaluate(is_inside_cube, x, [0], threat, method=method, starts=starts, budget=1500)
    assert run.records[0].is_sound
    assert run.records[0].distance == pytest.approx(0.2 * (6**0.5 if norm == "l2" else 1), rel=0.1)


@pytest.mark.parametrize(("method", "norm"), UNTARGETED_CASES)
def test_missing_starting_point_is_reported_as_error(method, norm):
    threat = feint.Threat(access="label", norm=norm, eps=0.1)
    x = np.full((1, 3, 8, 8), 0.5, np.float32)
    run = feint.evaluate(lambda batch: np.zeros(len(batch), int), x, [0], threat, method=method)
    assert run.records[0].status == "error"
    assert "no start" in run.records[0].reason


@pytest.mark.parametrize(
    ("method", "norm", "targets"), [("adba", "linf", [1]), ("ttba", "linf", None), ("sign-flip", "l2", None)]
)
def test_unsupported_threat_model_is_rejected(method, norm, targets):
    with pytest.raises(feint.FeintError, match="does not fit"):
        run_decision_based_attack(HyperplaneClassifier((4,)), method, norm, budget=10, targets=targets)
