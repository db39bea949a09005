"""Runs are reproducible, resumable and extensible."""

import random
import sqlite3

import numpy as np
import pytest

import feint
from feint.demo.classifier import IMAGES, MODEL
from feint.runs import resume_run
from tests.classifiers.victims import SCALES, LinearClassifier, get_run_fields

THREATS = [feint.Threat(eps=0.012), feint.Threat(access="label", norm="l2")]


def fail_after_rows(model, rows, error):
    def predict(batch):
        if sum(map(len, model.batches)) > rows:
            raise error
        return model(batch)

    return feint.Model(predict, batch_size=4)


@pytest.mark.parametrize("threat", THREATS)
def test_seed_determines_records_without_global_random_state(threat):
    model = LinearClassifier()
    inputs = model.inputs(4)
    runs = []
    for global_seed, seed in [(1, 0), (2, 0), (2, 1)]:
        random.seed(global_seed)
        np.random.seed(global_seed)  # noqa: NPY002
        runs.append(get_run_fields(feint.evaluate(model, inputs, None, threat, budget=150, seed=seed)))
        assert random.random() == random.Random(global_seed).random()
        assert np.random.random() == np.random.RandomState(global_seed).random()  # noqa: NPY002
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("threat", THREATS)
def test_records_are_independent_of_input_order_subset_and_batch_size(threat):
    model = LinearClassifier()
    inputs = model.inputs(6)
    expected = get_run_fields(feint.evaluate(model, inputs, None, threat, budget=150))
    reversed_run = feint.evaluate(feint.Model(model, batch_size=3), inputs[::-1], None, threat, budget=150)
    assert get_run_fields(reversed_run)[::-1] == expected
    assert get_run_fields(feint.evaluate(model, inputs[2:3], None, threat, budget=150)) == expected[2:3]


def test_starting_point_is_independent_of_pool_order():
    model = LinearClassifier()
    pool = model.inputs(90)
    inputs, targets = pool[:3], (model.labels(pool[:3]) + 1) % 4
    first, second = (
        feint.evaluate(model, inputs, None, THREATS[1], budget=80, targets=targets, starts=starts)
        for starts in (pool, pool[::-1])
    )
    assert get_run_fields(first) == get_run_fields(second)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ConnectionError("the server died")])
def test_resume_matches_uninterrupted_run_without_repeating_finished_inputs(error, tmp_path):
    model, threat = LinearClassifier(), THREATS[0]
    inputs = model.inputs(20)
    expected = feint.evaluate(model, inputs, None, threat, budget=60)

    model.batches.clear()
    with pytest.raises(type(error)):
        feint.evaluate(fail_after_rows(model, 400, error), inputs, None, threat, budget=60, out=tmp_path)
    partial = feint.load_run(tmp_path)
    assert 4 <= len(partial.records) < 20
    assert partial.robust_accuracy is None

    model.batches.clear()
    assert get_run_fields(
        feint.evaluate(model, inputs, None, threat, budget=60, out=tmp_path)
    ) == get_run_fields(expected)
    pending_queries = sum(record.queries for record in expected.records) - sum(
        record.queries for record in partial.records
    )
    assert len(model.rows) == pending_queries + 4  # four clean responses identify the callable
    assert get_run_fields(feint.load_run(tmp_path)) == get_run_fields(expected)


@pytest.mark.parametrize("threat", THREATS)
def test_larger_budget_sends_only_additional_queries(threat, tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(8)
    expected = feint.evaluate(model, inputs, None, threat, budget=200)
    short_run = feint.evaluate(model, inputs, None, threat, budget=50, out=tmp_path)
    model.batches.clear()
    assert get_run_fields(
        feint.evaluate(model, inputs, None, threat, budget=200, out=tmp_path)
    ) == get_run_fields(expected)
    extension_queries = sum(record.queries for record in expected.records) - sum(
        record.queries for record in short_run.records
    )
    # Four queries identify the model. Without eps, the short run's final verification is not reused.
    verification_count = len(inputs) if threat.eps is None else 0
    assert 4 <= len(model.rows) - extension_queries <= 4 + verification_count


def test_resume_retries_errors(tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(5)

    def predict_with_nan(batch):
        return np.where((batch == inputs[2]).all(axis=(1, 2, 3))[:, None], np.nan, model(batch))

    assert (
        feint.evaluate(predict_with_nan, inputs, None, THREATS[0], budget=40, out=tmp_path).counts["error"]
        == 1
    )
    resumed = feint.evaluate(model, inputs, None, THREATS[0], budget=40, out=tmp_path)
    assert get_run_fields(resumed) == get_run_fields(
        feint.evaluate(model, inputs, None, THREATS[0], budget=40)
    )


@pytest.mark.parametrize(
    ("changed_arguments", "message"),
    [
        ({"model": LinearClassifier(seed=1)}, "answers input 0 differently"),
        ({"inputs": LinearClassifier(seed=1).inputs(3)}, "different data set"),
        ({"labels": [0, 0, 0]}, "different data set"),
        ({"threat": feint.Threat(eps=0.5)}, "different threat .*eps was 0.012, now 0.5"),
        ({"method": "square"}, "different method"),
        ({"seed": 1}, "different seed"),
        ({"budget": 10}, "budget of 20"),
    ],
)
def test_changed_call_is_rejected_and_run_is_preserved(changed_arguments, message, tmp_path):
    model = LinearClassifier()
    arguments = {
        "model": model,
        "inputs": model.inputs(3),
        "threat": THREATS[0],
        "budget": 20,
        "out": tmp_path,
    }
    before = feint.evaluate(**arguments)
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(**arguments | changed_arguments)
    after = feint.load_run(tmp_path)
    assert get_run_fields(after) == get_run_fields(before) and after.summary() == before.summary()


def test_nonempty_output_directory_is_rejected_and_preserved(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(feint.FeintError, match="holds other files"):
        feint.evaluate(LinearClassifier(), LinearClassifier().inputs(1), None, THREATS[0], out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_newer_run_format_requires_upgrade(tmp_path):
    feint.evaluate(LinearClassifier(), LinearClassifier().inputs(1), None, THREATS[0], budget=5, out=tmp_path)
    connection = sqlite3.connect(tmp_path / "run.sqlite")
    assert connection.execute("PRAGMA user_version").fetchone() == (3,)
    connection.execute("PRAGMA user_version = 99")
    connection.close()
    with pytest.raises(feint.FeintError, match="upgrade feint"):
        feint.load_run(tmp_path)


def test_setup_queries_are_counted_separately_and_sent_once(tmp_path):
    class MethodWithSetup(feint.methods.Method):
        name, needs = "student", "nothing"

        @property
        def setup_budget(self):
            return 6

        def fits(self, threat, targeted):
            return True

        def prepare(self, setup, rng):
            return (yield np.stack(list(setup.iterate_inputs())) + 0.01).ranking

        def search(self, task, rng):
            assert task.prepared.shape == (6, 4)
            while True:
                yield task.x + rng.normal(0, 1e-5, (1, *task.x.shape))

    model = LinearClassifier()
    inputs = model.inputs(6)
    for budget, rows in [(5, 6 * 5 + 6), (7, 6 * 7 + 6 + 4)]:
        run = feint.evaluate(
            model, inputs, None, THREATS[0], budget=budget, method=MethodWithSetup(), out=tmp_path
        )
        assert (run.setup_queries, run.counts, len(model.rows)) == (6, {"held": 6}, rows)


def test_resume_rejects_confident_model_with_same_predictions(tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(3)

    def create_confident_model(logit_margin):
        return lambda batch: SCALES["probabilities"](logit_margin * np.eye(4)[model.labels(batch)])

    for _ in range(2):
        feint.evaluate(create_confident_model(15), inputs, None, THREATS[0], budget=5, out=tmp_path)
    with pytest.raises(feint.FeintError, match="differently"):
        feint.evaluate(create_confident_model(20), inputs, None, THREATS[0], budget=9, out=tmp_path)


def test_label_only_model_is_identified_by_misclassified_inputs(tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(9)
    labels = model.labels(inputs)

    def predict_with_one_error(batch):
        return (model.labels(batch) + (batch == inputs[8]).all(axis=(1, 2, 3))) % 4

    feint.evaluate(predict_with_one_error, inputs, labels, THREATS[1], budget=5, out=tmp_path)
    with pytest.raises(feint.FeintError, match="answers input 8 differently"):
        feint.evaluate(model.labels, inputs, labels, THREATS[1], budget=5, out=tmp_path)


def test_call_that_failed_before_first_record_can_be_corrected(tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(2)
    with pytest.raises(feint.FeintError, match="use access 'label'"):
        feint.evaluate(model.labels, inputs, None, THREATS[0], out=tmp_path)
    feint.evaluate(model.labels, inputs, None, THREATS[1], budget=5, out=tmp_path)
    assert feint.load_run(tmp_path).threat == THREATS[1]


def test_file_run_with_byte_labels_resumes(tmp_path):
    data = feint.Data(IMAGES, np.load(IMAGES)["labels"].astype(bytes), limit=2)
    run = feint.evaluate(MODEL, data, None, THREATS[0], budget=3, out=tmp_path)
    assert get_run_fields(resume_run(tmp_path)) == get_run_fields(run)


def test_diverging_extension_keeps_nearer_example(tmp_path):
    class FixedOffset(feint.methods.Method):
        name, needs = "jump", "anything"

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            for step in range(100):
                yield task.x[None] + offset + step * 1e-3

    def extend_run(budget):
        inputs, threat = np.zeros((1, 4), np.float32), feint.Threat(access="label")
        model = feint.Model(lambda batch: (batch[:, 0] > 0.1).astype(int), random=False)
        return feint.evaluate(model, inputs, None, threat, budget=budget, method=FixedOffset(), out=tmp_path)

    for budget, offset, nearest in [(5, 0.3, 0.3), (6, 0.5, 0.3), (7, 0.0, 0.3), (8, 0.2, 0.2)]:  # noqa: B007
        (record,) = extend_run(budget).records
        assert (record.status, record.queries) == ("fooled", budget)
        assert record.distance == record.adversarial.max() == pytest.approx(nearest)
