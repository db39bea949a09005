"""ADBA-md, a decision-based Linf attack that compares sign patterns without locating their boundaries.

Wang et al., "ADBA: Approximation Decision Boundary Approach for Black-Box Adversarial Attacks", AAAI 2025.
"""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.line_search import BoundaryProjector
from feint.classifiers.methods.common.starting_points import (
    EarlyStopping,
    find_starting_point,
    run_with_restarts,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

MAX_COMPARISON_ROUNDS = 8
"""The maximum number of radii at which two patterns are compared."""
MIN_ROUNDS_BEFORE_TIE = 5
"""The first round in which a comparison can end as a tie."""
TIE_TOLERANCE = 2e-4
"""The width of the radius interval at which a comparison is a tie."""
MAX_UNVERIFIED_SPLITS = 15
"""The number of blocks split in search of a first adversarial vertex, before using a starting point."""
RADIUS_TOLERANCE = 1e-4
"""The relative tolerance of the line search after each sweep."""

_RADIUS_FRACTIONS = np.linspace(0, 1, 601)
_BOUNDARY_CDF = 0.0313 / 2.066 / (1.134 - _RADIUS_FRACTIONS) ** 2.066 + 0.168 * _RADIUS_FRACTIONS
"""The integral of the paper's density of a new pattern's boundary, by fraction of the current radius."""


class ADBA(Method):
    """ADBA (decision-based): flip ever smaller blocks of a sign pattern, comparing two flips at a time."""

    name: ClassVar[str] = "adba"
    needs: ClassVar[str] = "Linf, untargeted"

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "linf" and not targeted

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        projector = BoundaryProjector(task, rng)
        yield from _optimize_pattern(task.x, projector, np.ones_like(task.x), 1.0, is_verified=False)
        yield from run_with_restarts(
            partial(find_starting_point, task, rng), partial(_optimize_from_point, task, projector)
        )


def _optimize_from_point(task: Task, projector: BoundaryProjector, starting_point: Array) -> Search[None]:
    """Start from the Linf vertex beyond `starting_point` if it is adversarial, else from the point itself."""
    perturbation, radius = starting_point - task.x, task.distance(starting_point)
    signs = np.copysign(1, perturbation)
    result = yield (task.x + radius * signs)[None]
    pattern = signs if result.fooled[0] else perturbation
    yield from _optimize_pattern(task.x, projector, pattern, radius, is_verified=True)


def _optimize_pattern(
    x: Array, projector: BoundaryProjector, pattern: Array, radius: float, is_verified: bool
) -> Search[None]:
    """Sweep over all blocks until `radius` stalls. `is_verified`: `pattern` is adversarial at `radius`."""
    early_stopping = EarlyStopping(max_stalled_steps=1)
    while early_stopping.should_continue(radius):
        for split_index, (start, middle, stop) in enumerate(_iterate_block_splits(pattern.size)):
            if not is_verified and split_index == MAX_UNVERIFIED_SPLITS:
                break
            pair = np.array([pattern, pattern])
            flat_pair = pair.reshape(2, -1)
            flat_pair[0, start:middle] *= -1
            flat_pair[1, middle:stop] *= -1
            best_index, radius = yield from _compare_patterns(x, projector, pair, radius)
            if best_index is not None:
                pattern, is_verified = pair[best_index], True
        if not is_verified:
            return
        # Comparisons give only an upper bound, which stops decreasing near the optimal pattern.
        radius = yield from projector.find_minimum_radius(pattern, radius, tolerance=RADIUS_TOLERANCE)


def _iterate_block_splits(size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the (start, middle, stop) indices of a breadth-first binary partition of `size` coordinates."""
    for depth in range(max((size - 1).bit_length(), 1)):
        for block in range(2**depth):
            # Each half is a block of the next depth, so every coordinate is eventually flipped alone.
            start, middle, stop = ((2 * block + offset) * size >> (depth + 1) for offset in range(3))
            if stop - start > 1 or depth == 0:
                yield start, middle, stop


def _compare_patterns(
    x: Array, projector: BoundaryProjector, pair: Array, radius: float
) -> Search[tuple[int | None, float]]:
    """Find which pattern of `pair`, shape (2, C, H, W), is adversarial at the smaller radius.

    Returns:
        Its index, or None if neither is adversarial at `radius`, and an upper bound on the best radius.
    """
    is_adversarial = (yield x + projector.project_to_radius(pair, radius)).fooled.tolist()
    if not all(is_adversarial):
        return is_adversarial.index(True) if any(is_adversarial) else None, radius
    low, high = 0.0, 1.0
    for round_number in range(1, MAX_COMPARISON_ROUNDS + 1):
        median_cdf = np.interp((low, high), _RADIUS_FRACTIONS, _BOUNDARY_CDF).mean()
        median = float(np.interp(median_cdf, _BOUNDARY_CDF, _RADIUS_FRACTIONS))
        is_adversarial = (yield x + projector.project_to_radius(pair, median * radius)).fooled.tolist()
        if is_adversarial[0] != is_adversarial[1]:
            return is_adversarial.index(True), median * radius
        low, high = (low, median) if is_adversarial[0] else (median, high)
        if round_number >= MIN_ROUNDS_BEFORE_TIE and (high - low) * radius <= TIE_TOLERANCE:
            break
    return 0, high * radius
