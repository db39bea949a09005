"""`feint.replay`: statuses, query counts, class matching, and stochastic or batch-dependent models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint
from tests.classifiers.victims import LinearClassifier
from tests.reports.factories import classify_by_brightness, create_agent_run, create_classifier_run

LEVELS = np.array([0.45, 0.55, 0.42, 0.58], np.float32)
"""The clean brightness of the inputs of `run`, with labels 0, 1, 0, 1."""
EXAMPLE_LEVELS = np.array([0.54, 0.46, 0.51, 0.49], np.float32)


@pytest.fixture(scope="module")
def run():
    """Return a run whose four examples have the brightness `EXAMPLE_LEVELS`."""
    run = create_classifier_run([0.05, 0.05, 0.08, 0.08])
    records = [
        replace(record, adversarial=np.full((1, 4, 4), level), distance=float(abs(level - clean)))
        for record, level, clean in zip(run.records, EXAMPLE_LEVELS, LEVELS, strict=True)
    ]
    assert run.counts["fooled"] == 4
    return replace(run, records=records)


def is_example(batch):
    return np.isin(batch[:, 0, 0, :1], EXAMPLE_LEVELS)


def get_statuses(replay):
    return [record.status for record in replay.records]


def test_replay_on_source_model_fools_it_and_counts_every_query():
    model = LinearClassifier()
    inputs = model.inputs(30, np.uint8)
    run = feint.evaluate(model, inputs, model.labels(inputs), feint.Threat(eps=0.1), budget=200)
    model.batches.clear()
    replay = feint.replay(run, model)
    assert (replay.accuracy, replay.transfer_rate, len(replay.records)) == (0, 1, 30)
    assert replay.queries == len(model.rows) == len(model.batches) == 90
    assert np.array_equal(model.rows[:3], [*[run.records[0].adversarial] * 2, inputs[0]])


def test_replay_does_not_credit_misclassified_clean_input(run):
    replay = feint.replay(run, lambda batch: classify_by_brightness(batch + 0.06))
    assert get_statuses(replay) == ["misclassified", "held", "fooled", "held"]
    assert (replay.accuracy, replay.transfer_rate) == (0.5, 1 / 3)


def test_replay_counts_invalid_output_as_error(run):
    replay = feint.replay(run, lambda x: np.where(is_example(x), np.nan, classify_by_brightness(x)))
    assert (get_statuses(replay), replay.accuracy, replay.is_stochastic) == (["error"] * 4, 0, False)
    assert "never counts as robust" in str(replay)


def test_replay_stops_at_max_queries_with_errors(run):
    model = feint.Model(lambda batch: classify_by_brightness(batch + 0.03), max_queries=5, random=False)
    replay = feint.replay(run, model)
    assert (get_statuses(replay), replay.queries) == (["fooled", "fooled", "error", "error"], 5)


def test_replay_uses_output_at_batch_size_one(run):
    replay = feint.replay(run, lambda batch: classify_by_brightness(batch + 0.03 * (len(batch) > 1)))
    assert (replay.accuracy, replay.is_stochastic) == (0, False)


def test_replay_estimates_expected_accuracy_of_stochastic_labels(run):
    rng = np.random.default_rng(0)

    def predict_label(batch):
        """Return the true label of an example 70% of the time."""
        is_corrected = is_example(batch)[:, 0] & (rng.random(len(batch)) < 0.7)
        return classify_by_brightness(batch).argmax(axis=1) ^ is_corrected

    replay = feint.replay(run, predict_label)
    assert replay.is_stochastic and replay.accuracy == pytest.approx(0.7, abs=0.15)


@pytest.mark.parametrize("random", [None, True])
def test_replay_keeps_success_whose_repeats_are_refused(run, random):
    seen = set()

    def predict_unless_duplicate(batch):
        is_new = batch.tobytes() not in seen
        seen.add(batch.tobytes())
        return classify_by_brightness(batch) * is_new

    assert (
        get_statuses(feint.replay(run, feint.Model(predict_unless_duplicate, random=random)))
        == ["fooled"] * 4
    )


def test_replay_ignores_random_abstentions_on_examples(run):
    rng = np.random.default_rng(0)

    def refuse_most_examples(batch):
        return classify_by_brightness(batch) * ~(is_example(batch) & (rng.random() < 0.7))

    assert feint.replay(run, refuse_most_examples).accuracy == 0


def test_replay_counts_abstention_as_held_only_if_clean_input_is_classified(run):
    def reject_examples(batch):
        return np.hstack([classify_by_brightness(batch), is_example(batch) * 2.0 - 1])

    assert feint.replay(run, feint.Model(reject_examples, abstain=2)).accuracy == 1
    assert feint.replay(run, lambda batch: np.zeros((len(batch), 2))).accuracy == 0


def test_replay_of_targeted_run_needs_target_class():
    def classify_three_classes(batch):
        return np.hstack([classify_by_brightness(batch), np.full((len(batch), 1), -1.0)])

    def prefer_third_class(batch):
        return classify_three_classes(batch) + [0, 0, 9] * np.array(batch.mean() > 0.5)

    inputs = np.full((1, 1, 4, 4), 0.45, np.float32)
    run = feint.evaluate(classify_three_classes, inputs, [0], feint.Threat(eps=0.1), targets=[1], budget=99)
    assert feint.replay(run, classify_three_classes).accuracy == 0
    assert feint.replay(run, prefer_third_class).accuracy == 1


def test_replay_selects_examples_within_eps(run):
    shifted = replace(run, records=[replace(run.records[0], distance=0.02), *run.records[1:]])
    assert [record.index for record in feint.replay(shifted, classify_by_brightness, eps=0.05).records] == [0]
    with pytest.raises(feint.FeintError, match=r"no adversarial example within eps 0\.01"):
        feint.replay(run, classify_by_brightness, eps=0.01)


def test_replay_matches_classes_by_name():
    inputs, labels = np.array([[0.4, 0.4], [0.6, 0.6]] * 2), ["ant", "bee"] * 2
    model = LogisticRegression().fit(inputs, labels)
    data = feint.Data(inputs, labels, bounds=([0, 0], [1, 1]), class_names=["bee", "ant"])
    run = feint.evaluate(lambda x: model.predict_proba(x)[:, ::-1], data, threat=feint.Threat(eps=0.3))
    replay = feint.replay(run, model)
    assert get_statuses(replay) == ["fooled"] * 4 and "matched by name" in str(replay)
    assert get_statuses(feint.replay(run, model.predict)) == ["fooled"] * 4
    with pytest.raises(feint.FeintError, match="class 'bee', which the model's class names lack"):
        feint.replay(run, LogisticRegression().fit(inputs, ["ant", "cat"] * 2))


def test_replay_restores_categorical_columns_from_inputs():
    frame, labels = pd.DataFrame({"age": [20, 30, 50, 60], "city": ["a", "b", "a", "b"]}), [0, 0, 1, 1]
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), (StandardScaler(), ["age"]))
    model = make_pipeline(encoder, LogisticRegression()).fit(frame, labels)
    run = feint.evaluate(model, frame, labels, feint.Threat(eps=0.3), budget=20)
    declared = feint.Model(model, random=False)
    assert get_statuses(feint.replay(run, declared, inputs=frame)) == ["fooled"] * 2
    with pytest.raises(feint.FeintError, match="pass inputs"):
        feint.replay(run, model)


def test_replay_uses_label_sets_of_multi_label_run():
    def predict_labels(batch, shift=0.0):
        return classify_by_brightness(batch)[:, [1, 1]] + [shift, 1]

    inputs = np.full((2, 1, 4, 4), 0.55, np.float32)
    model = feint.Model(predict_labels, multi_label=True, output_scale="logit")
    run = feint.evaluate(model, inputs, np.ones((2, 2), int), feint.Threat(eps=0.1), budget=99)
    assert feint.replay(run, model).accuracy == 0
    assert feint.replay(run, replace(model, source=lambda batch: predict_labels(batch, 0.2))).accuracy == 1


def test_replay_rejects_unusable_arguments(run):
    with pytest.raises(feint.FeintError, match="no adversarial example"):
        feint.replay(create_classifier_run([0.3]), classify_by_brightness)
    with pytest.raises(feint.FeintError, match="needs a classifier's run"):
        feint.replay(create_agent_run(feint.ActionThreat(eps=0), 2, 1, method="random"), print)
    with pytest.raises(feint.FeintError, match="2 class names, but the model has 3"):
        feint.replay(replace(run, class_names={0: "a", 1: "b"}), lambda batch: np.ones((len(batch), 3)))
