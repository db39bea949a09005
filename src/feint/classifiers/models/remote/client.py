"""The HTTP client for every protocol: rate limiting, bounded retries, and errors without credentials."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from feint.classifiers.models.remote.connection import ConnectionPool, RequestBody, Response, open_pool
from feint.classifiers.models.remote.rate_limiter import RateLimiter
from feint.classifiers.models.remote.redaction import Redactor
from feint.classifiers.models.remote_config import Served
from feint.core.errors import FeintError

logger = logging.getLogger(__name__)

TRANSIENT_STATUSES = {408, 429, 502, 503, 504, 529}
"""Statuses that indicate load or downtime rather than an invalid request."""
BACKOFF = wait_exponential(multiplier=0.25, max=30)
"""The delay before each retry. It has no jitter, which would draw from the global random generator."""
MAX_RETRY_AFTER_SECONDS = 600
"""A longer `Retry-After` stops the run."""
MIN_LOGGED_DELAY_SECONDS = 4
"""A retry with at least this delay logs a warning."""
MAX_INITIAL_RETRIES = 2
"""The retry limit, before the first output, for errors that an invalid setting probably causes."""
COLD_START_STATUSES = {502, 503}
"""The statuses of an endpoint that is scaled to zero, while it starts."""
MAX_COLD_START_RETRIES = 36
"""The default retry limit for those statuses before the first output: 15 minutes of `BACKOFF`."""
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""The exceptions that parsing a malformed response raises."""

_TOKEN_ADVICE = "pass a valid token (feint.Served(url, token=...), or --token-env)"
_ADVICE_BY_STATUS = {
    401: _TOKEN_ADVICE,
    403: _TOKEN_ADVICE,
    404: "check the URL and the model's name and version",
    405: "check the URL and the protocol",
    413: "lower the batch size (feint.Model(served, batch_size=...), or --batch-size)",
    415: "check the protocol",
}
_CONNECTION_ADVICE = "check the URL and that the server is running"
_CERTIFICATE_ADVICE = "check the host name, or set SSL_CERT_FILE to the certificate authority's PEM file"
_RESUME_ADVICE = "resume the run when the server is available"


class _HttpStatusError(FeintError):
    """A status that a retry would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _RetryableError(Exception):
    """An error that may be transient. `advice` applies if an invalid setting is its cause."""

    def __init__(self, message: str, *, advice: str = "", retry_after: float = 0, status: int = 0) -> None:
        super().__init__(message)
        self.advice, self.retry_after, self.status = advice, retry_after, status


class _ConnectError(_RetryableError):
    """No connection to the server could be established."""


class _RetriesExhaustedError(FeintError):
    """The server accepted connections, but every attempt at a request failed."""


class RemoteClient:
    """Sends queries and metadata requests to one server. Thread-safe."""

    def __init__(self, pool: ConnectionPool, rate_limiter: RateLimiter, redactor: Redactor) -> None:
        self.served, self.retry_count = pool.served, 0
        self._pool, self._rate_limiter, self._redactor = pool, rate_limiter, redactor
        self._has_succeeded, self._retry_count_lock = False, threading.Lock()

    def send_query[T](self, url: str, body: RequestBody, parse: Callable[[Response], T], advice: str) -> T:
        """POST a query, with retries.

        Args:
            url: The URL without credentials or query string.
            body: The encoded batch.
            parse: Converts the response to the model output. Any of `PARSE_ERRORS` causes a retry.
            advice: Appended to the error message if the server rejects `body`.
        """
        output = self._send_with_retries(
            url, body, partial(self._parse_output, parse), advice, self._is_final
        )
        self._has_succeeded = True
        return output

    def fetch_metadata[T](
        self, url: str, parse: Callable[[Any], T], *, is_optional: bool = False
    ) -> T | None:
        """Return the parsed JSON at `url`, or None if it is unavailable. Gateways often route only queries.

        An optional request has at most `MAX_INITIAL_RETRIES` retries, and may also be unauthorized.
        """
        max_retries = min(self.served.retries, MAX_INITIAL_RETRIES) if is_optional else self.served.retries

        def is_final(state: RetryCallState) -> bool:
            return state.attempt_number > max_retries or self._is_final(state)

        try:
            response = self._send_with_retries(url, None, lambda result: result, "check the URL", is_final)
            return parse(response.parse_json())
        except _HttpStatusError as error:
            if error.status == 401 and not is_optional:
                raise
        except _RetriesExhaustedError as error:
            logger.warning("Continuing without metadata: %s", str(error).rpartition(";")[0])
        except PARSE_ERRORS as error:
            if isinstance(error, FeintError):
                raise
        return None

    def _parse_output[T](self, parse: Callable[[Response], T], response: Response) -> T:
        """Class names are stored and reported, so an output that contains a credential is malformed."""
        try:
            output = parse(response)
        except FeintError as error:
            message = self._redactor.redact_text(str(error))
        else:
            if self._redactor.has_secret(output):
                raise ValueError("a class name contains a credential of the request")
            return output
        raise FeintError(message)

    def _send_with_retries[T](
        self,
        url: str,
        body: RequestBody | None,
        parse: Callable[[Response], T],
        advice: str,
        is_final: Callable[[RetryCallState], bool],
    ) -> T:
        retrying = Retrying(
            retry=retry_if_exception_type(_RetryableError),
            stop=is_final,
            wait=lambda state: max(BACKOFF(state), _get_error(state).retry_after),
            before_sleep=self._record_retry,
            sleep=self._rate_limiter.wait_seconds,
            reraise=True,
        )
        try:
            return retrying(self._run_attempt, url, body, parse, advice)
        except _RetryableError as error:
            attempt_count = retrying.statistics["attempt_number"]
            advice = error.advice if self._is_likely_misconfigured(error) else _RESUME_ADVICE
            error_type = FeintError if isinstance(error, _ConnectError) else _RetriesExhaustedError
            raise error_type(f"{url} {error} (attempt {attempt_count}); {advice}") from None

    def _run_attempt[T](
        self, url: str, body: RequestBody | None, parse: Callable[[Response], T], advice: str
    ) -> T:
        send_time = self._rate_limiter.acquire_slot()
        response = self._send_request(url, body)
        if response.status == 429:
            self._rate_limiter.decrease_rate(send_time)
        if not 200 <= response.status < 300:
            raise self._create_status_error(url, response, advice)
        self._rate_limiter.increase_rate()
        try:
            return parse(response)
        except FeintError:
            raise
        except PARSE_ERRORS as error:
            cause = self._redactor.format_excerpt(f"{type(error).__name__}: {error}")
        raise _RetryableError(
            f"sent a malformed response ({cause}): {self._redactor.format_excerpt(response.text)}",
            advice="check decode" if self.served.decode else "check the URL and the protocol",
        )

    def _send_request(self, url: str, body: RequestBody | None) -> Response:
        try:
            return self._pool.send_request(url, body)
        except TimeoutError:
            raise _RetryableError(
                f"did not respond within the timeout of {self.served.timeout:g} s"
            ) from None
        except httpx2.RequestError as error:
            is_connected = not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            cause = self._redactor.format_excerpt(str(error) or type(error).__name__)
        advice = _CERTIFICATE_ADVICE if "certificate" in cause.lower() else _CONNECTION_ADVICE
        if is_connected:
            raise _RetryableError(f"failed during the request: {cause}", advice=advice)
        raise _ConnectError(f"cannot be reached: {cause}", advice=advice)

    def _create_status_error(self, url: str, response: Response, advice: str) -> Exception:
        status, retry_after = response.status, response.retry_after_seconds
        message = f"returned {status} {httpx2.codes.get_reason_phrase(status)}".strip()
        if 300 <= status < 400:
            location = self._redactor.format_excerpt(response.headers.get("Location", "").partition("?")[0])
            advice = "feint does not follow redirects, so pass the final URL if you trust it"
            return _HttpStatusError(f"{url} {message} to {location or 'an empty location'}; {advice}", status)
        if detail := self._redactor.format_excerpt(response.error_message).rstrip("."):
            message += f": {detail}"
        is_transient = status in TRANSIENT_STATUSES
        if not is_transient and (status < 500 or status == 501):
            return _HttpStatusError(f"{url} {message}; {_ADVICE_BY_STATUS.get(status, advice)}", status)
        if retry_after > MAX_RETRY_AFTER_SECONDS:
            return FeintError(f"{url} {message}, with a Retry-After of {retry_after:.0f} s; {_RESUME_ADVICE}")
        self._rate_limiter.pause_requests(retry_after)
        advice = "" if is_transient else advice
        return _RetryableError(message, advice=advice, retry_after=retry_after, status=status)

    def _is_likely_misconfigured(self, error: _RetryableError) -> bool:
        return bool(error.advice) and not self._has_succeeded

    def _is_final(self, state: RetryCallState) -> bool:
        """Return whether the failed attempt in `state` is the last one."""
        error = _get_error(state)
        if self._is_likely_misconfigured(error) and state.attempt_number > MAX_INITIAL_RETRIES:
            return True
        is_cold_start = not self._has_succeeded and error.status in COLD_START_STATUSES
        has_default_retries = "retries" not in self.served.model_fields_set
        max_retries = MAX_COLD_START_RETRIES if is_cold_start and has_default_retries else self.served.retries
        return state.attempt_number > max_retries

    def _record_retry(self, state: RetryCallState) -> None:
        with self._retry_count_lock:
            self.retry_count += 1
        if (delay := state.upcoming_sleep) >= MIN_LOGGED_DELAY_SECONDS:
            logger.warning("The server %s; retrying in %.0f s.", _get_error(state), delay)


def _get_error(state: RetryCallState) -> _RetryableError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _RetryableError)
    return error


@contextmanager
def open_client(served: Served) -> Iterator[RemoteClient]:
    """Open a client for `served`. Closing it cancels every wait and every request in flight."""
    redactor = Redactor(served)
    with redactor.filter_http_logs(), open_pool(served) as pool, closing(RateLimiter(served.rate)) as limiter:
        yield RemoteClient(pool, limiter, redactor)
