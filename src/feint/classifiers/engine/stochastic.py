"""Attack a stochastic model: estimate its score noise, and confirm successes by repeated queries."""

import math

import numpy as np

from feint.classifiers.engine.access_filter import CLASSIFIED
from feint.classifiers.engine.best_example import BestExampleTracker
from feint.classifiers.engine.expected_accuracy import (
    RADIUS_TOLERANCE,
    BestExampleEstimator,
    Candidate,
    is_confirmed,
)
from feint.classifiers.engine.query_cache import QueryCache, Querying
from feint.classifiers.methods.base import Method, QueryResult, Task
from feint.classifiers.records import CONFIRMATION_REPEATS, CONFIRMATION_THRESHOLD
from feint.core.arrays import Array

NOISE_CLASS_COUNT = 6
"""Number of top classes whose score differences enter a noise estimate."""
CONFIRMATION_STAGES = (1, 3, CONFIRMATION_REPEATS - 4)
"""Repeats in each stage of a confirmation. An unpromising candidate is abandoned after any stage."""
MAX_CONFIRMATION_FRACTION = 0.2
"""Fraction of an input's queries beyond which no further confirmation starts."""
MAX_DISTANCE_RATIO = 0.98
"""A candidate is confirmed only if its distance is at most this fraction of the best example's."""
MIN_TRACED_EXCESS = 0.01
"""Relative excess over eps above which an unconfirmed success enters the trace as a starting point."""
NEAR_EPS_FRACTION = 0.9
"""Fraction of eps above which scaling a perturbation up cannot compensate for a margin within the noise."""
SETTLED_DEVIATIONS = 3.0
"""Standard deviations by which a success's mean margin must be negative for the search to stop at once."""
INITIAL_OVERSHOOT = 0.05
"""Relative enlargement of a perturbation before its confirmation, in a minimum-norm search."""
MIN_OVERSHOOT = 0.01
"""Lower bound of the overshoot."""
MAX_OVERSHOOT = 0.5
"""Upper bound of the overshoot."""
OVERSHOOT_GROWTH_FACTOR = 1.4
"""Multiplies the overshoot after a failed confirmation."""
OVERSHOOT_DECAY_FACTOR = 0.7
"""Multiplies the overshoot after a successful confirmation."""


class SuccessConfirmer:
    """Accepts a point if `CONFIRMATION_THRESHOLD` of `CONFIRMATION_REPEATS` new queries succeed.

    Only classified repeats count: an abstention or an invalid output does not refute a success.
    """

    def __init__(
        self, task: Task, cache: QueryCache, tracker: BestExampleTracker, estimator: BestExampleEstimator
    ) -> None:
        self._task, self._cache, self._tracker, self._estimator = task, cache, tracker, estimator
        self._spent_queries, self._overshoot = 0, INITIAL_OVERSHOOT
        self.is_settled = False
        """Whether the confirmed example is so far past the boundary that a further search cannot gain."""

    def confirm_nearest_success(
        self, result: QueryResult, noise_std: float, method: Method
    ) -> Querying[None]:
        """Try to confirm the nearest adversarial row of `result`.

        Attacks converge to points with a success probability near 1/2, so the perturbation is first enlarged,
        as far as eps allows.

        Args:
            result: A query result with at least one adversarial row.
            noise_std: Standard deviation of the margin between repeats, or 0 under label access.
            method: The method that proposed the candidates.
        """
        task, tracker, query_count = self._task, self._tracker, self._cache.budget.spent
        rows = np.flatnonzero(result.fooled).tolist()
        distance, row = min((task.distance(result.sent[row]), row) for row in rows)
        if distance > tracker.radius * (1 + RADIUS_TOLERANCE):
            if distance > tracker.radius * (1 + MIN_TRACED_EXCESS):
                tracker.add_example(result.sent[row], query_count, int(result.ranking[row, 0]), method)
            return
        radius = task.threat.eps or distance * (1 + self._overshoot)
        is_near_eps = distance > NEAR_EPS_FRACTION * (task.threat.eps or math.inf)
        if (
            not distance
            or (noise_std and is_near_eps and result.margin[row] > -noise_std)
            or self._spent_queries > MAX_CONFIRMATION_FRACTION * query_count + CONFIRMATION_REPEATS
            or (tracker.best and radius > MAX_DISTANCE_RATIO * tracker.min_distance)
        ):
            return
        point = task.project(task.x + (result.sent[row] - task.x) * (radius / distance), radius)
        if not (yield from self.confirm_point(point, method)):
            tracker.add_example(result.sent[row], query_count, int(result.ranking[row, 0]), method)
            tracker.mark_verified(is_repeat_refused=True)

    def confirm_point(self, point: Array, method: Method) -> Querying[bool]:
        """Record `point`, shape (C, H, W), as a verified example if enough repeats of it succeed.

        Returns:
            False if every repeat was sent and the model classified none.
        """
        responses = yield from self._query_repeats(point)
        self._spent_queries += len(responses)
        is_complete = len(responses) == CONFIRMATION_REPEATS
        if not len(responses := responses[responses["state"] == CLASSIFIED]):
            return not is_complete
        classes = responses["ranking"][responses["fooled"], 0].tolist()
        self._estimator.add_successes(Candidate(point, method), len(classes))
        if not (is_complete and is_confirmed(len(classes) / len(responses))):
            self._overshoot = min(self._overshoot * OVERSHOOT_GROWTH_FACTOR, MAX_OVERSHOOT)
            return True
        self._overshoot = max(self._overshoot * OVERSHOOT_DECAY_FACTOR, MIN_OVERSHOOT)
        self._tracker.add_example(point, self._cache.budget.spent, max(classes, key=classes.count), method)
        self._tracker.mark_verified()
        if self._task.threat.access != "label" and np.isfinite(margins := responses["margin"]).all():
            self.is_settled = bool(margins.mean() < -SETTLED_DEVIATIONS * margins.std())
        return True

    def _query_repeats(self, point: Array) -> Querying[Array]:
        """Return `CONFIRMATION_REPEATS` responses, or fewer once too many have failed or the budget ends."""
        responses = yield from self._cache.repeat_unbatched(point)
        for stage_size in CONFIRMATION_STAGES[1:]:
            success_count = int(responses["fooled"].sum())
            failure_count = int(np.sum(responses["state"] == CLASSIFIED)) - success_count
            if failure_count > min(CONFIRMATION_REPEATS - CONFIRMATION_THRESHOLD, success_count / 2):
                break
            responses = np.concatenate([responses, (yield from self._cache.repeat_query(point, stage_size))])
        return responses


def estimate_score_noise(task: Task, clean_responses: Array) -> float:
    """Return `estimate_margin_std` of repeated responses for the clean input, or 0 under label access."""
    if task.threat.access == "label":
        return 0.0
    result = QueryResult(task.x, clean_responses[clean_responses["state"] == CLASSIFIED])
    return estimate_margin_std(result.get_class_scores(task.clean.ranking[0, :NOISE_CLASS_COUNT]))


def estimate_margin_std(scores: Array) -> float:
    """Estimate the standard deviation, between repeats, of the score differences to the first class.

    Args:
        scores: Log-scale scores of one point, shape (repeats, classes), NaN where hidden.
    """
    scores = scores[:, np.isfinite(scores).all(axis=0)]
    if len(scores) < 2 or not scores.size:
        return 0.0
    margins = scores[:, 1:] - scores[:, :1] if scores.shape[1] > 1 else scores
    return float(np.sqrt(margins.var(axis=0, ddof=1, dtype=np.float64).mean()))
