"""Confidence intervals, compared with SciPy."""

import numpy as np
import pytest
from scipy import stats

from feint.core.statistics import (
    compute_mean_interval,
    compute_median_interval,
    compute_paired_proportion_interval,
    compute_proportion_interval,
)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (0, 50), (17, 50), (9999, 10_000)])
def test_proportion_interval_matches_scipy(count, total):
    assert compute_proportion_interval(count, total) == pytest.approx(
        tuple(stats.binomtest(count, total).proportion_ci())
    )


def test_mean_interval_matches_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    assert compute_mean_interval(first - second) == pytest.approx(
        stats.ttest_rel(first, second).confidence_interval()
    )


@pytest.mark.parametrize("size", [6, 7, 30, 501])
def test_median_interval_matches_scipy(size):
    values = np.random.default_rng(size).exponential(size=size)
    assert compute_median_interval(values) == pytest.approx(
        tuple(stats.quantile_test(values).confidence_interval())
    )
    assert compute_median_interval(values[:5]) is None


@pytest.mark.parametrize("total", [10, 60])
@pytest.mark.parametrize(("up", "down"), [(0, 0), (0.02, 0), (0.1, 0.1), (0.3, 0.05), (0.1, 0.4)])
def test_paired_proportion_interval_covers_true_difference(total, up, down):
    cases = [(g, lost, total - g - lost) for g in range(total + 1) for lost in range(total + 1 - g)]
    low, high = np.transpose(
        [compute_paired_proportion_interval(gained, lost, total) for gained, lost, _ in cases]
    )
    probabilities = stats.multinomial.pmf(cases, total, [up, down, 1 - up - down])
    assert probabilities[(low <= up - down) & (up - down <= high)].sum() > 0.935


def test_paired_proportion_interval_approaches_t_interval():
    gains = np.repeat([1, -1, 0], [300, 120, 4580])
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    assert compute_paired_proportion_interval(300, 120, 5000) == pytest.approx(expected, abs=1e-4)
