"""Lp norms of perturbations, and projections onto Lp balls."""

from typing import Literal

import numpy as np

from feint.core.arrays import Array

Norm = Literal["linf", "l2", "l1", "l0"]


def compute_norm(perturbation: Array, norm: Norm) -> float:
    """Return the norm of one perturbation, shape (C, H, W). L0 counts pixels that differ in any channel."""
    if norm == "l2":
        return float(np.vdot(perturbation, perturbation)) ** 0.5
    if norm == "l0":
        return float(np.count_nonzero(perturbation.any(axis=0)))
    return float(np.abs(perturbation).max() if norm == "linf" else np.abs(perturbation).sum())


def compute_norms(perturbations: Array, norm: Norm) -> Array:
    """Return the norm of each perturbation in a batch: shape (n, C, H, W) to shape (n,)."""
    if norm == "l2":
        rows = perturbations.reshape(len(perturbations), -1)
        return np.sqrt(np.vecdot(rows, rows))
    return np.array([compute_norm(perturbation, norm) for perturbation in perturbations])


def normalize_l2(vector: Array) -> Array:
    """Scale `vector`, of any shape, to unit L2 norm. A zero vector stays zero."""
    return vector / (compute_norm(vector, "l2") or 1.0)


def soft_threshold(values: Array, threshold: float) -> Array:
    """Reduce each magnitude by `threshold`, to a minimum of 0: the proximal operator of the L1 norm."""
    return values - np.clip(values, -threshold, threshold)


def project_onto_ball(perturbation: Array, norm: Norm, radius: float) -> Array:
    """Compute the Euclidean projection onto an Lp ball.

    Args:
        perturbation: Shape (C, H, W).
        norm: The ball's norm.
        radius: The ball's radius, in pixels for L0.

    Returns:
        The nearest perturbation whose norm is at most `radius`. It may be the argument itself.
    """
    if norm == "linf":
        return np.clip(perturbation, -radius, radius)
    size = compute_norm(perturbation, norm)
    if size <= radius:
        return perturbation
    if norm == "l2":
        return perturbation * (radius / size)
    if norm == "l0":
        pixel_energy = np.square(perturbation).sum(axis=0)
        is_retained = np.zeros(pixel_energy.size, dtype=bool)
        is_retained[np.argsort(-pixel_energy, axis=None)[: int(radius)]] = True
        return perturbation * is_retained.reshape(pixel_energy.shape)
    descending = np.sort(np.abs(perturbation), axis=None)[::-1]
    thresholds = (np.cumsum(descending, dtype=np.float64) - radius) / np.arange(1, perturbation.size + 1)
    return soft_threshold(perturbation, float(thresholds.max()))


def project_onto_l1_box(perturbation: Array, lower: Array, upper: Array, radius: float) -> Array:
    """Compute the exact projection onto the intersection of an L1 ball and a box.

    Every coordinate is soft-thresholded by one amount and then clipped. The L1 norm is piecewise linear in
    that threshold, with a breakpoint wherever a coordinate leaves its bound or reaches zero.

    Args:
        perturbation: Shape (C, H, W).
        lower: Lower bounds, at most 0, of the same shape.
        upper: Upper bounds, at least 0, of the same shape.
        radius: The ball's L1 radius.

    Returns:
        The projection, of the same shape.
    """
    support = np.flatnonzero(perturbation != 0)
    values = perturbation.take(support)
    magnitudes = np.abs(values)
    limits = np.where(values > 0, upper.take(support), -lower.take(support))
    threshold = 0.0
    if np.minimum(magnitudes, limits).sum() > radius:
        breakpoints = np.concatenate([magnitudes, magnitudes - limits], dtype=np.float64)
        order = np.argsort(-breakpoints)
        breakpoints, active_counts = breakpoints[order], np.cumsum(np.where(order < len(magnitudes), 1, -1))
        norms = np.concatenate([[0], np.cumsum(active_counts[:-1] * (breakpoints[:-1] - breakpoints[1:]))])
        threshold = float(np.interp(radius, norms, breakpoints))
    projection = np.zeros_like(perturbation)
    shrunk = np.maximum(magnitudes - threshold, 0)
    shrunk = np.minimum(shrunk, limits)
    projection.put(support, np.copysign(shrunk, values))
    return projection


def round_inside_ball(levels: Array, norm: Norm, radius: float) -> Array:
    """Round a perturbation to integers, approximately preserving its norm and never exceeding `radius`.

    Rounding to nearest can leave the ball, and truncation can erase a small perturbation. So this truncates,
    then rounds up the largest remainders while the norm allows.

    Args:
        levels: The perturbation in quantization steps, shape (C, H, W).
        norm: "l1" or "l2".
        radius: The ball's radius in quantization steps.

    Returns:
        Integer-valued floats of the same shape.
    """
    power = 2 if norm == "l2" else 1
    magnitudes = np.abs(levels).ravel()
    rounded = np.floor(magnitudes)
    max_total = min(float(np.sum(magnitudes**power, dtype=np.float64)) * (1 + 1e-5) + 0.5, radius**power)
    slack = max_total - float(np.sum(rounded**power, dtype=np.float64))
    remainders = magnitudes - rounded
    order = np.argsort(((1 - remainders) * 65535).astype(np.uint16), kind="stable")  # a radix sort
    order = order[: np.count_nonzero(remainders > 1e-3)]
    costs = np.cumsum(2 * rounded[order] + 1 if power == 2 else np.ones(len(order)), dtype=np.float64)
    rounded[order[: np.searchsorted(costs, slack, side="right")]] += 1
    return np.copysign(rounded.reshape(levels.shape), levels)
