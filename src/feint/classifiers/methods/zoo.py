"""ZOO, a score-based L2 attack: the C&W objective with coordinate-wise central differences.

Chen, Zhang, Sharma, Yi and Hsieh, "ZOO: Zeroth Order Optimization based Black-box Attacks to Deep Neural
Networks without Training Substitute Models", AISec 2017.
"""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import AdaptiveProbeWidth
from feint.classifiers.methods.common.line_search import query_eps_projection
from feint.classifiers.methods.common.losses import (
    compute_initial_loss,
    create_objective,
    get_margin,
    is_confidently_adversarial,
)
from feint.classifiers.methods.common.sampling import CoarseGrid, sample_gaussian
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.optim.adam import Adam, CoordinateIndex
from feint.optim.finite_differences import compute_difference_quotients, create_probes, split_into_chunks
from feint.optim.norms import compute_norm

INITIAL_LEARNING_RATE = 0.01
"""The default `rate` at the first step."""
MAX_LEARNING_RATE = 0.2
"""The upper limit of the default `rate`."""
INITIAL_NORM_WEIGHT = 0.25
"""The initial weight of the squared norm, relative to its value at a linear model's optimum."""
NORM_WEIGHT_GROWTH_FACTOR = 1.02
"""Multiplies that weight after an adversarial iterate."""
NORM_WEIGHT_DECAY_DIVISOR = 1.005
"""Divides that weight after any other iterate."""
SHRINK_FACTOR = 0.99
"""Scales the perturbation while it is adversarial."""

PartialGradientEstimator = Callable[[Array, float, bool], Search[tuple[CoordinateIndex, Array]]]
"""Maps a point, its margin and whether any iterate has succeeded to cell indices and partial derivatives."""


class PenaltyDescent(Method):
    """The base of ZOO and AutoZOOM: Adam on the C&W objective, |delta|² + c * max(margin, -kappa)."""

    rate_growth_factor: ClassVar[float]
    """Multiplies the default learning rate at each step before the first success."""

    rate: float | None = Field(default=None, gt=0)
    """Adam's learning rate until the first success. By default it grows from 0.01 to 0.2."""
    c: float | None = Field(default=None, gt=0)
    """Weight of the margin. By default it is adapted to keep the iterates near the decision boundary."""
    kappa: float = Field(default=0.0, ge=0)
    """Confidence: the margin by which the iterates must be adversarial."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm == "l2"

    def _minimize_objective(
        self,
        task: Task,
        rng: np.random.Generator,
        grid: CoarseGrid,
        estimate_gradient: PartialGradientEstimator,
    ) -> Search[None]:
        x, initial_loss = task.x, compute_initial_loss(task, self.kappa)
        low, high = (bound.ravel() for bound in grid.compute_bounds(x))
        cells, adam = np.zeros(grid.size, np.float32), Adam((grid.size,))
        best_distortion, norm_weight = math.inf, INITIAL_NORM_WEIGHT
        rate, epochs = self.rate or INITIAL_LEARNING_RATE, 0.0
        while True:
            perturbation = task.clip_perturbation(grid.upsample(cells.reshape(grid.shape)))
            result = yield (x + perturbation)[None]
            yield from query_eps_projection(task, x + perturbation)
            if is_confidently_adversarial(result, self.kappa)[0]:
                # Only |delta|² has a nonzero gradient here, so no probes are required.
                best_distortion = min(best_distortion, compute_norm(perturbation, "l2") ** 2)
                norm_weight = min(norm_weight * NORM_WEIGHT_GROWTH_FACTOR, 1)
                cells *= SHRINK_FACTOR
                continue
            has_succeeded = best_distortion < math.inf
            indices, gradient = yield from estimate_gradient(
                x + perturbation, float(result.margin[0]), has_succeeded
            )
            if has_succeeded:
                norm_weight /= NORM_WEIGHT_DECAY_DIVISOR
                epochs += len(gradient) / grid.size
                rate = min(rate, (best_distortion / x.size / (1 + epochs)) ** 0.5)
            elif self.rate is None:
                rate = min(rate * self.rate_growth_factor, MAX_LEARNING_RATE)
            # At a linear model's optimum, c = 2 |delta|² / margin. It is infinite until the first success.
            inverse_c = 1 / self.c if self.c else norm_weight * initial_loss / (2 * best_distortion)
            gradient = gradient + 2 * inverse_c * grid.downsample_gradient(perturbation).ravel()[indices]
            if not gradient.any():  # a random walk on plateaus, small enough that any real gradient dominates
                gradient = 1e-9 * sample_gaussian(rng, gradient.shape)
            step = rate * adam.compute_direction(gradient, indices)
            cells[indices] = np.clip(cells[indices] - step, low[indices], high[indices])


class Zoo(PenaltyDescent):
    """ZOO (score-based): coordinate-wise Adam on finite differences of the C&W objective."""

    name: ClassVar[str] = "zoo"
    needs: ClassVar[str] = "scores and L2"
    rate_growth_factor: ClassVar[float] = 1.4

    coordinates: int = Field(default=128, ge=1)
    """Coordinates per step, at two queries each."""
    h: float = Field(default=1e-3, gt=0)
    """Finite-difference step, as a fraction of the input range."""
    side: int = Field(default=32, ge=1)
    """Maximum number of grid cells per spatial axis. Larger images use an upsampled perturbation."""

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        grid, objective = CoarseGrid(task.x.shape, self.side), create_objective(get_margin)
        width = AdaptiveProbeWidth(self.h, minimum=task.quantization_step * (2 if grid.is_coarse else 1))
        coordinate_batches, origin = self._sample_coordinates(grid.size, rng), np.zeros(grid.size, np.float32)

        def estimate_gradient(
            point: Array, margin: float, has_succeeded: bool
        ) -> Search[tuple[CoordinateIndex, Array]]:
            center, indices = task.clip_and_quantize(point), next(coordinate_batches)
            low, high = (bound.ravel()[indices] for bound in grid.compute_bounds(center))
            gradient = np.empty(len(indices), np.float32)
            for chunk in split_into_chunks(len(indices), center.nbytes):
                offsets = create_probes(origin, indices[chunk], width.value, low[chunk], high[chunk])
                losses = yield from objective(center + grid.upsample(offsets.reshape(-1, *grid.shape)))
                gradient[chunk] = compute_difference_quotients(losses, offsets, indices[chunk])
            width.update_multiplier(is_loss_constant=not gradient.any())
            return indices, gradient

        return self._minimize_objective(task, rng, grid, estimate_gradient)

    def _sample_coordinates(self, size: int, rng: np.random.Generator) -> Iterator[Array]:
        """Yield batches of coordinate indices, sampled without replacement within each epoch."""
        while True:
            yield from np.split(rng.permutation(size), range(self.coordinates, size, self.coordinates))
