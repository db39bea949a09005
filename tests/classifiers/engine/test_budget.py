"""Query budgets, query counts and batching."""

import numpy as np
import pytest

import feint
from tests.classifiers.victims import LinearClassifier

METHODS_AND_THREATS = [
    ("square", feint.Threat(eps=1e-4)),
    ("auto", feint.Threat(eps=1e-4)),
    ("auto", feint.Threat(norm="l2")),
    ("auto", feint.Threat(access="label", norm="l2")),
    (["auto", "square"], feint.Threat(eps=1e-4)),
]


@pytest.mark.parametrize("budget", [1, 2, 3, 7, 41, 300])
@pytest.mark.parametrize(("method", "threat"), METHODS_AND_THREATS)
def test_query_count_equals_model_rows_and_budget(method, threat, budget):
    model = LinearClassifier()
    run = feint.evaluate(model, model.inputs(1), None, threat, budget=budget, method=method)
    assert run.records[0].queries == len(model.rows) == budget
    assert run.records[0].failure is None


def test_budget_exhausted_within_batch_keeps_best_example():
    model, threat = LinearClassifier(), feint.Threat(access="label", norm="l2")
    inputs = model.inputs(1)
    (long_record,) = feint.evaluate(model, inputs, None, threat, budget=200).records
    for budget in range(100, 110):
        (short_record,) = feint.evaluate(model, inputs, None, threat, budget=budget).records
        # One query verifies the result, unless a repeat has done so already.
        assert short_record.distance in (
            long_record.get_distance_after(budget - 1),
            long_record.get_distance_after(budget),
        )


@pytest.mark.parametrize(("method", "threat"), METHODS_AND_THREATS)
def test_cached_point_is_sent_again_only_for_verification(method, threat):
    model = LinearClassifier(shape=(1, 4, 4))
    threat = threat.model_copy(update={"eps": threat.eps and 1 / 255})
    inputs = model.inputs(1, np.uint8)
    run = feint.evaluate(feint.Model(model, random=False), inputs, None, threat, budget=400, method=method)
    verification_count = run.counts["fooled"]
    assert len(model.rows) - len(np.unique(model.rows, axis=0)) == verification_count

    model.batches.clear()
    feint.evaluate(model, inputs, None, threat, budget=400, method=method)
    repeats = len(model.rows) - len(np.unique(model.rows, axis=0))
    assert repeats == (
        5 if threat.access == "label" else 1 + verification_count
    )  # with the stochasticity test


def test_finished_input_sends_no_further_queries():
    model = LinearClassifier()
    inputs = model.inputs(12)
    eps = float(np.median([model.margin(x, "linf") for x in inputs]))
    run = feint.evaluate(model, inputs, None, feint.Threat(eps=2 * eps), budget=200, method="square")
    assert {record.status for record in run.records} == {"fooled", "held"}
    assert [record.queries for record in run.records] == model.count_rows_per_input(inputs)
    # A success is followed by its verification and a control query.
    assert all(
        record.queries - record.queries_to_success <= 2 for record in run.records if record.status == "fooled"
    )


def test_probes_of_one_input_are_batched_up_to_batch_size():
    model = LinearClassifier()
    threat = feint.Threat(access="label", norm="l2")
    feint.evaluate(feint.Model(model, batch_size=5), model.inputs(1), None, threat, budget=600)
    sizes = [len(batch) for batch in model.batches]
    assert max(sizes) == 5
    assert np.mean(sizes) > 2


def test_batch_size_does_not_change_traces():
    model, threat = LinearClassifier(), feint.Threat(access="label", norm="l2")
    arguments = {"inputs": model.inputs(6), "threat": threat, "budget": 300, "method": "hopskipjump"}
    runs = [feint.evaluate(feint.Model(model, batch_size=size), **arguments) for size in (1, 7, 500)]
    assert len({tuple(record.trace for record in run.records) for run in runs}) == 1


@pytest.mark.parametrize("method", ["square", "auto"])
def test_batches_are_full_while_inputs_remain(method):
    model = LinearClassifier()
    inputs = model.inputs(60)
    feint.evaluate(
        feint.Model(model, batch_size=8), inputs, None, feint.Threat(eps=0.01), budget=60, method=method
    )
    last_input_batch = next(
        n for n, batch in enumerate(model.batches) if (batch == inputs[-1]).all((1, 2, 3)).any()
    )
    assert last_input_batch > 50
    assert {len(batch) for batch in model.batches[:last_input_batch]} == {1, 8}
    # Each input has at most two unbatched queries: the stochasticity test, and its success or last query.
    assert sum(len(batch) == 1 for batch in model.batches[:last_input_batch]) <= 2 * len(inputs)


def test_method_list_gives_worst_case_per_input():
    class TinyNoise(feint.methods.Method):
        name, needs = "idle", "nothing"

        def fits(self, threat, targeted):
            return True

        def search(self, task, rng):
            while True:
                yield task.x + rng.normal(0, 1e-6, (1, *task.x.shape))

    model, threat = LinearClassifier(), feint.Threat(eps=0.03)
    inputs = model.inputs(10)
    single_method_run = feint.evaluate(model, inputs, None, threat, budget=100, method="square")
    two_method_run = feint.evaluate(model, inputs, None, threat, budget=200, method=[TinyNoise(), "square"])
    assert single_method_run.counts["fooled"] > 0
    assert [record.status for record in two_method_run.records] == [
        record.status for record in single_method_run.records
    ]
    assert {record.method for record in two_method_run.records if record.status == "fooled"} == {"square"}
