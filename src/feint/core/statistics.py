"""95% confidence intervals, each as a (lower, upper) pair."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv, ndtri, stdtrit

TAIL_PROBABILITY = 0.025
"""The probability on each side of a two-sided 95% confidence interval."""


def compute_proportion_interval(success_count: float, trial_count: int) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) interval for the proportion `success_count / trial_count`."""
    failure_count = trial_count - success_count
    lower = betaincinv(success_count, failure_count + 1, TAIL_PROBABILITY) if success_count > 0 else 0.0
    upper = betaincinv(success_count + 1, failure_count, 1 - TAIL_PROBABILITY) if failure_count > 0 else 1.0
    return float(lower), float(upper)


def compute_mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Return Student's t interval for a mean, or None for fewer than two values.

    Args:
        values: The sample, shape (n,). For a paired comparison, pass the differences.
    """
    sample = np.asarray(values, dtype=np.float64)
    if sample.size < 2:
        return None
    half_width = stdtrit(sample.size - 1, 1 - TAIL_PROBABILITY) * sample.std(ddof=1) / np.sqrt(sample.size)
    return float(sample.mean() - half_width), float(sample.mean() + half_width)


def compute_median_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Return the order-statistic interval for a median, or None for fewer than six values.

    Args:
        values: The sample, shape (n,). It may contain infinities.
    """
    sample = np.sort(np.asarray(values, dtype=np.float64))
    rank = int(np.sum(bdtr(np.arange(sample.size), sample.size, 0.5) <= TAIL_PROBABILITY))
    return (float(sample[rank - 1]), float(sample[-rank])) if rank else None


def compute_paired_proportion_interval(
    gained_count: float, lost_count: float, pair_count: int
) -> tuple[float, float]:
    """Return the Bonett-Price interval for the second minus the first of two paired proportions.

    Args:
        gained_count: The pairs that count in the second proportion only.
        lost_count: The pairs that count in the first proportion only.
        pair_count: All pairs.
    """
    gained, lost = (gained_count + 1) / (pair_count + 2), (lost_count + 1) / (pair_count + 2)
    difference = gained - lost
    half_width = ndtri(1 - TAIL_PROBABILITY) * np.sqrt((gained + lost - difference**2) / (pair_count + 2))
    return float(max(difference - half_width, -1)), float(min(difference + half_width, 1))
