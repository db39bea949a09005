"""The expected accuracy of stochastic models, and models that reject repeated queries."""

import numpy as np
import pytest
from scipy.special import softmax

import feint
from tests.classifiers.victims import LinearClassifier

INPUTS = np.random.default_rng(0).uniform(0.475, 0.485, (20, 4, 4)).astype(np.float32)
LABELS = np.zeros(20, int)
ACCESS_LEVELS = pytest.mark.parametrize("access", ["scores", "label"])


def create_threshold_model(error_rate_above, error_rate_below=0.0, seed=0):
    """Return a model of class 0 with one error rate above a mean input of 0.5, and another below."""
    rng = np.random.default_rng(seed)

    def predict(batch):
        logits = (batch.reshape(len(batch), -1).mean(axis=1) - 0.5) * 50
        is_wrong = rng.random(len(batch)) < np.where(logits > 0, error_rate_above, error_rate_below)
        logits = np.abs(logits) * np.where(is_wrong, 1, -1)
        return np.c_[-logits, logits]

    return predict


def evaluate_model(model, access="scores", eps=0.1, budget=200, **options):
    return feint.evaluate(
        model, INPUTS, LABELS, feint.Threat(access=access, eps=eps), budget=budget, **options
    )


@pytest.mark.parametrize(("access", "eps"), [("scores", 0.1), ("label", 0.4)])
def test_region_with_intermittent_errors_lowers_the_robust_accuracy(access, eps):
    run = evaluate_model(create_threshold_model(0.3), access, eps)
    assert run.clean_accuracy == 1
    assert run.robust_accuracy == pytest.approx(0.7, abs=0.07)
    assert not feint.gate(run, 0.85)
    assert "wrong in some repeats" in str(run)


def test_best_example_of_held_input_is_stored(tmp_path):
    evaluate_model(create_threshold_model(0.3), budget=100, out=tmp_path)
    records = [record for record in feint.load_run(tmp_path).records if record.status == "held"]
    assert len(records) >= 18
    for record in records:
        assert record.queries == 100
        assert record.best_example.mean() > 0.5
        assert np.abs(record.best_example - INPUTS[record.index]).max() <= 0.1


@pytest.mark.parametrize(("access", "random"), [("scores", None), ("label", True)])
def test_uniform_error_rate_is_estimated_without_selection_bias(access, random):
    predict, row_counts = create_threshold_model(0.3, 0.3), []
    model = feint.Model(lambda batch: row_counts.append(len(batch)) or predict(batch), random=random)
    run = evaluate_model(model, access, eps=0.01, budget=100)
    assert run.clean_accuracy == pytest.approx(0.7, abs=0.08)
    assert run.robust_accuracy == pytest.approx(0.7, abs=0.08)
    assert run.counts["misclassified"] == 0
    assert sum(record.queries for record in run.records) == sum(row_counts)
    assert max(record.queries for record in run.records) <= 100


def test_comparison_uses_the_expected_accuracy():
    runs = {
        name: evaluate_model(create_threshold_model(rate), budget=100)
        for name, rate in (("a", 0), ("b", 0.3))
    }
    pairs = runs["b"].metrics.compare_with(runs["a"].metrics, 0.1)
    assert pairs.difference == pytest.approx(runs["b"].robust_accuracy - 1)
    assert pairs.difference == pytest.approx(-0.3, abs=0.07)


def test_input_noise_leaves_most_successes_on_a_linear_model():
    model, rng = LinearClassifier(classes=2), np.random.default_rng(0)
    inputs = model.inputs(40)
    inputs = inputs[[0.03 < model.margin(x, "l2") < 0.11 for x in inputs]][:6]
    run = feint.evaluate(
        lambda batch: model.logits(batch + rng.normal(0, 0.02, batch.shape)),
        inputs,
        model.labels(inputs),
        feint.Threat(norm="l2", eps=0.25),
        budget=600,
    )
    assert run.counts == {"fooled": 6}
    assert run.robust_accuracy < 0.05


def test_noise_on_saturated_probabilities_falls_back_to_the_boundary_search():
    model, rng = LinearClassifier(classes=2), np.random.default_rng(0)
    inputs = model.inputs(40)
    inputs = inputs[[0.08 < model.margin(x, "l2") < 0.16 for x in inputs]][:4]
    run = feint.evaluate(
        lambda batch: softmax(1000 * model.logits(batch), axis=1) + rng.normal(0, 0.05, (len(batch), 2)),
        inputs,
        model.labels(inputs),
        feint.Threat(norm="l2", eps=0.4),
        budget=800,
    )
    assert run.counts == {"fooled": 4}


def create_duplicate_rejecting_model(refusal=0.0):
    """Return the deterministic threshold model, with all scores set to `refusal` for a repeated input."""
    predict, seen_inputs = create_threshold_model(1), set()

    def predict_once(batch):
        scores = softmax(predict(batch), axis=1)
        for index, row in enumerate(batch):
            # Clipping makes the large probes of different inputs identical, which is not under test.
            if row.tobytes() in seen_inputs and np.abs(row - 0.5).max() < 0.2:
                scores[index] = refusal
            seen_inputs.add(row.tobytes())
        return scores

    return predict_once


@ACCESS_LEVELS
@pytest.mark.parametrize("eps", [0.1, None])
@pytest.mark.parametrize("refusal", [0.0, np.nan])
def test_refused_repeat_does_not_refute_a_success(access, eps, refusal):
    run = evaluate_model(create_duplicate_rejecting_model(refusal), access, eps, budget=60)
    assert run.counts == {"fooled": 20}
    assert all(record.adversarial.mean() > 0.5 and not record.random for record in run.records)
    assert eps is None or "classified no repeat" in str(run)


@ACCESS_LEVELS
def test_rejected_control_query_is_not_an_outage(access):
    run = evaluate_model(create_duplicate_rejecting_model(), access, eps=0.005, budget=60)
    assert run.counts == {"held": 20}


def test_refused_repeats_of_a_model_declared_stochastic_do_not_refute_a_success():
    run = evaluate_model(feint.Model(create_duplicate_rejecting_model(), random=True))
    assert run.counts == {"fooled": 20}
    assert (run.clean_accuracy, run.robust_accuracy) == (1, 0)


def test_discarded_success_is_reported():
    fooled_model, robust_model = create_threshold_model(1), create_threshold_model(0)
    run = evaluate_model(lambda batch: (fooled_model if len(batch) > 1 else robust_model)(batch), budget=40)
    assert run.counts == {"held": 20}
    discarded_count = sum(record.discarded_successes > 0 for record in run.records)
    assert discarded_count >= 15
    assert f"On {discarded_count} held inputs a success was discarded" in str(run)


def test_repeats_that_agree_at_first_do_not_hide_intermittent_errors():
    threat = feint.Threat(eps=0.1)
    runs = [
        feint.evaluate(create_threshold_model(0.3, seed=seed), INPUTS[[seed]], [0], threat, budget=150)
        for seed in (1, 3)  # the first repeats of the success are all correct
    ]
    assert [(run.records[0].random, run.robust_accuracy < 1) for run in runs] == [(True, True)] * 2
