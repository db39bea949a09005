"""A child process with a request timeout, which is killed on any failure and when its parent exits."""

import os
import select
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from feint.core.errors import FeintError

LOG_TAIL_BYTES = 400
"""Number of trailing bytes of a failed process's stderr that the error message includes."""


class SimulatorError(FeintError):
    """The simulator crashed, hung or lost its state. The episode has no result."""


class ChildProcess:
    """Exchanges messages with a child process. Each is at most `PIPE_BUF` bytes, so pipe writes are atomic.

    Args:
        command: The program and its arguments.
        timeout: Maximum response time, in seconds.
    """

    def __init__(self, command: Sequence[str | Path], timeout: float) -> None:
        self.timeout = timeout
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            read_descriptor, write_descriptor = os.pipe()
            stack.callback(os.close, write_descriptor)
            try:
                # A separate process group: Ctrl-C reaches only Python, and is not reported as a crash.
                self._child = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    pass_fds=[read_descriptor],
                    process_group=0,
                )
                stack.enter_context(self._child)
                stack.callback(self._child.kill)
                _kill_on_hangup(read_descriptor, self._child.pid)
            finally:
                os.close(read_descriptor)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        assert self._child.stdin and self._child.stdout
        self._requests, self._responses = self._child.stdin, self._child.stdout
        self._poller = select.poll()
        self._poller.register(self._responses, select.POLLIN)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    def close(self) -> None:
        self._finalizer()

    def send_request(self, request: bytes) -> bytes:
        """Return the response to `request`. Any failure kills the process, so no late response is misread."""
        try:
            try:
                self._requests.write(request)
            except BrokenPipeError:
                raise self._build_crash_error() from None
            if not self._poller.poll(1000 * self.timeout):
                raise self._build_error(
                    f"did not respond within {self.timeout:g} s and was killed",
                    "if the machine is overloaded, increase the environment's timeout",
                )
            if not (response := self._responses.read(select.PIPE_BUF)):
                raise self._build_crash_error()
        except BaseException:
            self.close()
            raise
        return response

    def _build_crash_error(self) -> SimulatorError:
        try:
            status = self._child.wait(self.timeout)
        except subprocess.TimeoutExpired:
            failure = "closed its pipes"
        else:
            failure = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        return self._build_error(failure, "if that repeats, run `torcs/build` in your clone of feint again")

    def _build_error(self, failure: str, remedy: str) -> SimulatorError:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        log_tail = " ".join(self._log.read().decode(errors="replace").split())
        return SimulatorError(
            f"TORCS {failure}; {remedy}" + f". Its last output: {log_tail}" * bool(log_tail)
        )


def _kill_on_hangup(read_descriptor: int, pid: int) -> None:
    """Make the kernel kill `pid`, which holds the read end of an unused pipe, when the write end closes.

    No code runs on either side, so it works when Python is killed and the child is hung.
    A parent-death signal would also fire when the thread that started the child exits.
    """
    import fcntl  # not on Windows, where this module must still import

    fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, pid)
    fcntl.fcntl(read_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)
