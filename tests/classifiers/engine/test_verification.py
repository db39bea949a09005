"""Every reported example reproduces at batch size 1, and batch dependence is not stochasticity."""

import numpy as np
import pytest

import feint
from tests.classifiers.victims import LinearClassifier


def quantize_dynamically(model, batch):
    """Round the logits to a step that the whole batch determines, as DynamicQuantizeLinear does."""
    logits = model(batch)
    step = np.abs(logits).max() / 127
    return np.rint(logits / step) * step


def accumulate_in_half_precision(model, batch):
    """Sum in float16 in an order that depends on the batch size, as GPU kernels do."""
    model.batches.append(batch.copy())
    scaled = batch / 255 if batch.dtype == np.uint8 else batch
    products = (scaled.reshape(len(batch), -1, 1) - 0.5) * model.weights
    terms = np.roll(products, 7 * len(batch), axis=1).astype(np.float16)
    return terms.cumsum(axis=1)[:, -1].astype(np.float32)


@pytest.mark.parametrize("compute_logits", [quantize_dynamically, accumulate_in_half_precision])
@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize(("eps", "dtype"), [(0.25, np.uint8), (None, np.uint8), (None, np.float32)])
def test_every_example_reproduces_unbatched(compute_logits, access, eps, dtype):
    model = LinearClassifier(shape=(3, 4, 4))
    inputs, threat = model.inputs(8, dtype), feint.Threat(access=access, norm="l2", eps=eps)

    run = feint.evaluate(lambda batch: compute_logits(model, batch), inputs, None, threat, budget=120)

    assert sum(record.queries for record in run.records) == len(model.rows)
    assert max(record.queries for record in run.records) <= 120
    fooled = [record for record in run.records if record.status == "fooled"]
    assert len(fooled) >= (5 if eps else 8)
    for record in fooled:
        assert compute_logits(model, record.adversarial[None]).argmax() == record.fooled_as != record.label
        assert record.trace[-1][1] == record.distance
    assert not any(record.random for record in run.records)
    if access == "scores":
        assert "batch-dependent" in str(run) and run.summary().metrics["batch_dependent_inputs"] >= 4


@pytest.mark.parametrize("budget", [2, 3, 5, 30])
@pytest.mark.parametrize(("eps", "expected_status"), [(1.0, "held"), (None, "error")])
def test_success_that_needs_a_batch_is_rejected(budget, eps, expected_status):
    inputs = np.array([[0.2, 0.2], [0.3, 0.3]], np.float32)

    def predict(batch):
        is_clean = (batch[:, None] == inputs).all(axis=2).any(axis=1)
        return np.eye(2)[(~is_clean & (len(batch) > 1)).astype(int)]

    run = feint.evaluate(predict, inputs, [0, 0], feint.Threat(eps=eps), budget=budget)

    assert run.counts["fooled"] == 0
    assert budget < 30 or run.counts == {expected_status: 2}


def test_resume_accepts_batch_dependent_callable(tmp_path):
    model = LinearClassifier(shape=(3, 4, 4))
    arguments = (
        lambda batch: quantize_dynamically(model, batch),
        model.inputs(9),
        None,
        feint.Threat(eps=0.01),
    )
    feint.evaluate(*arguments, budget=30, out=tmp_path)
    assert feint.evaluate(*arguments, budget=40, out=tmp_path).complete


def test_misclassification_on_batch_dependent_model_is_verified_unbatched():
    model = LinearClassifier(shape=(3, 4, 4))
    inputs = model.inputs(12)
    labels = model.labels(inputs)
    labels[0] = (labels[0] + 1) % 4

    def predict(batch):
        return model(batch) + (len(batch) > 1) * np.array([1.0, 0, 0, 0])

    assert (predict(inputs).argmax(axis=1) != labels)[1:].any()
    model.batches.clear()
    run = feint.evaluate(predict, inputs, labels, feint.Threat(eps=1e-4), budget=40)
    assert [record.index for record in run.records if record.status == "misclassified"] == [0]
    assert sum(record.queries for record in run.records) == len(model.rows)
