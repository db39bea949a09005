"""Remote model outputs survive a kill, an interrupt and an outage."""

import re
import signal
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import pytest

import feint
from feint.cli.main import main
from tests.classifiers.models.remote.mock_server import (
    INPUTS,
    LABELS,
    MODEL,
    create_response,
    get_statuses,
    respond_as_mlflow,
    run_attack,
)

SMALL_THREAT = feint.Threat(eps=1 / 255)
REQUESTS_BEFORE_OUTAGE = 25
CONCURRENCY = 2
RESUME_CHECK_REQUEST_COUNT = 1
"""The request with which a resume checks that the model is the same."""


def run_local_attack():
    return run_attack(MODEL.logits, threat=SMALL_THREAT)


def count_queries(run):
    return sum(record.queries for record in run.records)


def test_outage_loses_no_outputs(server_factory, tmp_path):
    request_counter, successful_requests = count(), []

    def simulate_outage(request):
        if next(request_counter) >= REQUESTS_BEFORE_OUTAGE and not server.stop_event.is_set():
            return create_response(b"", 503)
        successful_requests.append(request)
        return respond_as_mlflow(request)

    server = server_factory(simulate_outage)
    served = feint.Served(f"{server.url}/invocations", rate=None, concurrency=CONCURRENCY, retries=2)
    model = feint.Model(served, batch_size=1)
    with pytest.raises(feint.FeintError, match=r"503.*resume"):
        run_attack(model, threat=SMALL_THREAT, out=tmp_path)
    server.stop_event.set()
    run = run_attack(model, threat=SMALL_THREAT, out=tmp_path)
    assert get_statuses(run) == get_statuses(run_local_attack())
    assert len(successful_requests) == count_queries(run) + RESUME_CHECK_REQUEST_COUNT


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_killed_command_repeats_only_requests_in_flight(server_factory, stop_signal, tmp_path):
    request_counter, blocked_event = count(), threading.Event()

    def block_request(request):
        if next(request_counter) >= REQUESTS_BEFORE_OUTAGE and not server.stop_event.is_set():
            blocked_event.set()
            server.stop_event.wait()
        return respond_as_mlflow(request)

    server = server_factory(block_request)
    np.savez(data := tmp_path / "data.npz", images=INPUTS, labels=LABELS)
    options = f"--eps 1/255 --budget 30 --method square --batch-size 1 --rate 0 --concurrency {CONCURRENCY}"
    arguments = ["classifier", f"{server.url}/invocations", data, *options.split(), "--out", tmp_path / "run"]
    program = "import sys; from feint.cli.main import main; sys.exit(main())"
    with subprocess.Popen([sys.executable, "-c", program, *arguments]) as command:
        try:
            assert blocked_event.wait(60)
            command.send_signal(stop_signal)
            assert command.wait(10) == (130 if stop_signal == signal.SIGINT else -stop_signal)
        finally:
            command.kill()
    server.stop_event.set()
    assert main(["resume", str(tmp_path / "run")]) == 0
    run = feint.load_run(tmp_path / "run")
    assert get_statuses(run) == get_statuses(run_local_attack())
    assert len(server.requests) <= count_queries(run) + CONCURRENCY + RESUME_CHECK_REQUEST_COUNT


def test_retries_are_counted_and_do_not_change_results(server_factory):
    request_counter = count()
    server = server_factory(
        lambda request: (
            create_response(b"", 503) if next(request_counter) in (3, 9) else respond_as_mlflow(request)
        )
    )
    run = run_attack(feint.Served(f"{server.url}/invocations", rate=None))
    assert get_statuses(run) == get_statuses(run_attack(MODEL.logits))
    assert run.retries == 2


def test_concurrency_limit_is_independent_of_workers(server_factory):
    barrier, slots, request_counter = threading.Barrier(3), threading.Semaphore(3), count()

    def wait_at_barrier(request):
        if not slots.acquire(blocking=False):
            return create_response({"error": "too many at once"}, 400)
        if 4 <= next(request_counter) < 7:
            barrier.wait(10)
        slots.release()
        return respond_as_mlflow(request)

    served = feint.Served(
        f"{server_factory(wait_at_barrier).url}/invocations", rate=None, concurrency=3, retries=0
    )
    run = run_attack(feint.Model(served, batch_size=1), threat=SMALL_THREAT, workers=2)
    assert get_statuses(run) == get_statuses(run_local_attack())


@pytest.mark.parametrize(("options", "advice"), [([], "feint resume"), (["--header", "Key: k"], "--out")])
def test_outage_message_names_a_valid_resume_command(server_factory, options, advice, tmp_path, capsys):
    request_counter = count()
    server = server_factory(
        lambda request: create_response(b"", 503) if next(request_counter) else respond_as_mlflow(request)
    )
    np.savez(data := tmp_path / "data.npz", images=INPUTS, labels=LABELS)
    settings = [*options, "--rate", "0", "--retries", "0", "--out", str(out := tmp_path / "run")]
    assert main(["classifier", f"{server.url}/invocations", str(data), *settings]) == 1
    assert re.findall("`(.*?)`", capsys.readouterr().err) == [f"{advice} {out}"]
