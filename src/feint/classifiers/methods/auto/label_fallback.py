"""Validate a search that reads scores against the labels, and fall back on the decision boundary.

All evidence comes from the input under attack, so no result depends on the other inputs.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Literal

import numpy as np

from feint.classifiers.methods.auto.class_margins import ClassMargins, estimate_margin_std, get_score_scale
from feint.classifiers.methods.auto.portfolio import ResumableSearch, compute_inverse_distance
from feint.classifiers.methods.auto.score_validation import FINE_BRACKET_RATIO, NOISE_TOLERANCE, Ray, RayPoint
from feint.classifiers.methods.base import NoStartingPointError, QueryResult, Search, Task
from feint.classifiers.threat_model import Threat
from feint.core.arrays import EPSILON, Array

FIRST_CHECKPOINT = 40
"""The query count of the first checkpoint. With an eps it only records the gain, and later ones double."""
MINIMUM_NORM_CHECKPOINT_FACTOR = 4
"""The factor between the query counts of consecutive checkpoints in a minimum-norm search."""
BOUNDARY_TEST_FACTOR = 8
"""With an eps, a boundary test that passed is repeated once the query count has grown by this factor."""
ROUGH_CHECKPOINT_FACTOR = 4
"""The factor on the query count until the next checkpoint, once the boundary has proved rough."""
OUTWARD_SCALE = 1.25
"""The factor on the best perturbation at which the gain must be higher than at the previous checkpoint."""
MIN_GAIN_RATIO = 1.05
"""The minimum ratio of those two gains."""
ADJACENT_SCALE = 1.03
"""The factor on the best perturbation at which the gain must be almost unchanged."""
MAX_GAIN_LOSS_FRACTION = 0.2
"""The fraction of the gain that may be lost there."""
MAX_TARGETED_STALL_RATIO = 1.03
"""A targeted search has stalled only if its gain within eps has also grown by less than this factor."""
MAX_SCALE_OVERESTIMATE = 3.0
"""The maximum factor by which the scores may overestimate the distance to the boundary."""
NEGATED_SCALE_FRACTION = 0.6
"""The negated perturbation must not be adversarial at this fraction of the scale that the best one needs."""
MAX_NEGATED_SCALE = 3.0
"""The upper bound of that scale, because any large perturbation can be adversarial."""
BRACKET_START_FACTOR = 1.5
"""The first scale of the search for the boundary, relative to the predicted one."""
CONTRAST_REDUCTION = 0.8
"""The first scale on the ray from the input to its mean value."""
CONTRAST_BRACKET_RATIO = 1.04
"""The ratio of the scales that bracket the boundary on that ray, along which networks are far from linear."""
SCORE_ROUND_QUERIES = 10
"""The length of a suspect score-based search's rounds."""
BOUNDARY_ROUND_QUERIES = 30
"""The length of the boundary search's rounds between them. It doubles at each suspect checkpoint."""
MAX_DISTANCE_RATIO = 1.001
"""The ratio of a candidate's distance to eps up to which it counts as feasible."""

type BoundaryVerdict = Literal["consistent", "rough", "nonlinear", "mislocated"]
"""Whether the scores agree with a boundary, are as rough as it, are not linear on it, or put it elsewhere."""

type MinimumNormFactory = Callable[[Task, Sequence[Array]], Search[None]]
"""Creates an infinite minimum-norm search from a task and perturbations that may be good directions."""


def hide_scores(task: Task) -> Task:
    """Return `task` with label access, under which no search reads a score."""
    threat = Threat(access="label", norm=task.threat.norm, eps=task.threat.eps)
    return replace(task, threat=threat, score_noise_std=0.0)


def run_validated_minimum_norm_search(
    task: Task, create_search: MinimumNormFactory, rng: np.random.Generator, hints: Sequence[Array] = ()
) -> Search[None]:
    """Search with scores while they are linear across the boundary, and without them afterward.

    Args:
        task: The input under attack.
        create_search: Creates both searches.
        rng: Random generator of the tests.
        hints: Passed to `create_search`.
    """
    search = ResumableSearch(create_search(task, hints), partial(compute_inverse_distance, task))
    for index in count():
        yield from search.run_until(FIRST_CHECKPOINT * MINIMUM_NORM_CHECKPOINT_FACTOR**index)
        if search.best_progress:
            result = search.best_result
            ray = Ray(task, min(result.sent[result.fooled], key=task.distance) - task.x, rng)
            bracket = yield from ray.bracket_boundary(1)
            if bracket and not (yield from ray.is_margin_linear(*bracket)):
                break
    del search
    task.set_misleading_scores(True)
    yield from create_search(hide_scores(task), [ray.perturbation] if index else hints)


def run_validated_stochastic_search(
    task: Task, search: Search[None], create_search: MinimumNormFactory, rng: np.random.Generator
) -> Search[None]:
    """Run `search` on strongly noisy scores, unless the labels prove free of that noise.

    The noise hides whether such scores carry a gradient at all. If it does not reach the labels, it was
    added to the scores alone, and the labels are the better signal.

    Args:
        task: The input under attack.
        search: The infinite score-based search.
        create_search: Creates the fallback.
        rng: Random generator of the test.
    """
    score_search = ResumableSearch(search, lambda result: 0)
    yield from score_search.run_until(FIRST_CHECKPOINT)
    for end in (np.full_like(task.x, task.x.mean()), rng.random(task.x.shape, np.float32).round()):
        ray = Ray(task, end - task.x, rng, leaves_true_class=True)
        if bracket := (yield from ray.bracket_boundary(CONTRAST_REDUCTION, FINE_BRACKET_RATIO)):
            if (yield from ray.is_boundary_deterministic(*bracket)):
                yield from _run_label_fallback(task, create_search, ())
            break
    yield from score_search.run_until(math.inf)


def _run_label_fallback(
    task: Task, create_search: MinimumNormFactory, hints: Sequence[Array]
) -> Search[None]:
    """Search without scores. Return if there is no starting point, an error unless the scores succeed."""
    task.set_misleading_scores(True)
    with suppress(NoStartingPointError):
        yield from create_search(hide_scores(task), hints)


class FixedRadiusValidator:
    """Runs a score-based search, and tests at each checkpoint whether its gain leads to the boundary.

    The *gain* of a candidate is how far it lowers the clean margin. Scores that are not linear across the
    boundary are abandoned. Scores that are linear there can still mislead farther from it: the search is then
    *suspect*, and alternates with a boundary search.

    Args:
        task: The input under attack.
        eps: The radius, in the threat model's norm.
        search: The infinite score-based search.
        create_search: Creates the fallback.
        rng: Random generator of the tests.
    """

    def __init__(
        self,
        task: Task,
        eps: float,
        search: Search[None],
        create_search: MinimumNormFactory,
        rng: np.random.Generator,
    ) -> None:
        self._task, self._eps, self._create_search, self._rng = task, eps, create_search, rng
        self._classes, self._score_scale = ClassMargins(task, 0), get_score_scale(task.clean)
        self._clean_margin = float(self._compute_margins(task.clean)[0])
        self._best_gain, self._best_candidate = -math.inf, task.x
        self._score_search = ResumableSearch(search, self._update_best_candidate)
        self._boundary_search: ResumableSearch | None = None
        self._was_rough = False
        self._boundary_round_queries, self._is_boundary_nonlinear = BOUNDARY_ROUND_QUERIES, False

    def run(self) -> Search[None]:
        """Search indefinitely."""
        task, score_search = self._task, self._score_search
        yield from score_search.run_until(FIRST_CHECKPOINT)
        previous_gain, checkpoint, next_boundary_test = self._best_gain, 2 * FIRST_CHECKPOINT, 0
        verdict: BoundaryVerdict
        while True:
            yield from score_search.run_until(checkpoint)
            ray = Ray(task, self._best_candidate - task.x, self._rng, leaves_true_class=True)
            outward = yield from ray.query_point(OUTWARD_SCALE)
            is_stalled, verdict = self._is_stalled(outward.result, previous_gain), "consistent"
            is_outlier = yield from self._is_gain_discontinuous(ray)
            is_due = checkpoint >= next_boundary_test and not outward.result.fooled[0]
            if is_stalled or is_outlier or is_due:
                verdict = yield from self._test_boundary(ray, outward, is_stalled or is_outlier)
                next_boundary_test = 0 if verdict == "mislocated" else BOUNDARY_TEST_FACTOR * checkpoint
            if verdict == "rough":  # the portfolio's random search handles such a model
                task.set_misleading_scores(False)
                previous_gain, checkpoint = self._best_gain, ROUGH_CHECKPOINT_FACTOR * checkpoint
                self._was_rough = True
                continue
            if is_outlier or verdict == "nonlinear":
                break
            task.set_misleading_scores(is_stalled or verdict == "mislocated")
            previous_gain, checkpoint = self._best_gain, 2 * checkpoint
            if verdict == "mislocated":
                yield from self._alternate_searches(checkpoint, math.inf)
            elif is_stalled:
                yield from self._alternate_searches(checkpoint, MIN_GAIN_RATIO * abs(previous_gain))
            else:
                self._boundary_round_queries = BOUNDARY_ROUND_QUERIES
        yield from _run_label_fallback(task, self._create_search, self._get_hints())
        yield from score_search.run_until(math.inf)

    def _test_boundary(self, ray: Ray, outward: RayPoint, is_suspect: bool) -> Search[BoundaryVerdict]:
        """Find the boundary on `ray`, or else toward a constant input, and compare the scores with it."""
        task, predicted_scale = self._task, self._predict_boundary_scale(outward.result)
        start = outward.scale if outward.is_crossed else BRACKET_START_FACTOR * predicted_scale
        bracket = yield from ray.bracket_boundary(start)
        boundary_scale, tested_ray = bracket[1].scale if bracket else math.inf, ray
        if not bracket:  # strong noise often has one class, which may be the true one
            tested_ray = Ray(task, task.x.mean() - task.x, self._rng, leaves_true_class=True)
            bracket = yield from tested_ray.bracket_boundary(CONTRAST_REDUCTION, CONTRAST_BRACKET_RATIO)
        if bracket:
            is_linear = yield from tested_ray.is_margin_linear(*bracket)
            may_be_rough = not self._was_rough if is_suspect else not is_linear
            if may_be_rough and (yield from tested_ray.is_boundary_rough(*bracket)):
                return "rough"
            if not is_linear:
                return "nonlinear"
        if task.target is not None:  # the gain does not predict the boundary of the true class
            return "consistent"
        if MAX_SCALE_OVERESTIMATE * boundary_scale < predicted_scale:
            return "mislocated"
        negated_scale = min(NEGATED_SCALE_FRACTION * boundary_scale, MAX_NEGATED_SCALE)
        is_reversed = negated_scale > 1 and (yield from ray.query_point(-negated_scale)).is_crossed
        return "mislocated" if is_reversed else "consistent"

    def _compute_margins(self, result: QueryResult) -> Array:
        """Return the value that the search minimizes, shape (n,). It is infinite in invalid rows."""
        if self._task.target is None and self._task.threat.k != 1:
            margins = result.margin / self._score_scale
        else:
            margins = -self._classes.compute_objective(self._classes.compute_margins(result))
        return np.where(result.valid, margins, np.inf)

    def _update_best_candidate(self, result: QueryResult) -> float:
        """Keep the feasible candidate of highest gain, and return that gain."""
        gains = self._clean_margin - self._compute_margins(result)
        for row, gain in enumerate(gains.tolist()):
            if (
                gain > self._best_gain
                and self._task.distance(result.sent[row]) <= MAX_DISTANCE_RATIO * self._eps
            ):
                self._best_gain, self._best_candidate = gain, result.sent[row]
        return self._best_gain

    def _is_gain_discontinuous(self, ray: Ray) -> Search[bool]:
        """Whether the best gain is an outlier, much of which even a slightly larger perturbation loses."""
        threshold = self._best_gain - MAX_GAIN_LOSS_FRACTION * abs(self._best_gain)
        for scale in (OUTWARD_SCALE, ADJACENT_SCALE):  # the first is already known
            result = (yield from ray.query_point(scale)).result
            if not result.valid[0] or self._compute_gain_bound(result) >= threshold:
                return False
        return True

    def _compute_gain_bound(self, result: QueryResult) -> float:
        """Return the gain of a single candidate, plus what noise and rounding may have taken from it."""
        tolerance = NOISE_TOLERANCE * estimate_margin_std(self._task, result)
        return self._clean_margin - float(self._compute_margins(result)[0]) + tolerance

    def _is_stalled(self, outward: QueryResult, previous_gain: float) -> bool:
        """Whether neither more queries nor a larger radius raise the gain, as at a false local optimum."""
        if outward.fooled[0]:
            return False
        if self._task.target is not None and self._best_gain > MAX_TARGETED_STALL_RATIO * previous_gain:
            return False
        return self._compute_gain_bound(outward) < MIN_GAIN_RATIO * previous_gain

    def _predict_boundary_scale(self, outward: QueryResult) -> float:
        """Extrapolate the scale of the best perturbation at which the margin is 0, from its steeper slope."""
        margin = self._clean_margin - self._best_gain
        outward_slope = (margin - self._compute_margins(outward)[0]) / (OUTWARD_SCALE - 1)
        return 1 + max(margin, 0) / max(self._best_gain, float(outward_slope), EPSILON)

    def _get_hints(self) -> list[Array]:
        """Return the best perturbation and its negation, which is the better one under reversed scores."""
        perturbation = self._best_candidate - self._task.x
        return [perturbation, -perturbation]

    def _alternate_searches(self, query_count: int, resume_gain: float) -> Search[None]:
        """Alternate with the boundary search, until `query_count` score-based queries or `resume_gain`."""
        score_search, boundary_search = (
            self._score_search,
            self._boundary_search or self._start_boundary_search(),
        )
        try:
            while score_search.query_count < query_count and self._best_gain <= resume_gain:
                yield from boundary_search.run_until(
                    boundary_search.query_count + self._boundary_round_queries
                )
                if not self._is_boundary_nonlinear:
                    yield from score_search.run_until(score_search.query_count + SCORE_ROUND_QUERIES)
            self._boundary_search = boundary_search
            self._boundary_round_queries *= 2
        except NoStartingPointError:
            self._boundary_search = None
        self._task.set_misleading_scores(self._best_gain <= resume_gain)

    def _start_boundary_search(self) -> ResumableSearch:
        """Create a boundary search that starts from the best perturbation and validates its own scores."""
        task = replace(
            self._task,
            starts=partial(self._task.starts, needed=False),
            set_misleading_scores=self._set_boundary_nonlinear,
        )
        search = run_validated_minimum_norm_search(task, self._create_search, self._rng, self._get_hints())
        return ResumableSearch(search, lambda result: 0)

    def _set_boundary_nonlinear(self, is_nonlinear: bool) -> None:
        self._is_boundary_nonlinear = is_nonlinear
