"""Verify successes at batch size 1, and test whether the model is stochastic or batch-dependent."""

import math

import numpy as np

from feint.classifiers.engine.access_filter import ABSTAINED, CLASSIFIED, INVALID
from feint.classifiers.engine.best_example import AdversarialExample, BestExampleTracker
from feint.classifiers.engine.config import ModelEvidence
from feint.classifiers.engine.outages import OutageDetector
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.engine.stochastic import NOISE_CLASS_COUNT, estimate_margin_std
from feint.classifiers.methods.base import Method, QueryResult, Task
from feint.core.arrays import Array

FIRST_TEST_QUERY_COUNT = 24
"""Query count at which the first stochasticity test runs, unless a success has triggered one earlier."""
LABEL_REPEATS = 3
"""Repeats of a success without exact scores. One repeat exposes noise in scores, but rarely in labels."""
SCORE_TOLERANCE = 1e-4
"""Score variation between batch sizes and devices that is ignored, as a fraction of the largest score."""
LOW_PRECISION_TOLERANCE = 5e-2
"""`SCORE_TOLERANCE` under half precision or dynamic quantization."""
MIN_SCORE_SCALE = 0.1
"""Lower bound of the score magnitude to which the tolerances refer."""
DIAGNOSTIC_REPEATS = 6
"""Unbatched repeats that must agree before a changed label, or a large change, is attributed to the batch."""
CLASS_JUMP_REPEATS = 16
"""`DIAGNOSTIC_REPEATS` if a success changes by far more than rounding explains, as under random errors."""
MIN_JUMP_FRACTION = 0.25
"""The change of the margin, as a fraction of the largest score, from which those repeats apply."""
MAX_UNUSABLE_REPEATS = 2
"""Invalid or withheld responses after which the repeats of one point are abandoned."""
FALLBACK_QUERIES = 3
"""Queries reserved, in a minimum-norm search, for replacing a result that does not reproduce."""
BATCH_DEPENDENT_FALLBACK_QUERIES = 6
"""`FALLBACK_QUERIES` once the model is known to be batch-dependent."""
MIN_FALLBACK_GROWTH = 0.003
"""The smallest relative enlargement of a perturbation that did not reproduce."""
MAX_FALLBACK_GROWTH = 0.3
"""The largest relative enlargement of a perturbation that did not reproduce."""
DITHER_WIDTH = 0.98
"""Width of the uniform dither of a fallback point, in quantization steps."""


class UnbatchedVerifier:
    """Sends one input's unbatched repeats, and charges them to its budget.

    Args:
        task: The input under attack.
        cache: Its queries.
        tracker: Its adversarial examples.
        outages: Its outage detector.
        evidence: The evidence that all inputs share.
        tests_stochasticity: False if the user has declared the model stochastic or deterministic.
    """

    def __init__(
        self,
        task: Task,
        cache: QueryCache,
        tracker: BestExampleTracker,
        outages: OutageDetector,
        evidence: ModelEvidence,
        tests_stochasticity: bool,
    ) -> None:
        self._task, self._cache, self._budget, self._tracker = task, cache, cache.budget, tracker
        self._outages, self._evidence, self._tests_stochasticity = outages, evidence, tests_stochasticity
        self._has_scores = task.threat.access != "label"
        self._has_exact_scores = self._has_scores and not task.score_rounding_step
        self._has_untested_scores = self._has_scores
        self.is_stochastic = evidence.is_stochastic
        self.is_batch_dependent = False
        self.batch_noise_std = 0.0
        """The estimated standard deviation, between batches, of the differences between the top scores."""
        self.reserved_queries = (
            1 if task.threat.eps is not None or self.is_stochastic else 1 + FALLBACK_QUERIES
        )
        """Number of unbatched queries at the end of the budget, which let any result be verified."""
        is_test_needed = tests_stochasticity and not self.is_stochastic
        self.next_test_count: float = FIRST_TEST_QUERY_COUNT if is_test_needed else math.inf
        """The query count at which `run_test` must next be called."""

    def mark_stochastic(self) -> None:
        """Discard the unconfirmed successes, and make every search of the run confirm its own."""
        self.is_stochastic = self._evidence.is_stochastic = True
        self.is_batch_dependent, self.next_test_count, self.reserved_queries = False, math.inf, 1
        self._tracker.discard_successes()

    def run_test(self) -> Querying[None]:
        """Repeat the best example, or else the clean input, unbatched. Call it to verify, and when due."""
        x, tracker = self._task.x, self._tracker
        is_due = self._budget.spent >= self.next_test_count
        if tracker.best and (tracker.needs_verification or (is_due and not self._has_exact_scores)):
            yield from self._verify_example(tracker.best)
        elif is_due and self._has_untested_scores:
            yield from self._sample_unbatched(x, 1, self._cache.get_response(x))
        if is_due and not self.is_stochastic:
            is_conclusive = self._has_exact_scores and not (
                self._has_untested_scores or self.is_batch_dependent
            )
            self.next_test_count = math.inf if is_conclusive else 2 * self._budget.spent

    def _verify_example(self, example: AdversarialExample) -> Querying[None]:
        """Reject `example` if the model classifies it correctly unbatched, and try more distant points."""
        task, cache, tracker = self._task, self._cache, self._tracker
        label_repeats = LABEL_REPEATS if self._tests_stochasticity and not self._has_exact_scores else 1
        earlier_response = cache.get_response(example.point).copy()
        earlier_response["fooled"] = True  # also where the response was not cached
        repeat_count = 1 if task.threat.eps is None else label_repeats
        spent_before = self._budget.spent
        response = yield from self._sample_unbatched(
            example.point, repeat_count, earlier_response, was_unbatched=not tracker.needs_verification
        )
        if self.is_stochastic or (response is None and not tracker.needs_verification):
            return
        if response is not None and response["fooled"][0]:
            tracker.best = example._replace(predicted_class=int(response["ranking"][0, 0]))
            tracker.mark_verified()
            return
        if self._budget.spent > spent_before and (response is None or response["state"][0] == ABSTAINED):
            tracker.mark_verified(is_repeat_refused=True)
            return
        previous = tracker.previous
        cache.override_response(example.point, response)
        tracker.reject_best()
        if task.threat.eps is not None:
            return
        fallback_count = min(self._budget.remaining, BATCH_DEPENDENT_FALLBACK_QUERIES)
        for point, method in _create_fallback_points(task, example, previous, fallback_count):
            if task.distance(point) >= tracker.min_distance or self._outages.has_outage:
                return
            response = yield from self._sample_unbatched(point, label_repeats, None)
            if self.is_stochastic:
                return
            if response is not None and response["fooled"][0]:
                tracker.add_example(point, self._budget.spent, int(response["ranking"][0, 0]), method)
                tracker.mark_verified()
                return

    def _sample_unbatched(
        self, point: Array, repeat_count: int, earlier_response: Array | None, was_unbatched: bool = False
    ) -> Querying[Array | None]:
        """Query `point` at batch size 1, and diagnose any difference between its responses.

        Identical calls that disagree show a stochastic model. Identical calls that agree with each other,
        but not with a batched response, show batch dependence.

        Args:
            point: The point to repeat, shape (C, H, W).
            repeat_count: The number of repeats if `point` fools the model and no response differs.
            earlier_response: An earlier response for `point`, shape (1,), if there is one.
            was_unbatched: Whether `earlier_response` was queried at batch size 1.

        Returns:
            The unbatched response, shape (1,), or None if there is no usable one or the model is stochastic.
        """
        if (first_response := (yield from self._query_usable_response(point))) is None:
            return None
        self._has_untested_scores = False
        is_adversarial = bool(first_response["fooled"][0])
        repeat_count = repeat_count if is_adversarial else 1
        if earlier_response is not None and not self._has_changed(earlier_response, first_response):
            earlier_response = None  # from here on, an earlier response is a conflicting one
        if earlier_response is not None and self._tests_stochasticity:
            if was_unbatched or not self._cache.was_batched:
                self.mark_stochastic()
                return None
            repeat_count = max(repeat_count, self._count_diagnostic_repeats(earlier_response, first_response))
        if self._task.threat.eps is None and not is_adversarial:  # leave queries for the fallback points
            repeat_count = min(repeat_count, 1 + self._budget.remaining // (1 + FALLBACK_QUERIES))
        agreeing_count = 1
        while agreeing_count < repeat_count:
            if (response := (yield from self._query_usable_response(point))) is None:
                break
            if self._has_changed(first_response, response):
                self.mark_stochastic()
                return None
            agreeing_count += 1
        if earlier_response is not None and (agreeing_count > 1 or not self._tests_stochasticity):
            self._mark_batch_dependent(
                QueryResult(point, earlier_response), QueryResult(point, first_response)
            )
        return first_response

    def _query_usable_response(self, point: Array) -> Querying[Array | None]:
        """Return an unbatched response that is neither invalid nor caused by an outage, if one arrives."""
        for _ in range(MAX_UNUSABLE_REPEATS):
            if not self._budget.remaining or self._outages.has_outage:
                break
            response = yield from self._cache.repeat_unbatched(point)
            if response["state"][0] == CLASSIFIED:
                return response
            if response["state"][0] == ABSTAINED:
                if not self._evidence.rejects_repeats:
                    yield from self._outages.query_control(self._cache.origin)
                if self._evidence.rejects_repeats or not self._budget.remaining:
                    break
                # Exact scores show noise directly. In labels, an abstention may be its only sign.
                if not (self._has_exact_scores or self._outages.has_outage):
                    return response
        return None

    def _count_diagnostic_repeats(self, batched: Array, unbatched: Array) -> int:
        """Return how many unbatched responses must agree for a change to be attributed to the batch."""
        if not self._has_exact_scores:
            return 1 if self.is_batch_dependent else DIAGNOSTIC_REPEATS
        if not self.is_batch_dependent and _has_class_jump(batched, unbatched):
            return CLASS_JUMP_REPEATS
        if _has_different_scores(batched, unbatched, LOW_PRECISION_TOLERANCE):  # may be a rare discrete event
            return DIAGNOSTIC_REPEATS
        return 1 if self.is_batch_dependent else 2

    def _has_changed(self, first: Array, second: Array) -> bool:
        if first["fooled"][0] != second["fooled"][0]:
            return True
        return self._has_scores and _has_different_scores(first, second, SCORE_TOLERANCE)

    def _mark_batch_dependent(self, batched: QueryResult, unbatched: QueryResult) -> None:
        self.is_batch_dependent = self._evidence.is_batch_dependent = True
        if self._task.threat.eps is None:
            self.reserved_queries = 1 + BATCH_DEPENDENT_FALLBACK_QUERIES
        if self._has_scores and batched.valid[0] and not self.batch_noise_std:
            classes = unbatched.ranking[0, :NOISE_CLASS_COUNT]
            scores = np.concatenate([batched.get_class_scores(classes), unbatched.get_class_scores(classes)])
            self.batch_noise_std = estimate_margin_std(scores)


def _has_different_scores(first: Array, second: Array, tolerance: float) -> bool:
    """Compare two responses of shape (1,). `tolerance` is a fraction of the largest absolute score."""
    if INVALID in (first["state"][0], second["state"][0]) or first.tobytes() == second.tobytes():
        return False
    scale = max(float(np.abs(first["scores"]).max()), MIN_SCORE_SCALE)
    return not np.allclose(first["scores"], second["scores"], 0, tolerance * scale)


def _has_class_jump(first: Array, second: Array) -> bool:
    """Return whether two responses of shape (1,) differ in `fooled`, and by much in the margin."""
    if INVALID in (first["state"][0], second["state"][0]) or first["fooled"][0] == second["fooled"][0]:
        return False
    scale = max(float(np.abs(first["scores"]).max()), MIN_SCORE_SCALE)
    return bool(abs(first["margin"][0] - second["margin"][0]) > MIN_JUMP_FRACTION * scale)


def _create_fallback_points(
    task: Task, rejected: AdversarialExample, previous: AdversarialExample | None, max_count: int
) -> list[tuple[Array, Method]]:
    """Scale a perturbation that fooled the model only within a batch away from the decision boundary.

    Args:
        task: The input under attack.
        rejected: The success that did not reproduce.
        previous: The success before it, which is used if scaling gives too few distinct points.
        max_count: Maximum number of points.

    Returns:
        Distinct valid points of shape (C, H, W), nearest first, each with the method to credit.
    """
    perturbation = rejected.point - task.x
    # Dithering lets a small enlargement move some coordinates by a full 8-bit level.
    uniform_noise = np.random.default_rng(0).random(perturbation.shape, np.float32) - 0.5
    dither = DITHER_WIDTH * task.quantization_step * uniform_noise
    points = {rejected.point.tobytes(): (rejected.point, rejected.method)}
    for growth in np.geomspace(MAX_FALLBACK_GROWTH, MIN_FALLBACK_GROWTH, max_count).tolist():
        point = task.clip_and_quantize(task.x + perturbation * (1 + growth) + dither * (perturbation != 0))
        points.setdefault(point.tobytes(), (point, rejected.method))
    if previous:
        points.setdefault(previous.point.tobytes(), (previous.point, previous.method))
    return sorted(list(points.values())[1 : 1 + max_count], key=lambda fallback: task.distance(fallback[0]))
