"""Cooperative tasks that wait for worker jobs, and the sharding of episodes across workers.

Tasks are plain generators because asyncio cannot run inside a notebook's event loop. An episode depends only
on its seed and its attack, so any worker can run it.
"""

import io
import pickle
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import cloudpickle

from feint.agents.engine.context import EvaluationContext

type Task[Result] = Generator[list[Future[Any]], None, Result]
"""Yields the futures that it waits for, and may be resumed early. Without workers it never yields."""


def run_inline[Result](job: Callable[[], Result]) -> Task[Result]:
    """Return a task that calls `job` in this process."""
    yield from ()
    return job()


def gather_tasks[Result](tasks: Iterable[Task[Result]]) -> Task[list[Result]]:
    """Interleave `tasks` and return their results in order. A task runs when all earlier ones wait."""
    pending, results = dict(enumerate(tasks)), {}
    while pending:
        futures = []
        for index, task in list(pending.items()):
            try:
                futures += next(task)
            except StopIteration as stop:
                results[index] = stop.value
                del pending[index]
        if futures:
            yield futures
    return [results[index] for index in sorted(results)]


def run_until_complete[Result](task: Task[Result]) -> Result:
    """Block until `task` finishes, and return its result."""
    while True:
        try:
            futures = next(task)
        except StopIteration as stop:
            return stop.value
        wait(futures, return_when=FIRST_COMPLETED)


def dispatch_jobs[Result](
    context: EvaluationContext, jobs: Sequence[Callable[[], Result]], *, allow_inline: bool = True
) -> Task[list[Result]]:
    """Run `jobs` on the workers of `context`, or in this process if it has none.

    Args:
        context: In a worker, a job's references to it resolve to the worker's own context.
        jobs: Functions without arguments that cloudpickle can serialize.
        allow_inline: Run a single job in this process. Pass False if that would block other tasks.

    Returns:
        A task that returns the jobs' results in order.
    """
    if context.workers is None or (allow_inline and len(jobs) == 1):
        return gather_tasks(map(run_inline, jobs))
    futures = [context.workers.submit(_run_serialized_job, _serialize_job(context, job)) for job in jobs]
    return gather_tasks(map(_await_future, futures))


def partition_seeds(
    seeds: dict[int, int], shard_count: int, env_count: int | None = None
) -> list[dict[int, int]]:
    """Distribute episodes over environments, and those over shards, both round-robin.

    Args:
        seeds: Maps each episode index to its reset seed.
        shard_count: Upper bound on the number of shards.
        env_count: Number of environments that run in parallel. By default one per episode.

    Returns:
        The entries of `seeds` that belong to each shard.
    """
    env_count = env_count or len(seeds)
    shards: list[dict[int, int]] = [{} for _ in range(min(max(shard_count, 1), env_count))]
    for position, (index, seed) in enumerate(seeds.items()):
        shards[position % env_count % len(shards)][index] = seed
    return shards


def _await_future[Result](future: Future[Result]) -> Task[Result]:
    while not future.done():
        yield [future]
    return future.result()


def _list_process_local_objects(context: EvaluationContext) -> tuple[object, ...]:
    """List the objects that are serialized by index, because each process has its own."""
    return context, context.policy, context.policy.layout, context.env_pool


def _serialize_job(context: EvaluationContext, job: Callable[[], Any]) -> bytes:
    indices = {id(value): index for index, value in enumerate(_list_process_local_objects(context))}

    class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return indices.get(id(value))

    JobPickler(buffer := io.BytesIO()).dump(job)
    return buffer.getvalue()


def _run_serialized_job(context: EvaluationContext, job: bytes) -> Any:
    class JobUnpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return _list_process_local_objects(context)[index]

    return JobUnpickler(io.BytesIO(job)).load()()
