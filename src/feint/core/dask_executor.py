"""An executor on a Dask cluster that fails, instead of blocking, when the cluster has no workers."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from feint.core.errors import FeintError

WORKER_TIMEOUT_SECONDS = 120.0
"""How long a cluster may have no workers. It allows for workers that are starting or restarting."""
POLL_INTERVAL_SECONDS = 1.0
"""The interval between checks that the cluster has workers."""


class DaskExecutor(Executor):
    """Fails the pending futures with `FeintError` once `client` has had no workers for the timeout.

    The constructor waits for the first worker, with the same timeout.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._pending: set[Future[Any]] = set()
        self._is_shut_down = threading.Event()
        self._wait_for_workers()
        self._executor: Executor = client.get_executor(pure=False)
        threading.Thread(target=self._monitor_workers, daemon=True).start()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        # Dask assumes that nothing else completes its futures, so the caller gets a separate one.
        task, future = self._executor.submit(fn, *args, **kwargs), Future[T]()
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        task.add_done_callback(partial(_copy_outcome, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down.set()
        self._executor.shutdown(wait=wait)

    def _wait_for_workers(self) -> None:
        if self._client.nthreads():
            return
        address, deadline = self._client.scheduler.address, time.monotonic() + WORKER_TIMEOUT_SECONDS
        logging.getLogger(__name__).warning(
            "The Dask scheduler at %s has no workers; waiting up to %g s.", address, WORKER_TIMEOUT_SECONDS
        )
        while not self._is_shut_down.wait(POLL_INTERVAL_SECONDS) and not self._client.nthreads():
            if time.monotonic() > deadline:
                raise FeintError(
                    f"the Dask scheduler at {address} had no workers for {WORKER_TIMEOUT_SECONDS:g} s; "
                    f"start one with `dask worker {address}`, or use workers=1"
                )

    def _monitor_workers(self) -> None:
        while not self._is_shut_down.wait(POLL_INTERVAL_SECONDS):
            try:
                self._wait_for_workers()
            except FeintError as error:
                for future in self._pending.copy():
                    with suppress(InvalidStateError):
                        future.set_exception(error)
            except (OSError, RuntimeError, AttributeError, CancelledError):
                # The scheduler is unreachable or the client is closed, which Dask's own futures report.
                continue


def _copy_outcome[T](future: Future[T], task: Future[T]) -> None:
    with suppress(InvalidStateError):
        if (error := CancelledError() if task.cancelled() else task.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(task.result())
