"""Sign-Flip, a decision-based Linf attack.

Chen, Zhang, Hu and Wu, "Boosting Decision-based Black-box Adversarial Attacks with Random Sign Flip",
ECCV 2020.
"""

from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.line_search import BoundaryProjector
from feint.classifiers.methods.common.sampling import CoarseGrid
from feint.classifiers.methods.common.starting_points import (
    EarlyStopping,
    find_starting_point,
    run_with_restarts,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.optim.norms import compute_norm

INITIAL_STEP_SIZE = 0.004
"""The initial decrease of the Linf radius per projection step."""
STEP_ADAPTATION_FACTOR = 1.5
"""Multiplies or divides the step size at each adaptation."""
INITIAL_FLIP_PROBABILITY = 0.001
"""The initial probability that a flip step negates a cell."""
FLIP_PROBABILITY_RANGE = (1e-4, 1e-2)
"""The limits of that probability."""
ADAPTATION_INTERVAL = 10
"""The number of steps of each kind between adaptations of the step size and the flip probability."""
MAX_STALLED_STEPS = 50
"""The number of adaptation intervals without progress after which the attack restarts."""


class SignFlip(Method):
    """Sign-Flip (decision-based): alternately shrink the perturbation and flip a few of its signs."""

    name: ClassVar[str] = "sign-flip"
    needs: ClassVar[str] = "Linf"

    reduction: int = Field(default=2, ge=1)
    """Steps are sampled at 1 / reduction of the image's resolution. Feature vectors are not reduced."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "linf"

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return run_with_restarts(
            partial(find_starting_point, task, rng), partial(self._minimize_distance, task, rng)
        )

    def _minimize_distance(self, task: Task, rng: np.random.Generator, starting_point: Array) -> Search[None]:
        x = task.x
        grid = CoarseGrid(x.shape, -(-max(x.shape[1:]) // self.reduction))
        # Dithering by under half a level makes 8-bit coordinates lose a level at different radii.
        origin = x + (rng.random(x.shape, dtype=np.float32) - 0.5) * (0.998 * task.quantization_step)
        projector = BoundaryProjector(task, rng)
        perturbation = yield from projector.project_to_boundary(starting_point - x, tolerance=1e-2)
        step_size, probability = INITIAL_STEP_SIZE, np.full(grid.shape, INITIAL_FLIP_PROBABILITY, np.float32)
        radius, early_stopping = compute_norm(perturbation, "linf"), EarlyStopping(MAX_STALLED_STEPS)
        while early_stopping.should_continue(radius):
            shrink_count = flip_count = 0
            for _ in range(ADAPTATION_INTERVAL):
                step_size = min(step_size, radius / 2)
                candidate = perturbation + grid.upsample(step_size * _sample_signs(rng, grid, 0.5))
                candidate.clip(step_size - radius, radius - step_size, out=candidate)
                if (yield (origin + candidate)[None]).fooled[0]:
                    perturbation, radius, shrink_count = candidate, radius - step_size, shrink_count + 1

                signs = _sample_signs(rng, grid, probability)
                candidate = perturbation * np.sign(grid.upsample(signs))
                if (yield (origin + candidate)[None]).fooled[0]:  # a cache hit if no sign flipped
                    perturbation, flip_count = candidate, flip_count + 1
                    probability = (probability + 1e-4 * signs).clip(*FLIP_PROBABILITY_RANGE)
            step_size *= STEP_ADAPTATION_FACTOR ** _get_adaptation_sign(shrink_count)
            probability = (probability + 1e-3 * _get_adaptation_sign(flip_count)).clip(
                *FLIP_PROBABILITY_RANGE
            )


def _sample_signs(rng: np.random.Generator, grid: CoarseGrid, probability: Array | float) -> Array:
    """Sample one sign per cell, negative with `probability`."""
    return 1 - np.float32(2) * (rng.random(grid.shape, dtype=np.float32) < probability)


def _get_adaptation_sign(success_count: int) -> int:
    """Return 1 for a success rate above 70%, -1 for one below 30%, else 0."""
    return (success_count > 0.7 * ADAPTATION_INTERVAL) - (success_count < 0.3 * ADAPTATION_INTERVAL)
