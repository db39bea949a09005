"""A classifier run's summary."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest

import feint
from tests.classifiers.victims import LinearClassifier


def test_summary_reports_metrics_intervals_and_settings():
    model = LinearClassifier()
    inputs = model.inputs(20)
    labels = model.labels(inputs)
    labels[0] = (labels[0] + 1) % 4
    run = feint.evaluate(model, inputs, labels, feint.Threat(eps=1 / 255), budget=100, seed=3)
    text, metrics, held = str(run.summary()), json.loads(run.summary().to_json()), run.counts["held"]

    assert 0 < held < 19
    assert metrics["robust_accuracy"] == held / 20
    assert metrics["robust_accuracy_interval"] == pytest.approx(binomtest(held, 20).proportion_ci())
    assert metrics["success_by_queries"]["100"] == (19 - held) / 19
    assert (
        metrics["success_by_queries"]["10"]
        == sum(r.status == "fooled" and r.queries <= 10 for r in run.records) / 19
    )
    for phrase in [
        "95.0%  (19 of 20; 95% confidence interval 75.1% to 99.9%)",
        "score-based (all scores), Linf, eps 0.003922 (1/255), untargeted",
        "fractions of the input range",
        "100 queries per input",
        "auto; seed 3",
        f"numpy {np.__version__}",
        "inputs not fooled count as above the budget",
        "upper bound: held means not broken by these attacks in this budget",
    ]:
        assert phrase in text


def test_minimum_norm_run_gives_accuracy_at_any_eps():
    model = LinearClassifier()
    run = feint.evaluate(model, model.inputs(5), None, feint.Threat(norm="l2"), budget=100)
    distances = sorted(record.distance for record in run.records)
    assert run.robust_accuracy is None
    assert [run.robust_accuracy_at(eps) for eps in (0, distances[1], 99)] == [1, 0.6, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "write 8/255"),
        ({"eps": -1}, "eps is -1"),
        ({"eps": float("nan")}, "eps is nan"),
        ({"norm": "l0", "eps": 0.5}, "counts pixels"),
        ({"norm": "inf"}, "'linf', 'l2', 'l1' or 'l0'"),
        ({"access": "top-k"}, "k is missing"),
        ({"epsilon": 0.1}, "no setting 'epsilon'"),
    ],
)
def test_invalid_threat_error_names_fix(settings, message):
    with pytest.raises(feint.FeintError, match=message):
        feint.Threat(**settings)


def test_summary_warns_of_preprocessing_mismatch():
    model = LinearClassifier()
    inputs = model.inputs(20)
    labels = model.labels(inputs)

    def summarize(model, labels):
        return str(feint.evaluate(model, inputs, labels, feint.Threat(eps=0.1), budget=1).summary())

    assert "mean and std" not in summarize(model, labels) + summarize(model, None)
    assert "wrong on most clean inputs" in summarize(model, (labels + (np.arange(20) > 8)) % 4)
    assert "same class for every input" in summarize(lambda batch: model(batch / 255), None)
