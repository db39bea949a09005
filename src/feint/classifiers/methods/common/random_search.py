"""Greedy score-based random search, the optimizer of Square Attack and Sparse-RS."""

from collections.abc import Callable, Iterator
from itertools import islice

from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

REJECTIONS_PER_MOVE = 3
"""A point counts as a local minimum after this many consecutive rejections per distinct move."""
REFERENCE_HORIZON = 10_000
"""The number of steps for which the papers specify their schedules."""

NeighborSampler = Callable[[Array], Iterator[Array]]
"""Maps a point to an infinite iterator of random neighbors. All have shape (1, C, H, W)."""


def is_loss_visible(threat: Threat, targeted: bool) -> bool:
    """Return whether every model output has a finite loss. Top-k outputs can omit the target class."""
    return threat.access == "scores" or (threat.access == "top-k" and not targeted)


def get_loss(task: Task, result: QueryResult) -> float:
    """Return the loss of a single-point result: the cross-entropy if targeted, else the margin."""
    return float((result.margin if task.target is None else result.cross_entropy).item())


def run_random_search(task: Task, initial_point: Array, sample_neighbors: NeighborSampler) -> Search[None]:
    """Accept each neighbor that lowers the loss, and return at a local minimum.

    Args:
        task: The input under attack.
        initial_point: Shape (1, C, H, W).
        sample_neighbors: The proposal distribution.
    """
    channels, height, width = task.x.shape
    move_count = height * width << min(channels, 8)  # a pixel, and one of two bounds for each channel
    best_point, best_loss = initial_point, float("inf")
    candidates = iter([initial_point])
    while True:
        for candidate in candidates:
            result = yield candidate  # an unchanged point is served from the query cache
            if (loss := get_loss(task, result)) < best_loss:
                best_point, best_loss = candidate, loss
                break
        else:
            return
        candidates = islice(sample_neighbors(best_point), REJECTIONS_PER_MOVE * move_count)
