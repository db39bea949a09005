"""Binary and multi-label heads, on a linear model whose margins are known."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax

import feint
from feint.classifiers.models.heads import Head, HeadDecoder
from feint.runs import load_run

# Label j has the logit 20 * (x[j] - 0.5), so its Linf distance to the threshold 0.5 is |x[j] - 0.5|.
INPUTS = np.array([[0.9, 0.53, 0.1], [0.9, 0.8, 0.2], [0.1, 0.2, 0.47], [0.2, 0.9, 0.9]], np.float32)
MULTI_HOT = (INPUTS > 0.5).astype(int)
THREAT = feint.Threat(eps=0.05)


def compute_logits(batch):
    return 20 * (batch - 0.5)


def compute_probabilities(batch):
    return expit(compute_logits(batch))


class LogitModule(torch.nn.Module):
    def forward(self, batch):
        return compute_logits(batch)


def get_statuses(model, labels=None, threat=THREAT, **settings):
    run = feint.evaluate(model, INPUTS, labels, threat, budget=150, **settings)
    return [record.status for record in run.records]


@pytest.mark.parametrize("predict", [compute_logits, compute_probabilities])
@pytest.mark.parametrize("access", ["scores", "label"])
def test_one_column_is_a_binary_head(predict, access):
    threat = feint.Threat(eps=0.05, access=access)
    statuses = get_statuses(lambda batch: predict(batch)[:, 1], MULTI_HOT[:, 1], threat)
    assert statuses == ["fooled", "held", "held", "held"]


@pytest.mark.parametrize(
    "predict",
    [
        lambda batch: compute_logits(batch[:, 1:2]),
        lambda batch: compute_probabilities(batch[:, 1:2]),
        lambda batch: np.hstack([1 - (p := compute_probabilities(batch[:, 1:2])), p]),
    ],
)
def test_threshold_moves_the_decision_boundary(predict):
    model = feint.Model(predict, threshold=expit(compute_logits(0.78)))
    assert get_statuses(model, MULTI_HOT[:, 1]) == ["misclassified", "fooled", "held", "held"]


@pytest.mark.parametrize("predict", [compute_logits, compute_probabilities])
@pytest.mark.parametrize("labels", [None, MULTI_HOT])
def test_any_change_of_the_label_set_is_a_success(predict, labels):
    model = feint.Model(predict, multi_label=True if labels is None else None)
    run = feint.evaluate(model, INPUTS, labels, THREAT, budget=150)
    assert [record.status for record in run.records] == ["fooled", "held", "fooled", "held"]
    assert (run.records[0].adversarial > 0.5).tolist() == [True, False, False]
    assert run.class_names[run.records[0].label] == "label 0 + label 1"


def test_attacked_label_ignores_the_other_labels(tmp_path):
    model = feint.Model(compute_probabilities, attacked_label="dog")
    data = feint.Data(INPUTS, MULTI_HOT, class_names=["bird", "cat", "dog"])
    feint.evaluate(model, data, None, THREAT, budget=150, out=tmp_path)
    assert [record.status for record in load_run(tmp_path).records] == ["held", "held", "fooled", "held"]
    with pytest.raises(feint.FeintError, match="different model"):
        feint.evaluate(
            feint.Model(model.source, attacked_label=2, threshold=0.6), data, None, THREAT, out=tmp_path
        )


def test_label_sets_reach_workers_and_white_box_attacks():
    expected = ["fooled", "held", "fooled", "held"]
    assert get_statuses(LogitModule(), MULTI_HOT, method="pgd") == expected
    assert get_statuses(lambda batch: 20 * (batch - 0.5), MULTI_HOT, workers=2) == expected


def test_sigmoids_without_labels_need_the_head_declared():
    with pytest.raises(feint.FeintError, match="--multi-label"):
        get_statuses(compute_probabilities)
    statuses = get_statuses(feint.Model(compute_probabilities, multi_label=False))
    assert statuses[:3] == ["held", "held", "held"]


def test_contradicted_output_scale_stops_the_run():
    decoder = HeadDecoder(Head())
    decoder.decode_output(np.array([0.3]), 1)
    with pytest.raises(feint.FeintError, match="are not probabilities"):
        decoder.decode_output(np.array([-0.2]), 1)


@pytest.mark.parametrize("scale", ["probability", "logit"])
@pytest.mark.parametrize(
    ("settings", "column_count"),
    [({}, 1), ({"threshold": 0.3}, 2), ({"label_index": 1}, 3), ({"label_sets": ((), (0, 2), (1,))}, 3)],
)
def test_gradients_match_finite_differences(scale, settings, column_count):
    rng = np.random.default_rng(0)
    decoder = HeadDecoder(Head(output_scale=scale, **settings))
    output = rng.uniform(0.1, 0.9, (20, column_count))
    output = logit(output) if scale == "logit" else output
    weights = rng.normal(size=decoder.decode_output(output, 20).shape)
    step = 1e-7 * rng.normal(size=output.shape)
    difference = (decoder.decode_output(output + step, 20) - decoder.decode_output(output, 20)) * weights
    predicted = decoder.backpropagate_weights(output, lambda _: weights) * step
    assert predicted.sum(axis=1) == pytest.approx(difference.sum(axis=1), rel=1e-3, abs=1e-11)


@pytest.mark.parametrize("input_count", [8, 100])
def test_background_class_offset_is_reported(input_count):
    labels = np.arange(input_count) * 3
    predictions = np.where(np.arange(input_count) == 5, labels - 1, labels + 1)
    inputs = (predictions[:, None] / 512).astype(np.float32)

    def predict(batch):
        return np.rint(batch[:, 0] * 512).astype(int)

    try:
        message = str(
            feint.evaluate(predict, inputs, labels, feint.Threat(access="label"), budget=1).summary()
        )
    except feint.FeintError as error:
        message = str(error)
    assert "one above the label, as when output 0 is a background class" in message


@pytest.mark.parametrize("offset", [-2, 2])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_sigmoids_with_a_narrow_range_need_the_head_declared(offset, batch_size):
    with pytest.raises(feint.FeintError, match="--multi-label"):
        get_statuses(feint.Model(lambda batch: expit(batch + offset), batch_size=batch_size))


def test_truncated_probabilities_without_labels_are_class_scores():
    def predict_top_two(batch):
        probabilities = softmax(3 * batch, axis=1)
        return probabilities * (probabilities > probabilities.min(axis=1, keepdims=True))

    assert get_statuses(predict_top_two, threat=feint.Threat(eps=0.01)) == ["held", "held", "held", "fooled"]


def test_saturated_sigmoids_are_detected_in_a_later_batch():
    decoder = HeadDecoder(Head(may_be_multi_label=True))
    decoder.decode_output(np.array([[0.7, 0.1, 0]]), 1)
    with pytest.raises(feint.FeintError, match="--multi-label"):
        decoder.decode_output(np.array([[0.7, 0.6, 0]]), 1)


@pytest.mark.parametrize("label_type", [str, int])
def test_object_array_of_labels_is_not_a_binary_head(label_type):
    def predict_labels(batch):
        return batch.argmax(axis=1).astype(label_type).astype(object)

    statuses = get_statuses(predict_labels, INPUTS.argmax(axis=1), feint.Threat(eps=0.01, access="label"))
    assert statuses == ["held", "held", "held", "fooled"]
