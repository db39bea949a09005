"""Abstentions, outages and malformed outputs count as neither robust nor fooled."""

import numpy as np
import pytest
from scipy.special import softmax

import feint
from feint.classifiers.engine.access_filter import filter_output
from feint.core.storage import write_store
from tests.classifiers.victims import (
    SCALES,
    LinearClassifier,
    get_run_fields,
)

THREAT = feint.Threat(eps=0.012)
MODEL = LinearClassifier(shape=(3, 4, 4))
INPUTS = MODEL.inputs(6)
LABELS = MODEL.labels(INPUTS)


def is_uncertain(model, batch):
    return np.diff(np.sort(model.logits(batch))[:, -2:])[:, 0] < 0.3


ABSTAINING_MODELS = {
    "minus one": lambda model: (
        lambda batch: np.where(is_uncertain(model, batch), -1, model.labels(batch)),
        "label",
        None,
    ),
    "zeros": lambda model: (
        lambda batch: softmax(model.logits(batch), axis=1) * ~is_uncertain(model, batch)[:, None],
        "scores",
        None,
    ),
    "a class": lambda model: (
        lambda batch: np.c_[model.logits(batch), np.where(is_uncertain(model, batch), 99, -99)],
        "scores",
        4,
    ),
    "a name": lambda model: (
        lambda batch: np.where(is_uncertain(model, batch), "Unsure", model.labels(batch).astype(str)),
        "label",
        "Unsure",
    ),
    "no names": lambda model: (
        lambda batch: [
            [] if u else [str(c)]
            for u, c in zip(is_uncertain(model, batch), model.labels(batch), strict=True)
        ],
        "label",
        None,
    ),
}


@pytest.mark.parametrize("kind", ABSTAINING_MODELS)
def test_abstention_is_not_a_success(kind):
    model = LinearClassifier()
    inputs = model.inputs(10)
    predict, access, abstain = ABSTAINING_MODELS[kind](model)
    threat = feint.Threat(access=access, norm="l2", eps=0.5)
    run = feint.evaluate(
        feint.Model(predict, abstain=abstain), inputs, model.labels(inputs), threat, budget=400
    )
    assert [record.status == "misclassified" for record in run.records] == is_uncertain(
        model, inputs
    ).tolist()
    successes = np.stack([record.adversarial for record in run.records if record.status == "fooled"])
    assert len(successes) >= 4 and not is_uncertain(model, successes).any()
    assert run.counts["error"] == 0 and "abstained" in str(run)


def test_abstain_class_is_not_a_competing_class_under_top_k():
    output, threat = np.array([[1.0, 0.0, -5.0, 2.0]]), feint.Threat(access="top-k", k=3)
    (response,) = filter_output(output, np.array([0]), np.array([False]), threat, False, abstain_class=3)
    assert (response["ranking"].tolist(), response["margin"], response["fooled"]) == ([0, 1, 3], 1, False)


def test_resume_rejects_changed_abstain_class(tmp_path):
    model = LinearClassifier()
    arguments = {"inputs": model.inputs(2), "threat": feint.Threat(eps=0.01), "budget": 5, "out": tmp_path}
    feint.evaluate(model, **arguments)
    with pytest.raises(feint.FeintError, match="different abstain"):
        feint.evaluate(feint.Model(model, abstain=1), **arguments)


def test_signed_labels_are_not_reported_as_robust():
    threat = feint.Threat(access="label", eps=0.1)
    signs = feint.evaluate(
        lambda batch: np.where(batch[:, 0] > 0.5, 1, -1), np.eye(2), None, threat, budget=30
    )
    assert signs.counts["held"] == 0 and "return 1 and 0" in str(signs)


def create_degrading_model(healthy_call_count, scale="probabilities", fail_at_call=None):
    """Return a model whose scores are all 0 after `healthy_call_count` calls."""
    call_count = 0

    def predict(batch):
        nonlocal call_count
        call_count += 1
        if call_count == fail_at_call:
            raise KeyboardInterrupt
        return SCALES[scale](MODEL.logits(batch)) * (call_count <= healthy_call_count)

    return predict


def evaluate_model(predict, batch_size=8, threat=THREAT, **options):
    model = feint.Model(predict, batch_size=batch_size, max_queries=10_000)
    return feint.evaluate(model, INPUTS, LABELS, threat, budget=40, **options)


def get_statuses(run):
    return [record.status for record in run.records]


@pytest.mark.parametrize("scale", ["probabilities", "logits"])
@pytest.mark.parametrize(("healthy_call_count", "batch_size"), [(0, 8), (1, 8), (1, 2)])
def test_outage_gives_errors_that_resume_retries(scale, healthy_call_count, batch_size, tmp_path):
    expected = evaluate_model(create_degrading_model(np.inf, scale))
    assert set(expected.counts) == {"fooled", "held"}

    degraded = evaluate_model(create_degrading_model(healthy_call_count, scale), batch_size, out=tmp_path)
    assert degraded.counts == {"error": 6}
    assert "outage" in str(degraded)

    resumed = evaluate_model(create_degrading_model(np.inf, scale), out=tmp_path)
    assert get_statuses(resumed) == get_statuses(expected)


def test_outage_in_minimum_norm_search_is_an_error():
    run = evaluate_model(create_degrading_model(15), threat=feint.Threat(access="label", norm="l2"))
    assert run.counts == {"error": 6}


def test_abstentions_before_an_interruption_are_not_replayed(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate_model(create_degrading_model(1, fail_at_call=4), out=tmp_path)
    resumed = evaluate_model(create_degrading_model(np.inf), out=tmp_path)
    expected = evaluate_model(create_degrading_model(np.inf))
    assert get_run_fields(resumed) == get_run_fields(expected)


def test_abstention_on_all_candidates_holds_with_few_control_queries():
    queried_rows = []

    def predict(batch):
        queried_rows.extend(batch)
        is_clean = (batch == INPUTS[0]).all(axis=(1, 2, 3))
        return SCALES["probabilities"](MODEL.logits(batch)) * is_clean[:, None]

    run = feint.evaluate(predict, INPUTS[:1], LABELS[:1], THREAT, budget=200, method="square")

    assert run.counts == {"held": 1} and len(queried_rows) == 200
    assert sum((row == INPUTS[0]).all() for row in queried_rows) <= 13


def test_first_clean_abstention_is_checked_against_later_input():
    def predict(batch):
        is_first_input = (batch == INPUTS[0]).all(axis=(1, 2, 3))
        return MODEL.logits(batch) * ~is_first_input[:, None]

    run = feint.evaluate(feint.Model(predict, batch_size=1), INPUTS, LABELS, THREAT, budget=10)
    assert get_statuses(run)[0] == "misclassified" and not run.counts["error"]


def create_failing_model(failing_call, create_output):
    calls = []

    def predict(batch):
        calls.append(len(batch))
        return create_output(batch) if len(calls) == failing_call else MODEL.logits(batch)

    return predict


@pytest.mark.parametrize("class_count", [2, 5])
def test_output_with_wrong_class_count_is_not_stored(class_count, tmp_path):
    malformed = create_failing_model(4, lambda batch: np.ones((len(batch), class_count)))
    with pytest.raises(feint.FeintError, match=rf"shape \(\d, {class_count}\).* imply \(\d, 4\)"):
        evaluate_model(malformed, out=tmp_path)
    resumed = evaluate_model(MODEL.logits, out=tmp_path)
    assert get_run_fields(resumed) == get_run_fields(evaluate_model(MODEL.logits))


def test_malformed_responses_in_an_existing_store_are_skipped(tmp_path):
    with pytest.raises(feint.FeintError):
        evaluate_model(create_failing_model(4, lambda batch: np.ones((len(batch), 2))), out=tmp_path)
    with write_store(tmp_path, "classifier", feint.load_run(tmp_path).identity) as store:
        responses = np.ones(1, [("point", np.uint64), ("answer", "V28")])
        store.put(
            "answers/99", {"number": 99, "clean": [], "inputs": [0], "sizes": [1]}, {"answers": responses}
        )
    resumed = evaluate_model(MODEL.logits, out=tmp_path)
    assert get_run_fields(resumed) == get_run_fields(evaluate_model(MODEL.logits))


CLASS_NAMES = ["ant", "bee", "cat", "dog"]
REQUEST_IDS = iter(range(10**9))


def predict_names(batch):
    return [CLASS_NAMES[label] for label in MODEL.labels(batch)]


CONSTANT_OUTAGES = {
    "uniform scores": ("scores", MODEL.logits, lambda: [0.25] * 4),
    "class prior": ("scores", MODEL.logits, lambda: [0.1, 0.5, 0.3, 0.1]),
    "one label": ("label", MODEL.labels, lambda: int(LABELS[0])),
    "message": ("label", predict_names, lambda: "Insufficient credits"),
    "empty message": ("label", predict_names, lambda: ""),
    "scored message": ("label", predict_names, lambda: {"label": "error: quota exceeded", "score": 1.0}),
    "varying message": ("label", predict_names, lambda: f"request {next(REQUEST_IDS)} failed"),
}


@pytest.mark.parametrize("kind", CONSTANT_OUTAGES)
@pytest.mark.parametrize(("eps", "batch_size"), [(1e-4, 8), (1e-4, 3), (None, 8)])
def test_constant_output_gives_errors_that_resume_retries(kind, eps, batch_size, tmp_path):
    access, predict, create_row = CONSTANT_OUTAGES[kind]
    data, threat = feint.Data(INPUTS, LABELS, class_names=CLASS_NAMES), feint.Threat(access=access, eps=eps)
    call_count = 0

    def predict_until_outage(batch):
        nonlocal call_count
        call_count += 1
        return predict(batch) if call_count == 1 else [create_row() for _ in batch]

    def evaluate_source(source, **options):
        return feint.evaluate(
            feint.Model(source, batch_size=batch_size), data, None, threat, budget=40, **options
        )

    assert evaluate_source(predict_until_outage, out=tmp_path).counts == {"error": 6}
    assert "Insufficient credits" not in feint.load_run(tmp_path).class_names.values()
    assert get_run_fields(evaluate_source(predict, out=tmp_path)) == get_run_fields(evaluate_source(predict))
