"""The decision-based and minimum-norm search: track the decision boundary with maximum-entropy probes."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from feint.classifiers.methods.auto.boundary_posterior import BoundaryPosterior
from feint.classifiers.methods.auto.class_margins import get_score_scale
from feint.classifiers.methods.auto.initialization import initialize_boundary_search
from feint.classifiers.methods.auto.lp_ball import LpBall, scale_rows
from feint.classifiers.methods.auto.transfer_prior import SurrogateGradients, get_task_prior
from feint.classifiers.methods.base import NoStartingPointError, QueryResult, Search, Task
from feint.core.arrays import EPSILON, Array
from feint.optim.norms import compute_norm

PROBE_LENGTH = {"linf": 0.2, "l2": 0.14, "l1": 0.2, "l0": 0.2}
"""The length of a probe's basis vector after about 100 queries, relative to that of the normal."""
PROBE_DECAY_EXPONENT = 0.27
"""The probe length decays with this power of the query count."""
MAX_PROBE_FACTOR = 1.25
"""The initial probe length, relative to `PROBE_LENGTH`."""
LONG_PROBE_FRACTION = 0.25
"""The final fraction of long probes in Linf, L1 and L0, where a short one cannot flip a saturated sign."""
LONG_PROBE_FACTOR = 3.0
"""The length of a long probe, relative to a normal one."""
LONG_PROBE_RAMP_QUERIES = 1000
"""The query count at which the fraction of long probes reaches its final value."""
STOCHASTIC_PROBE_FACTOR = 2.0
"""The factor on the L2 probe length for a stochastic model whose score noise is unknown."""
NOISE_PROBE_FACTOR = 50.0
"""The same factor per unit of the ratio of score noise to the clean margin."""
MAX_NOISE_PROBE_FACTOR = 3.0
"""The upper bound of that factor."""
QUERIES_PER_EXTRA_PROBE = 35
"""The batch size grows by one probe per this many queries."""
MAX_BATCH_SIZE = 12
"""The upper bound of the batch size."""
MAX_PROBE_RADIUS_RATIO = 1.5
"""The maximum factor between the radii of a probe and of the center."""
MAX_MOVE_RADIUS_RATIO = 1.35
"""The maximum factor by which one move changes the radius of the center."""
INITIAL_RADIUS_FACTOR = 0.97
"""The initial radius of the center, relative to the adversarial radius found by the initialization."""
SHARPENING_RATE = 0.002
"""The rate per query at which the sharpness moves from that of the initialization to the ball's default."""
RESIDUAL_DECAY_RATE = 0.01
"""The exponential decay rate, per query, of the initial direction's component outside the basis."""
ESTIMATE_QUERY_INTERVAL = 10
"""The minimum number of probes between two queries of the current estimate."""
INITIAL_OVERSHOOT = 0.02
"""The initial fraction by which the queried estimate exceeds the radius of the center."""
OVERSHOOT_STEP = {True: -0.15, False: 0.22}
"""The change of the overshoot, over the root of the query count, by whether the estimate was adversarial."""
BACKTRACK_FAILURE_COUNT = 12
"""The number of consecutive non-adversarial probes after which the center counts as off the boundary."""
RESTART_FAILURE_COUNT = {False: 2000, True: 120}
"""The number after which the search is reinitialized, by whether the model is stochastic: spurious successes
can move the center onto the clean input."""
SURROGATE_PROBE_FRACTION = {True: 0.7, False: 0.03}
"""The fraction of probes along surrogate gradients, by whether those are informative."""


class BoundarySearch:
    """Maintains a center on the expected boundary: the perturbation that is best aligned with its normal.

    Args:
        task: The input under attack.
        rng: Random generator.
        restart_index: Selects the initialization. 0 is the first attempt.
    """

    _posterior: BoundaryPosterior
    _center: Array
    _radius: float
    _sharpness: float

    def __init__(self, task: Task, rng: np.random.Generator, restart_index: int = 0) -> None:
        self._task, self._rng, self._restart_index = task, rng, restart_index
        self._ball, self._prior = LpBall(task, rng), get_task_prior(task)
        self._surrogates = SurrogateGradients(task, self._prior.basis, self._ball, rng)
        self._query_count, self._overshoot = 0, INITIAL_OVERSHOOT
        self._last_probes = task.x[None]
        self._competitor: int | None = None

    def run(self, hints: Sequence[Array] = ()) -> Search[None]:
        """Search indefinitely. See `initialize_boundary_search` for `hints` and `NoStartingPointError`."""
        yield from self._initialize_state(hints)
        while True:
            yield from self._track_boundary()
            self._restart_index, self._query_count = self._restart_index + 1, 0
            with suppress(NoStartingPointError):
                yield from self._initialize_state()

    def _initialize_state(self, hints: Sequence[Array] = ()) -> Search[None]:
        basis = self._prior.basis
        direction, radius, self._sharpness, weight = yield from initialize_boundary_search(
            self._task, self._ball, self._surrogates, self._rng, self._restart_index, hints
        )
        self._radius = INITIAL_RADIUS_FACTOR * radius
        self._center = self._ball.maximize_linear(direction[None], self._radius, self._sharpness)[0]
        direction = direction * (compute_norm(self._center, "l2") / (compute_norm(direction, "l2") + EPSILON))
        coefficients = basis.to_coefficients(direction)[0]
        self._posterior = BoundaryPosterior(self._prior, coefficients, weight)
        # Frequencies outside a truncated basis may be what keeps a starting point in its class.
        residual = direction - basis.to_pixels(coefficients)[0]
        self._residual = residual / (compute_norm(coefficients, "l2") + EPSILON)
        self._update_direction()

    def _track_boundary(self) -> Search[None]:
        """Alternate probes and moves, and return after `RESTART_FAILURE_COUNT` consecutive failures."""
        posterior, next_estimate_query = self._posterior, ESTIMATE_QUERY_INTERVAL
        streak = 0  # positive for consecutive successes, negative for consecutive failures
        checkpoint = posterior.components, self._center, self._radius
        while -streak < RESTART_FAILURE_COUNT[self._task.is_stochastic()]:
            state = posterior.components, self._center, self._radius
            batch_size = min(2 + self._query_count // QUERIES_PER_EXTRA_PROBE, MAX_BATCH_SIZE)
            is_adversarial = yield from self._query_probes(batch_size)
            balance = 2 * int(is_adversarial.sum()) - len(is_adversarial)
            streak = streak + balance if abs(balance) == len(is_adversarial) and streak * balance >= 0 else 0
            checkpoint = state if is_adversarial.any() else checkpoint
            if streak <= -BACKTRACK_FAILURE_COUNT:  # past a corner of the region, a larger radius cannot help
                components, center, radius = checkpoint
                posterior.backtrack_normal(components)
                self._center, self._radius = (self._center + center) / 2, (self._radius + radius) / 2
            self._move_center()
            if abs(streak) >= BACKTRACK_FAILURE_COUNT / 2:
                posterior.inflate_offset_variance(0.1 * compute_norm(self._center, "l2"))
            if self._query_count >= next_estimate_query:
                interval = max(ESTIMATE_QUERY_INTERVAL, self._query_count // 50)
                next_estimate_query = self._query_count + interval
                yield from self._query_estimate()

    def _update_direction(self) -> None:
        self._normal = self._prior.basis.to_pixels(self._posterior.normal)[0]
        decay = math.exp(-RESIDUAL_DECAY_RATE * self._query_count)
        residual_weight = compute_norm(self._posterior.initial_component, "l2") * decay
        self._direction = self._normal + self._residual * residual_weight

    def _query_probes(self, count: int) -> Search[Array]:
        """Query `count` probes, update the posterior, and return which probes were adversarial."""
        ball, basis, posterior = self._ball, self._prior.basis, self._posterior
        length = self._sample_probe_length()
        gradients = np.zeros((0, basis.size), np.float32)
        if self._task.surrogates and (
            self._rng.random() < SURROGATE_PROBE_FRACTION[posterior.is_surrogate_informative()]
        ):
            points = np.resize(self._last_probes, (count, *self._center.shape))
            gradients = self._surrogates.sample_gradients(points, self._competitor)
        offsets = basis.to_pixels(posterior.sample_directions(count, gradients, self._rng) * length)
        perturbations, _ = self._intersect_boundary(self._direction + offsets, 0, MAX_PROBE_RADIUS_RATIO)
        result = yield ball.to_candidates(perturbations)
        self._query_count, self._last_probes = self._query_count + count, result.sent
        if result.fooled.any():
            self._competitor = int(result.ranking[result.fooled.argmax(), 0])
        steps = basis.to_coefficients(result.sent - (self._task.x + self._center))
        if (is_valid := result.valid).any():
            margins = self._compute_margins(result)
            posterior.update(steps[is_valid], result.fooled[is_valid], margins[is_valid], gradients)
        self._sharpness *= (ball.default_sharpness / self._sharpness) ** (SHARPENING_RATE * count)
        return result.fooled

    def _sample_probe_length(self) -> float:
        """Return the probe length relative to the normal: at most 1, and enough to survive quantization."""
        task, norm = self._task, self._ball.norm
        schedule = min((100 / (self._query_count + 10)) ** PROBE_DECAY_EXPONENT, MAX_PROBE_FACTOR)
        length = PROBE_LENGTH[norm] * schedule
        if norm != "l2":
            if self._rng.random() < LONG_PROBE_FRACTION * min(self._query_count / LONG_PROBE_RAMP_QUERIES, 1):
                length *= LONG_PROBE_FACTOR
        elif task.is_stochastic():
            length *= self._compute_noise_factor()
        if task.quantization_step:
            center_length = compute_norm(self._center, "l2") + EPSILON
            length = max(length, self._prior.basis.min_step_length / center_length)
        return min(length, 1)

    def _compute_noise_factor(self) -> float:
        """Return the factor on the probe length that keeps the signal above a stochastic model's noise."""
        if not self._task.score_noise_std:
            return STOCHASTIC_PROBE_FACTOR
        noise_ratio = self._task.score_noise_std / (abs(float(self._task.clean.margin[0])) + EPSILON)
        return min(max(NOISE_PROBE_FACTOR * noise_ratio, 1), MAX_NOISE_PROBE_FACTOR)

    def _compute_margins(self, result: QueryResult) -> Array:
        """Return each probe's margin: positive if adversarial, and not finite where scores are hidden."""
        task = self._task
        if task.threat.access == "label" or task.threat.k == 1:
            return np.full(len(result.sent), np.nan)
        return -result.margin / get_score_scale(task.clean)

    def _move_center(self) -> None:
        self._update_direction()
        perturbations, radii = self._intersect_boundary(
            self._direction[None], self._posterior.offset, MAX_MOVE_RADIUS_RATIO
        )
        self._posterior.move_center(self._prior.basis.to_coefficients(perturbations - self._center)[0])
        self._center, self._radius = perturbations[0], float(radii[0])

    def _intersect_boundary(self, directions: Array, offset: float, max_ratio: float) -> tuple[Array, Array]:
        """Find, for each direction, the best-aligned perturbation on the expected boundary.

        Args:
            directions: Shape (n, C, H, W).
            offset: The expected margin at the center.
            max_ratio: Maximum factor between a returned radius and the current one.

        Returns:
            The perturbations, shape (n, C, H, W), and their radii, shape (n,).
        """
        ball, normal = self._ball, self._normal.ravel()
        threshold = float(normal @ self._center.ravel()) - offset
        perturbations = ball.maximize_linear(directions, self._radius, self._sharpness)
        ratios = threshold / np.maximum(perturbations.reshape(len(directions), -1) @ normal, 1e-12)
        radii = (self._radius * ratios.clip(1 / max_ratio, max_ratio)).clip(1e-7, ball.max_radius)
        if ball.norm in ("linf", "l2") and len(directions) > 1:  # rescaling is faster and suffices for probes
            return scale_rows(perturbations, radii / self._radius), radii
        return ball.maximize_linear(directions, radii, self._sharpness), radii

    def _query_estimate(self) -> Search[None]:
        """Query just beyond the center, because probes are offset from it and only queried points count."""
        ball, eps, direction = self._ball, self._task.threat.eps, self._direction[None]
        radius = self._radius * (1 + self._overshoot)
        if eps is not None and radius < 1.1 * eps:
            yield ball.to_feasible_candidates(ball.maximize_linear(direction, eps, self._sharpness), eps)
        else:
            result = yield ball.to_candidates(ball.maximize_linear(direction, radius, self._sharpness))
            step = OVERSHOOT_STEP[bool(result.fooled[0])] / math.sqrt(self._query_count)
            self._overshoot = min(max(self._overshoot + step, -0.3), 0.5)
