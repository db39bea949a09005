"""Retries, timeouts and rate limiting of the remote client."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feint
from feint.classifiers.models.loading import open_model
from feint.classifiers.models.remote import connection
from tests.classifiers.models.remote.mock_server import (
    LOGITS,
    SPACE,
    UNIT_INPUTS,
    create_response,
    query_adapter,
    respond_as_mlflow,
)


def create_served(server, **settings):
    return feint.Served(f"{server.url}/invocations", **{"rate": None} | settings)


def create_failing_handler(*responses):
    """Return a handler that sends each of `responses`, and then valid outputs."""
    remaining = list(responses)
    return lambda request: remaining.pop(0) if remaining else respond_as_mlflow(request)


TRANSIENT_ERRORS = {
    **{
        str(status): create_response({"error": "unavailable"}, status)
        for status in (408, 429, 500, 502, 503, 504)
    },
    "no response": [],
    "truncated body": [create_response({"predictions": LOGITS})[:-20]],
    "truncated JSON": create_response(b'{"predictions": [[1.0, '),
    "a web page": create_response(b"<html>Hello</html>"),
    "too few rows": create_response({"predictions": LOGITS[:2]}),
    "another key": create_response({"result": LOGITS}),
    "bad compression": create_response(b"plain", headers={"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("error_name", TRANSIENT_ERRORS)
def test_transient_error_is_retried_and_counted(server_factory, error_name):
    with open_model(
        feint.Model(create_served(server_factory(create_failing_handler(TRANSIENT_ERRORS[error_name])))),
        SPACE,
    ) as adapter:
        assert np.allclose(adapter.predict(UNIT_INPUTS), LOGITS, atol=1e-5)
        assert adapter.get_retry_count() == 1


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (
            400,
            {"error_code": "BAD", "message": "wrong shape"},
            r"400 Bad Request: wrong shape.*--input-shape",
        ),
        (401, {"error": "who are you"}, r"401 Unauthorized: who are you.*--token-env"),
        (404, b"\x1b[31mno\nroute", r"404 Not Found: \[31mno route; check the URL"),
        (413, b"", r"413 .*--batch-size"),
    ],
)
def test_client_error_stops_the_run_with_the_server_message(server_factory, status, body, message):
    server = server_factory(lambda _: create_response(body, status))
    with pytest.raises(feint.FeintError, match=message):
        query_adapter(create_served(server))
    assert len(server.requests) == 1


def test_long_error_message_keeps_both_ends(server_factory):
    server = server_factory(
        lambda _: create_response({"message": f"Cannot predict {'0.5 ' * 100_000}: wrong dtype"}, 400)
    )
    with pytest.raises(feint.FeintError, match=r"Cannot predict.*wrong dtype") as raised:
        query_adapter(create_served(server))
    assert len(str(raised.value)) < 700


def test_retries_are_bounded(server_factory):
    server = server_factory(lambda _: create_response({"error": "loading"}, 503))
    with pytest.raises(feint.FeintError, match=r"503 Service Unavailable: loading \(attempt 6\).*resume"):
        query_adapter(create_served(server, retries=5))
    assert len(server.requests) == 6


def test_unreachable_server_gets_fewer_retries(server_factory):
    server = server_factory()
    server.shutdown()
    server.server_close()
    with pytest.raises(feint.FeintError, match=r"cannot be reached.*attempt 3.*check the URL"):
        query_adapter(create_served(server))


def test_full_retry_limit_applies_after_the_first_success(server_factory):
    server = server_factory(
        create_failing_handler(create_response({"predictions": LOGITS[:2]}), *[create_response(b"", 500)] * 8)
    )
    assert np.allclose(query_adapter(create_served(server), batch_size=2), LOGITS, atol=1e-5)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "0.3"}, 0.3),
        ({"Date": "Tue, 01 Jan 2019 10:00:00 GMT", "Retry-After": "Tue, 01 Jan 2019 10:00:01 GMT"}, 1),
    ],
)
def test_retry_after_delays_every_thread(server_factory, headers, seconds):
    server = server_factory(create_failing_handler(create_response(b"", 503, headers)))
    with open_model(feint.Model(create_served(server)), SPACE) as adapter, ThreadPoolExecutor() as pool:
        pool.submit(adapter.predict, UNIT_INPUTS)
        while not adapter.get_retry_count():
            time.sleep(0.005)
        adapter.predict(UNIT_INPUTS)
    rejected_request, *later_requests = server.requests
    assert len(later_requests) == 2 and all(
        request.time - rejected_request.time >= seconds for request in later_requests
    )


def test_excessive_retry_after_stops_the_run(server_factory):
    with pytest.raises(feint.FeintError, match=r"Retry-After of 86400 s.*resume"):
        query_adapter(
            create_served(server_factory(lambda _: create_response(b"", 429, {"Retry-After": "86400"})))
        )


@pytest.mark.parametrize("is_streaming", [False, True])
def test_timeout_covers_the_whole_response(server_factory, is_streaming):
    def stall_response(_):
        yield b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n" * is_streaming
        while not server.stop_event.wait(0.02):
            yield b" " * is_streaming

    server = server_factory(stall_response)
    with pytest.raises(feint.FeintError, match=r"timeout of 0.1 s \(attempt 2\)"):
        query_adapter(create_served(server, timeout=0.1, retries=1))


def test_response_size_limit_applies_after_decompression(server_factory, monkeypatch):
    monkeypatch.setattr(connection, "MAX_RESPONSE_BYTES", 2**20)
    server = server_factory(
        lambda _: create_response(gzip.compress(bytes(2**21)), headers={"Content-Encoding": "gzip"})
    )
    with pytest.raises(feint.FeintError, match="larger than 1 MiB"):
        query_adapter(create_served(server))


@pytest.mark.parametrize("is_hanging", [False, True])
def test_close_cancels_waits_and_requests_in_flight(server_factory, is_hanging):
    arrived = threading.Event()

    def delay_response(_):
        arrived.set()
        server.stop_event.wait(60 * is_hanging)
        return create_response(b"", 429, {"Retry-After": "60"})

    server = server_factory(delay_response)
    with ThreadPoolExecutor() as pool:
        with open_model(feint.Model(create_served(server)), SPACE) as adapter:
            future = pool.submit(adapter.predict, UNIT_INPUTS)
            arrived.wait(10)
            time.sleep(0.05)
        assert future.exception(timeout=5) is not None
    assert len(server.requests) == 1


def test_rate_limit_is_shared_across_threads(server_factory):
    server = server_factory()
    with (
        open_model(feint.Model(create_served(server, rate=50)), SPACE) as adapter,
        ThreadPoolExecutor(8) as pool,
    ):
        start_time = time.monotonic()
        list(pool.map(adapter.predict, [UNIT_INPUTS] * 16))
    times = sorted(request.time for request in server.requests)
    assert len(times) == 16 and all(
        send_time - start_time >= index / 50 for index, send_time in enumerate(times)
    )


def test_rate_adapts_to_429_responses(server_factory):
    accepted_times = [0.0]

    def enforce_rate_limit(request):
        if request.time - accepted_times[-1] < 0.03:
            return create_response(b"", 429)
        accepted_times.append(request.time)
        return respond_as_mlflow(request)

    with (
        open_model(feint.Model(create_served(server_factory(enforce_rate_limit))), SPACE) as adapter,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(adapter.predict, [UNIT_INPUTS] * 12))
        assert adapter.get_retry_count() < 12


def test_retry_after_status_500_uses_a_new_connection(server_factory):
    handler_threads = []

    def respond(request):
        handler_threads.append(threading.current_thread())  # The server has one thread per connection.
        return create_response(b"", 500) if len(handler_threads) == 1 else respond_as_mlflow(request)

    assert np.allclose(query_adapter(create_served(server_factory(respond))), LOGITS, atol=1e-5)
    assert len(set(handler_threads)) == len(handler_threads) == 2
