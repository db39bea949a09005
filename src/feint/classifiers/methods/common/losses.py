"""Attack losses (margin and cross-entropy), and objectives that evaluate them by querying the model."""

from collections.abc import Callable

import numpy as np

from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.classifiers.methods.common.sampling import iterate_batch_sizes
from feint.core.arrays import Array

Loss = Callable[[QueryResult], Array]
"""Maps a query result to one loss per row, shape (n,). The attack minimizes it."""
Objective = Callable[[Array], Search[Array]]
"""Queries points, shape (n, C, H, W), and returns one finite loss for each, shape (n,)."""


def get_margin(result: QueryResult) -> Array:
    return result.margin


def select_loss(task: Task) -> Loss:
    """Return the cross-entropy if targeted, else the margin: the true class's log-probability saturates."""
    return get_margin if task.target is None else lambda result: result.cross_entropy


def is_confidently_adversarial(result: QueryResult, kappa: float) -> Array:
    """Return which rows are adversarial by a margin of `kappa`. A zero margin alone may be a lost tie."""
    return result.fooled & (result.margin <= -kappa)


def compute_initial_loss(task: Task, kappa: float) -> float:
    """Return the clean margin plus `kappa`, kept positive so that it can serve as a scale."""
    return max(float(task.clean.margin[0]) + kappa, 1e-6)


def create_objective(loss: Loss) -> Objective:
    """Create an objective that evaluates `loss` with one query per point.

    Hidden and invalid values are clipped to the range of the finite values in the same batch.
    """

    def evaluate_loss(points: Array) -> Search[Array]:
        result = yield points
        losses = loss(result)
        is_known = result.valid & np.isfinite(losses)
        if is_known.all():
            return losses
        if not is_known.any():
            return np.zeros(len(points))
        return np.clip(np.where(result.valid, losses, np.inf), losses[is_known].min(), losses[is_known].max())

    return evaluate_loss


def create_smoothed_objective(loss: Loss, noise: Array) -> Objective:
    """Create an objective that averages `loss` over noisy copies, with `len(noise)` queries per point.

    Args:
        loss: The loss to smooth.
        noise: Offsets, shape (m, C, H, W). All points use the same ones, so they cancel in differences.
    """

    def evaluate_mean_loss(points: Array) -> Search[Array]:
        mean_losses: list[Array] = []
        start = 0
        for size in iterate_batch_sizes(len(points), noise.nbytes):
            result = yield (points[start : start + size, None] + noise).reshape(-1, *noise.shape[1:])
            mean_losses.append(loss(result).reshape(size, -1).mean(axis=1))
            start += size
        return np.concatenate(mean_losses)

    return evaluate_mean_loss
