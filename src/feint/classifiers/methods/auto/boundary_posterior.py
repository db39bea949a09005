"""A Gaussian posterior over the local decision boundary (normal and offset), updated from hard labels."""

import math

import numpy as np
from scipy.special import erf

from feint.core.arrays import EPSILON, Array
from feint.optim.gradient_posterior import CURVATURE_NOISE_FRACTION
from feint.optim.gradient_prior import GradientPrior, select_uncertain_basis_vectors
from feint.optim.norms import compute_norm, compute_norms, normalize_l2

MEASURED_CORRECTION_STD = 0.58
"""The prior standard deviation of each log-factor on the measured component of the normal."""
INITIAL_CORRECTION_STD = 0.47
"""The prior standard deviation of each log-factor on the initial component."""
SURROGATE_CORRECTION_STD = 1.0
"""The prior standard deviation of the log-factor on the surrogate component."""
RECENT_CORRECTION_STD = 0.38
"""The prior standard deviation of the factor on recent measurements."""
OFFSET_STD = 0.035
"""The prior standard deviation of the offset, relative to the L2 norm of the initial perturbation."""
INITIAL_SURROGATE_STD = 0.7
"""The normal's standard deviation along a surrogate gradient, relative to the largest of a basis vector."""
SURROGATE_STD_DECAY = 0.01
"""The exponential decay rate of that standard deviation, per surrogate gradient used."""
CORRECTION_PROBE_LENGTH = 2.5
"""The length of the probe component that tests the corrections, relative to the basis vector component."""
CORRECTION_PROBE_HALVING_QUERIES = 300
"""The query count at which that length has halved. Once the corrections are known, it only adds noise."""
RECENT_QUERY_FRACTION = 0.15
"""The time constant of the recent measurements, as a fraction of the queries so far."""
MIN_RECENT_QUERIES = 20
"""The lower bound of that time constant."""
CORRECTION_TRANSFER_FRACTION = 0.7
"""The fraction of a log-factor on the measured component that also applies to unmeasured coefficients."""
FORGETTING_RATE = 0.003
"""The fraction of each coefficient's explained variance that is lost per query."""
BAND_DRIFT_RATE = 0.0017
"""The rate per query at which the corrections by band and region revert to their prior."""
RECENT_DRIFT_RATE = 0.005
"""The same rate for the surrogate and recent corrections."""
OFFSET_DRIFT_RATE = 0.002
"""The offset variance added per probe, relative to the probe's prior variance."""
MOVE_DRIFT_RATE = 0.18
"""The offset variance added by a move of the center, relative to the unexplained variance along the move."""
DRIFT_HALVING_QUERIES = 40.0
"""The query count at which forgetting and reversion have halved, because the center moves less over time."""
MARGIN_HISTORY_SIZE = 30
"""The number of recent visible margins that define the margin scale."""
MARGIN_SCALE_FACTOR = 1.25
"""The unit of a visible margin, relative to the mean magnitude of the recent ones."""
MARGIN_NOISE_FRACTION = 0.05
"""The measurement noise of a visible margin, as a fraction of its predicted variance."""


class BoundaryPosterior:
    """The boundary as a hyperplane: `center + step` is adversarial if `offset + normal @ step > 0`.

    The normal is the sum of the initial direction, measurements along single basis vectors, and measurements
    along surrogate gradients. Errors of single coefficients are treated as independent. Correlated errors
    are modeled by a few *corrections* with a full covariance, in this order: log-factors by band and region
    on the measured and on the initial component; one on the surrogate component; one on recent measurements,
    which acts as the step size; and the offset.

    Args:
        prior: The gradient prior, which defines the basis.
        initial: The perturbation of a boundary point in basis coefficients, shape (size,).
        weight: The gradient expected along `initial`, in standard deviations of a typical coefficient.
    """

    def __init__(self, prior: GradientPrior, initial: Array, weight: float) -> None:
        self._prior, self._query_count = prior, 0
        self.initial_component = normalize_l2(initial)
        self._measured_component, self._recent_component = np.zeros_like(initial), np.zeros_like(initial)
        self._surrogate_component = np.zeros_like(initial)
        self._prior_std = np.exp(prior.log_variance / 2) / weight
        self._surrogate_std = INITIAL_SURROGATE_STD / weight
        self._unexplained_fraction = np.ones_like(initial)
        self.offset = 0.0
        self._recent_margins: list[float] = []
        self._feature_count = len(prior.features)
        band_stds = [MEASURED_CORRECTION_STD] * self._feature_count
        band_stds += [INITIAL_CORRECTION_STD] * len(prior.coarse_features)
        offset_std = OFFSET_STD * compute_norm(initial, "l2")
        self._stationary_variance = np.square(
            [*band_stds, SURROGATE_CORRECTION_STD, RECENT_CORRECTION_STD, offset_std]
        )
        self._drift_rates = np.array([BAND_DRIFT_RATE] * len(band_stds) + [RECENT_DRIFT_RATE] * 2 + [0])
        self._covariance = np.diag(self._stationary_variance)

    @property
    def normal(self) -> Array:
        """The posterior mean of the normal in basis coefficients, shape (size,)."""
        return self.initial_component + self._measured_component + self._surrogate_component

    @property
    def components(self) -> tuple[Array, ...]:
        """The three summands of `normal`. Updates replace them, so they can serve as a checkpoint."""
        return self.initial_component, self._measured_component, self._surrogate_component

    @property
    def _variance(self) -> Array:
        return np.square(self._prior_std) * self._unexplained_fraction

    def is_surrogate_informative(self) -> bool:
        """Whether the normal is more uncertain along a surrogate gradient than along any basis vector."""
        return bool(self._surrogate_std**2 > self._variance.max())

    def sample_directions(self, count: int, surrogate_gradients: Array, rng: np.random.Generator) -> Array:
        """Sample probe directions whose labels are uncertain.

        Args:
            count: Number of directions.
            surrogate_gradients: Shape (count, size), or (0, size) to use basis vectors instead.
            rng: Random generator.

        Returns:
            A surrogate gradient or a basis vector, plus a draw of the corrections, shape (count, size).
        """
        draws = rng.standard_normal((count, len(self._drift_rates) - 1))
        draws = (draws @ np.linalg.cholesky(self._covariance[:-1, :-1]).T).astype(np.float32)
        prior, split = self._prior, self._feature_count
        directions = (draws[:, :split] @ prior.features) * self._measured_component
        directions += (draws[:, split:-2] @ prior.coarse_features) * self.initial_component
        directions += draws[:, -2:-1] * self._surrogate_component + draws[:, -1:] * self._recent_component
        normal = normalize_l2(self.normal)
        directions -= (directions @ normal)[:, None] * normal
        length = CORRECTION_PROBE_LENGTH / (1 + self._query_count / CORRECTION_PROBE_HALVING_QUERIES)
        directions *= (length / (compute_norms(directions, "l2") + 1e-6))[:, None]
        if len(surrogate_gradients):
            return directions + surrogate_gradients * np.sign(rng.random((count, 1), np.float32) - 0.5)
        return directions + select_uncertain_basis_vectors(self._variance, count, rng)

    def update(self, steps: Array, is_adversarial: Array, margins: Array, surrogate_gradients: Array) -> None:
        """Apply a Kalman update from a batch of probes.

        Args:
            steps: Offsets of the probes from the center in basis coefficients, shape (n, size).
            is_adversarial: The outcome of each probe, shape (n,).
            margins: Score margins, positive if adversarial, shape (n,). Where one is not finite, the label
                serves as a noisy linear measurement (Bussgang's theorem).
            surrogate_gradients: The surrogate gradients that the probes test, shape (m, size).
        """
        count, jacobian, squared_steps = len(steps), self._compute_jacobian(steps), np.square(steps)
        variance = self._variance
        basis_cross_covariance, correction_cross_covariance = steps * variance, self._covariance @ jacobian.T
        covariance = jacobian @ correction_cross_covariance + basis_cross_covariance @ steps.T
        prior_variances = squared_steps @ np.square(self._prior_std)
        projections = steps @ surrogate_gradients.T * self._surrogate_std
        covariance += projections @ projections.T
        stds = np.sqrt(covariance.diagonal() + CURVATURE_NOISE_FRACTION * prior_variances + EPSILON)
        z_scores = (self.offset + steps @ self.normal) / stds
        clipped = z_scores.clip(-1.5, 1.5)
        expected_signs = erf(clipped / math.sqrt(2))
        bussgang_gains = math.sqrt(2 / math.pi) * np.exp(-(clipped**2) / 2)
        innovations = (2.0 * is_adversarial - 1 - expected_signs) / bussgang_gains
        relative_variances = (1 - expected_signs**2) / bussgang_gains**2
        if (is_visible := np.isfinite(margins)).any():
            scaled_margins = margins[is_visible] / stds[is_visible]
            self._recent_margins = [*self._recent_margins, *np.abs(scaled_margins)][-MARGIN_HISTORY_SIZE:]
            scale = MARGIN_SCALE_FACTOR * np.mean(self._recent_margins) + EPSILON
            innovations[is_visible] = (scaled_margins / scale - z_scores[is_visible]).clip(-3, 3)
            relative_variances[is_visible] = 1 + MARGIN_NOISE_FRACTION
        covariance.flat[:: count + 1] = relative_variances * stds**2
        precision = np.linalg.inv(covariance)
        weights = precision @ (innovations * stds)

        self._query_count += count
        drift_time = count / (1 + self._query_count / DRIFT_HALVING_QUERIES)
        explained_fraction = (precision.diagonal().astype(np.float32) @ squared_steps) * variance
        self._unexplained_fraction *= 1 - np.minimum(explained_fraction, 0.9)
        self._unexplained_fraction += FORGETTING_RATE * drift_time * (1 - self._unexplained_fraction)
        self._covariance -= correction_cross_covariance @ precision @ correction_cross_covariance.T
        self._covariance[-1, -1] += OFFSET_DRIFT_RATE * float(prior_variances.sum())
        self._apply_corrections(
            correction_cross_covariance @ weights,
            weights.astype(np.float32) @ basis_cross_covariance,
            (weights @ projections * self._surrogate_std).astype(np.float32) @ surrogate_gradients,
            count,
            drift_time,
        )

    def move_center(self, step: Array) -> None:
        """Move the center by `step`, shape (size,), to a point on the expected boundary."""
        jacobian = self._compute_jacobian(step[None])[0]
        row = jacobian @ self._covariance
        self._covariance[-1] = self._covariance[:, -1] = row
        unexplained_variance = float(
            np.square(step * self._prior_std) @ (self._unexplained_fraction + CURVATURE_NOISE_FRACTION)
        )
        self._covariance[-1, -1] = row @ jacobian + MOVE_DRIFT_RATE * unexplained_variance
        self.offset = 0.0

    def inflate_offset_variance(self, max_std: float) -> None:
        """Increase the variance of the offset, by at most `max_std` squared."""
        self._covariance[-1, -1] += min(1.5 * self._covariance[-1, -1], max_std**2)

    def backtrack_normal(self, checkpoint: tuple[Array, ...]) -> None:
        """Move the normal halfway back to `checkpoint`, an earlier value of `components`."""
        self.initial_component, self._measured_component, self._surrogate_component = (
            (current + earlier) / 2 for current, earlier in zip(self.components, checkpoint, strict=True)
        )
        self.offset = 0.0

    def _compute_jacobian(self, steps: Array) -> Array:
        """Return the derivative of each step's margin by each correction, shape (n, correction_count)."""
        prior, split = self._prior, self._feature_count
        jacobian = np.ones((len(steps), len(self._drift_rates)))
        jacobian[:, :split] = (steps * self._measured_component) @ prior.features.T
        jacobian[:, split:-3] = (steps * self.initial_component) @ prior.coarse_features.T
        jacobian[:, -3], jacobian[:, -2] = steps @ self._surrogate_component, steps @ self._recent_component
        return jacobian

    def _apply_corrections(
        self, corrections: Array, basis_update: Array, surrogate_update: Array, count: int, drift_time: float
    ) -> None:
        """Apply the updates to the normal, rescale it to unit norm, and add process noise."""
        prior, split, coefficients = self._prior, self._feature_count, corrections.astype(np.float32)
        log_factors = (coefficients[:split] @ prior.features).clip(-1, 1)
        surrogate_gain, recent_gain = coefficients[-3:-1].clip(-0.5, 0.5).tolist()
        factors = np.exp(log_factors)
        initial_factors = np.exp((coefficients[split:-3] @ prior.coarse_features).clip(-1, 1))
        self.initial_component = self.initial_component * initial_factors
        measured = self._measured_component + recent_gain * self._recent_component + basis_update
        self._measured_component = measured * factors
        self._surrogate_component = (self._surrogate_component + surrogate_update) * math.exp(surrogate_gain)
        scale = 1 / (compute_norm(self.normal, "l2") + EPSILON)
        self.initial_component, self._measured_component, self._surrogate_component = (
            component * scale for component in self.components
        )
        decay = math.exp(-count / max(MIN_RECENT_QUERIES, RECENT_QUERY_FRACTION * self._query_count))
        recent = self._recent_component * ((1 + recent_gain) * decay) + basis_update
        self._recent_component = recent * (factors * scale)
        log_growth = CORRECTION_TRANSFER_FRACTION * log_factors + (recent_gain + math.log(scale))
        self._prior_std = (self._prior_std * np.exp(log_growth)).clip(1e-8, 10)
        surrogate_growth = math.exp(surrogate_gain - SURROGATE_STD_DECAY * count * surrogate_update.any())
        self._surrogate_std = min(self._surrogate_std * scale * surrogate_growth, 10)
        self.offset = (self.offset + float(corrections[-1])) * scale

        drift = self._drift_rates * drift_time
        retention = np.sqrt(1 - drift)
        retention[-1] = scale
        self._covariance = (self._covariance + self._covariance.T) * np.outer(retention, retention / 2)
        self._covariance.flat[:: len(retention) + 1] += drift * self._stationary_variance
