"""Gaussian process regression for Bayesian optimization: kernels, posterior and expected improvement."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import erfcx, ndtr

from feint.core.arrays import Array
from feint.optim.adam import Adam

LOG_AMPLITUDE_RANGE = (-2.0, 4.0)
"""Bounds on the log of the Matérn kernel's amplitude, for standardized values."""
LOG_NOISE_RANGE = (math.log(1e-2), 0.0)
"""Bounds on the log of the noise's standard deviation, for standardized values."""
MAX_LOG_LENGTH_SCALE = 2.0
"""Bound on the absolute log of a length scale, in units of twice the points' median distance."""
HYPERPARAMETER_LEARNING_RATE = 0.1
"""Adam's step size on the log hyperparameters."""
MIN_MATERN_VARIANCE = 1e-10
"""Lower bound on the posterior variance, because expected improvement divides by its square root."""


class Kernel(Protocol):
    """A covariance function whose second argument is fixed to the n observed points."""

    def compute_covariance(self, points: Array) -> Array:
        """Return the covariances of `points`, shape (m, d), with the observed points: shape (m, n)."""

    def compute_variance(self, points: Array) -> Array | float:
        """Return the prior variance at `points`: shape (m,), or a scalar if it is constant."""


class GaussianProcessRegressor:
    """The posterior of a zero-mean Gaussian process, given standardized observations.

    Args:
        kernel: Covariance function.
        covariance: Covariance of the observations including noise, shape (n, n).
        values: Observed values, shape (n,). They are standardized here; predictions are in their units.
        invert: Solve with the explicit inverse instead of the Cholesky factor. It costs more once, and pays
            off for many predictions or for the likelihood's gradient.

    Attributes:
        value_std: Standard deviation of `values`, or 1 if they are constant.
        weights: Inverse covariance times the standardized values, shape (n,).
        inverse: Inverse covariance, shape (n, n). Set only with `invert`.
    """

    def __init__(self, kernel: Kernel, covariance: Array, values: Array, *, invert: bool = False) -> None:
        self._kernel = kernel
        self._value_mean, self.value_std = values.mean(), values.std() or 1.0
        self._standardized = (values - self._value_mean) / self.value_std
        self._cholesky = None if invert else cho_factor(covariance, check_finite=False)
        if self._cholesky is None:
            self.inverse = np.linalg.inv(covariance)
            self.weights = self.inverse @ self._standardized
        else:
            self.weights = cho_solve(self._cholesky, self._standardized, check_finite=False)

    def compute_negative_log_likelihood(self) -> float:
        """Return the negative log marginal likelihood, without its constant term."""
        if self._cholesky is None:
            half_log_determinant = -np.linalg.slogdet(self.inverse)[1] / 2
        else:
            half_log_determinant = np.log(self._cholesky[0].diagonal()).sum()
        return float(self._standardized @ self.weights / 2 + half_log_determinant)

    def predict_mean(self, points: Array, cross_covariance: Array | None = None) -> Array:
        """Return the posterior mean at `points`, shape (m,).

        Args:
            points: Query points, shape (m, d).
            cross_covariance: The kernel's `compute_covariance(points)`, if it is already known.
        """
        if cross_covariance is None:
            cross_covariance = self._kernel.compute_covariance(points)
        return self._value_mean + self.value_std * cross_covariance @ self.weights

    def predict_variance(self, points: Array, cross_covariance: Array) -> tuple[Array, Array]:
        """Compute the posterior variance of the standardized values.

        Args:
            points: Query points, shape (m, d).
            cross_covariance: The kernel's `compute_covariance(points)`, shape (m, n).

        Returns:
            The variance, shape (m,), and `cross_covariance` times the inverse covariance, shape (m, n).
        """
        if self._cholesky is None:
            solved = cross_covariance @ self.inverse
        else:
            solved = cho_solve(self._cholesky, cross_covariance.T, check_finite=False).T
        variance = self._kernel.compute_variance(points) - (cross_covariance * solved).sum(1)
        return np.maximum(variance, 0), solved

    def compute_lower_confidence_bound(self, points: Array, std_weight: float) -> Array:
        """Return the posterior mean minus `std_weight` standard deviations at `points`, shape (m,)."""
        cross_covariance = self._kernel.compute_covariance(points)
        mean = self.predict_mean(points, cross_covariance)
        if not std_weight:
            return mean
        variance, _ = self.predict_variance(points, cross_covariance)
        return mean - std_weight * (self.value_std * np.sqrt(variance))


@dataclass(frozen=True)
class LinearRbfKernel:
    """The sum of a constant, a linear and a squared-exponential (RBF) kernel, on points in [-1, 1]^d.

    Attributes:
        observed_points: Shape (n, d).
        rbf_variance: Variance of the RBF term.
        length_scale: Length scale of the RBF term, as a root-mean-square distance per coordinate.
    """

    observed_points: Array
    rbf_variance: float
    length_scale: float

    def compute_covariance(self, points: Array) -> Array:
        linear = points @ self.observed_points.T / points.shape[1]
        squared = np.square(points).mean(1)[:, None] + np.square(self.observed_points).mean(1) - 2 * linear
        return 1 + linear + self.rbf_variance * np.exp(-squared / (2 * self.length_scale**2))

    def compute_variance(self, points: Array) -> Array:
        return 1 + np.square(points).mean(1) + self.rbf_variance


class MaternKernel:
    """The Matérn-5/2 kernel.

    Args:
        observed_points: Shape (n, d).
        log_amplitude: Log of the prior standard deviation.
        length_scales: Shape (1,) or (d,).
    """

    def __init__(self, observed_points: Array, log_amplitude: float, length_scales: Array) -> None:
        self._log_amplitude, self.length_scales = log_amplitude, length_scales.astype(observed_points.dtype)
        self.scaled_points = observed_points / self.length_scales
        precise = self.scaled_points.astype(np.float64)  # float32 distances could make the kernel indefinite
        self._squared_norms = np.vecdot(precise, precise)
        self.squared_distances = _compute_squared_distances(precise, precise, self._squared_norms)

    def compute_covariance(self, points: Array) -> Array:
        return self.evaluate_scaled_points(points / self.length_scales)[0]

    def compute_variance(self, points: Array) -> float:
        return math.exp(2 * self._log_amplitude)

    def evaluate_scaled_points(self, scaled: Array) -> tuple[Array, Array]:
        """Apply `evaluate_distances` to points divided by the length scales, shape (m, d)."""
        return self.evaluate_distances(
            _compute_squared_distances(scaled, self.scaled_points, self._squared_norms)
        )

    def evaluate_distances(self, squared_distances: Array) -> tuple[Array, Array]:
        """Return the kernel at squared scaled distances r², and -2 times its derivative by r²."""
        root = np.sqrt(5 * squared_distances)
        decay = np.exp(2 * self._log_amplitude - root)
        return (1 + root + root**2 / 3) * decay, 5 / 3 * (1 + root) * decay


@dataclass(frozen=True)
class Posterior:
    """The posterior at m points.

    Attributes:
        mean: Shape (m,).
        std: Shape (m,).
        gradient: Maps a function's derivatives by `mean` and by `std` to its gradient, shape (m, d).
    """

    mean: Array
    std: Array
    gradient: Callable[[Array, Array], Array]


class GaussianProcess:
    """A regressor with a Matérn kernel, fitted hyperparameters and differentiable predictions (BO-ADMM).

    Args:
        dimensions: Number of input coordinates d.
        ard: Use automatic relevance determination: one length scale per coordinate.

    Attributes:
        log_parameters: Logs of the amplitude, the noise's standard deviation and the length scales. Length
            scales are in units of twice the points' median distance.
    """

    def __init__(self, dimensions: int, *, ard: bool) -> None:
        self.log_parameters = np.zeros(2 + (dimensions if ard else 1))
        self.log_parameters[1] = LOG_NOISE_RANGE[0]
        self._length_unit = 1.0

    def fit_observations(self, points: Array, values: Array, *, fitting_steps: int = 0) -> None:
        """Condition on observations, replacing earlier ones.

        Args:
            points: Shape (n, d).
            values: Shape (n,).
            fitting_steps: Number of Adam steps on the hyperparameters before conditioning.
        """
        self._center = points.mean(axis=0)
        self._points, self._values = points - self._center, values
        if fitting_steps:
            self._fit_hyperparameters(fitting_steps)
        self._update_posterior()

    def compute_negative_log_likelihood(self) -> float:
        """Return the negative log marginal likelihood, without its constant term."""
        return self._regressor.compute_negative_log_likelihood()

    def compute_likelihood_gradient(self) -> Array:
        """Return the gradient of the negative log marginal likelihood with respect to `log_parameters`."""
        kernel, weights = self._kernel, self._regressor.weights
        by_covariance = (self._regressor.inverse - np.outer(weights, weights)) / 2
        covariance, derivative = kernel.evaluate_distances(kernel.squared_distances)
        pair_weights = by_covariance * derivative
        if len(kernel.length_scales) == 1:
            by_length = np.sum(pair_weights * kernel.squared_distances)
        else:  # the sum over pairs of pair_weights * (p_i - q_i)², without forming the pairs
            scaled = kernel.scaled_points.astype(np.float64)
            by_length = 2 * (
                pair_weights.sum(axis=1) @ scaled**2 - np.sum(scaled * (pair_weights @ scaled), axis=0)
            )
        by_noise = 2 * math.exp(2 * self.log_parameters[1]) * np.trace(by_covariance)
        return np.r_[2 * np.sum(by_covariance * covariance), by_noise, by_length]

    def predict(self, points: Array) -> Posterior:
        """Return the posterior at `points`, shape (m, d), in the units of the observed values."""
        kernel, regressor, centered = self._kernel, self._regressor, points - self._center
        scaled = centered / kernel.length_scales
        covariance, derivative = kernel.evaluate_scaled_points(scaled)
        variance, solved = regressor.predict_variance(centered, covariance)
        std = np.sqrt(np.maximum(variance, MIN_MATERN_VARIANCE))

        def compute_gradient(by_mean: Array, by_std: Array) -> Array:
            by_covariance = by_mean[:, None] * regressor.weights - (by_std / std)[:, None] * solved
            weights = (regressor.value_std * by_covariance * derivative).astype(scaled.dtype)
            by_scaled = weights @ kernel.scaled_points - weights.sum(axis=1, keepdims=True) * scaled
            return by_scaled / kernel.length_scales

        return Posterior(
            regressor.predict_mean(centered, covariance), regressor.value_std * std, compute_gradient
        )

    def _fit_hyperparameters(self, step_count: int) -> None:
        squared = _compute_squared_distances(
            self._points, self._points, np.vecdot(self._points, self._points)
        )
        self._length_unit = 2 * float(np.median(squared)) ** 0.5 or 1.0
        logs, adam = self.log_parameters, Adam(self.log_parameters.shape, np.float64)
        for _ in range(step_count):
            self._update_posterior()
            logs -= HYPERPARAMETER_LEARNING_RATE * adam.compute_direction(self.compute_likelihood_gradient())
            logs[0], logs[1] = np.clip(logs[0], *LOG_AMPLITUDE_RANGE), np.clip(logs[1], *LOG_NOISE_RANGE)
            logs[2:] = np.clip(logs[2:], -MAX_LOG_LENGTH_SCALE, MAX_LOG_LENGTH_SCALE)

    def _update_posterior(self) -> None:
        logs = self.log_parameters
        self._kernel = kernel = MaternKernel(self._points, logs[0], self._length_unit * np.exp(logs[2:]))
        noise = math.exp(2 * logs[1]) * np.eye(len(self._points))
        covariance = kernel.evaluate_distances(kernel.squared_distances)[0] + noise
        self._regressor = GaussianProcessRegressor(kernel, covariance, self._values, invert=True)


def compute_log_expected_improvement(mean: Array, std: Array, best: float) -> tuple[Array, Array, Array]:
    """Compute log E[max(best - value, 0)] for normally distributed values.

    The improvement underflows a few standard deviations above `best`, but its log still has a gradient.

    Args:
        mean: Posterior means, shape (m,).
        std: Posterior standard deviations, shape (m,).
        best: Lowest value observed so far.

    Returns:
        The log expected improvement and its derivatives by `mean` and by `std`, each of shape (m,).
    """
    z_score = np.maximum((best - mean) / std, -1e3)
    # Both terms of z_score * cdf + pdf are divided by exp(log_scale), which absorbs the tail's decay.
    negative_part = np.minimum(z_score, 0)
    log_scale = -(negative_part**2) / 2
    pdf = np.exp(-(z_score**2) / 2 - log_scale) / math.sqrt(2 * math.pi)
    cdf = np.where(z_score < 0, erfcx(-negative_part / math.sqrt(2)) / 2, ndtr(z_score))
    improvement = std * (z_score * cdf + pdf)
    return np.log(improvement) + log_scale, -cdf / improvement, pdf / improvement


def _compute_squared_distances(points: Array, others: Array, squared_norms: Array) -> Array:
    """Return pairwise squared distances, given the `squared_norms` of `others`."""
    return np.maximum(np.vecdot(points, points)[:, None] + squared_norms - 2 * (points @ others.T), 0)
