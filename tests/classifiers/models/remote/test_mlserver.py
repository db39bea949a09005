"""The Open Inference Protocol against a real MLServer."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import numpy as np
import pytest

import feint
from feint.cli.main import main
from tests.classifiers.models.remote.mock_server import (
    CLASS_NAMES,
    INPUTS,
    LABELS,
    LOGITS,
    MODEL,
    get_statuses,
    query_adapter,
    run_attack,
)

TEST_DIRECTORY = Path(__file__).parent
MLSERVER_EXECUTABLE = (
    Path(os.environ.get("FEINT_MLSERVER") or TEST_DIRECTORY.parents[3] / ".ci/.venv").absolute()
    / "bin/mlserver"
)
MODELS = {
    "bare": {},
    "broken": {},
    "channels-last": {
        "inputs": [{"name": "pixels", "datatype": "UINT8", "shape": [-1, 8, 8, 3]}],
        "parameters": {"version": "v7"},
    },
}

pytestmark = pytest.mark.skipif(
    not (MLSERVER_EXECUTABLE.exists() or os.environ.get("FEINT_MLSERVER")),
    reason="MLServer is not installed; run .ci/mlserver",
)


def find_free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@pytest.fixture(scope="module")
def models_url(tmp_path_factory):
    """The URL prefix of the models on a running MLServer."""
    directory, (http, grpc) = tmp_path_factory.mktemp("mlserver"), find_free_ports(2)
    settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc, "metrics_endpoint": None}
    (directory / "settings.json").write_text(json.dumps(settings | {"parallel_workers": 0, "debug": False}))
    np.save(directory / "weights.npy", MODEL.weights)
    for name, extras in MODELS.items():
        (directory / name).mkdir()
        shutil.copy(TEST_DIRECTORY / "mlserver_model.py", directory / name)
        model_settings = {"name": name, "implementation": "mlserver_model.Linear", **extras}
        (directory / name / "model-settings.json").write_text(json.dumps(model_settings))

    url, log_path = f"http://127.0.0.1:{http}/v2/models", directory / "log_path"
    with log_path.open("w") as file:
        server = subprocess.Popen(
            [MLSERVER_EXECUTABLE, "start", "."], cwd=directory, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + 120
        while not is_ready(url):
            assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()


def is_ready(url):
    with suppress(httpx2.TransportError), httpx2.Client(trust_env=False, verify=False) as client:
        return all(client.get(f"{url}/{name}/ready").is_success for name in MODELS)
    return False


@pytest.mark.parametrize("path", ["bare", "channels-last/infer", "channels-last/versions/v7/infer"])
def test_remote_model_matches_the_local_model(models_url, path):
    assert get_statuses(run_attack(feint.Served(f"{models_url}/{path}", rate=None))) == get_statuses(
        run_attack(MODEL.logits)
    )


def test_outputs_are_selected_by_name(models_url):
    served = feint.Served(f"{models_url}/bare", rate=None)
    assert np.allclose(query_adapter(served), LOGITS, atol=1e-5)
    assert np.ravel(query_adapter(served, output="label")).tolist() == LABELS.tolist()
    assert np.ravel(query_adapter(served, output="name")).tolist() == [CLASS_NAMES[index] for index in LABELS]
    with pytest.raises(feint.FeintError, match=r"outputs are \['label', 'logits', 'name'\].*--output"):
        query_adapter(served, output="scores")


def test_null_scores_become_nan(models_url):
    assert np.isnan(query_adapter(feint.Served(f"{models_url}/broken", rate=None))).all()


def test_errors_name_the_invalid_setting(models_url):
    with pytest.raises(feint.FeintError, match=r"404 Not Found: Model Bare not found"):
        query_adapter(feint.Served(f"{models_url}/Bare", rate=None))
    with pytest.raises(feint.FeintError, match=r"500.*float32 of shape \(4, 8, 8, 3\).*--input-shape"):
        query_adapter(feint.Served(f"{models_url}/bare", shape=(8, 8, 3), rate=None))


def test_cli_stops_at_max_queries_and_resumes(models_url, tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", images=INPUTS, labels=LABELS)
    settings = [
        "--eps",
        "4/255",
        "--budget",
        "30",
        "--method",
        "square",
        "--rate",
        "0",
        "--max-queries",
        "40",
    ]
    main(["classifier", f"{models_url}/bare", str(data), *settings, "--out", str(out := tmp_path / "run")])
    assert "40" in capsys.readouterr().err
    stopped = feint.load_run(out).records
    assert 0 < len(stopped) < len(INPUTS) and sum(record.queries for record in stopped) <= 40
    assert main(["resume", str(out), "--max-queries", "1000"]) == 0
    assert get_statuses(feint.load_run(out)) == get_statuses(run_attack(MODEL.logits))
