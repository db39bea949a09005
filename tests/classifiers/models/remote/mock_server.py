"""A scriptable server on 127.0.0.1, for error injection and for protocols without a real test server."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import feint
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.loading import open_model
from tests.classifiers.victims import LinearClassifier

MODEL = LinearClassifier()
INPUTS = MODEL.inputs(4, np.uint8)
LABELS, LOGITS = MODEL.labels(INPUTS), MODEL.logits(INPUTS)
CLASS_NAMES = ["ant", "bee", "cat", "dog"]
SPACE = InputSpace(MODEL.shape, INPUTS.dtype, "chw", 0, 255)
UNIT_INPUTS = SPACE.to_unit(INPUTS)
THREAT = feint.Threat(eps=4 / 255)


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    time: float

    def parse_json(self):
        return json.loads(self.body)


def create_response(content, status=200, headers=None):
    """Return an HTTP response whose body is `content`: bytes, or any other value as JSON."""
    body = content if isinstance(content, bytes) else json.dumps(content, default=np.ndarray.tolist).encode()
    content_type = {} if isinstance(content, bytes) else {"Content-Type": "application/json"}
    lines = [
        f"{name}: {value}\r\n"
        for name, value in (content_type | {"Content-Length": len(body)} | (headers or {})).items()
    ]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


def respond_as_mlflow(request):
    return create_response(
        {"predictions": MODEL.logits(np.array(request.parse_json()["inputs"], np.float32))}
    )


class MockServer(ThreadingHTTPServer):
    """Responds to each POST with `respond(request)`, and each GET from `get_responses`.

    `respond` returns the bytes of a response, or yields chunks after which the connection is closed.
    """

    request_queue_size = 64

    def __init__(self, respond, get_responses):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.respond, self.get_responses, self.requests = respond, get_responses, []
        self.url, self.stop_event = f"http://127.0.0.1:{self.server_port}", threading.Event()

    @property
    def queries(self):
        return [request for request in self.requests if request.method == "POST"]


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def record_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(
            request := Request(self.command, self.path, self.headers, body, time.monotonic())
        )
        return request

    def do_GET(self):
        response = self.server.get_responses.get(self.record_request().path.partition("?")[0])
        self.wfile.write(response or create_response({"error": "not found"}, 404))

    def do_POST(self):
        chunks = self.server.respond(self.record_request())
        self.close_connection = not isinstance(chunks, bytes)
        for chunk in chunks if self.close_connection else [chunks]:
            self.wfile.write(chunk)


def query_adapter(served, space=SPACE, unit_inputs=UNIT_INPUTS, **settings):
    """Return the adapter's output for `unit_inputs`, one row per input."""
    with open_model(feint.Model(served, **settings), space) as adapter:
        batch = space.to_raw(unit_inputs) if adapter.takes_raw else unit_inputs
        starts = range(0, len(batch), adapter.batch_size)
        return [row for start in starts for row in adapter.predict(batch[start : start + adapter.batch_size])]


def run_attack(model, inputs=INPUTS, labels=LABELS, threat=THREAT, **settings):
    return feint.evaluate(model, inputs, labels, threat, **{"budget": 30, "method": "square"} | settings)


def get_statuses(run):
    return [
        (record.status, record.queries, record.adversarial is not None and record.adversarial.tobytes())
        for record in run.records
    ]
