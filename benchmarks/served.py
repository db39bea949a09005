"""Measure query throughput by concurrency, against a server on 127.0.0.1 with a latency of 50 ms."""

import argparse
import json
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

import numpy as np

import feint

LATENCY = 0.05
"""Seconds per request."""
INPUT_SHAPE = (3, 32, 32)
BUDGET = 100
"""Queries per input."""
CASES = [  # request format, batch size, concurrency
    *(("image", 1, concurrency) for concurrency in (1, 4, 16, 32)),
    *(("binary", 16, concurrency) for concurrency in (1, 4, 16)),
    *(("json", 16, concurrency) for concurrency in (1, 4, 16)),
]


class DelayedResponseHandler(BaseHTTPRequestHandler):
    """Always predicts class 0, so that every attack uses its full budget. It needs almost no CPU."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(LATENCY)
        if self.path == "/":
            self.send_json([{"label": "0", "score": 0.9}, {"label": "1", "score": 0.1}])
            return
        batch_size = int(body.partition(b'"shape":[')[2].partition(b",")[0])
        output = {"name": "y", "datatype": "FP32", "shape": [batch_size, 2], "data": [0.9, 0.1] * batch_size}
        self.send_json({"outputs": [output]})

    def send_json(self, value: object) -> None:
        content = json.dumps(value).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


class BenchmarkServer(ThreadingHTTPServer):
    request_queue_size = 128


def run_server(connection: Connection) -> None:
    """Serve forever on a free local port, whose number is sent through `connection`."""
    server = BenchmarkServer(("127.0.0.1", 0), DelayedResponseHandler)
    connection.send(server.server_port)
    server.serve_forever()


@contextmanager
def start_delayed_server() -> Iterator[str]:
    """Run the server in a subprocess, and yield its URL."""
    receiver, sender = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=run_server, args=(sender,))).start()
    try:
        yield f"http://127.0.0.1:{receiver.recv()}/"
    finally:
        process.kill()


def measure_throughput(
    url: str, request_format: str, batch_size: int, concurrency: int, budget: int
) -> float:
    """Return the queries per second of one `evaluate` call, with enough inputs to fill every request."""
    settings = (
        {"protocol": "image"}
        if request_format == "image"
        else {"protocol": "open-inference", "binary": request_format == "binary"}
    )
    served = feint.Served(
        url + "infer" * (request_format != "image"), concurrency=concurrency, rate=None, **settings
    )
    inputs = np.random.default_rng(0).integers(
        256, size=(batch_size * concurrency, *INPUT_SHAPE), dtype=np.uint8
    )
    model, threat = feint.Model(served, batch_size=batch_size), feint.Threat(eps=8 / 255)
    with TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        run = feint.evaluate(
            model, inputs, threat=threat, budget=budget, method="square", out=output_directory
        )
        return sum(record.queries for record in run.records) / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=BUDGET, help="queries per input")
    budget = parser.parse_args().budget
    print("| Format | Rows | Concurrency | Queries a second | Share of the ceiling | CPU ms a request |")
    print("|---" * 6 + "|")
    with start_delayed_server() as url:
        measure_throughput(url, *CASES[0], budget=1)  # warm-up: imports the libraries
        for request_format, batch_size, concurrency in CASES:
            cpu_start = time.process_time()
            rate = measure_throughput(url, request_format, batch_size, concurrency, budget)
            cpu_milliseconds = (time.process_time() - cpu_start) / (concurrency * budget) * 1000
            efficiency = rate * LATENCY / (batch_size * concurrency)
            metrics = f"{rate:,.0f} | {efficiency:.0%} | {cpu_milliseconds:.1f}"
            print(f"| {request_format} | {batch_size} | {concurrency} | {metrics} |", flush=True)


if __name__ == "__main__":
    main()
