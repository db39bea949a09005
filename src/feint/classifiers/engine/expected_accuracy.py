"""Estimate a stochastic model's expected accuracy on one input: clean, and at the attack's best example."""

import math
from typing import NamedTuple

import numpy as np

from feint.classifiers.engine.access_filter import ABSTAINED, CLASSIFIED
from feint.classifiers.engine.best_example import BestExampleTracker
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.methods.base import Method, QueryResult, Task
from feint.classifiers.records import CONFIRMATION_REPEATS, CONFIRMATION_THRESHOLD
from feint.core.arrays import EPSILON, Array
from feint.optim.norms import compute_norms

MIN_CLEAN_REPEATS = 3
"""Lower bound of the number of repeats of the clean input."""
MAX_CLEAN_REPEATS = 10
"""Upper bound of that number."""
MAX_SELECTION_QUERIES = 24
"""Upper bound of the queries that select the best example among the candidates."""
MAX_ESTIMATE_REPEATS = 20
"""Upper bound of the repeats of the best example. Their sampling error averages out over the inputs."""
MAX_PHASE_FRACTION = 0.1
"""The fraction of the budget that each of those three phases may use."""
RADIUS_TOLERANCE = 1e-4
"""Relative excess over eps that counts as float32 rounding error."""


class Candidate(NamedTuple):
    """A point that may become the best example, shape (C, H, W), and the method that proposed it."""

    point: Array
    method: Method


class CleanRepeats:
    """Fresh responses for the clean input `x`, which estimate the clean accuracy and the score noise."""

    def __init__(self, x: Array, cache: QueryCache) -> None:
        self._x, self._cache = x, cache
        self.responses: Array | None = None
        """The responses, shape (n,), or None before `query_repeats`."""
        self.accuracy: float | None = None
        """The fraction of correct responses. An abstention is incorrect. None if no repeat was classified."""
        self.classified_fraction = 1.0
        """The fraction of responses that are not abstentions, if `accuracy` is known."""

    def query_repeats(self, label: int) -> Querying[Array]:
        """Send the repeats on the first call, and return `responses`."""
        if self.responses is None:
            budget = self._cache.budget
            count = max(_limit_phase_queries(MAX_CLEAN_REPEATS, budget.limit), MIN_CLEAN_REPEATS)
            self.responses = responses = yield from self._cache.repeat_query(self._x, count)
            if classified_count := int(np.sum(responses["state"] == CLASSIFIED)):
                valid_count = classified_count + int(np.sum(responses["state"] == ABSTAINED))
                self.accuracy = len(select_responses_of_class(responses, label)) / valid_count
                self.classified_fraction = classified_count / valid_count
        return self.responses


class BestExampleEstimator:
    """Selects the most adversarial point within eps, and measures its success rate on fresh repeats.

    A single response ranks candidates by their noise as much as by their effect. So a few of them are kept
    by different criteria and compared on repeats, which are discarded before the estimate.

    Args:
        task: The input under attack.
        cache: Its queries.
        tracker: Its adversarial examples.
    """

    def __init__(self, task: Task, cache: QueryCache, tracker: BestExampleTracker) -> None:
        self._task, self._cache, self._tracker = task, cache, tracker
        self._has_scores = task.threat.access != "label"
        self._selection_queries = _limit_phase_queries(MAX_SELECTION_QUERIES, cache.budget.limit)
        self._estimate_repeats = _limit_phase_queries(MAX_ESTIMATE_REPEATS, cache.budget.limit)
        self.required_queries = self._selection_queries + self._estimate_repeats
        """The queries to reserve for `estimate_success_rate`."""
        self._most_successful: Candidate | None = None
        self._lowest_margin: Candidate | None = None
        self._last_feasible: Candidate | None = None
        self._last_batch_mean: Candidate | None = None
        self._nearest_success: Candidate | None = None
        self._max_success_count, self._min_margin, self._min_distance = 0, math.inf, math.inf
        self.best_point: Array | None = None
        """The point that `success_rate` refers to, shape (C, H, W)."""
        self.success_rate: float | None = None
        """The fraction of its classified repeats that were adversarial. None if there were none."""

    @property
    def has_unmeasured_success(self) -> bool:
        """Whether a point within eps has fooled the model, and there is no `success_rate`."""
        return self._max_success_count > 0 and self.success_rate is None

    def add_result(self, result: QueryResult, method: Method) -> None:
        """Update the candidates with the responses for one batch of `method`."""
        task = self._task
        if task.threat.eps is None or not len(result.sent):
            return
        self._last_batch_mean = Candidate(result.sent.mean(axis=0), method)
        distances = compute_norms(result.sent - task.x, task.threat.norm)
        row = int(np.where(result.fooled, distances, np.inf).argmin())
        if result.fooled[row] and distances[row] < self._min_distance:
            self._nearest_success = Candidate(result.sent[row].copy(), method)
            self._min_distance = float(distances[row])
        for row in np.flatnonzero(distances <= self._tracker.radius * (1 + RADIUS_TOLERANCE)).tolist():
            self._last_feasible = candidate = Candidate(result.sent[row].copy(), method)
            if result.fooled[row]:
                self.add_successes(candidate, 1)
            if self._has_scores and result.valid[row] and result.margin[row] < self._min_margin:
                self._lowest_margin, self._min_margin = candidate, float(result.margin[row])

    def add_successes(self, candidate: Candidate, success_count: int) -> None:
        """Record that `candidate`, which is within eps, fooled the model `success_count` times."""
        if success_count >= max(self._max_success_count, 1):
            self._most_successful, self._max_success_count = candidate, success_count

    def estimate_success_rate(self, is_settled: bool) -> Querying[None]:
        """Set `best_point` and `success_rate`, and record the point as a success if the repeats confirm it.

        Args:
            is_settled: Whether the tracker's example is so far past the boundary that it needs no selection.
        """
        budget, tracker = self._cache.budget, self._tracker
        candidates = self._list_candidates()[: 1 if is_settled else None]
        query_limit = min(budget.remaining, self._estimate_repeats if is_settled else self.required_queries)
        if not (candidates and query_limit):
            return
        spent_limit = budget.spent + query_limit
        point, method = yield from self._select_candidate(candidates, query_limit - self._estimate_repeats)
        responses = yield from self._cache.repeat_query(point, spent_limit - budget.spent)
        if not (classified_count := int(np.sum(responses["state"] == CLASSIFIED))):
            return
        classes = responses["ranking"][responses["fooled"], 0].tolist()
        self.best_point, self.success_rate = point, len(classes) / classified_count
        if not tracker.best and len(responses) >= CONFIRMATION_REPEATS and is_confirmed(self.success_rate):
            tracker.add_example(point, budget.spent, max(classes, key=classes.count), method)
            tracker.mark_verified()

    def _list_candidates(self) -> list[Candidate]:
        """Return the distinct candidates within eps, in descending order of their prior promise."""
        task, best, eps = self._task, self._tracker.best, self._task.threat.eps
        assert eps is not None
        candidates = [Candidate(best.point, best.method)] if best else []
        for point, method in filter(None, (self._most_successful, self._last_feasible, self._lowest_margin)):
            candidates.append(Candidate(task.project(point, eps), method))
        # Probes surround the iterate of a search, so their mean estimates its direction.
        for point, method in filter(None, (self._nearest_success, self._last_batch_mean)):
            scale = eps / (task.distance(point) + EPSILON)
            candidates.append(Candidate(task.project(task.x + (point - task.x) * scale, eps), method))
        return list({candidate.point.tobytes(): candidate for candidate in candidates}.values())

    def _select_candidate(self, candidates: list[Candidate], query_count: int) -> Querying[Candidate]:
        """Return the best of `candidates` by successive halving, with at most `query_count` queries."""
        responses: list[list[Array]] = [[] for _ in candidates]
        indices = list(range(len(candidates)))
        while len(indices) > 1 and query_count >= len(indices):
            round_count = math.ceil(math.log2(len(indices)))
            repeat_count = max(query_count // (round_count * len(indices)), 1)
            for index in indices:
                responses[index].append(
                    (yield from self._cache.repeat_query(candidates[index].point, repeat_count))
                )
            query_count -= repeat_count * len(indices)
            indices.sort(
                key=lambda index: self._compute_rank(candidates[index], np.concatenate(responses[index]))
            )
            del indices[math.ceil(len(indices) / 2) :]
        return candidates[indices[0]]

    def _compute_rank(self, candidate: Candidate, responses: Array) -> tuple[float, float]:
        """Return a sort key: by the success rate in `responses`, then by an earlier success or the margin."""
        responses, earlier_success = responses[responses["state"] == CLASSIFIED], self._most_successful
        if (
            earlier_success
            and not responses["fooled"].any()
            and np.allclose(candidate.point, earlier_success.point)
        ):
            return 0.0, -math.inf
        if not len(responses):
            return 0.0, math.inf
        margin = float(np.median(responses["margin"])) if self._has_scores else 0.0
        return -float(responses["fooled"].mean()), margin


def is_confirmed(success_rate: float) -> bool:
    """Return whether a point that fools the model in this fraction of its repeats counts as a success."""
    return success_rate >= CONFIRMATION_THRESHOLD / CONFIRMATION_REPEATS


def select_responses_of_class(responses: Array, class_index: int) -> Array:
    """Return the rows of `responses` that predict `class_index`."""
    return responses[(responses["state"] == CLASSIFIED) & (responses["ranking"][:, 0] == class_index)]


def _limit_phase_queries(max_count: int, budget: int) -> int:
    return min(max_count, math.ceil(MAX_PHASE_FRACTION * budget))
