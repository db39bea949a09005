"""Gaussian process regression against reference formulas: Bessel functions, quadrature and differences."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats
from scipy.spatial.distance import cdist

from feint.optim.gaussian_process import (
    GaussianProcess,
    GaussianProcessRegressor,
    LinearRbfKernel,
    compute_log_expected_improvement,
)

RNG = np.random.default_rng(0)
POINTS, QUERY_POINTS = RNG.random((25, 3)), RNG.random((4, 3))
VALUES = 5 + 3 * np.sin(4 * POINTS[:, 0]) + POINTS[:, 1]
STANDARDIZED_VALUES = (VALUES - VALUES.mean()) / VALUES.std()
LOG_PARAMETERS = {False: np.log([1.3, 0.1, 0.7]), True: np.log([1.3, 0.1, 0.4, 0.9, 2.0])}


def compute_matern_kernel(points, others, log_parameters):
    scaled = 5**0.5 * np.maximum(
        cdist(points / np.exp(log_parameters[2:]), others / np.exp(log_parameters[2:])), 1e-12
    )
    return (
        np.exp(2 * log_parameters[0]) * 2**-1.5 / special.gamma(2.5) * scaled**2.5 * special.kv(2.5, scaled)
    )


def compute_covariance(log_parameters):
    return compute_matern_kernel(POINTS, POINTS, log_parameters) + np.exp(2 * log_parameters[1]) * np.eye(
        len(POINTS)
    )


def create_conditioned_process(ard):
    process = GaussianProcess(3, ard=ard)
    process.log_parameters[:] = LOG_PARAMETERS[ard]
    process.fit_observations(POINTS, VALUES)
    return process


@pytest.mark.parametrize("ard", [False, True])
def test_posterior_matches_reference_formula(ard):
    log_parameters, posterior = LOG_PARAMETERS[ard], create_conditioned_process(ard).predict(QUERY_POINTS)
    cross_covariance = compute_matern_kernel(POINTS, QUERY_POINTS, log_parameters)
    solved = np.linalg.solve(compute_covariance(log_parameters), cross_covariance)
    np.testing.assert_allclose(
        posterior.mean, VALUES.mean() + VALUES.std() * STANDARDIZED_VALUES @ solved, rtol=1e-6
    )
    variance = np.diag(
        compute_matern_kernel(QUERY_POINTS, QUERY_POINTS, log_parameters) - cross_covariance.T @ solved
    )
    np.testing.assert_allclose(posterior.std, VALUES.std() * variance**0.5, rtol=1e-6)


@pytest.mark.parametrize("ard", [False, True])
def test_marginal_likelihood_and_gradient_match_reference(ard):
    def compute_reference_loss(log_parameters):
        log_density = stats.multivariate_normal(cov=compute_covariance(log_parameters)).logpdf(
            STANDARDIZED_VALUES
        )
        return -log_density - len(POINTS) / 2 * np.log(2 * np.pi)

    process = create_conditioned_process(ard)
    value, gradient = process.compute_negative_log_likelihood(), process.compute_likelihood_gradient()
    assert value == pytest.approx(compute_reference_loss(LOG_PARAMETERS[ard]))
    np.testing.assert_allclose(
        gradient, optimize.approx_fprime(LOG_PARAMETERS[ard], compute_reference_loss, 1e-6), atol=1e-3
    )


def test_ard_fitting_identifies_relevant_coordinate():
    process = GaussianProcess(3, ard=True)
    process.fit_observations(POINTS, VALUES, fitting_steps=1)
    before = process.compute_negative_log_likelihood()
    process.fit_observations(POINTS, VALUES, fitting_steps=60)
    assert process.compute_negative_log_likelihood() < before - 10
    assert process.log_parameters[2] < process.log_parameters[3:].min() - 1


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (-2.0, 0.3), (4.0, 0.5)])
def test_expected_improvement_matches_quadrature(mean, std):
    density = stats.norm(mean, std).pdf
    expected = integrate.quad(lambda y: (0.5 - y) * density(y), -8, 0.5, epsabs=0, points=[-2])[0]
    actual = compute_log_expected_improvement(np.array([mean]), np.array([std]), 0.5)[0]
    assert actual == pytest.approx(np.log(expected), abs=1e-6)


def test_log_expected_improvement_has_gradient_where_improvement_underflows():
    value, by_mean, _ = compute_log_expected_improvement(np.array([60.0, 1e9]), np.ones(2), 0.0)
    assert value[0] == pytest.approx(stats.norm.logpdf(60) - 2 * np.log(60), abs=1e-2)
    assert np.isfinite(value).all() and (by_mean < 0).all()


@pytest.mark.parametrize("ard", [False, True])
def test_acquisition_gradient_matches_finite_differences(ard):
    process = create_conditioned_process(ard)

    def compute_acquisition(point):
        posterior = process.predict(point[None])
        value, *partials = compute_log_expected_improvement(posterior.mean, posterior.std, 5.0)
        return value[0], posterior.gradient(*partials)[0]

    for point in QUERY_POINTS:
        expected = optimize.approx_fprime(point, lambda perturbed: compute_acquisition(perturbed)[0], 1e-7)
        np.testing.assert_allclose(compute_acquisition(point)[1], expected, rtol=1e-3, atol=1e-4)


def test_duplicate_points_and_constant_values_give_finite_posterior():
    process = GaussianProcess(3, ard=False)
    process.fit_observations(np.zeros((12, 3), np.float32), np.ones(12), fitting_steps=5)
    posterior = process.predict(QUERY_POINTS.astype(np.float32))
    np.testing.assert_allclose(posterior.mean, 1)
    assert np.isfinite(posterior.std).all()


@pytest.mark.parametrize("invert", [False, True])
def test_regressor_with_linear_rbf_kernel_matches_reference_formula(invert):
    def compute_kernel(points, others):
        squared_distances = cdist(points, others, "sqeuclidean") / 3
        return 1 + points @ others.T / 3 + 0.3 * np.exp(-squared_distances / (2 * 1.2**2))

    covariance = compute_kernel(POINTS, POINTS) + 0.05 * np.eye(len(POINTS))
    regressor = GaussianProcessRegressor(LinearRbfKernel(POINTS, 0.3, 1.2), covariance, VALUES, invert=invert)
    cross_covariance = compute_kernel(POINTS, QUERY_POINTS)
    solved = np.linalg.solve(covariance, cross_covariance)
    mean = VALUES.mean() + VALUES.std() * STANDARDIZED_VALUES @ solved
    variance = np.diag(compute_kernel(QUERY_POINTS, QUERY_POINTS) - cross_covariance.T @ solved)
    bound = regressor.compute_lower_confidence_bound(QUERY_POINTS, 2)
    np.testing.assert_allclose(bound, mean - 2 * VALUES.std() * variance**0.5)
    log_density = stats.multivariate_normal(cov=covariance).logpdf(STANDARDIZED_VALUES)
    expected_loss = -log_density - len(POINTS) / 2 * np.log(2 * np.pi)
    assert regressor.compute_negative_log_likelihood() == pytest.approx(expected_loss)
