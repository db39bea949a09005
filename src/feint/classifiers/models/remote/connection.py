"""A pool of HTTP connections whose requests have a deadline and a size limit, and can be canceled."""

import json
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2
import numpy as np
import orjson

from feint.classifiers.models.remote.rate_limiter import ClientClosedError
from feint.classifiers.models.remote_config import Served
from feint.core.errors import FeintError

USER_AGENT = f"feint/{version('feint')} (robustness evaluation)"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
"""Never reached through a proxy, which would resolve them to itself."""
MAX_RESPONSE_BYTES = 64 * 2**20
"""The size limit of a response, after decompression."""
MAX_CONNECT_SECONDS = 10.0
"""The connect timeout. There is no socket to shut down until then, so closing may block this long."""
WATCHDOG_INTERVAL_SECONDS = 0.05
"""The interval between deadline checks."""


@dataclass(frozen=True)
class RequestBody:
    content: bytes
    headers: Mapping[str, str]


def create_json_body(value: Any) -> RequestBody:
    """Serialize `value`, which may contain NumPy arrays."""
    content = orjson.dumps(value, default=_to_builtin, option=orjson.OPT_SERIALIZE_NUMPY)
    return RequestBody(content, {"Content-Type": "application/json"})


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):  # A layout or dtype that orjson does not support.
        return value.tolist()
    raise TypeError


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def parse_json(self) -> Any:
        return json.loads(self.content)  # orjson rejects the NaN literal that servers write.

    def parse_json_or_bytes(self) -> Any:
        try:
            return self.parse_json()
        except ValueError:
            if "json" in self.headers.get("Content-Type", ""):
                raise
            return self.content

    @property
    def error_message(self) -> str:
        """The server's explanation of an error status."""
        try:
            fields = self.parse_json()
            return str(next(fields[key] for key in ("error", "message", "detail") if key in fields))
        except (ValueError, TypeError, StopIteration, RecursionError):
            return self.text

    @property
    def retry_after_seconds(self) -> float:
        """The delay in the `Retry-After` header, or 0."""
        text = self.headers.get("Retry-After", "").strip()
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        if (retry_date := parsedate_tz(text)) is None:
            return 0.0
        now = parsedate_tz(self.headers.get("Date", ""))  # The server's clock may differ from the local one.
        return max(mktime_tz(retry_date) - (mktime_tz(now) if now else time.time()), 0.0)


class _Connection:
    """A client for one request at a time. The cost of httpx2's own pool is quadratic in its size."""

    def __init__(self, client: httpx2.Client) -> None:
        self.client, self.deadline = client, math.inf
        self._socket: socket.socket | None = None

    def handle_trace_event(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
            if time.monotonic() > self.deadline:
                self.abort_request()

    def abort_request(self) -> None:
        """Shut down the socket, which unblocks the thread that reads it."""
        if self._socket is not None:
            # A TLS socket's own `shutdown` would let that thread write plaintext.
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class ConnectionPool:
    """Thread-safe. httpx2 restarts its timeouts with every byte, so a watchdog enforces the deadline."""

    def __init__(self, served: Served) -> None:
        self.served, self._url_parts = served, urlsplit(served.url)
        # Loading the certificates is slow, and plain HTTP does not need them.
        try:
            self._ssl_context = httpx2.create_ssl_context(verify=self._url_parts.scheme != "http")
        except OSError as error:
            raise FeintError(
                f"cannot load the trusted certificates ({error}); correct or unset SSL_CERT_FILE"
            ) from error
        self._timeouts = httpx2.Timeout(
            served.timeout, connect=min(served.timeout, MAX_CONNECT_SECONDS)
        ).as_dict()
        self._parsed_urls: dict[str, httpx2.URL] = {}
        self._connections: list[_Connection] = []
        self._idle_connections: deque[_Connection] = deque()
        self._closed = threading.Event()

    def send_request(self, url: str, body: RequestBody | None) -> Response:
        """POST `body`, or GET without one. Raises `TimeoutError` or `httpx2.RequestError`."""
        connection = self._acquire_connection()
        connection.deadline = time.monotonic() + self.served.timeout
        try:
            if self._closed.is_set():
                raise ClientClosedError
            try:
                response = self._send_on_connection(connection, url, body)
            except httpx2.RequestError:
                self._check_deadline(connection)
                raise
            self._check_deadline(connection)  # Without Content-Length, aborting raises no error.
            if (
                response.status == 500
            ):  # Uvicorn then closes the socket unannounced, which would fail a retry.
                connection.abort_request()
            return response
        finally:
            connection.deadline = math.inf
            self._idle_connections.append(connection)
            if self._closed.is_set():
                connection.client.close()

    def enforce_deadlines(self) -> None:
        """Abort each request that exceeds its deadline, until the pool is closed."""
        while not self._closed.wait(WATCHDOG_INTERVAL_SECONDS):
            for connection in self._connections:
                if time.monotonic() > connection.deadline:
                    connection.abort_request()

    def close(self) -> None:
        self._closed.set()
        for connection in self._connections:
            connection.deadline = -math.inf
            connection.abort_request()
        for connection in self._idle_connections.copy():
            connection.client.close()

    def _acquire_connection(self) -> _Connection:
        with suppress(IndexError):
            return self._idle_connections.pop()
        try:
            connection = _Connection(self._create_client())
        except ImportError:
            raise FeintError(
                "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a SOCKS proxy, which needs the socksio package; "
                "run `pip install socksio`, or unset the variable"
            ) from None
        except (ValueError, httpx2.InvalidURL):  # The message may contain the proxy's credentials.
            raise FeintError(
                "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY is not a supported proxy URL; write it as "
                "SCHEME://HOST:PORT with http, https, socks5 or socks5h, or unset the variable"
            ) from None
        self._connections.append(connection)
        return connection

    def _check_deadline(self, connection: _Connection) -> None:
        if self._closed.is_set():
            raise ClientClosedError from None
        if time.monotonic() > connection.deadline:
            raise TimeoutError from None

    def _send_on_connection(self, connection: _Connection, url: str, body: RequestBody | None) -> Response:
        if url not in self._parsed_urls:  # Parsing a URL is slow.
            self._parsed_urls[url] = httpx2.URL(f"{url}?{self._url_parts.query}".removesuffix("?"))
        headers = connection.client.headers.copy()
        headers.update(body.headers if body else {})
        headers.update(self.served.headers)
        request = httpx2.Request(
            "POST" if body else "GET",
            self._parsed_urls[url],
            content=body.content if body else None,
            headers=headers,
            cookies=connection.client.cookies,
            extensions={"timeout": self._timeouts, "trace": connection.handle_trace_event},
        )
        with closing(connection.client.send(request, stream=True)) as response:
            return Response(response.status_code, response.headers, self._read_content(response))

    def _read_content(self, response: httpx2.Response) -> bytes:
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES:
                raise FeintError(
                    f"{self.served.redacted_url} sent a response larger than {MAX_RESPONSE_BYTES >> 20} MiB; "
                    "check the URL, select the output with the scores, or lower the batch size"
                )
        return bytes(content)

    def _create_client(self) -> httpx2.Client:
        parts, token = self._url_parts, self.served.token
        login = (unquote(parts.username or ""), unquote(parts.password or ""))
        return httpx2.Client(
            auth=login if any(login) else None,
            headers={"User-Agent": USER_AGENT} | ({"Authorization": f"Bearer {token}"} if token else {}),
            follow_redirects=False,
            verify=self._ssl_context,
            trust_env=parts.hostname not in LOOPBACK_HOSTS,
        )


@contextmanager
def open_pool(served: Served) -> Iterator[ConnectionPool]:
    """Open a pool for `served`, and start its watchdog thread."""
    with closing(ConnectionPool(served)) as pool:
        threading.Thread(target=pool.enforce_deadlines, daemon=True).start()
        yield pool
