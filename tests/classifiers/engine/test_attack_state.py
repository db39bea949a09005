"""The statuses fooled, held, misclassified and error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import feint
from feint.optim.norms import compute_norm
from tests.classifiers.victims import (
    LinearClassifier,
    compute_fashion_logits,
    load_fashion_images,
)


@pytest.mark.parametrize(
    "threat",
    [feint.Threat(eps=0.05), feint.Threat(norm="l2", eps=1), feint.Threat(access="label", norm="l2")],
)
def test_saved_png_examples_remain_adversarial(threat, tmp_path):
    images, labels = load_fashion_images(12)
    run = feint.evaluate(compute_fashion_logits, images, labels, threat, budget=300)
    fooled = [record for record in run.records if record.status == "fooled"]
    assert len(fooled) >= 4
    for record, path in zip(fooled, run.save_adversarial(tmp_path), strict=True):
        saved = np.asarray(Image.open(path))
        perturbation = (saved.astype(float) - images[record.index])[None] / 255
        assert compute_fashion_logits(saved[None]).argmax() == record.fooled_as != record.label
        assert compute_norm(perturbation, threat.norm) == pytest.approx(record.distance)
        assert record.distance <= (threat.eps or np.inf)


def test_linf_eps_is_rounded_to_8_bit_levels_and_reported():
    images, labels = load_fashion_images(8)
    run = feint.evaluate(
        compute_fashion_logits, images, labels, feint.Threat(eps=0.05), budget=200, method="square"
    )
    perturbations = [
        record.adversarial.astype(int) - images[record.index]
        for record in run.records
        if record.status == "fooled"
    ]
    assert np.abs(perturbations).max() == 12
    assert run.effective_eps == 12 / 255
    assert "(12/255) on the 8-bit grid" in str(run.summary())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shape=st.sampled_from([(3, 6, 9), (7, 5, 3), (5, 8), (1, 2, 2), (11,), (1,)]),
    dtype=st.sampled_from([np.uint8, np.float32, np.float64]),
    access=st.sampled_from([("scores", None), ("top-k", 1), ("top-k", 2), ("label", None), ("label", 2)]),
    norm=st.sampled_from(["linf", "l2", "l1", "l0"]),
    has_eps=st.booleans(),
    targeted=st.booleans(),
    classes=st.sampled_from([2, 3, 40]),
)
def test_queries_are_valid_and_successes_are_adversarial(
    shape, dtype, access, norm, has_eps, targeted, classes
):
    model = LinearClassifier(shape, classes)
    inputs = model.inputs(30, dtype)
    labels = model.labels(inputs)
    targets = labels[[np.argmax(labels != label) for label in labels[:2]]] if targeted else None
    eps = {"linf": 0.1, "l2": 0.5, "l1": 1.5, "l0": 2}[norm] if has_eps else None
    threat = feint.Threat(access=access[0], k=access[1], norm=norm, eps=eps)
    run = feint.evaluate(model, inputs[:2], labels[:2], threat, budget=120, targets=targets, starts=inputs)

    rows, top = model.rows, 255 if dtype == np.uint8 else 1
    assert rows.dtype == dtype and rows.shape[1:] == shape
    assert rows.min() >= 0 and rows.max() <= top
    assert sum(record.queries for record in run.records) == len(rows)
    for record, x in zip(run.records, inputs, strict=False):
        assert record.failure is None and record.status in ("fooled", "held")
        assert has_eps or record.status == "fooled"
        if record.status == "fooled":
            response = model.labels(record.adversarial[None])[0]
            assert response == record.target if targeted else response != record.label
            assert (rows == record.adversarial).reshape(len(rows), -1).all(axis=1).any()
            perturbation = (record.adversarial.astype(float) - x) / top
            perturbation = (
                perturbation.transpose(2, 0, 1)
                if shape == (7, 5, 3)
                else perturbation.reshape(-1, *(1, *shape)[-2:])
            )
            assert compute_norm(perturbation, norm) == pytest.approx(record.distance)
            assert record.distance <= (eps or np.inf) * (1 + 1e-9)


def test_held_record_has_reason_and_no_example():
    model = LinearClassifier()
    (record,) = feint.evaluate(model, model.inputs(1), None, feint.Threat(eps=1e-5), budget=50).records
    assert (record.status, record.reason) == ("held", "the query budget was exhausted")
    assert record.adversarial is None and record.distance is None


def test_missing_starting_point_is_an_error_for_that_input_only():
    model = LinearClassifier(classes=5)
    model.weights[:, 4] = model.weights[:, :4].mean(axis=1)  # never the top class
    inputs = model.inputs(20)
    targets = (model.labels(inputs) + 1) % 4
    targets[7] = 4
    run = feint.evaluate(
        model, inputs, None, feint.Threat(access="label", norm="l2"), budget=80, targets=targets
    )
    assert [record.status for record in run.records] == ["fooled"] * 7 + ["error"] + ["fooled"] * 12
    assert "class 4" in run.records[7].reason


@pytest.mark.parametrize("access", ["scores", "label"])
def test_constant_model_terminates_within_budget(access):
    def predict_constant(batch):
        return np.tile([2.0, 1.0, 0.0], (len(batch), 1))

    run = feint.evaluate(
        predict_constant, LinearClassifier().inputs(3), None, feint.Threat(access=access, eps=0.1), budget=300
    )
    assert all(record.queries <= 300 and record.adversarial is None for record in run.records)
    assert all(record.failure is None or "no start" in record.failure for record in run.records)


def test_misclassified_input_costs_one_query_and_is_not_robust():
    model = LinearClassifier()
    inputs = model.inputs(4)
    labels = model.labels(inputs)
    labels[1] = (labels[1] + 1) % 4
    run = feint.evaluate(model, inputs, labels, feint.Threat(eps=1e-5), budget=20)
    assert (run.records[1].status, run.records[1].queries, run.records[1].adversarial) == (
        "misclassified",
        1,
        None,
    )
    assert run.clean_accuracy == run.robust_accuracy == 0.75
    assert feint.evaluate(model, inputs, labels, feint.Threat(eps=0.3)).success_rate == 1


def test_incompatible_method_is_rejected_before_any_query():
    model = LinearClassifier()
    with pytest.raises(feint.FeintError, match=r"square does not fit .* Methods that fit: auto"):
        feint.evaluate(model, model.inputs(1), None, feint.Threat(access="label", eps=0.1), method="square")
    assert not model.batches


def test_method_exception_is_an_error():
    class RaisingMethod(feint.methods.Method):
        name, needs = "broken", "nothing"

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            result = yield task.x[None] + 1e-3
            yield result.sent + result.margin  # hidden under label access

    model = LinearClassifier()
    run = feint.evaluate(
        model, model.inputs(2), None, feint.Threat(access="label", eps=1e-4), method=RaisingMethod()
    )
    assert run.robust_accuracy == 0
    assert run.records[0].status == "error" and "broken failed" in run.records[0].reason
