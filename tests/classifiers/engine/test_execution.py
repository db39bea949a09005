"""Runs on local worker processes and on a Dask cluster."""

import os
import signal
import threading

import numpy as np
import pytest
from distributed import Client, LocalCluster

import feint
from feint.demo.classifier import IMAGES, MODEL
from tests.classifiers.victims import LinearClassifier, get_run_fields

THREAT = feint.Threat(access="label", norm="l2")


def create_picklable_model(model, on_call=lambda: None):
    """Return the model as a function that workers can run without importing the tests."""
    weights = model.weights

    def predict(batch):
        on_call()
        return np.einsum("nd,dk->nk", batch.reshape(len(batch), -1).astype(float) - 0.5, weights)

    return predict


def test_local_workers_extend_run_to_single_process_result(tmp_path):
    model = LinearClassifier()
    inputs = model.inputs(20)
    arguments = {"inputs": inputs, "threat": THREAT, "targets": (model.labels(inputs) + 1) % 4}
    feint.evaluate(model, **arguments, budget=40, out=tmp_path)
    run = feint.evaluate(create_picklable_model(model), **arguments, budget=90, out=tmp_path, workers=2)
    assert get_run_fields(run) == get_run_fields(feint.evaluate(model, **arguments, budget=90))


def test_workers_on_model_file_match_single_process():
    arguments = {
        "model": feint.Model(MODEL, batch_size=1),
        "inputs": feint.Data(IMAGES, limit=6),
        "budget": 40,
    }
    runs = [feint.evaluate(**arguments, threat=feint.Threat(eps=0.05), workers=count) for count in (1, 2)]
    assert get_run_fields(runs[0]) == get_run_fields(runs[1])


def test_worker_exception_propagates_to_caller():
    def predict(batch):
        raise LookupError(os.environ["OMP_NUM_THREADS"])

    with pytest.raises(LookupError) as error:
        feint.evaluate(predict, LinearClassifier().inputs(2), None, THREAT, workers=2)
    assert 1 <= int(error.value.args[0]) <= max(os.cpu_count() // 2, 1)


@pytest.mark.parametrize(("workers", "message"), [(0, "workers"), (2, "cannot be copied")])
def test_invalid_worker_count_and_unpicklable_model_are_rejected(workers, message):
    lock = threading.Lock()
    with pytest.raises(feint.FeintError, match=message):
        feint.evaluate(lambda batch: lock, LinearClassifier().inputs(2), None, THREAT, workers=workers)


def test_cluster_worker_crash_does_not_change_records(tmp_path):
    model, marker_path, calls = LinearClassifier(), tmp_path / "killed", []

    def kill_worker_once():
        calls.append(1)
        if len(calls) == 20 and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    arguments = {"inputs": model.inputs(40), "threat": THREAT, "budget": 60}
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster, set_as_default=False):
        run = feint.evaluate(
            create_picklable_model(model, kill_worker_once), **arguments, workers=cluster.scheduler_address
        )
    assert marker_path.exists()
    assert get_run_fields(run) == get_run_fields(feint.evaluate(model, **arguments))
