"""A Gaussian posterior over the gradients of several scores, updated by a Kalman filter."""

import math
from collections import deque

import numpy as np

from feint.core.arrays import EPSILON, Array
from feint.optim.gradient_prior import GradientPrior

CURVATURE_NOISE_FRACTION = 0.05
"""The measurement noise caused by curvature, as a fraction of the measurement's prior variance."""
WINDOW_SIZE = 12
"""The number of recent steps that are conditioned on exactly. Older ones remain in the diagonal variance."""
FORGETTING_RATE = 0.006
"""The initial fraction of the explained variance that is lost per query."""
FORGETTING_HALVING_QUERIES = 60.0
"""The query count at which the forgetting rate has halved."""
MEAN_DECAY_RATIO = 0.5
"""The decay rate of the mean, relative to the forgetting rate."""
MAX_LOG_VARIANCE_ERROR = 5.0
"""The upper bound of one innovation in the update of the log-variance coefficients."""
LOG_VARIANCE_NOISE = 2.3
"""The error variance when the magnitude of one Gaussian draw measures its log-variance."""
COEFFICIENT_DRIFT = 1e-5
"""The fraction by which each update returns the coefficients' covariance to the identity."""
COEFFICIENT_SAMPLING_SCALE = 0.35
"""The fraction of the coefficients' standard deviation that `sample_variance` explores."""
TILT_PRIOR_STD = 1.8
"""The prior standard deviation of the spectral tilt coefficient."""
LOG_SCALE_PRIOR_STD = 3.0
"""The prior standard deviation of the overall log-variance, around that of the first measurements."""
INITIAL_SURROGATE_VARIANCE = 50.0
"""The variance along a surrogate gradient before any measurement, relative to the largest basis variance."""
MIN_SURROGATE_VARIANCE_RATIO = 1.5
"""The variance ratio to the most uncertain basis vector above which surrogate gradients are informative."""
SURROGATE_HISTORY_SIZE = 10
"""The number of recent measurements from which the variance along surrogate gradients is estimated."""


class GradientPosterior:
    """One mean gradient per score. All share one diagonal variance, because a query measures every score.

    A second Kalman filter learns the prior's log-variance coefficients from the innovations' magnitudes.

    Args:
        prior: The gradient prior, which defines the basis.
        score_count: Number of scores.
        tilt: Initial spectral tilt coefficient. A negative value favors low frequencies.
        forgetting_rate: The initial fraction of the explained variance that is lost per query.

    Attributes:
        mean: Posterior mean in basis coefficients, shape (score_count, size).
    """

    def __init__(
        self,
        prior: GradientPrior,
        score_count: int,
        tilt: float = 0.0,
        forgetting_rate: float = FORGETTING_RATE,
    ) -> None:
        size = prior.basis.size
        self.mean = np.zeros((score_count, size), np.float32)
        self._prior, self._forgetting_rate = prior, forgetting_rate
        self._coefficients = np.zeros(len(prior.features) + 1)  # the last one is the overall log-scale
        self._coefficient_covariance = np.eye(len(self._coefficients))
        self._coefficients[0], self._coefficient_covariance[0, 0] = tilt, TILT_PRIOR_STD**2
        self._initial_scale, self._query_count = 0.0, 0
        self._update_prior_variance()
        self._unexplained_fraction = np.ones(size, np.float32)
        self._recent_steps = self.mean[:0]
        self._surrogate_history: deque[Array] = deque(maxlen=SURROGATE_HISTORY_SIZE)

    def sample_variance(self, rng: np.random.Generator) -> Array:
        """Return the posterior variance, shape (size,), under one draw of the log-variance coefficients."""
        draw = np.linalg.cholesky(self._coefficient_covariance) @ rng.standard_normal(len(self._coefficients))
        factors = np.exp((COEFFICIENT_SAMPLING_SCALE * draw[:-1]).astype(np.float32) @ self._prior.features)
        return factors * self._prior_variance * self._unexplained_fraction

    def update(
        self,
        steps: Array,
        score_differences: Array,
        score_weights: Array,
        reliability: float,
        surrogate_gradients: Array | None = None,
        noise_variance: float = 0.0,
    ) -> None:
        """Condition on directional measurements of the scores.

        Args:
            steps: Steps in basis coefficients, shape (n, size).
            score_differences: Change of each score along each step, shape (n, score_count).
            score_weights: Weights that combine the scores' innovations into the one that updates the
                log-variance coefficients, shape (score_count,).
            reliability: Weight of each step in that update: 1 if the model is linear along the step.
            surrogate_gradients: Unit directions of extra variance that the steps test, shape (m, size).
            noise_variance: Variance of one score difference, in squared score units.
        """
        count = len(steps)
        self._recent_steps = window = np.concatenate([self._recent_steps[-WINDOW_SIZE:], steps])
        innovations = np.zeros((len(window), len(self.mean)), np.float32)
        innovations[-count:] = score_differences - steps @ self.mean.T
        squared_innovations = np.square(innovations[-count:] @ score_weights, dtype=float)
        cross_covariance = window * (self._prior_variance * self._unexplained_fraction)
        covariance = (cross_covariance @ window.T).astype(np.float64)
        diagonal = slice(None, None, len(window) + 1)
        curvature_noise = CURVATURE_NOISE_FRACTION * (np.square(window) @ self._prior_variance)
        covariance.flat[diagonal] += curvature_noise + EPSILON
        if noise_variance and self._initial_scale:
            covariance.flat[diagonal] += min(noise_variance / (self._variance_scale + EPSILON), 1e12)
        if surrogate_gradients is not None:
            projections, variance = window @ surrogate_gradients.T, self._estimate_surrogate_variance()
            squared_lengths = np.square(projections[-count:]).sum(axis=1)
            self._surrogate_history.extend(
                np.stack([squared_innovations, covariance.diagonal()[-count:], squared_lengths], axis=1)
            )
            covariance += variance * projections @ projections.T
            self.mean += (
                variance * np.linalg.solve(covariance, innovations).T @ projections
            ) @ surrogate_gradients
        self.mean += np.linalg.solve(covariance, innovations).T.astype(np.float32) @ cross_covariance

        variances = covariance.diagonal()[-count:]
        explained_fractions = cross_covariance[-count:] * steps / variances[:, None].astype(np.float32)
        self._unexplained_fraction *= 1 - np.minimum(explained_fractions.sum(axis=0), 0.99)
        if surrogate_gradients is None:
            self._update_coefficients(explained_fractions, squared_innovations / variances, reliability)

        # The iterate moves, so old measurements lose relevance.
        self._query_count += count
        decay = self._forgetting_rate * count / (1 + self._query_count / FORGETTING_HALVING_QUERIES)
        self._unexplained_fraction += decay * (1 - self._unexplained_fraction)
        self.mean *= 1 - MEAN_DECAY_RATIO * decay

    def is_surrogate_informative(self) -> bool:
        """Whether a query along a surrogate gradient is expected to reveal more than any basis vector."""
        max_basis_variance = float((self._prior_variance * self._unexplained_fraction).max())
        return self._estimate_surrogate_variance() > MIN_SURROGATE_VARIANCE_RATIO * max_basis_variance

    @property
    def _variance_scale(self) -> float:
        """The unit of all variances, in squared score units."""
        return self._initial_scale * math.exp(LOG_SCALE_PRIOR_STD * self._coefficients[-1])

    def _estimate_surrogate_variance(self) -> float:
        """Estimate the variance along recent surrogate gradients that the basis vectors do not explain."""
        if not (self._initial_scale and self._surrogate_history):
            return INITIAL_SURROGATE_VARIANCE
        squared_innovations, variances, squared_lengths = np.sum(self._surrogate_history, axis=0).tolist()
        excess_variance = max(squared_innovations / self._variance_scale - variances, 0)
        return min(excess_variance / (squared_lengths + EPSILON), 1e6)

    def _update_coefficients(self, explained_fractions: Array, ratios: Array, reliability: float) -> None:
        """Apply a Kalman update, given the `ratios` of squared innovations to their predicted variances."""
        totals = explained_fractions.sum(axis=1)
        if not (is_usable := (totals > 0) & (ratios > 0)).any():
            return
        self._initial_scale = self._initial_scale or float(ratios[is_usable].mean())
        ratios = ratios[is_usable] / self._variance_scale
        jacobian = np.full((len(ratios), len(self._coefficients)), LOG_SCALE_PRIOR_STD)
        jacobian[:, :-1] = explained_fractions[is_usable] @ self._prior.features.T / totals[is_usable, None]
        # The magnitude of a Gaussian draw is an unbiased measurement of its log-variance.
        errors = np.minimum(np.sqrt(2 * np.pi * ratios) - 2, MAX_LOG_VARIANCE_ERROR)
        covariance = self._coefficient_covariance
        cross_covariance = covariance @ jacobian.T
        noise = LOG_VARIANCE_NOISE / reliability * np.eye(len(ratios))
        kalman_gain = cross_covariance @ np.linalg.inv(jacobian @ cross_covariance + noise)
        self._coefficients += kalman_gain @ errors
        covariance -= kalman_gain @ cross_covariance.T
        covariance += COEFFICIENT_DRIFT * (np.eye(len(covariance)) - covariance)
        self._update_prior_variance()

    def _update_prior_variance(self) -> None:
        offsets = self._coefficients[:-1].astype(np.float32) @ self._prior.features
        self._prior_variance = np.exp((self._prior.log_variance + offsets).clip(-30, 30))
