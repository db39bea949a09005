"""Sparse-RS, a score-based L0 attack: random search over sets of pixels.

Croce, Andriushchenko, Singh, Flammarion and Hein, "Sparse-RS: a versatile framework for query-efficient
sparse black-box adversarial attacks", AAAI 2022.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.random_search import (
    REFERENCE_HORIZON,
    is_loss_visible,
    run_random_search,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

SCHEDULE_MILESTONES = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The steps, out of `REFERENCE_HORIZON`, after which the next divisor applies."""
SWAP_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
"""The divisor of `swap` in each phase of the schedule."""


class SparseRS(Method):
    """Sparse-RS (score-based): set eps pixels to extreme colors, and keep swaps that lower the loss."""

    name: ClassVar[str] = "sparse-rs"
    needs: ClassVar[str] = "scores (or top-k, untargeted), L0, and an eps"
    yields_quantized: ClassVar[bool] = True

    swap: float | None = Field(default=None, gt=0, le=2)
    """Twice the fraction of the perturbed pixels that the first steps replace: 0.3, or 0.1 if targeted."""
    horizon: int = Field(default=REFERENCE_HORIZON, ge=1)
    """The number of steps over which that fraction decays."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return is_loss_visible(threat, targeted) and threat.norm == "l0" and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        assert task.threat.eps is not None
        x = task.x.reshape(len(task.x), -1)
        max_pixels = min(int(task.threat.eps), x.shape[1])
        swap = self.swap or (0.3 if task.target is None else 0.1)
        while True:
            initial_point = task.x[None].copy()
            pixels = rng.choice(x.shape[1], max_pixels, replace=False)
            _set_random_colors(initial_point.reshape(x.shape), x, pixels, rng)
            phases = (
                bisect_left(SCHEDULE_MILESTONES, step * REFERENCE_HORIZON // self.horizon) for step in count()
            )
            swap_counts = (max(int(swap * max_pixels / SWAP_DIVISORS[phase]), 1) for phase in phases)
            sample_neighbors = partial(_sample_pixel_swaps, x, max_pixels, swap_counts, rng)
            yield from run_random_search(task, initial_point, sample_neighbors)


def _sample_pixel_swaps(
    x: Array, max_pixels: int, swap_counts: Iterator[int], rng: np.random.Generator, best_point: Array
) -> Iterator[Array]:
    """Yield copies of `best_point` with some pixels restored and others perturbed. `x` is (C, H * W)."""
    perturbed_pixels = np.flatnonzero((best_point.reshape(x.shape) != x).any(axis=0))
    for swap_count in swap_counts:
        candidate = best_point.copy()
        point = candidate.reshape(x.shape)
        rng.shuffle(perturbed_pixels)
        restored_pixels = perturbed_pixels[:swap_count]
        point[:, restored_pixels] = x.take(restored_pixels, axis=1)
        # A draw that hits a perturbed pixel recolors it, and a later step uses the remaining L0 budget.
        new_pixels = rng.random(max_pixels - len(perturbed_pixels) + len(restored_pixels)) * x.shape[1]
        _set_random_colors(point, x, new_pixels.astype(np.intp), rng)
        yield candidate


def _set_random_colors(point: Array, x: Array, pixels: Array, rng: np.random.Generator) -> None:
    """Set each of `pixels` in `point` to a random vertex of the color cube that differs from `x`."""
    colors = rng.random((len(x), len(pixels))) < 0.5
    point[:, pixels] = colors ^ (colors == x.take(pixels, axis=1)).all(axis=0)
