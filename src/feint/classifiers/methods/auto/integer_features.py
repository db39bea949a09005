"""A search for tabular inputs with integer features, where rounding erases probes and distorts candidates."""

import math
from collections import deque

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.special import expit

from feint.classifiers.methods.auto.class_margins import get_score_scale, has_usable_scores
from feint.classifiers.methods.auto.lp_ball import LpBall, sample_feasible_candidates
from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array

MAX_FEATURE_COUNT = 200
"""The largest number of features for which the search is used."""
HISTORY_SIZE = 400
"""The number of recent observations to which the hyperplane is fitted."""
BATCH_SIZE = 4
"""The number of candidates per fit."""
SHRINK_ITERATIONS = 3
"""The number of attempts, which cost no queries, to move a candidate back toward its hyperplane."""
ROUNDING_RADIUS_FACTORS = np.geomspace(0.6, 1.6, 8)
"""The radii, relative to the allowed one, at which the continuous optimum is rounded."""
INITIAL_RADIUS_FRACTION = 0.1
"""The first radius without an eps, relative to the maximum radius."""
RADIUS_GROWTH_FACTOR = 1.5
"""The factor on that radius after each batch, until the first success."""
RADIUS_SHRINK_FACTOR = 0.9995
"""The radius of a candidate, relative to the distance that it must improve on."""
LOGISTIC_PRIOR_STD = 100.0
"""For labels, the prior standard deviation of the change in log-odds over one radius."""
MAX_STALLED_ROUNDS = 60
"""The number of consecutive rounds without a new candidate after which the ball counts as exhausted."""


def is_integer_search_applicable(task: Task) -> bool:
    """Whether `IntegerFeatureSearch` applies. It trusts every output, so scores must be noise-free."""
    if task.score_noise_std or task.x.size > MAX_FEATURE_COUNT:
        return False
    return isinstance(task.space, TableSpace) and bool(task.space.feature_steps.any())


class IntegerFeatureSearch:
    """Thompson sampling: fit a hyperplane to all outputs, and query the best feasible point of each draw."""

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        assert isinstance(task.space, TableSpace)
        self._task, self._rng, self._ball = task, rng, LpBall(task, rng)
        self._feature_steps = task.space.feature_steps
        self._uses_scores = has_usable_scores(task) and not task.score_rounding_step
        self._queried_hashes: set[int] = set()
        self._observations: deque[tuple[Array, bool, float]] = deque(maxlen=HISTORY_SIZE)
        self._best_distance, self._hyperplane = math.inf, np.zeros(task.x.size + 1)
        self._exploration_radius = INITIAL_RADIUS_FRACTION * self._ball.max_radius

    def interleave_with(self, search: Search[None]) -> Search[None]:
        """Split the queries evenly with an infinite `search`, until neither finds a new candidate."""
        self._record_result(self._task.clean)
        if self._uses_scores:
            self._record_result((yield self._create_coordinate_probes()))
        result, query_credit, stalled_rounds = None, 0, 0
        while stalled_rounds < MAX_STALLED_ROUNDS:
            result = yield search.send(result)  # type: ignore[arg-type]
            previous_count = len(self._queried_hashes)
            query_credit += self._record_result(result) or BATCH_SIZE
            while query_credit >= BATCH_SIZE:
                query_credit -= BATCH_SIZE
                if not self._record_result((yield self._sample_candidates())):
                    candidates = sample_feasible_candidates(self._task, self._radius, BATCH_SIZE, self._rng)
                    self._record_result((yield candidates))
                self._exploration_radius = min(
                    RADIUS_GROWTH_FACTOR * self._exploration_radius, self._ball.max_radius
                )
            stalled_rounds = 0 if len(self._queried_hashes) > previous_count else stalled_rounds + 1

    @property
    def _radius(self) -> float:
        if self._task.threat.eps is not None:
            return self._task.threat.eps
        if self._best_distance == math.inf:
            return self._exploration_radius
        return self._best_distance * RADIUS_SHRINK_FACTOR

    def _record_result(self, result: QueryResult) -> int:
        """Store the observations of new candidates, and return the number of new candidates."""
        task, previous_count = self._task, len(self._queried_hashes)
        margins = (
            result.margin / get_score_scale(task.clean) if self._uses_scores else np.zeros(len(result.sent))
        )
        rows = zip(result.sent, result.valid, result.fooled, margins, strict=False)
        for candidate, is_valid, is_adversarial, margin in rows:
            key = hash(candidate.tobytes())
            if key not in self._queried_hashes and is_valid and math.isfinite(margin):
                self._observations.append(((candidate - task.x).ravel(), is_adversarial, margin))
            self._queried_hashes.add(key)
            if is_adversarial:
                self._best_distance = min(self._best_distance, task.distance(candidate))
        return len(self._queried_hashes) - previous_count

    def _create_coordinate_probes(self) -> Array:
        """Return one probe per feature, with a step that survives rounding."""
        x = self._task.x
        steps = np.maximum(self._feature_steps, min(self._radius, 1) / 4) * np.where(x.ravel() < 0.5, 1, -1)
        return x + np.diag(steps)[:, None, None]

    def _sample_candidates(self) -> Array:
        task, candidates, radius = self._task, [], self._radius
        for *weights, intercept in self._sample_hyperplanes(max(min(radius, 1), 1e-6)):
            gradient = np.array(weights, np.float32).reshape(task.x.shape)
            candidate = self._maximize_linear(gradient, radius)
            if task.threat.eps is None:
                candidate = self._shrink_candidate(candidate, gradient, -intercept)
            candidates.append(candidate)
        return np.stack(candidates)

    def _sample_hyperplanes(self, radius: float) -> Array:
        """Sample hyperplanes from the posterior: least squares for scores, logistic regression for labels.

        Args:
            radius: The scale by which perturbations are normalized for the fit.

        Returns:
            Rows of weights and an intercept, shape (BATCH_SIZE, d + 1). Adversarial points are positive.
        """
        perturbations, is_adversarial, margins = map(np.array, zip(*self._observations, strict=True))
        design = np.column_stack([perturbations / radius, np.ones(len(perturbations))])
        scales = np.append(np.full(design.shape[1] - 1, radius), 1)
        if self._uses_scores:
            mean, cholesky, residual_std = _fit_least_squares(design, margins)
        else:
            mean, cholesky = _fit_logistic_regression(design, is_adversarial, self._hyperplane * scales)
            residual_std = 1.0
        noise = solve_triangular(cholesky.T, self._rng.standard_normal((len(mean), BATCH_SIZE))).T
        self._hyperplane = mean / scales
        return (mean + residual_std * noise) / scales

    def _shrink_candidate(self, candidate: Array, gradient: Array, threshold: float) -> Array:
        """Return a nearer candidate whose product with `gradient` still exceeds `threshold`, if found."""
        task, low = self._task, 0.0
        for _ in range(SHRINK_ITERATIONS):
            if not 0 < threshold < (product := float(np.vdot(candidate - task.x, gradient))):
                break
            high = task.distance(candidate)
            radius = max(high * threshold / product * 1.001, (low + high) / 2 * (low > 0))
            nearer = self._maximize_linear(gradient, min(radius, RADIUS_SHRINK_FACTOR * high))
            if np.vdot(nearer - task.x, gradient) > threshold:
                candidate = nearer
            else:
                low = radius
        return candidate

    def _maximize_linear(self, gradient: Array, radius: float) -> Array:
        """Try several roundings of the integer features, and spend the remaining radius on the others."""
        task, ball, is_integer = self._task, self._ball, self._feature_steps > 0
        if ball.norm in ("linf", "l0"):
            return task.project(task.x + ball.maximize_linear(gradient[None], radius, 1e6)[0], radius)
        power = 2 if ball.norm == "l2" else 1
        gradients = np.repeat(gradient[None], len(ROUNDING_RADIUS_FACTORS), axis=0)
        relaxed = ball.maximize_linear(gradients, radius * ROUNDING_RADIUS_FACTORS, 1e3)
        rounded = np.rint(relaxed / np.where(is_integer, self._feature_steps, 1)) * self._feature_steps
        slack = radius**power - (np.abs(rounded) ** power).sum(axis=(1, 2, 3))
        rounded[slack < 0], slack[slack < 0] = 0, radius**power
        continuous = ball.maximize_linear(gradients * ~is_integer, slack ** (1 / power), 1e3) * ~is_integer
        perturbations = rounded + continuous
        best_index = np.argmax((perturbations * gradient).sum(axis=(1, 2, 3)))
        return task.project(task.x + perturbations[best_index], radius)


def _fit_least_squares(design: Array, margins: Array) -> tuple[Array, Array, float]:
    """Fit `-margins`. Return the mean, the Cholesky factor of the precision, and the residual scale."""
    weights = 1 / np.maximum(np.square(design[:, :-1]).sum(axis=1), 1)  # distant points are less linear
    cholesky = np.linalg.cholesky(design.T * weights @ design + 1e-6 * np.eye(design.shape[1]))
    mean = cho_solve((cholesky, True), design.T @ (weights * -margins))
    residual_std = np.sqrt(np.mean(weights * np.square(design @ mean + margins)))
    return mean, cholesky, residual_std + 1e-4 * abs(margins).max()


def _fit_logistic_regression(design: Array, labels: Array, mean: Array) -> tuple[Array, Array]:
    """Take damped Newton steps from `mean`. Return the new mean and the Cholesky factor of the precision."""
    prior_precision = np.eye(len(mean)) / LOGISTIC_PRIOR_STD**2
    for _ in range(3):
        probabilities = expit(design @ mean)
        cholesky = np.linalg.cholesky(
            design.T * (probabilities * (1 - probabilities)) @ design + prior_precision
        )
        step = cho_solve((cholesky, True), design.T @ (labels - probabilities) - mean / LOGISTIC_PRIOR_STD**2)
        proposals = mean + np.outer([1, 0.3, 0.1, 0.01, 0.001, 0], step)
        losses = np.logaddexp(0, proposals @ design.T * np.where(labels, -1, 1)).sum(axis=1)
        mean = proposals[np.argmin(losses + np.square(proposals / LOGISTIC_PRIOR_STD).sum(axis=1) / 2)]
    return mean, cholesky
