"""Outputs that identify classes by name: matching, duplicates and error messages."""

import numpy as np
import pytest
from scipy.special import softmax

import feint
from feint.classifiers.engine.named_outputs import ClassVocabulary
from tests.classifiers.victims import (
    LinearClassifier,
    get_run_fields,
)

NAMES = ["ant", "bee, honey bee", "cat", "dog", "eel", "fox"]
LABEL_THREAT, TOP_2_THREAT = feint.Threat(access="label"), feint.Threat(access="top-k", k=2, eps=1)
CLASS_NAMES = ["crane", "goose", "crane"]
FIXED_EPS_THREAT = feint.Threat(access="label", eps=0.2)


def create_named_model(model, k, scores=True):
    """Return a model that names its top `k` classes. Entries with scores are shuffled."""
    rng = np.random.default_rng(0)

    def predict(batch):
        rows = [(np.argsort(-row)[:k], row) for row in softmax(model.logits(batch), axis=1)]
        if not scores:
            return [[NAMES[n] for n in best] for best, _ in rows]
        return [[{"label": NAMES[n], "score": row[n]} for n in rng.permutation(best)] for best, row in rows]

    return predict


@pytest.mark.parametrize(("access", "k"), [("top-k", 3), ("label", 3), ("label", None), ("scores", None)])
def test_named_outputs_give_same_records_as_numeric_outputs(access, k):
    model = LinearClassifier(classes=6)
    inputs, threat = model.inputs(5), feint.Threat(access=access, k=k, norm="l2", eps=0.15)
    labels = model.labels(inputs)
    numbered = feint.evaluate(
        lambda batch: softmax(model.logits(batch), axis=1), inputs, labels, threat, budget=150
    )
    data = feint.Data(inputs, labels, class_names=["Ant", "honey_bee", *NAMES[2:]])
    run = feint.evaluate(create_named_model(model, k or 6, access != "label"), data, None, threat, budget=150)
    assert get_run_fields(run) == get_run_fields(numbered)
    assert run.counts["fooled"] > 0


def test_named_outputs_need_no_class_count():
    model = LinearClassifier(classes=6)
    inputs = model.inputs(30)
    inputs = inputs[np.isin(model.labels(inputs), (0, 2))]
    labels, threat = np.array(NAMES)[model.labels(inputs)], feint.Threat(access="top-k", k=3, eps=0.05)
    for label_argument in (labels, None):
        run = feint.evaluate(create_named_model(model, 3), inputs, label_argument, threat, budget=100)
        assert run.counts == {"fooled": len(inputs)}
        for record in run.records:
            assert run.class_names[record.fooled_as] == NAMES[model.labels(record.adversarial[None])[0]]


@pytest.mark.parametrize(
    ("scores", "threat", "labels", "message"),
    [
        (True, {}, None, "use access 'top-k' with k=3"),
        (False, {"access": "top-k", "k": 3}, None, "use access 'label'"),
        (True, {"access": "label"}, [0, 1], "the labels are integers"),
    ],
)
def test_named_outputs_incompatible_with_call_are_rejected(scores, threat, labels, message):
    model = LinearClassifier(classes=6)
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(create_named_model(model, 3, scores), model.inputs(2), labels, feint.Threat(**threat))


def test_truncated_top_k_list_gives_same_records_as_top_1():
    model = LinearClassifier(classes=6)

    def predict_likely_classes(batch):
        return [
            [entry for entry in row if entry["score"] > 0.4] for row in create_named_model(model, 3)(batch)
        ]

    inputs = model.inputs(12)
    inputs = inputs[np.sort(softmax(model.logits(inputs), axis=1))[:, -1] > 0.6][:4]
    short_run, first = (
        feint.evaluate(
            predict_likely_classes, inputs, None, feint.Threat(access="top-k", k=k, eps=0.05), budget=80
        )
        for k in (3, 1)
    )
    assert get_run_fields(short_run) == get_run_fields(first)
    assert short_run.counts["fooled"] > 0


def evaluate_fixed_outputs(clean, other, threat, names=("cat", "dog"), **settings):
    """Evaluate a model that returns `clean` for its one input, of class 0, and `other` elsewhere."""
    x = np.full((1, 4), 0.5)
    model = feint.Model(lambda batch: [clean if (row == x).all() else other for row in batch], **settings)
    return feint.evaluate(model, feint.Data(x, [0], class_names=names), None, threat, budget=12)


@pytest.mark.parametrize("threat", [LABEL_THREAT, TOP_2_THREAT, feint.Threat(eps=1)])
@pytest.mark.parametrize("names", [("dog", "cat"), ("cat", "dog")])
@pytest.mark.parametrize("swapped", [False, True])
def test_tied_scores_keep_output_order(threat, names, swapped):
    tie = dict.fromkeys(names[::-1] if swapped else names, 0.5)
    run = evaluate_fixed_outputs(dict(zip(names, (0.9, 0.1), strict=True)), tie, threat, names)
    assert run.counts["fooled"] == swapped


def test_infinite_named_score_is_invalid():
    (record,) = evaluate_fixed_outputs(
        {"cat": 1.0, "dog": 0.0}, {"cat": 0.0, "dog": np.inf}, LABEL_THREAT
    ).records
    assert record.status == "error" and record.invalid_answers


def test_numeral_name_is_not_an_index_when_classes_have_word_names():
    run = evaluate_fixed_outputs("O", "0", LABEL_THREAT, names=["O", "X"])
    assert run.class_names[run.records[0].fooled_as] == "0"


@pytest.mark.parametrize("other", ["Cardigan, Welsh corgi", ["Cardigan", "cardigan"]])
def test_names_matching_one_class_are_rejected(other):
    with pytest.raises(feint.FeintError, match="match one class"):
        evaluate_fixed_outputs("cardigan", other, LABEL_THREAT, names=["cardigan"])


def test_label_name_mismatch_is_reported():
    assert "class 'boot' right, and predicts 'Ankle boot'" in str(
        evaluate_fixed_outputs("Ankle boot", "", LABEL_THREAT, ["boot"])
    )


def test_abstain_class_name_is_normalized():
    (record,) = evaluate_fixed_outputs("cat", "Not_Sure", LABEL_THREAT, abstain="not sure").records
    assert record.abstentions and record.status != "fooled"


def test_scores_in_class_order_keep_classes_of_one_name_separate():
    def predict(batch):
        return [list(zip(CLASS_NAMES, (1.0 - row[0], 0.1, row[0]), strict=True)) for row in batch.tolist()]

    data = feint.Data(np.array([[0.6, 0.5]]), [2], class_names=CLASS_NAMES)
    (record,) = feint.evaluate(predict, data, threat=feint.Threat(eps=0.2), budget=30).records
    assert (record.predicted, record.fooled_as) == (2, 0)


def test_repeated_name_below_the_top_class_keeps_both_scores():
    output = [("goose", 0.5), ("crane", 0.3), ("crane", 0.2)]
    assert ClassVocabulary(CLASS_NAMES).parse_output([output], feint.Threat()).tolist() == [[0.3, 0.5, 0.2]]


def test_repeated_unlisted_name_does_not_compete_with_itself():
    output = [("crane", 0.5), ("crane", 0.3), ("goose", 0.2)]
    (ranking,) = ClassVocabulary(None).parse_output([output], feint.Threat(access="top-k", k=2))
    assert ranking["score"].tolist() == [0.5, 0.2]


@pytest.mark.parametrize("output", ["crane", [("crane", 0.5), ("goose", 0.3), ("crane", 0.2)]])
def test_ambiguous_top_class_stops_the_run(output):
    data = feint.Data(np.array([[0.6, 0.5]]), [2], class_names=CLASS_NAMES)
    with pytest.raises(feint.FeintError, match="'crane', which names the classes 0 and 2"):
        feint.evaluate(lambda batch: [output] * len(batch), data, threat=FIXED_EPS_THREAT)


def test_names_that_resemble_error_messages_are_classes():
    names = np.array(["error", "timeout"])
    threat = feint.Threat(access="label", eps=0.2)
    run = feint.evaluate(lambda batch: names[(batch[:, 0] > 0.5) * 1], np.array([[0.4], [0.6]]), None, threat)
    assert [run.class_names[record.fooled_as] for record in run.records] == ["timeout", "error"]
