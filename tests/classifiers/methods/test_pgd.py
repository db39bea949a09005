import pytest

import feint
from tests.classifiers.methods.helpers import convert_to_torch
from tests.classifiers.victims import LinearClassifier


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("margin_fraction", "expected_status"), [(0.99, "held"), (1.01, "fooled")])
def test_pgd_is_exact_on_linear_model(norm, margin_fraction, expected_status):
    model = LinearClassifier(classes=2)
    x = model.inputs(1)
    threat = feint.Threat(norm=norm, eps=margin_fraction * model.margin(x[0], norm))
    run = feint.evaluate(convert_to_torch(model), x, None, threat, method="pgd", budget=120)
    assert run.records[0].status == expected_status and run.white_box
