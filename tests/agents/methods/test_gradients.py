"""Finite differences, sampled finite differences (SFD), and projection onto the L-infinity ball."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from feint.agents.methods.gradients import SampledFiniteDifferences, compute_neighbor_mask
from feint.agents.spaces import LinfBall, ObservationLayout
from feint.optim.finite_differences import estimate_partial_derivatives

IMAGE_SIZE = 48
LAYOUT = ObservationLayout(spaces.Box(0, 1, (IMAGE_SIZE, IMAGE_SIZE), np.float64))
ALL_COORDINATES = np.arange(IMAGE_SIZE**2)


def create_gaussian_blobs():
    rows, columns = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
    centers = (12, 12), (34, 30)
    return sum(np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 20) for row, column in centers).ravel()


def run_sfd(estimate_derivatives, seed, **options):
    """Return the gradient estimate, the sampled coordinates, and the threshold from the initial sample."""
    calls = []

    def record_call(coordinates):
        calls.append((coordinates, estimate_derivatives(coordinates)))
        return calls[-1][1]

    method = SampledFiniteDifferences(**options)
    estimate = method.sample_gradient(record_call, LAYOUT, ALL_COORDINATES, np.random.default_rng(seed))
    threshold = np.quantile(np.abs(calls[0][1]), method.quantile)
    return estimate, np.concatenate([coordinates for coordinates, _ in calls]), threshold


@pytest.mark.parametrize("seed", range(5))
def test_sfd_finds_clustered_gradient_with_fewer_queries_than_uniform_sampling(seed):
    gradient = create_gaussian_blobs()
    _, sampled, _ = run_sfd(gradient.__getitem__, seed)
    is_large = gradient > 0.3
    found_count = is_large[sampled].sum()
    uniform_sample_count = (
        np.flatnonzero(is_large[np.random.default_rng(seed).permutation(ALL_COORDINATES)])[found_count - 1]
        + 1
    )
    assert len(set(sampled)) == len(sampled) < uniform_sample_count / 3


@pytest.mark.parametrize("seed", range(5))
def test_sfd_error_bound_holds_on_smooth_function(seed):
    weights, point, delta = create_gaussian_blobs(), np.full((1, IMAGE_SIZE**2), 0.5), 0.05
    gradient, third_order_bound = weights * np.cos(0.5), weights.max() / 6

    def estimate_derivatives(coordinates):
        rows, step = np.zeros_like(coordinates), np.full(IMAGE_SIZE**2, delta)
        function = lambda probes, _: np.sin(probes) @ weights  # noqa: E731
        return estimate_partial_derivatives(function, point, rows, coordinates, step, LAYOUT.low, LAYOUT.high)

    estimate, sampled, threshold = run_sfd(estimate_derivatives, seed, first=0.1, rounds=100)
    large_indices = np.flatnonzero(gradient >= threshold * (1 + delta**2))
    assert set(large_indices) <= set(sampled)
    assert len(sampled) < IMAGE_SIZE**2 / 3
    assert (
        np.abs(estimate - gradient).sum()
        <= len(large_indices) * third_order_bound * delta**2
        + (IMAGE_SIZE**2 - len(large_indices)) * threshold
    )
    assert np.abs(estimate - gradient)[sampled].max() <= third_order_bound * delta**2


@pytest.mark.parametrize("shape", [(2, 9, 9), (9, 9, 2)])
def test_neighbor_mask_stays_in_channel_and_does_not_wrap(shape):
    is_neighbor = compute_neighbor_mask(
        ObservationLayout(spaces.Box(0, 255, shape, np.uint8)), np.array([0])
    ).reshape(shape)
    expected = [[0, 0, 1], [0, 1, 0]] if shape[0] == 2 else [[0, 1, 0], [1, 0, 0]]
    assert np.argwhere(is_neighbor).tolist() == expected


def test_finite_differences_at_bounds_are_one_sided_and_unbiased():
    points, ones = np.array([[0, 255, 7]], np.uint8), np.ones(3)
    function = lambda probes, _: probes @ np.array([2.0, -3.0, 0.5])  # noqa: E731
    derivatives = estimate_partial_derivatives(
        function, points, np.zeros(3, int), np.arange(3), ones, 0 * ones, 255 * ones
    )
    assert derivatives.tolist() == [2, -3, 0.5]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from([np.uint8, np.int32, np.float32, np.float64]), st.floats(0, 300), st.integers(0, 2**31)
)
def test_perturbation_stays_within_radius_and_observation_bounds(dtype, radius, seed):
    rng, layout = np.random.default_rng(seed), ObservationLayout(spaces.Box(0, 255, (5,), dtype))
    points = rng.uniform(0, 255, (20, 5)).astype(dtype)
    perturbed = LinfBall(layout, np.full(5, radius)).clip_and_apply_perturbation(
        points, rng.normal(0, 2, points.shape)
    )
    assert perturbed.dtype == dtype
    assert 0 <= perturbed.min() <= perturbed.max() <= 255
    assert np.abs(perturbed.astype(float) - points).max() <= radius + 1e-9
