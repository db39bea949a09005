"""A Dask cluster without workers fails at the timeout."""

import pytest
from distributed import Client, LocalCluster

import feint
from feint.core import dask_executor
from feint.core.dask_executor import DaskExecutor


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(dask_executor, "WORKER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(dask_executor, "POLL_INTERVAL_SECONDS", 0.02)
    cluster = LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_pending_and_new_runs_fail_after_the_last_worker_leaves(client):
    executor = DaskExecutor(client)
    assert executor.submit(abs, -2).result(timeout=30) == 2
    client.cluster.sync(client.cluster.workers[0].close)
    with pytest.raises(feint.FeintError, match=r"had no workers for 0.1 s; start one with `dask worker tcp"):
        executor.submit(abs, -3).result(timeout=30)
    executor.shutdown(wait=False)
    with pytest.raises(feint.FeintError, match="had no workers"):
        feint.evaluate(lambda batch: batch, [[0.2, 0.8]], [1], feint.Threat(eps=0.1), workers=client)
