"""Run jobs on local processes or on a Dask cluster, through one `concurrent.futures.Executor`."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any
from uuid import uuid4

from feint.core.dask_executor import DaskExecutor
from feint.core.errors import FeintError, import_extra
from feint.core.settings import validate_integer

type Workers = Any
"""A number of local processes, or a Dask cluster: its scheduler's address or a `distributed.Client`."""

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
"""The environment variables that limit the thread pools of numerical libraries."""
IDLE_TIMEOUT_SECONDS = 60
"""A local worker exits after this long without a job, in case it cannot detect that its run was killed."""
PARENT_POLL_SECONDS = 0.5
"""The interval at which a local worker checks that its parent process is alive."""


@dataclass(frozen=True)
class WorkerPool[State]:
    """Workers that each open the run's `State` once, and keep it between jobs."""

    size: int
    """The number of concurrent jobs."""
    _executor: Executor
    _pool_id: str
    _opener: Any

    def submit[Item, Result](self, job: Callable[[State, Item], Result], item: Item) -> Future[Result]:
        """Queue `job(state, item)` for the next free worker."""
        return self._executor.submit(_run_job, self._pool_id, self._opener, job, item)

    def map[Item, Result](
        self, job: Callable[[State, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `job(state, item)` for each item, in completion order. Items are read lazily."""
        items, running = iter(items), set[Future[Result]]()
        while True:
            for item in islice(items, self.size + max(self.size // 2, 1) - len(running)):
                running.add(self.submit(job, item))
            if not running:
                return
            completed, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (
                future.result() for future in sorted(completed, key=lambda f: f.exception() is not None)
            )


def is_single_process(workers: Workers) -> bool:
    """Whether `workers` is 1. Raises `FeintError` if it is neither a positive integer nor a cluster."""
    return not _is_cluster(workers) and validate_integer("workers", workers, minimum=1) == 1


@contextmanager
def open_pool[State](
    workers: Workers, opener: Callable[[], AbstractContextManager[State]]
) -> Iterator[WorkerPool[State]]:
    """Start local worker processes, or connect to a Dask cluster.

    Args:
        workers: A process count, a scheduler's address or a `distributed.Client`.
        opener: Opens a worker's state. It is pickled with everything that it references.
    """
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(opener)
    except Exception as error:
        raise FeintError(
            f"the model cannot be copied to other processes ({error}); give it as a file, or use workers=1"
        ) from error
    open_workers = _open_cluster_pool if _is_cluster(workers) else _open_local_pool
    with open_workers(workers, uuid4().hex, pickled) as pool:
        yield pool


def limit_numpy_threads() -> AbstractContextManager[Any]:
    """Limit NumPy's BLAS to one thread. On a search's small matrices, more add contention and rounding."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)


def _is_cluster(workers: Workers) -> bool:
    return isinstance(workers, str) or hasattr(workers, "get_executor")


@contextmanager
def _open_local_pool(process_count: int, pool_id: str, pickled: bytes) -> Iterator[WorkerPool[Any]]:
    import loky

    user_limit = os.environ.get(THREAD_LIMITS[0], "")
    thread_count = loky.cpu_count() // process_count
    if user_limit.isdigit():
        thread_count = min(thread_count, int(user_limit))
    executor = loky.ProcessPoolExecutor(
        process_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(pool_id, pickled),
        env=dict.fromkeys(THREAD_LIMITS, str(max(thread_count, 1))),
    )
    has_failed = True
    try:
        yield WorkerPool(process_count, executor, pool_id, None)
        has_failed = False
    except BrokenExecutor as error:
        worker_error = RuntimeError("a worker process died, perhaps for lack of memory; try fewer workers")
        worker_error.__notes__ = getattr(error, "__notes__", [])  # The resume instructions.
        raise worker_error from error
    finally:
        executor.shutdown(kill_workers=has_failed)


@contextmanager
def _open_cluster_pool(client: Any, pool_id: str, pickled: bytes) -> Iterator[WorkerPool[Any]]:
    distributed = import_extra("distributed", extra="cluster", needed_for="a cluster")
    with ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = stack.enter_context(distributed.Client(client, set_as_default=False, timeout=10))
            except (OSError, ValueError) as error:
                raise FeintError(
                    f"no Dask scheduler answers at {client}; give its address, such as tcp://127.0.0.1:8786"
                ) from error
        executor = DaskExecutor(client)
        # A task rather than scattered data, so that the scheduler can make it again after losing a worker.
        opener = client.submit(bytes, pickled, key=f"feint-{pool_id}")
        try:
            yield WorkerPool(sum(client.nthreads().values()), executor, pool_id, opener)
        finally:
            executor.shutdown(wait=False)
            client.run(_close_worker_states, pool_id, on_error="ignore")


# The rest of this module runs on the workers.

_pickled_openers: dict[str, bytes] = {}
_worker_states: dict[tuple[str, int], tuple[Any, ExitStack]] = {}


def _initialize_worker(pool_id: str, pickled: bytes) -> None:
    _pickled_openers[pool_id] = pickled
    atexit.register(_close_worker_states, pool_id)
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """A killed run cannot stop its workers, and one that is sending a large result would block forever."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _run_job[Item, Result](
    pool_id: str, pickled: bytes | None, job: Callable[[Any, Item], Result], item: Item
) -> Result:
    import cloudpickle

    if (key := (pool_id, threading.get_ident())) not in _worker_states:
        stack = ExitStack()
        _worker_states[key] = (
            stack.enter_context(cloudpickle.loads(pickled or _pickled_openers[pool_id])()),
            stack,
        )
    return job(_worker_states[key][0], item)


def _close_worker_states(pool_id: str) -> None:
    for key in [key for key in list(_worker_states) if key[0] == pool_id][::-1]:
        _worker_states.pop(key)[1].close()
