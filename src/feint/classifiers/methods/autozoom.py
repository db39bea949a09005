"""AutoZOOM, a score-based L2 attack, in its variant with a bilinear decoder.

Tu et al., "AutoZOOM: Autoencoder-based Zeroth Order Optimization Method for Attacking Black-box Neural
Networks", AAAI 2019.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Search, Task
from feint.classifiers.methods.common.gradients import GradientEstimator
from feint.classifiers.methods.common.losses import create_objective, get_margin
from feint.classifiers.methods.common.sampling import CoarseGrid, choose_grid_side
from feint.classifiers.methods.zoo import PenaltyDescent
from feint.core.arrays import Array
from feint.optim.adam import CoordinateIndex

MAX_GRID_SIDE = 32
"""The upper limit of the default `side`."""


class AutoZoom(PenaltyDescent):
    """AutoZOOM (score-based): ZOO's objective on a coarse grid, with random-direction gradient estimates."""

    name: ClassVar[str] = "autozoom"
    needs: ClassVar[str] = "scores and L2"
    rate_growth_factor: ClassVar[float] = 1.001

    side: int | None = Field(default=None, ge=1)
    """Grid cells per spatial axis. Defaults to half the image's longer side, clipped to [8, 32]."""
    directions: int = Field(default=8, ge=1)
    """Directions per gradient estimate after the first success. Earlier estimates use one."""
    width: float = Field(default=1e-3, gt=0)
    """Probe size per cell, as a fraction of the input range."""

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        grid = CoarseGrid(task.x.shape, self.side or choose_grid_side(task.x.shape, max_side=MAX_GRID_SIDE))
        estimator, objective = GradientEstimator(task, rng, self.width, grid), create_objective(get_margin)

        def estimate_gradient(
            point: Array, margin: float, has_succeeded: bool
        ) -> Search[tuple[CoordinateIndex, Array]]:
            direction_count = self.directions if has_succeeded else 1
            estimate = yield from estimator.estimate_one_sided_gradient(
                objective, point, direction_count, margin
            )
            return ..., estimate.gradient.ravel()

        return self._minimize_objective(task, rng, grid, estimate_gradient)
