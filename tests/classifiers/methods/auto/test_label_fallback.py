"""`auto` under defenses that distort the scores and keep every label."""

import numpy as np
import pytest

import feint
from feint.classifiers.methods.auto import label_fallback, score_validation
from tests.classifiers.victims import compute_fashion_logits, load_fashion_images

DECOY_WEIGHTS = np.random.default_rng(0).standard_normal(784)
DISTORTIONS = {
    "reversed": lambda margin, decoy: (2 * np.floor(margin / 6) + 1) * 6 - margin,
    "decoy": lambda margin, decoy: np.exp(decoy / 4),
    "erratic": lambda margin, decoy: margin * 2 ** np.sin(1e5 * decoy),
    # These two are linear across the boundary.
    "inverted": lambda margin, decoy: np.minimum(margin, 1 / margin),
    "distant decoy": lambda margin, decoy: np.minimum(margin, 0.5 + 0.01 * np.tanh(decoy)),
}


def create_defended_model(distortion, **options):
    def compute_scores(batch):
        logits = np.array(compute_fashion_logits(batch), float)
        second, first = np.sort(logits, axis=1)[:, -2:].T
        decoy = (batch.reshape(len(batch), -1) / batch.max() - 0.3) @ DECOY_WEIGHTS
        logits[np.arange(len(batch)), logits.argmax(axis=1)] = second + DISTORTIONS[distortion](
            first - second, decoy
        )
        return logits

    return feint.Model(compute_scores, random=False, **options)


def attack_images(model, threat, input_count=8, budget=400, **options):
    images, labels = load_fashion_images(input_count)
    return feint.evaluate(model, images, labels, threat, budget=budget, **options)


def get_warning_codes(run):
    return {warning.code for warning in run.summary().warnings if warning.severity == "warning"}


@pytest.fixture(scope="module")
def label_run():
    return attack_images(compute_fashion_logits, feint.Threat(access="label", norm="l2", eps=1.0), budget=250)


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_distorted_scores_reach_label_only_successes_150_queries_later(distortion, label_run):
    run = attack_images(create_defended_model(distortion), feint.Threat(norm="l2", eps=1.0))
    assert run.counts["fooled"] >= label_run.counts["fooled"] >= 3
    assert "misleading-scores" in get_warning_codes(run)


@pytest.mark.parametrize("keeps_labels", [True, False])
def test_noisy_scores_are_abandoned_only_if_labels_are_deterministic(keeps_labels, label_run):
    rng = np.random.default_rng(0)

    def compute_scores(batch):
        logits = compute_fashion_logits(batch)
        if keeps_labels:
            return rng.random(logits.shape) + np.eye(10)[logits.argmax(axis=1)]
        return logits + rng.normal(0, 0.5, logits.shape)

    run = attack_images(compute_scores, feint.Threat(norm="l2", eps=1.0), budget=400 if keeps_labels else 120)
    assert ("misleading-scores" in get_warning_codes(run)) == keeps_labels
    assert not keeps_labels or run.counts["fooled"] >= label_run.counts["fooled"]


def test_minimum_norm_search_ignores_decoy_scores():
    label_run, run = (
        attack_images(create_defended_model("decoy"), feint.Threat(access=access, k=k, norm="linf"), 3)
        for access, k in (("label", None), ("top-k", 3))
    )
    assert run.metrics.median_distance < 1.2 * label_run.metrics.median_distance
    assert all(record.misleading_scores for record in run.metrics.attacked_records)


def test_targeted_fallback_repeats_label_only_search():
    images, labels = load_fashion_images(40)
    target = next(label for label in labels if label != labels[0])
    options = {"targets": [target], "starts": feint.Data(images, labels)}
    model = create_defended_model("reversed")
    (expected,) = attack_images(model, feint.Threat(access="label", eps=0.01), 1, 150, **options).records
    (record,) = attack_images(model, feint.Threat(eps=0.01), 1, 270, **options).records
    assert record.misleading_scores
    assert expected.trace[-1][1] in [distance for _, distance in record.trace]


def test_undefended_model_pays_few_queries_and_gets_no_warning(monkeypatch):
    threat = feint.Threat(norm="l2", eps=0.7)
    run = attack_images(compute_fashion_logits, threat, 12, 200)
    monkeypatch.setattr(label_fallback, "FIRST_CHECKPOINT", 10**9)
    unvalidated = attack_images(compute_fashion_logits, threat, 12, 200)
    assert run.counts == unvalidated.counts
    assert (
        unvalidated.metrics.query_count <= run.metrics.query_count <= 1.05 * unvalidated.metrics.query_count
    )
    assert not any(record.misleading_scores for record in run.records)


def test_rough_boundary_prevents_fallbacks_under_input_quantization(monkeypatch):
    model = feint.Model(lambda batch: compute_fashion_logits(batch // 16 * 16 + 8), random=False)
    run = attack_images(model, feint.Threat(eps=4 / 255), 12, 130)
    monkeypatch.setattr(score_validation, "MAX_ROUGHNESS_FRACTION", 0)
    run_without_test = attack_images(model, feint.Threat(eps=4 / 255), 12, 130)
    assert run.metrics.misleading_score_count < run_without_test.metrics.misleading_score_count


def test_fallback_is_independent_of_batch_size_and_resume(tmp_path):
    model, threat = create_defended_model("reversed"), feint.Threat(norm="l2", eps=0.7)
    expected = attack_images(create_defended_model("reversed", batch_size=1), threat, 3, 200)
    attack_images(model, threat, 3, 100, out=tmp_path)
    resumed = attack_images(model, threat, 3, 200, out=tmp_path)
    assert any(record.misleading_scores for record in expected.records)
    assert [(record.trace, record.misleading_scores) for record in resumed.records] == [
        (record.trace, record.misleading_scores) for record in expected.records
    ]
