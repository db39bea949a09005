"""Interpret a model's output: predicted classes, score scale and rounding.

An output is an array of labels, shape (n,), of scores, shape (n, classes), or of top-k entries with the
fields `class` and `score`, shape (n, k).
"""

import numpy as np

from feint.classifiers.methods.base import NO_CLASS
from feint.core.arrays import Array

LOG_OF_ZERO = -104.0
"""Finite substitute for log(0): just below the log of the smallest positive float32."""
PROBABILITY_SUM_TOLERANCE = 0.05
"""Maximum deviation from 1 of the sum of a row of unrounded probabilities."""
LOG_PROBABILITY_SUM_TOLERANCE = 1e-2
"""Maximum deviation from 1 of the summed exponentials of a row of log-probabilities."""
MAX_DETECTED_DECIMALS = 4
"""Scores with more decimals than this count as exact."""


def extract_scores(output: Array) -> Array:
    """Return the scores of `output`, without the class field of top-k entries."""
    return output["score"] if output.dtype.names else output


def get_top_classes(output: Array) -> Array:
    """Return each row's predicted class, shape (n,). A row of all-zero (withheld) scores gives `NO_CLASS`."""
    if output.ndim == 1:
        return output
    if output.dtype.names:
        return output["class"][:, 0]
    top_classes = output.argmax(axis=1)
    return top_classes if output.all() else np.where(output.any(axis=1), top_classes, NO_CLASS)


def are_probabilities(row: Array) -> bool:
    """Return whether one row of scores lies in [0, 1], and sums to 1, is rounded or is a top-k list."""
    scores = extract_scores(row)
    if not (row.ndim == 1 and scores.min() >= 0 and scores.max() <= 1):
        return False
    is_normalized = abs(scores.sum() - 1) < PROBABILITY_SUM_TOLERANCE
    return bool(row.dtype.names or is_normalized or detect_rounding_step(row))


def detect_rounding_step(row: Array) -> float:
    """Return the step to which one row of scores is rounded (1, 0.1, ..., 0.0001), or 0 if it is exact."""
    scores = extract_scores(row).astype(np.float32)
    with np.errstate(all="ignore"):
        for decimals in range(MAX_DETECTED_DECIMALS + 1):
            if np.array_equal(scores.astype(float).round(decimals).astype(np.float32), scores):
                return 10.0**-decimals
    return 0.0


def compute_log_scores(scores: Array, is_probability: Array) -> tuple[Array, Array]:
    """Convert scores to finite logits or log-probabilities.

    Args:
        scores: Logits, probabilities or log-probabilities, shape (n, classes).
        is_probability: Whether each row holds probabilities, shape (n,).

    Returns:
        The log-scale scores, shape (n, classes), with zeros in invalid rows, and each row's validity.
    """
    is_valid = np.asarray(np.isfinite(scores).all(axis=1))
    if is_valid.all():  # fast paths
        if not is_probability.any():
            return scores, is_valid
        if is_probability.all() and scores.min() > 0:
            return np.log(scores), is_valid
    with np.errstate(all="ignore"):
        # Minus infinity is valid only in log-probabilities, where it is log(0).
        is_valid |= ~is_probability & (np.abs(np.exp(scores).sum(axis=1) - 1) < LOG_PROBABILITY_SUM_TOLERANCE)
        log_scores = np.where(is_probability[:, None], np.log(np.maximum(scores, 0)), scores)
    log_scores[~is_valid] = 0
    is_zero = np.isneginf(log_scores)
    floor = np.min(log_scores, axis=1, where=~is_zero, initial=LOG_OF_ZERO, keepdims=True)
    # Clean logits can be mistaken for probabilities, so negative values must keep their order.
    negative_part = np.where(is_probability[:, None], np.minimum(scores, 0), 0)
    return np.where(is_zero, floor + negative_part, log_scores), is_valid
