"""Models with rounded, tied or stochastic scores, and the confirmation of successes on them."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier

import feint
from tests.classifiers.victims import (
    LinearClassifier,
    compute_fashion_logits,
    load_fashion_images,
)

L2_SETTINGS = {"norm": "l2", "eps": 1.0}
INPUTS = np.array([[0.45, 0.1], [0.45, 0.35], [0.45, 0.4], [0.45, 0.9]], np.float32)
THREAT = feint.Threat(eps=0.1)


def count_successes(model, access="scores", budget=300, **options):
    run = feint.evaluate(
        model, *load_fashion_images(20), feint.Threat(access=access, **L2_SETTINGS), budget=budget, **options
    )
    return run.counts["fooled"], run


def add_score_noise(model, sigma, seed=0):
    rng = np.random.default_rng(seed)
    return lambda batch: (scores := model(batch)) + sigma * rng.standard_normal(scores.shape)


@pytest.mark.parametrize("digits", [0, 2])
def test_rounded_scores_match_label_access_and_are_reported(digits):
    def predict(batch):
        return softmax(compute_fashion_logits(batch) * (1 if digits else 1e6), axis=1).round(digits)

    success_count, run = count_successes(predict)
    assert success_count >= max(count_successes(predict, "label")[0], 10)
    assert not any(record.random for record in run.records)
    assert "use auto" in str(count_successes(predict, method="square", budget=60)[1])


def test_input_quantization_does_not_stall_the_attack():
    images, labels = load_fashion_images(20)
    runs = [
        feint.evaluate(model, images / np.float32(255), labels, feint.Threat(**L2_SETTINGS), budget=200)
        for model in (
            compute_fashion_logits,
            lambda batch: compute_fashion_logits(np.rint(batch * 255).astype(np.uint8)),
        )
    ]
    assert runs[1].counts["fooled"] >= max(runs[0].counts["fooled"] - 2, 10)  # seeds differ by two


def test_tree_ensemble_success_rate_with_scores_matches_label_access():
    rng = np.random.default_rng(0)
    rows = rng.random((400, 10))
    forest = RandomForestClassifier(7, random_state=0).fit(rows, rows[:, :3].argmax(axis=1))
    scores, labels = (
        feint.evaluate(
            forest.predict_proba, rows[:12], None, feint.Threat(access=access, eps=0.2), budget=200
        )
        for access in ("scores", "label")
    )
    assert scores.counts["fooled"] >= max(labels.counts["fooled"] - 1, 6)
    assert "Scores were tied" in str(scores)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_stochastic_model_is_detected_and_successes_are_adversarial(access):
    noiseless_count, _ = count_successes(compute_fashion_logits, access, 500)
    success_count, run = count_successes(add_score_noise(compute_fashion_logits, 0.05), access, 500)
    assert (
        success_count >= 0.65 * noiseless_count > 6
    )  # one draw of the noise moves the count by two of twenty
    assert "8 of 10 repeats" in str(run)
    successes = [record for record in run.records if record.status == "fooled"]
    assert all(
        compute_fashion_logits(record.adversarial[None]).argmax() != record.label for record in successes
    )
    assert all(record.distance <= 1 and record.queries <= 500 for record in successes)


@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize("method", ["auto", "baseline"])
def test_unconfirmed_success_on_stochastic_model_is_rejected(access, method):
    """Within eps the noise flips the response often, but never in most queries."""
    model = LinearClassifier(classes=2)
    inputs = model.inputs(8)
    inputs = inputs[[model.margin(x, "l2") > 0.02 for x in inputs]]
    logit_margin = np.abs(np.diff(model.logits(inputs))).min()
    method = {"scores": "square", "label": "boundary"}[access] if method == "baseline" else method
    threat = feint.Threat(access=access, norm="l2", eps=0.001)
    run = feint.evaluate(
        add_score_noise(model, logit_margin / 2),
        inputs,
        model.labels(inputs),
        threat,
        budget=200,
        method=method,
    )
    assert run.counts["fooled"] == 0 < run.counts["held"]
    assert sum(record.queries for record in run.records) == len(model.rows)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_minimum_norm_on_stochastic_model_is_not_below_true_margin(access):
    model = LinearClassifier(classes=2)
    inputs = model.inputs(6)
    threat = feint.Threat(access=access, norm="l2")
    run = feint.evaluate(add_score_noise(model, 0.05), inputs, model.labels(inputs), threat, budget=1200)
    ratios = [
        record.distance / model.margin(inputs[record.index], "l2") for record in run.attacked if record.random
    ]
    assert len(ratios) >= 4 and min(ratios) > 0.98 and np.median(ratios) < 3


def test_input_within_noise_of_boundary_uses_full_budget():
    model = LinearClassifier(classes=2)
    inputs = model.inputs(3, np.uint8)
    predict = add_score_noise(model, np.abs(np.diff(model.logits(inputs))).max())
    run = feint.evaluate(predict, inputs, None, feint.Threat(norm="l2"), budget=1500)
    assert [record.queries for record in run.records] == [1500] * 3


def test_budget_too_small_for_confirmation_is_an_error():
    model = LinearClassifier(classes=2)
    arguments = (model.inputs(1), None, feint.Threat(access="label", norm="l2"))
    assert feint.evaluate(feint.Model(model, random=True), *arguments, budget=8).counts == {"error": 1}


def test_resume_accepts_same_stochastic_model_and_rejects_another(tmp_path):
    model = LinearClassifier()
    arguments = {"inputs": model.inputs(4), "threat": feint.Threat(eps=1e-4), "out": tmp_path}
    feint.evaluate(add_score_noise(model, 0.05), **arguments, budget=40)
    assert feint.evaluate(add_score_noise(model, 0.05, seed=1), **arguments, budget=60).complete
    with pytest.raises(feint.FeintError, match="differently"):
        feint.evaluate(add_score_noise(LinearClassifier(seed=1), 0.05), **arguments, budget=80)


def create_locally_noisy_model(row_counts):
    """Return a model that is noisy only near the last input, and fooled where feature 0 exceeds 0.5."""
    rng = np.random.default_rng(0)

    def predict(batch):
        row_counts.append(len(batch))
        logits = batch[:, 0] - 0.5 + (batch[:, 1] > 0.6) * rng.normal(0, 0.002, len(batch))
        return np.c_[-logits, logits]

    return predict


def evaluate_locally_noisy_model(predict, budget=60, **options):
    return feint.evaluate(
        feint.Model(predict, batch_size=1), INPUTS, [0] * 4, THREAT, budget=budget, **options
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_earlier_successes_are_confirmed_within_their_budgets(workers):
    row_counts = []
    run = evaluate_locally_noisy_model(create_locally_noisy_model(row_counts), workers=workers)
    assert [(record.status, record.random) for record in run.records] == [("fooled", True)] * 4
    assert all(12 < record.queries <= 60 for record in run.records)
    assert workers > 1 or sum(record.queries for record in run.records) == sum(row_counts)


def test_interrupted_run_withholds_unconfirmed_success_until_resume(tmp_path):
    predict, has_seen_last_input = create_locally_noisy_model([]), False

    def interrupt_confirmation(batch):
        nonlocal has_seen_last_input
        has_seen_last_input |= batch[0, 1] > 0.6
        if has_seen_last_input and batch[0, 1] < 0.22:  # only near the first input
            raise KeyboardInterrupt
        return predict(batch)

    with pytest.raises(KeyboardInterrupt):
        evaluate_locally_noisy_model(interrupt_confirmation, out=tmp_path)
    records = feint.load_run(tmp_path).records
    assert (records[0].status, records[0].adversarial) == ("error", None)
    assert all(record.random for record in records if record.status == "fooled")
    run = evaluate_locally_noisy_model(predict, out=tmp_path)
    assert [(record.status, record.random) for record in run.records] == [("fooled", True)] * 4


def test_earlier_success_is_discarded_if_confirmation_fails():
    predict, has_seen_last_input = create_locally_noisy_model([]), False

    def resist_confirmation(batch):
        nonlocal has_seen_last_input
        has_seen_last_input |= batch[0, 1] > 0.6
        return predict(np.minimum(batch, [0.45, 1]) if has_seen_last_input else batch)

    run = evaluate_locally_noisy_model(resist_confirmation)
    assert run.counts == {"held": 4} and max(record.queries for record in run.records) <= 60


def test_success_without_budget_for_confirmation_is_an_error():
    run = evaluate_locally_noisy_model(create_locally_noisy_model([]), budget=12)
    assert [record.status for record in run.records[:3]] == ["error"] * 3
    assert max(record.queries for record in run.records) <= 12
