"""The score-based search within a fixed radius: Bayesian gradient estimation with Thompson sampling."""

import math

import numpy as np

from feint.classifiers.methods.auto.class_margins import ClassMargins, estimate_margin_std
from feint.classifiers.methods.auto.lp_ball import LpBall
from feint.classifiers.methods.auto.transfer_prior import SurrogateGradients, get_task_prior
from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.core.arrays import EPSILON, Array
from feint.optim.gradient_posterior import GradientPosterior
from feint.optim.gradient_prior import select_uncertain_basis_vectors
from feint.optim.norms import compute_norm, compute_norms, normalize_l2

PROBE_FRACTION = {"linf": 0.1, "l2": 0.55, "l1": 0.12, "l0": 0.05}
"""The fraction of queries that probe one basis vector. In Linf, L1 and L0, candidates reveal more."""
EXTRA_INITIAL_PROBES = 8
"""The number of additional early probes, which learn the log-variance coefficients."""
MAX_PROBE_FRACTION = 0.62
"""The upper bound of the fraction of probes, including the early ones."""
PROBE_LENGTH = 0.08
"""The length of a probe, relative to the L2 norm of the current perturbation."""
INITIAL_TILT = {"linf": -0.5, "l2": -0.1, "l1": 0.4, "l0": 0.0}
"""The initial spectral tilt of the gradient prior. A negative value favors low frequencies."""
INITIAL_EXPLORATION_NOISE = {"linf": 0.47, "l2": 0.35, "l1": 0.5, "l0": 1.0}
"""The norm of the noise on the first candidates' gradients, relative to that of the mean gradient."""
EXPLORATION_DECAY_EXPONENT = 0.34
"""That noise decays with this power of the query count."""
EXPLORATION_VARIANCE_EXPONENT = 1.45
"""The power of the posterior variance that shapes the noise. Above 1 it favors uncertain coefficients."""
CANDIDATE_RELIABILITY = 0.12
"""The weight of a candidate in learning the variance, relative to a probe: curvature distorts long steps."""
CANDIDATE_SHARPNESS_FACTOR = 40.0
"""The sharpness of candidates, relative to the ball's default, which puts them almost on its vertices."""
QUERIES_PER_EXTRA_CANDIDATE = 50
"""The batch size grows by one per this many queries."""
MAX_BATCH_SIZE = 12
"""The upper bound of the batch size."""
RADIUS_GROWTH_RATE = 0.035
"""The initial growth of the log-radius per query, with `grow_radius`."""
RADIUS_GROWTH_ACCELERATION = 0.0006
"""The increase of that rate per query."""
MIN_SURROGATE_BATCH_SIZE = 3
"""The initial number of surrogate gradients per batch."""
SURROGATE_PROBE_LENGTH = 0.25
"""The length of a probe along a surrogate gradient, relative to the L2 norm of the current perturbation."""
SURROGATE_RETRY_FACTOR = 1.5
"""Uninformative surrogates are retried once the query count has grown by this factor."""

MIN_NOISY_PROBE_FRACTION = 0.25
"""With noisy scores, the minimum fraction of queries that probe one basis vector."""
TARGET_SIGNAL_TO_NOISE = 4.0
"""With noisy scores, probes are lengthened until their innovations are this multiple of the noise."""
MAX_PROBE_RMS = 0.03
"""The upper bound of such a probe's root mean square over the input."""
MAX_FILTER_CORRECTION = 1.5
"""The maximum difference between a filtered and an observed margin, in noise standard deviations."""
FILTER_GAIN = 0.1
"""The rate at which the center's margins, and the curvature bias of probes, follow the innovations."""


class ScoreSearch:
    """Maintains the best candidate so far, the center, and a posterior over the gradient there.

    Args:
        task: The input under attack.
        eps: The radius, in the threat model's norm.
        rng: Random generator.
        competitor_rank: See `ClassMargins`.
        grow_radius: Whether the radius grows, to cover all valid inputs after about 100 queries.
    """

    def __init__(
        self,
        task: Task,
        eps: float,
        rng: np.random.Generator,
        competitor_rank: int = 0,
        grow_radius: bool = False,
    ) -> None:
        self._task, self._eps, self._rng, self._grow_radius = task, eps, rng, grow_radius
        prior = get_task_prior(task)
        self._basis, self._ball = prior.basis, LpBall(task, rng)
        self._classes = ClassMargins(task, competitor_rank)
        self._posterior = GradientPosterior(prior, self._classes.count, INITIAL_TILT[task.threat.norm])
        self._surrogates = SurrogateGradients(task, prior.basis, self._ball, rng)
        self._center, self._center_margins = task.x, self._classes.compute_margins(task.clean)[0]
        self._query_count = self._surrogate_query_count = 0
        self._probe_fraction = PROBE_FRACTION[task.threat.norm]

    def run(self, query_limit: float = math.inf) -> Search[Array]:
        """Search for `query_limit` queries, or longer while surrogates are informative. Return the center."""
        posterior, has_surrogates = self._posterior, bool(self._task.surrogates)
        probe_count, next_surrogate_query = 0, 0 if has_surrogates else math.inf
        while self._query_count < query_limit or (has_surrogates and posterior.is_surrogate_informative()):
            unguided_count = self._query_count - self._surrogate_query_count
            batch_size = min(1 + unguided_count // QUERIES_PER_EXTRA_CANDIDATE, MAX_BATCH_SIZE)
            probe_quota = self._probe_fraction * unguided_count + EXTRA_INITIAL_PROBES
            if self._query_count >= next_surrogate_query:
                yield from self._query_surrogate_gradients()
                self._surrogate_query_count = self._query_count - unguided_count
                if posterior.is_surrogate_informative():
                    next_surrogate_query = self._query_count + 1
                else:
                    next_surrogate_query = SURROGATE_RETRY_FACTOR * self._query_count + 10
            elif probe_count < min(probe_quota, MAX_PROBE_FRACTION * self._query_count):
                probe_count += batch_size + 1
                variance = posterior.sample_variance(self._rng)
                directions = select_uncertain_basis_vectors(variance, batch_size + 1, self._rng)
                yield from self._query_probes(directions, PROBE_LENGTH)
            else:
                yield from self._query_candidates(self._sample_gradient_noise(batch_size))
        return self._center

    @property
    def _class_weights(self) -> Array:
        return self._classes.compute_weights(self._center_margins)

    @property
    def _mean_gradient(self) -> Array:
        return self._class_weights @ self._posterior.mean

    def _query_surrogate_gradients(self) -> Search[None]:
        """Query the transfer attack's candidate on the first call, then probe along surrogate gradients."""
        if not self._query_count:
            competitor = self._classes.get_best_competitor(self._center_margins)
            transfer = self._surrogates.compute_transfer_gradient(self._eps, competitor)
            yield from self._query_candidates(transfer, transfer)
        count = min(
            MIN_SURROGATE_BATCH_SIZE + self._query_count // QUERIES_PER_EXTRA_CANDIDATE, MAX_BATCH_SIZE
        )
        competitor = self._classes.get_best_competitor(self._center_margins)
        gradients = self._surrogates.sample_gradients(
            np.repeat(self._center[None], count, axis=0), competitor
        )
        yield from self._query_probes(gradients, SURROGATE_PROBE_LENGTH, gradients)
        if self._posterior.is_surrogate_informative():
            yield from self._query_candidates(np.zeros_like(gradients[:1]))

    def _query_probes(
        self, directions: Array, relative_length: float, surrogate_gradients: Array | None = None
    ) -> Search[None]:
        """Measure the directional derivatives at the center along `directions`, shape (n, size)."""
        length = self._compute_probe_length(relative_length)
        result = yield self._center + self._basis.to_pixels(directions * length)
        self._update_posterior(result, 1, surrogate_gradients)

    def _compute_probe_length(self, relative_length: float) -> float:
        distance = compute_norm(self._center - self._task.x, "l2")
        min_length = self._basis.min_step_length  # many models quantize float inputs to 8 bits too
        if not self._task.quantization_step:
            min_length = min(min_length, distance / 2)
        return max(relative_length * distance, min_length)

    def _sample_gradient_noise(self, count: int) -> Array:
        """Sample deviations from the unit mean gradient, shaped by the posterior: shape (count, size)."""
        std = self._posterior.sample_variance(self._rng) ** (EXPLORATION_VARIANCE_EXPONENT / 2)
        noise = (self._rng.random((count, len(std)), np.float32) - 0.5) * std
        decay = (10 / (self._query_count + 10)) ** EXPLORATION_DECAY_EXPONENT
        length = INITIAL_EXPLORATION_NOISE[self._ball.norm] * decay
        return noise * (length / (compute_norms(noise, "l2") + EPSILON))[:, None]

    def _query_candidates(self, noise: Array, surrogate_gradients: Array | None = None) -> Search[None]:
        """Query the optimal perturbation for the mean gradient plus each row of `noise`."""
        ball = self._ball
        gradients = self._basis.to_pixels(noise + normalize_l2(self._mean_gradient))
        sharpness = CANDIDATE_SHARPNESS_FACTOR * ball.default_sharpness
        result = yield ball.to_feasible_candidates(
            ball.maximize_linear(gradients, self._eps, sharpness), self._eps
        )
        self._select_center(result, surrogate_gradients)

    def _select_center(self, result: QueryResult, surrogate_gradients: Array | None) -> None:
        """Update the posterior, and move to the best candidate if it is the first or an improvement."""
        margins = self._update_posterior(result, CANDIDATE_RELIABILITY, surrogate_gradients)
        objectives = self._classes.compute_objective(margins)
        best_index = int(np.where(result.valid, objectives, -np.inf).argmax())
        threshold = self._classes.compute_objective(self._center_margins)
        if self._center is self._task.x or objectives[best_index] > threshold:
            self._move_center(result, best_index)

    def _update_posterior(
        self, result: QueryResult, reliability: float, surrogate_gradients: Array | None
    ) -> Array:
        """Condition on `result`, grow the radius if requested, and return the margins."""
        margins = self._classes.compute_margins(result)
        steps, differences = self._extract_measurements(result, margins - self._center_margins)
        self._posterior.update(steps, differences, self._class_weights, reliability, surrogate_gradients)
        self._query_count += len(margins)
        if self._grow_radius:
            rate = RADIUS_GROWTH_RATE + RADIUS_GROWTH_ACCELERATION * self._query_count
            self._eps = min(self._eps * math.exp(rate * len(margins)), self._ball.max_radius)
        return margins

    def _extract_measurements(self, result: QueryResult, differences: Array) -> tuple[Array, Array]:
        """Return the steps from the center in coefficients, and `differences`, both zero in invalid rows."""
        is_valid = result.valid[:, None]
        return self._basis.to_coefficients(result.sent - self._center) * is_valid, differences * is_valid

    def _move_center(self, result: QueryResult, row: int) -> None:
        if not result.valid[row]:
            return
        gradient = self._mean_gradient
        if (index := self._classes.replace_competitor(result.ranking[row], self._center_margins)) is not None:
            self._posterior.mean[index] = gradient  # all margins share the reference class's term
        self._center, self._center_margins = result.sent[row], self._classes.compute_margins(result)[row]


class NoisyScoreSearch(ScoreSearch):
    """The variant for noisy or rounded scores, with longer probes and filtered margins.

    No single output is trusted: the center moves wherever the posterior predicts no significant loss.
    """

    def __init__(self, task: Task, eps: float, rng: np.random.Generator) -> None:
        super().__init__(task, eps, rng)
        self._probe_fraction = max(self._probe_fraction, MIN_NOISY_PROBE_FRACTION)
        self._probe_length = self._basis.min_step_length
        self._curvature_bias = np.zeros_like(self._center_margins)
        self._noise_std = estimate_margin_std(task, task.clean)

    def _query_probes(
        self, directions: Array, relative_length: float, surrogate_gradients: Array | None = None
    ) -> Search[None]:
        length = max(self._probe_length, self._compute_probe_length(relative_length))
        result = yield self._center + self._basis.to_pixels(directions * length)
        baseline = self._center_margins + self._curvature_bias
        innovations, _ = self._update_noisy_posterior(result, baseline, 1, surrogate_gradients)
        self._curvature_bias += FILTER_GAIN * innovations.mean(axis=0)
        mean_noise_magnitude = 0.8 * self._noise_std  # E|z| of a standard normal z is about 0.8
        signal_to_noise = np.abs(innovations @ self._class_weights).mean() / (mean_noise_magnitude + EPSILON)
        growth = min(max(TARGET_SIGNAL_TO_NOISE / (signal_to_noise + EPSILON), 0.5), 2) ** 0.25
        self._probe_length = min(length * growth, MAX_PROBE_RMS * math.sqrt(self._center.size))

    def _select_center(self, result: QueryResult, surrogate_gradients: Array | None) -> None:
        classes, margins = self._classes, self._classes.compute_margins(result)
        _, steps = self._update_noisy_posterior(
            result, self._center_margins, CANDIDATE_RELIABILITY, surrogate_gradients
        )
        predicted = self._center_margins + steps @ self._posterior.mean.T
        max_correction = MAX_FILTER_CORRECTION * self._noise_std
        filtered = margins + (predicted - margins).clip(-max_correction, max_correction)
        self._center_margins = self._center_margins + FILTER_GAIN * (margins - filtered).mean(axis=0)
        best_index = int(classes.compute_objective(filtered).argmax())
        threshold = classes.compute_objective(self._center_margins) - self._noise_std
        if self._center is self._task.x or classes.compute_objective(filtered[best_index]) > threshold:
            previous_classes = classes.tracked_classes
            self._move_center(result, best_index)
            is_unchanged = previous_classes == classes.tracked_classes
            self._center_margins = np.where(is_unchanged, filtered[best_index], self._center_margins)
            self._noise_std = estimate_margin_std(self._task, result, best_index) or self._noise_std

    def _update_noisy_posterior(
        self, result: QueryResult, baseline: Array, reliability: float, surrogate_gradients: Array | None
    ) -> tuple[Array, Array]:
        """Condition on the margins' differences from `baseline`. Return the innovations and the steps."""
        steps, differences = self._extract_measurements(
            result, self._classes.compute_margins(result) - baseline
        )
        innovations = differences - steps @ self._posterior.mean.T
        self._posterior.update(
            steps, differences, self._class_weights, reliability, surrogate_gradients, self._noise_std**2
        )
        self._query_count += len(steps)
        return innovations, steps
