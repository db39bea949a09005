"""The score-based search for a stochastic model whose noise masks the score change of a single candidate."""

import math
from itertools import count
from statistics import fmean

import numpy as np
from scipy.linalg import hadamard

from feint.classifiers.methods.auto.class_margins import ClassMargins, estimate_margin_std
from feint.classifiers.methods.auto.lp_ball import LpBall
from feint.classifiers.methods.auto.score_based import CANDIDATE_SHARPNESS_FACTOR
from feint.classifiers.methods.auto.transfer_prior import SurrogateGradients, get_task_prior
from feint.classifiers.methods.base import Search, Task
from feint.core.arrays import EPSILON, Array
from feint.optim.gradient_posterior import GradientPosterior
from feint.optim.gradient_prior import select_uncertain_basis_vectors
from feint.optim.norms import compute_norm, normalize_l2

BLOCK_SIZE = 32
"""The number of probes in one Hadamard design. A power of two."""
SURROGATE_BLOCK_SIZE = 8
"""`BLOCK_SIZE` for probes along surrogate gradients."""
SURROGATE_RETRY_INTERVAL = 8
"""The number of blocks after which uninformative surrogates are retried."""
MIN_PROBE_RMS = 0.017
"""The lower bound of a probe's root mean square over the input. Longer probes add nonlinearity."""
PROBE_LENGTH = 0.75
"""The length of a probe above that bound, relative to the L2 norm of the current perturbation."""
CALIBRATION_BLOCK_COUNT = 3
"""The number of initial blocks whose signal-to-noise ratio can raise that bound."""
TARGET_SIGNAL_TO_NOISE = 2.0
"""The ratio of those blocks' root mean square measurement to the noise below which it is raised."""
MAX_CALIBRATION_FACTOR = 2.5
"""The maximum factor by which it is raised."""
NOISE_VARIANCE_FACTOR = 0.5
"""Scales the noise variance in the posterior, whose learned variance collapses if the noise is overstated."""
MARGIN_FILTER_GAIN = 0.5
"""The weight of the latest block in the running estimate of the center's margins."""


class StochasticScoreSearch:
    """Estimates the gradient of the expected margin, and moves to its linear maximizer.

    The probes form a Hadamard design: each adds many basis vectors with random signs, so that every query
    measures all of them while no region of the input leaves the model's linear range. The center follows
    the posterior mean without an acceptance test, which would select for favorable noise.

    Args:
        task: The input under attack. Its `score_noise_std` must be positive.
        eps: The radius, in the threat model's norm.
        rng: Random generator.
    """

    def __init__(self, task: Task, eps: float, rng: np.random.Generator) -> None:
        self._task, self._eps, self._rng = task, eps, rng
        prior = get_task_prior(task)
        self._basis, self._ball = prior.basis, LpBall(task, rng)
        self._classes = ClassMargins(task, competitor_rank=0)
        self._posterior = GradientPosterior(prior, self._classes.count, forgetting_rate=0)
        self._center, self._center_margins = task.x, self._classes.compute_margins(task.clean)[0]
        self._noise_std = estimate_margin_std(task, task.clean)
        self._min_probe_length = MIN_PROBE_RMS * math.sqrt(task.x.size)
        self._calibration_slopes: list[float] = []
        self._surrogates = SurrogateGradients(task, prior.basis, self._ball, rng)

    def run(self) -> Search[None]:
        """Search indefinitely."""
        posterior, rng = self._posterior, self._rng
        for block_index in count():
            variance = posterior.sample_variance(rng)
            yield from self._query_probes(select_uncertain_basis_vectors(variance, BLOCK_SIZE - 1, rng))
            yield from self._query_center()
            is_retry = block_index % SURROGATE_RETRY_INTERVAL == 0
            if self._task.surrogates and (is_retry or posterior.is_surrogate_informative()):
                points = np.repeat(self._center[None], SURROGATE_BLOCK_SIZE - 1, axis=0)
                competitor = self._classes.get_best_competitor(self._center_margins)
                gradients = self._surrogates.sample_gradients(points, competitor)
                yield from self._query_probes(gradients, gradients)
                yield from self._query_center()

    def _query_probes(self, directions: Array, surrogate_gradients: Array | None = None) -> Search[None]:
        """Measure the derivatives along `directions`, shape (2**k - 1, size), in 2**k queries."""
        posterior, probe_count = self._posterior, len(directions) + 1
        # The constant column is omitted: it absorbs the center's margins and the mean effect of curvature.
        design = hadamard(probe_count, np.float32)[:, 1:] / math.sqrt(probe_count)
        distance = compute_norm(self._center - self._task.x, "l2")
        length = max(PROBE_LENGTH * distance, self._min_probe_length)
        result = yield self._center + self._basis.to_pixels(design @ directions * length)
        if not (is_valid := result.valid).any():
            return
        margins = self._classes.compute_margins(result)
        mean_margins = margins[is_valid].mean(axis=0)
        offsets = self._basis.to_coefficients(result.sent - result.sent[is_valid].mean(axis=0))
        steps = design.T @ (offsets * is_valid[:, None])
        differences = design.T @ ((margins - mean_margins) * is_valid[:, None])
        weights = self._classes.compute_weights(self._center_margins)
        posterior.update(
            steps, differences, weights, 1, surrogate_gradients, NOISE_VARIANCE_FACTOR * self._noise_std**2
        )
        if surrogate_gradients is None and len(self._calibration_slopes) < CALIBRATION_BLOCK_COUNT:
            self._calibrate_probe_length(math.sqrt(np.square(differences).mean()) / length)
        self._center_margins += MARGIN_FILTER_GAIN * (mean_margins - self._center_margins)

    def _calibrate_probe_length(self, slope: float) -> None:
        """Lengthen the probes under strong noise, given one block's root mean square derivative."""
        self._calibration_slopes.append(slope)
        if len(self._calibration_slopes) == CALIBRATION_BLOCK_COUNT:
            signal = fmean(self._calibration_slopes) * self._min_probe_length
            factor = TARGET_SIGNAL_TO_NOISE * self._noise_std / (signal + EPSILON)
            self._min_probe_length *= min(max(factor, 1), MAX_CALIBRATION_FACTOR)

    def _query_center(self) -> Search[None]:
        """Move the center to the linear maximizer of the mean gradient, and query it."""
        ball, classes, posterior = self._ball, self._classes, self._posterior
        gradient = classes.compute_weights(self._center_margins) @ posterior.mean
        sharpness = CANDIDATE_SHARPNESS_FACTOR * ball.default_sharpness
        perturbation = ball.maximize_linear(
            self._basis.to_pixels(normalize_l2(gradient)), self._eps, sharpness
        )
        result = yield ball.to_feasible_candidates(perturbation, self._eps)
        self._center = result.sent[0]
        if (index := classes.replace_competitor(result.ranking[0], self._center_margins)) is not None:
            posterior.mean[index] = gradient  # all margins share the reference class's term
            self._center_margins[index] = classes.compute_margins(result)[0, index]
