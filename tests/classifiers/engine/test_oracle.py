"""The forms of model output, and the access filter."""

import numpy as np
import pytest

import feint
from tests.classifiers.victims import (
    SCALES,
    LinearClassifier,
    compute_fashion_logits,
    load_fashion_images,
)


@pytest.mark.parametrize("invalid_score", [np.nan, np.inf, None])
def test_always_invalid_output_is_an_error(invalid_score):
    run = feint.evaluate(
        lambda batch: [[invalid_score, 0, 1]] * len(batch),
        LinearClassifier().inputs(3),
        [2] * 3,
        feint.Threat(eps=0.1),
    )
    assert run.counts == {"error": 3}
    assert run.robust_accuracy == run.clean_accuracy == 0


@pytest.mark.parametrize("access", ["scores", "label"])
def test_occasional_nan_outputs_are_counted_and_never_held(access):
    model, rng, invalid_rows = LinearClassifier(), np.random.default_rng(0), []

    def predict_flaky(batch):
        logits = model(batch)
        invalid_rows.extend(is_invalid := rng.random(len(batch)) < 0.05)
        logits[is_invalid] = np.nan
        return logits

    inputs = model.inputs(10)
    eps = 2 * float(np.median([model.margin(x, "linf") for x in inputs]))
    run = feint.evaluate(
        predict_flaky, inputs, model.labels(inputs), feint.Threat(access=access, eps=eps), budget=400
    )
    assert set(run.counts) == {"fooled", "error"}
    assert all(
        model.labels(record.adversarial[None]) != record.label
        for record in run.records
        if record.status == "fooled"
    )
    assert f"{sum(invalid_rows)} model outputs with NaN or infinity" in str(run.summary())


@pytest.mark.parametrize("sharpness", [1, 8])
@pytest.mark.parametrize("method", ["auto", "square"])
def test_score_scale_barely_changes_success_rate(method, sharpness):
    images, labels = load_fashion_images(20)
    success_counts = [
        feint.evaluate(
            lambda batch, scale=scale: scale(sharpness * compute_fashion_logits(batch)),
            *(images, labels, feint.Threat(eps=16 / 255)),
            budget=200,
            method=method,
        ).counts["fooled"]
        for scale in SCALES.values()
    ]
    assert min(success_counts) >= max(max(success_counts) - 2, 5)


def test_integer_labels_require_label_access():
    model = LinearClassifier()
    inputs = model.inputs(2)
    run = feint.evaluate(
        lambda batch: model.labels(batch)[:, None], inputs, None, feint.Threat(access="label"), budget=80
    )
    assert run.counts == {"fooled": 2}
    with pytest.raises(feint.FeintError, match="use access 'label'"):
        feint.evaluate(model.labels, inputs, None, feint.Threat())


def test_single_column_of_unknown_scale_is_rejected():
    with pytest.raises(feint.FeintError, match="--output-scale"):
        feint.evaluate(
            lambda batch: np.full((len(batch), 1), 70.0), LinearClassifier().inputs(2), None, feint.Threat()
        )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("method", ["auto", "square"])
def test_attack_succeeds_with_two_or_three_classes(method, targeted, classes):
    model = LinearClassifier(classes=classes)
    inputs = model.inputs(4)
    targets = (model.labels(inputs) + 1) % classes if targeted else None
    run = feint.evaluate(model, inputs, None, feint.Threat(eps=0.1), method=method, targets=targets)
    assert run.counts == {"fooled": 4}


@pytest.mark.parametrize(
    ("access", "k", "visible_count"), [("label", None, 1), ("label", 3, 3), ("top-k", 2, 2)]
)
def test_access_filter_hides_fields_outside_threat_model(access, k, visible_count):
    results = []

    class RecordingMethod(feint.methods.Method):
        name, needs = "spy", "nothing"

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            results.extend([task.clean, (yield task.x[None] + 0.01)])

    model = LinearClassifier(classes=6)
    feint.evaluate(
        model, model.inputs(1), None, feint.Threat(access=access, k=k, eps=1e-4), method=RecordingMethod()
    )
    for result, logits in zip(results, model.logits(model.rows), strict=True):
        assert result.ranking[0].tolist() == np.argsort(-logits)[:visible_count].tolist()
        assert not hasattr(result, "gradient")
        if access == "label":
            with pytest.raises(ValueError, match="scores"):
                _ = result.scores
        else:
            assert result.scores[0] == pytest.approx(np.sort(logits)[::-1][:visible_count], rel=1e-6)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_logits_resembling_probabilities_keep_their_ranking(access):
    class SingleStep(feint.methods.Method):
        name, needs = "step", "nothing"

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            yield task.x[None] - 0.1

    def predict(batch):
        return np.where(batch[:, :1] == 0.5, [0.3, 0.7], [-0.7, -0.3])

    inputs, threat = np.full((1, 4), 0.5), feint.Threat(access=access, eps=0.2)
    assert feint.evaluate(predict, inputs, None, threat, method=SingleStep()).counts == {"held": 1}
