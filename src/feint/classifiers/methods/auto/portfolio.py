"""Handling of stalled searches: a portfolio of restarts, and uniform sampling in low dimensions."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from feint.classifiers.methods.auto.lp_ball import sample_feasible_candidates
from feint.classifiers.methods.base import NoStartingPointError, QueryResult, Search, Task
from feint.core.arrays import Array

MIN_ROUND_QUERIES = {False: 100, True: 400}
"""The minimum length of a round, by whether the model is stochastic: a favorable outlier is slow to beat."""
MIN_RELATIVE_PROGRESS = 0.012
"""A search has stalled if its last round contributed less than this fraction of its total progress."""
MAX_STALLED_BATCHES = 12
"""The number of batches without a new candidate that triggers uniform sampling."""
RANDOM_BATCH_SIZE = 12
"""The number of candidates that are then sampled."""
MAX_HASH_COUNT = 10_000
"""The number of candidate hashes above which the set that detects repeats is cleared."""


class ResumableSearch:
    """A search that can be suspended.

    Attributes:
        query_count: The number of candidates so far.
        best_progress: The highest progress that any result has shown.
        best_result: That result.
    """

    best_result: QueryResult

    def __init__(self, search: Search[object], compute_progress: Callable[[QueryResult], float]) -> None:
        self._search, self._compute_progress = search, compute_progress
        self._last_result: QueryResult | None = None
        self.query_count = 0
        self.best_progress = -math.inf

    def run_until_stalled(self, task: Task) -> Search[None]:
        """Run rounds that each add a third to the query count, until one makes too little progress."""
        previous = -math.inf
        while previous == -math.inf or (
            self.best_progress - previous > MIN_RELATIVE_PROGRESS * abs(self.best_progress)
        ):
            round_queries = max(MIN_ROUND_QUERIES[task.is_stochastic()], self.query_count // 3)
            previous = max(self.best_progress, 0)
            yield from self.run_until(self.query_count + round_queries)

    def run_until(self, query_count: float) -> Search[None]:
        """Run until the search has yielded at least `query_count` candidates in total."""
        while self.query_count < query_count:
            self._last_result = result = yield self._search.send(self._last_result)  # type: ignore[arg-type]
            self.query_count += len(result.sent)
            if (progress := self._compute_progress(result)) > self.best_progress:
                self.best_progress, self.best_result = progress, result


def run_portfolio(
    task: Task, searches: Iterator[Search[object]], compute_progress: Callable[[QueryResult], float]
) -> Search[None]:
    """Run the incumbent search until it stalls, then a restart until that stalls, and keep the better one.

    Args:
        task: The input under attack.
        searches: Infinite searches. The first is the initial incumbent, and the others are the restarts.
        compute_progress: Maps a query result to a value that is higher for better candidates.
    """
    incumbent = ResumableSearch(next(searches), compute_progress)
    for search in searches:
        yield from incumbent.run_until_stalled(task)
        restart = ResumableSearch(search, compute_progress)
        with suppress(NoStartingPointError):
            yield from restart.run_until_stalled(task)
            if restart.best_progress > incumbent.best_progress:
                incumbent = restart


def sample_when_stalled(search: Search[None], task: Task, rng: np.random.Generator) -> Search[None]:
    """Delegate to an infinite `search`, and add random candidates whenever it only repeats itself.

    The candidates lie within eps, or within the best distance so far. Repeats are served from the query
    cache and use no budget, so without this a converged search would loop for minutes.
    """
    queried_hashes: set[int] = set()
    result, stalled_batches, best_distance = None, 0, math.inf
    while True:
        result = yield search.send(result)  # type: ignore[arg-type]
        hashes = {hash(candidate.tobytes()) for candidate in result.sent}
        stalled_batches += hashes <= queried_hashes
        if len(queried_hashes) > MAX_HASH_COUNT:
            queried_hashes.clear()
        queried_hashes |= hashes
        best_distance = min([best_distance, *map(task.distance, result.sent[result.fooled])])
        if stalled_batches == MAX_STALLED_BATCHES:
            stalled_batches = 0
            radius = task.threat.eps or min(0.99 * best_distance, task.x.size)
            samples = yield sample_feasible_candidates(task, radius, RANDOM_BATCH_SIZE, rng)
            best_distance = min([best_distance, *map(task.distance, samples.sent[samples.fooled])])


def compute_inverse_distance(task: Task, result: QueryResult) -> float:
    """Return the reciprocal of the smallest adversarial distance in `result`, or 0 if there is none."""
    distances = (_compute_continuous_distance(task, example) for example in result.sent[result.fooled])
    return max((1 / (distance + 1e-12) for distance in distances), default=0.0)


def _compute_continuous_distance(task: Task, candidate: Array) -> float:
    """Return the distance. A quantized Linf distance is interpolated by the fraction of values at it."""
    distance, step = task.distance(candidate), task.quantization_step
    if not step or task.threat.norm != "linf":
        return distance
    return distance - step * float(np.mean(np.abs(candidate - task.x) < distance - step / 2))
