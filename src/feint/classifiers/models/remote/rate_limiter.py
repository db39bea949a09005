"""An adaptive limit on the request rate, shared by all threads."""

import threading
import time

MIN_THROTTLED_INTERVAL_SECONDS = 0.02
"""The minimum interval between requests after a 429 response."""
MAX_THROTTLED_INTERVAL_SECONDS = 10.0
"""The maximum interval to which 429 responses increase the interval."""
INTERVAL_DECAY_FACTOR = 0.97
"""Each successful response multiplies an increased interval by this factor."""


class ClientClosedError(Exception):
    """The client was closed, so the request is canceled."""


class RateLimiter:
    """Spaces requests evenly at `rate` per second, and more widely while the server returns 429."""

    def __init__(self, rate: float | None) -> None:
        self._interval = self._min_interval = 0.0 if rate is None else 1 / rate
        self._next_send_time = self._pause_end_time = self._last_decrease_time = 0.0
        self._lock, self._closed = threading.Lock(), threading.Event()

    def acquire_slot(self) -> float:
        """Block until a request may be sent, and return that monotonic time."""
        with self._lock:
            self.wait_seconds(0)
            while (delay := max(self._next_send_time, self._pause_end_time) - (now := time.monotonic())) > 0:
                self.wait_seconds(delay)
            self._next_send_time = now + self._interval
            return now

    def pause_requests(self, seconds: float) -> None:
        self._pause_end_time = max(self._pause_end_time, time.monotonic() + seconds)

    def decrease_rate(self, rejected_send_time: float) -> None:
        """Double the interval, once for all requests that were sent at the previous rate."""
        if rejected_send_time > self._last_decrease_time:
            self._last_decrease_time = time.monotonic()
            interval = min(2 * self._interval, MAX_THROTTLED_INTERVAL_SECONDS)
            self._interval = max(interval, MIN_THROTTLED_INTERVAL_SECONDS, self._min_interval)

    def increase_rate(self) -> None:
        self._interval = max(self._interval * INTERVAL_DECAY_FACTOR, self._min_interval)

    def wait_seconds(self, seconds: float) -> None:
        """Sleep, or raise `ClientClosedError` as soon as the limiter is closed."""
        if self._closed.wait(seconds):
            raise ClientClosedError

    def close(self) -> None:
        """Cancel all current and future waits."""
        self._closed.set()
