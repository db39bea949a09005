"""TtBA, a decision-based L2 attack.

Wang et al., "TtBA: Two-third Bridge Approach for Decision-Based Adversarial Attack", ICML 2025. The paper's
*bridge* interpolates from the current direction (weight 0) to the boundary normal (weight 1).
"""

from functools import lru_cache, partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import (
    BOUNDARY_PROBE_WIDTH,
    compute_bisection_tolerance,
    estimate_boundary_normal,
)
from feint.classifiers.methods.common.line_search import BoundaryProjector, bisect_boundary
from feint.classifiers.methods.common.sampling import sample_gaussian
from feint.classifiers.methods.common.starting_points import (
    EarlyStopping,
    find_starting_point,
    run_with_restarts,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.optim.norms import compute_norm, normalize_l2

INITIAL_NOISE_STDS = [0.02 * attempt for attempt in range(1, 41)]
"""The noise levels that an untargeted attack tries in order to find a starting point."""
BRIDGE_WEIGHTS = (0, 0.1, 0.2, 1)
"""Interpolation knots: the largest weight of the normal that is adversarial at the current radius."""
STEP_WEIGHTS = (0, 0.9 * 0.1, 0.2 * 2 / 3, 2 / 3)
"""The weight used at each knot. A short bridge indicates high curvature, so a larger fraction is used."""
DEFAULT_FREQUENCY_COUNT = 56
"""The approximate number of probe frequencies on an image's shorter side: a quarter at 224 px."""
MAX_STALLED_STEPS = 8
"""The number of iterations without progress after which the attack restarts."""


class TtBA(Method):
    """TtBA (decision-based): rotate the perturbation toward the boundary normal, as curvature allows."""

    name: ClassVar[str] = "ttba"
    needs: ClassVar[str] = "L2"

    probes: int = Field(default=30, ge=2)
    """Probes in the first iteration. Iteration t uses √t times as many."""
    width: float = Field(default=BOUNDARY_PROBE_WIDTH, ge=1e-6, le=1)
    """Standard deviation of a probe per coordinate. On 8-bit inputs, at least one quantization step."""
    reduction: float | None = Field(default=None, ge=1)
    """Probes use the lowest 1 / reduction of the DCT frequencies on each axis. Defaults to 4 at 224 px."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "l2"

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return run_with_restarts(
            partial(_find_noisy_starting_point, task, rng), partial(self._minimize_distance, task, rng)
        )

    def _minimize_distance(self, task: Task, rng: np.random.Generator, starting_point: Array) -> Search[None]:
        x, width = task.x, max(self.width, task.quantization_step)
        reduction = self.reduction or max(min(x.shape[1:]) // DEFAULT_FREQUENCY_COUNT, 1)
        sample_offsets = partial(_sample_low_frequency_noise, rng, x.shape, width, reduction)
        projector, early_stopping = BoundaryProjector(task, rng), EarlyStopping(MAX_STALLED_STEPS)
        tolerance = compute_bisection_tolerance(width, task.distance(starting_point))
        perturbation = yield from projector.project_to_boundary(starting_point - x, tolerance=tolerance)
        for iteration in count(1):
            if not early_stopping.should_continue(distance := compute_norm(perturbation, "l2")):
                return
            probe_count = int(self.probes * iteration**0.5)
            normal = yield from estimate_boundary_normal(task, x + perturbation, sample_offsets, probe_count)
            tolerance = compute_bisection_tolerance(width, distance)
            perturbation = yield from _rotate_toward_normal(task, projector, perturbation, normal, tolerance)


def _rotate_toward_normal(
    task: Task, projector: BoundaryProjector, perturbation: Array, normal: Array, tolerance: float
) -> Search[Array]:
    """Return a boundary perturbation of no greater norm, in the plane of `perturbation` and `normal`."""
    radius, direction = compute_norm(perturbation, "l2"), normalize_l2(perturbation)

    def interpolate_direction(weight: float) -> Array:
        return radius * normalize_l2(weight * normal + (1 - weight) * direction)

    min_complement = yield from bisect_boundary(
        lambda complement: task.x + interpolate_direction(1 - complement), 0.0, 1.0, absolute=1e-3
    )
    bridge_weight = 1 - min_complement
    if bridge_weight == 0:
        return perturbation
    rotated = interpolate_direction(float(np.interp(bridge_weight, BRIDGE_WEIGHTS, STEP_WEIGHTS)))
    new_radius = yield from projector.find_minimum_radius(rotated, radius, tolerance=tolerance)
    if new_radius < radius:
        return task.clip_perturbation(projector.project_to_radius(rotated, new_radius))
    return task.clip_perturbation(interpolate_direction(bridge_weight))  # `rotated` is unverified


def _find_noisy_starting_point(task: Task, rng: np.random.Generator) -> Search[Array]:
    """If untargeted, add increasing Gaussian noise to the input before trying other starting points."""
    for noise_std in INITIAL_NOISE_STDS if task.target is None else ():
        result = yield (task.x + noise_std * rng.standard_normal(task.x.shape, dtype=np.float32))[None]
        if result.fooled[0]:
            return result.sent[0]
    return (yield from find_starting_point(task, rng))


def _sample_low_frequency_noise(
    rng: np.random.Generator, shape: tuple[int, ...], width: float, reduction: float, sample_count: int
) -> Array:
    """Sample Gaussian noise of root mean square `width` in the lowest 1 / `reduction` of the frequencies."""
    if reduction == 1:
        return sample_gaussian(rng, (sample_count, *shape)) * width
    rows, columns = _get_dct_rows(shape[1], reduction), _get_dct_rows(shape[2], reduction)
    scale = width * (rows.shape[1] / len(rows) * columns.shape[1] / len(columns)) ** 0.5
    coefficients = sample_gaussian(rng, (sample_count, shape[0], len(rows), len(columns)))
    return (scale * rows.T) @ (coefficients @ columns)


@lru_cache(maxsize=8)
def _get_dct_rows(size: int, reduction: float) -> Array:
    """Return the first `size / reduction` rows of the orthonormal DCT matrix."""
    frequencies = np.arange(max(int(size / reduction), 1))[:, None]
    rows = np.cos(np.pi * frequencies * (np.arange(size) + 0.5) / size)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
