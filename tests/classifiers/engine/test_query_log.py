"""Metered runs: `max_queries`, the query log, and concurrent model calls."""

import logging
import threading
import time
from functools import partial
from itertools import count

import numpy as np
import pytest

import feint
from feint.classifiers.models import loading
from feint.core.storage import read_store
from tests.classifiers.victims import LinearClassifier, get_run_fields

THREATS = [feint.Threat(eps=0.012), feint.Threat(access="label", norm="l2")]


@pytest.fixture
def enable_remote_adapter(monkeypatch):
    """Return a function that makes callables open as remote models, with four concurrent calls."""
    adapter = partial(loading.ModelAdapter, is_remote=True, concurrency=4)
    return lambda: monkeypatch.setattr(loading, "ModelAdapter", adapter)


def test_max_queries_stops_at_random_sample_and_larger_limit_completes_run(tmp_path, caplog):
    model = LinearClassifier()
    arguments = {"inputs": model.inputs(30), "threat": THREATS[0], "budget": 50}
    expected = feint.evaluate(model, **arguments)
    for query_limit in (300, 300, 600):
        model.batches.clear()
        with caplog.at_level(logging.INFO, "feint"):
            run = feint.evaluate(feint.Model(model, max_queries=query_limit), **arguments, out=tmp_path)
        with read_store(tmp_path) as store:
            assert query_limit - 50 < store["traffic"]["queries"] <= query_limit
        assert run.robust_accuracy is None and run.sample.robust_accuracy is not None
        assert [record.index for record in run.records] != list(range(len(run.records)))
        assert f"limit of {query_limit} queries" in str(run)
    assert "At most 300 queries" in caplog.text
    assert get_run_fields(feint.evaluate(model, **arguments, out=tmp_path)) == get_run_fields(expected)


def test_max_queries_counts_every_row():
    model = LinearClassifier()
    run = feint.evaluate(feint.Model(model, max_queries=420), model.inputs(30), None, THREATS[1], budget=100)
    assert (len(model.rows), len(run.records)) == (400, 4)
    with pytest.raises(feint.FeintError, match="less than one input may need"):
        feint.evaluate(feint.Model(model, max_queries=99), model.inputs(3), None, THREATS[1], budget=100)


@pytest.mark.parametrize("threat", THREATS)
def test_out_of_order_responses_give_same_records(threat, enable_remote_adapter):
    model, rng, active_threads, thread_counts = LinearClassifier(), np.random.default_rng(0), set(), []

    def predict_with_delay(batch):
        active_threads.add(threading.get_ident())
        thread_counts.append(len(active_threads))
        time.sleep(0.003 * rng.random())
        active_threads.discard(threading.get_ident())
        return model(batch)

    arguments = {"inputs": model.inputs(6), "threat": threat, "budget": 150}
    expected = feint.evaluate(model, **arguments)
    enable_remote_adapter()
    assert get_run_fields(
        feint.evaluate(feint.Model(predict_with_delay, batch_size=3), **arguments)
    ) == get_run_fields(expected)
    assert 1 < max(thread_counts) <= 4


@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("failure_row_counts", [(5,), (100, 101, 290)])
def test_logged_responses_are_not_queried_again(threat, failure_row_counts, enable_remote_adapter, tmp_path):
    model = LinearClassifier()
    arguments = {"inputs": model.inputs(10), "threat": threat, "budget": 120}
    expected = feint.evaluate(model, **arguments)
    model.batches.clear()
    enable_remote_adapter()
    for rows in failure_row_counts:

        def predict_until_outage(batch, rows=rows):
            if sum(map(len, model.batches)) > rows:
                raise ConnectionError
            return model(batch)

        with pytest.raises(ConnectionError):
            feint.evaluate(feint.Model(predict_until_outage, batch_size=2), **arguments, out=tmp_path)
    assert get_run_fields(
        feint.evaluate(feint.Model(model, batch_size=2), **arguments, out=tmp_path)
    ) == get_run_fields(expected)
    extra_queries = len(model.rows) - sum(record.queries for record in expected.records)
    assert 0 < extra_queries <= 2 * len(failure_row_counts)  # one request a resume identifies the model
    with read_store(tmp_path) as store:
        assert store.list_entries("answers/") == []


def interrupt_at_call(model, calls):
    call_numbers = count()

    def predict(batch):
        if next(call_numbers) == calls:
            raise KeyboardInterrupt
        return model(batch)

    return predict


def test_interrupted_run_is_not_reported_as_random_sample(tmp_path):
    model = LinearClassifier()
    arguments = {"inputs": model.inputs(30), "threat": THREATS[0], "budget": 50, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        feint.evaluate(interrupt_at_call(model, 30), **arguments)
    finished_records = feint.load_run(tmp_path).records
    run = feint.evaluate(
        feint.Model(model, max_queries=sum(record.queries for record in finished_records) + 60), **arguments
    )
    assert finished_records and not run.complete and run.sample is None
    assert "a larger max_queries" in str(run)


def test_class_name_from_logged_response_survives_resume(tmp_path):
    x = np.full((1, 4), 0.5)

    def predict(batch):
        return ["cat" if (row == x).all() else "dog" for row in batch]

    arguments = {"inputs": x, "threat": THREATS[1], "budget": 20, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        feint.evaluate(feint.Model(interrupt_at_call(predict, 3), max_queries=99), **arguments)
    assert "dog" in feint.load_run(tmp_path).class_names.values()
    run = feint.evaluate(feint.Model(predict, max_queries=99), **arguments)
    assert run.class_names[run.records[0].fooled_as] == "dog"


def test_rejected_clean_output_leaves_output_directory_reusable(tmp_path):
    model = LinearClassifier()
    arguments = {"threat": feint.Threat(eps=0.01), "budget": 5, "method": "square", "out": tmp_path}
    capped, inputs = feint.Model(model, max_queries=100), model.inputs(2)
    with pytest.raises(feint.FeintError, match="zero-based class indices"):
        feint.evaluate(capped, inputs, [98, 99], **arguments)
    assert feint.evaluate(capped, inputs, model.labels(inputs), **arguments).complete
