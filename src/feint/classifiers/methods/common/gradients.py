"""Gradient estimators: the NES gradient, the ZO-ADMM gradient, and the normal of a decision boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feint.classifiers.methods.base import Search, Task
from feint.classifiers.methods.common.losses import Objective
from feint.classifiers.methods.common.sampling import (
    CoarseGrid,
    iterate_batch_sizes,
    sample_gaussian,
    sample_unit_sphere,
)
from feint.core.arrays import LEVELS, Array
from feint.optim.norms import compute_norm, normalize_l2, project_onto_ball

MAX_PROBE_WIDTH = 0.5
"""The upper limit of an adaptive probe width, as a fraction of the input range."""
PROBE_WIDTH_DECAY_FACTOR = 0.9
"""Scales a widened probe back after each estimate in which the loss varied."""
MIN_PROBE_LEVELS = 0.6
"""The minimum probe width on 8-bit inputs, in quantization steps."""
MIN_COARSE_PROBE_LEVELS = 1.5
"""The same on a coarse grid, where interpolation attenuates the probe."""
BOUNDARY_PROBE_WIDTH = 3e-4
"""The default standard deviation per coordinate of a boundary probe: well above float32 rounding error."""

GradientOracle = Callable[[Array], Search[tuple[float, Array]]]
"""Maps one point to the margin and its gradient, from the model itself or from a substitute."""


@dataclass(frozen=True)
class GradientEstimate:
    """A zeroth-order estimate from m random directions in d dimensions."""

    gradient: Array
    """Unbiased for a linear loss. Its cosine with the true gradient is only about sqrt(m / (m + d))."""
    mean_loss: float
    """The mean loss of the probes."""
    direction_count: int

    @property
    def true_norm(self) -> float:
        """The estimated L2 norm of the true gradient, corrected for the sampling noise."""
        noise_factor = (1 + (self.gradient.size + 1) / self.direction_count) ** 0.5
        return compute_norm(self.gradient, "l2") / noise_factor


class AdaptiveProbeWidth:
    """A probe size per coordinate that is at least `minimum` and doubles while the loss is constant."""

    def __init__(self, requested: float, minimum: float) -> None:
        self.requested = requested
        self._minimum = minimum
        self._multiplier = 1.0

    @property
    def value(self) -> float:
        return max(self.requested, self._minimum) * self._multiplier

    def update_multiplier(self, is_loss_constant: bool) -> None:
        """Adapt the width to whether all probes of the last estimate had the same loss."""
        if not is_loss_constant:
            self._multiplier = max(self._multiplier * PROBE_WIDTH_DECAY_FACTOR, 1.0)
        else:  # reset at the limit, because a probe that is too wide is also uninformative
            self._multiplier = self._multiplier * 2 if self.value * 2 <= MAX_PROBE_WIDTH else 1.0


class GradientEstimator:
    """Estimates the gradient of a loss by finite differences along random directions.

    Args:
        task: The input under attack.
        rng: Source of the directions.
        width: Root mean square of a probe per coordinate, as a fraction of the input range.
        grid: The space of the directions and the gradient. Defaults to the input's own resolution.
    """

    def __init__(
        self, task: Task, rng: np.random.Generator, width: float, grid: CoarseGrid | None = None
    ) -> None:
        self._task = task
        self._rng = rng
        self._grid = grid or CoarseGrid(task.x.shape)
        min_levels = MIN_COARSE_PROBE_LEVELS if self._grid.is_coarse else MIN_PROBE_LEVELS
        self.width = AdaptiveProbeWidth(width, minimum=task.quantization_step * min_levels)

    def estimate_nes_gradient(
        self, objective: Objective, center: Array, pair_count: int
    ) -> Search[GradientEstimate]:
        """Estimate the NES gradient by antithetic Gaussian sampling (Ilyas et al., 2018, Algorithm 1).

        Args:
            objective: The loss, evaluated at `2 * pair_count` probes.
            center: Current iterate, shape (C, H, W).
            pair_count: Number of antithetic pairs.

        Returns:
            An estimate whose gradient has the grid's shape.
        """
        center, shape = self._task.clip_and_quantize(center), self._grid.shape
        weighted_sum = np.zeros(shape, np.float32)
        squared_norm, loss_sum, is_loss_constant = 0.0, 0.0, True
        for size in iterate_batch_sizes(pair_count, 2 * center.nbytes):
            offsets = self._scale_directions(sample_gaussian(self._rng, (size, *shape)), 1.0)
            upsampled, probes = self._grid.upsample(offsets), np.empty((2 * size, *center.shape), np.float32)
            np.add(center, upsampled, out=probes[:size])
            np.subtract(center, upsampled, out=probes[size:])
            losses = yield from objective(probes)
            differences = (losses[:size] - losses[size:]) / 2
            weighted_sum += _sum_weighted_offsets(differences, offsets)
            squared_norm += float(np.vdot(offsets, offsets))
            loss_sum += float(losses.sum())
            is_loss_constant = is_loss_constant and not differences.any()
        self.width.update_multiplier(is_loss_constant)
        return _create_estimate(weighted_sum, squared_norm, loss_sum / (2 * pair_count), pair_count)

    def estimate_one_sided_gradient(
        self, objective: Objective, center: Array, direction_count: int, center_loss: float | None = None
    ) -> Search[GradientEstimate]:
        """Estimate the gradient by forward differences on a sphere, as ZO-ADMM and AutoZOOM do.

        Args:
            objective: The loss, evaluated at `direction_count` probes.
            center: Current iterate, shape (C, H, W).
            direction_count: Number of random directions.
            center_loss: The loss at `center`. By default the baseline is the mean loss of the probes, which
                requires two probes and cancels the offset that curvature and clipping add to all of them.

        Returns:
            An estimate whose gradient has the grid's shape.
        """
        center, shape = self._task.clip_and_quantize(center), self._grid.shape
        weighted_sum, offset_sum, squared_norm = np.zeros(shape, np.float32), np.zeros(shape, np.float32), 0.0
        losses: list[Array] = []
        for size in iterate_batch_sizes(direction_count, center.nbytes):
            directions = sample_unit_sphere(self._rng, (size, *shape))
            offsets = self._scale_directions(directions, self._grid.size**0.5)
            losses.append((yield from objective(center + self._grid.upsample(offsets))))
            # Subtracting a baseline before summing avoids cancellation in float32.
            baseline = losses[0][0] if center_loss is None else center_loss
            weighted_sum += _sum_weighted_offsets(losses[-1] - baseline, offsets)
            offset_sum += offsets.sum(axis=0)
            squared_norm += float(np.vdot(offsets, offsets))
        differences = np.concatenate(losses) - baseline
        if center_loss is None:
            weighted_sum -= float(differences.mean()) * offset_sum
            squared_norm *= 1 - 1 / direction_count
        self.width.update_multiplier(is_loss_constant=not differences.any())
        mean_loss = float(differences.mean() + baseline)
        return _create_estimate(weighted_sum, squared_norm, mean_loss, direction_count)

    def _scale_directions(self, directions: Array, factor: float) -> Array:
        """Scale `directions` to the probe width in place, and quantize them as the engine will."""
        if self._task.quantization_step and not self._grid.is_coarse:
            directions *= factor * self.width.value * LEVELS
            np.rint(directions, out=directions)
            directions /= LEVELS
        else:
            directions *= factor * self.width.value
        return directions


def _create_estimate(
    weighted_sum: Array, squared_norm: float, mean_loss: float, direction_count: int
) -> GradientEstimate:
    """Divide by the offsets' squared norm per coordinate: ZO-ADMM's d / (nu Q) and NES's 1 / (n sigma)."""
    scale = weighted_sum.size / squared_norm if squared_norm else 0.0
    return GradientEstimate(weighted_sum * scale, mean_loss, direction_count)


def _sum_weighted_offsets(weights: Array, offsets: Array) -> Array:
    return np.dot(weights.astype(np.float32), offsets.reshape(len(offsets), -1)).reshape(offsets.shape[1:])


def compute_bisection_tolerance(probe_width: float, distance: float) -> float:
    """Return the relative tolerance at which probes straddle a boundary at the L2 `distance`."""
    return probe_width / max(3 * distance, 100 * probe_width)


def estimate_boundary_normal(
    task: Task, point: Array, sample_offsets: Callable[[int], Array], probe_count: int
) -> Search[Array]:
    """Estimate the normal of the decision boundary from labels, with `probe_count` queries.

    Args:
        task: The input under attack.
        point: A point on the boundary, shape (C, H, W).
        sample_offsets: Maps n to a new array of random probe offsets, shape (n, C, H, W).
        probe_count: Number of probes.

    Returns:
        A unit vector toward the adversarial side, or zero. Shape (C, H, W).
    """
    center = task.clip_and_quantize(point)
    offset_sums, adversarial_count = np.zeros((2, center.size), np.float32), 0
    for size in iterate_batch_sizes(probe_count, center.nbytes):
        candidates = sample_offsets(size)
        candidates += center
        result = yield candidates
        # Clipping and quantization move a probe, so use the queried points.
        side_masks = np.array([result.fooled, ~result.fooled], np.float32)
        offset_sums += side_masks @ np.subtract(result.sent, center, out=candidates).reshape(size, -1)
        adversarial_count += int(np.count_nonzero(result.fooled))
    # These weights subtract the mean sign (HopSkipJump's baseline), unless all probes agree.
    weights = np.array([max(probe_count - adversarial_count, 1), -max(adversarial_count, 1)], np.float32)
    return normalize_l2((weights @ offset_sums).reshape(center.shape))


def query_model_gradient(point: Array) -> Search[tuple[float, Array]]:
    """The white-box `GradientOracle`. Costs one query."""
    result = yield point[None]
    return float(result.margin[0]), result.gradient[0]


def take_projected_step(
    task: Task, perturbation: Array, gradient: Array, step_size: float, radius: float
) -> Array:
    """Take one step of projected steepest descent in the threat model's norm, Linf or L2.

    Returns:
        The new perturbation, within `radius` and the input bounds but not quantized. Shape (C, H, W).
    """
    step = step_size * (np.sign(gradient) if task.threat.norm == "linf" else normalize_l2(gradient))
    return project_onto_ball(task.clip_perturbation(perturbation - step), task.threat.norm, radius)
