import threading

import pytest
from tenacity import wait_fixed

from feint.classifiers.models.remote import client
from tests.classifiers.models.remote.mock_server import MockServer, respond_as_mlflow


@pytest.fixture
def server_factory():
    """A function that starts mock servers, which stop at teardown."""
    servers = []

    def start_server(respond=respond_as_mlflow, get_responses=None):
        servers.append(server := MockServer(respond, get_responses or {}))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    yield start_server
    for server in servers:
        server.stop_event.set()
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF", wait_fixed(0.001))
