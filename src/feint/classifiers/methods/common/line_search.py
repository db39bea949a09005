"""Line searches that reduce an adversarial perturbation: binary search for the boundary, and pruning."""

from collections.abc import Callable

import numpy as np

from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.core.arrays import LEVELS, Array
from feint.optim.norms import compute_norm, project_onto_ball

MIN_BRACKET_WIDTH = 1e-9
"""Bisection stops at this interval width, whatever its tolerances."""
MAX_REQUIRED_PIXELS = 32
"""Pruning stops after this many pixels have each proved necessary."""

Criterion = Callable[[QueryResult], bool]
"""Whether the single point of a query result is acceptable."""


def is_adversarial(result: QueryResult) -> bool:
    return bool(result.fooled[0])


def bisect_boundary(
    path: Callable[[float], Array],
    near: float,
    far: float,
    *,
    absolute: float = 0.0,
    relative: float = 0.0,
    criterion: Criterion = is_adversarial,
) -> Search[float]:
    """Locate the decision boundary along a path by binary search, with one query per iteration.

    Args:
        path: Maps a scalar parameter to a point, shape (C, H, W).
        near: Lower end of the interval.
        far: Upper end of the interval, where `criterion` is known to hold.
        absolute: Interval width at which to stop.
        relative: The same, as a fraction of the current upper end.
        criterion: The acceptance test.

    Returns:
        The smallest parameter at which `criterion` is known to hold.
    """
    while far - near > max(absolute, relative * far, MIN_BRACKET_WIDTH):
        middle = (near + far) / 2
        result = yield path(middle)[None]
        near, far = (near, middle) if criterion(result) else (middle, far)
    return far


def query_eps_projection(task: Task, point: Array) -> Search[None]:
    """Query the projection of `point` onto the eps-ball, unless it is inside by more than rounding error."""
    eps = task.threat.eps
    if eps is not None and task.distance(task.clip_and_quantize(point)) > eps * (1 - 1e-5) - 1e-6:
        yield task.project(point, eps)[None]


class BoundaryProjector:
    """Projects perturbations onto the smallest ball of the threat model's norm in which `criterion` holds."""

    def __init__(self, task: Task, rng: np.random.Generator, criterion: Criterion = is_adversarial) -> None:
        self._task = task
        self._criterion = criterion
        # Without dithering, all pixels of a shrinking 8-bit Linf box would lose a level at the same radius.
        self._dither = None
        if task.quantization_step and task.threat.norm == "linf":
            self._dither = 0.001 + 0.998 * rng.random(task.x.shape, dtype=np.float32)

    def project_to_radius(self, perturbation: Array, radius: float) -> Array:
        """Project `perturbation` onto the ball of `radius`, without a query."""
        if self._dither is None:
            return project_onto_ball(perturbation, self._task.threat.norm, radius)
        limit = np.floor(radius * LEVELS + self._dither) / LEVELS
        return np.clip(perturbation, -limit, limit)

    def find_minimum_radius(
        self,
        perturbation: Array,
        radius: float,
        *,
        tolerance: float,
        initial_reduction: float = 0.5,
        min_radius: float = 0.0,
    ) -> Search[float]:
        """Find the minimum accepted radius by exponential search, then bisection.

        Args:
            perturbation: Shape (C, H, W).
            radius: A radius at which the projection of `perturbation` is known to be accepted.
            tolerance: Relative tolerance of the result.
            initial_reduction: Fraction of `radius` that the first query removes. It doubles on acceptance.
            min_radius: Lower limit of the search.

        Returns:
            The smallest radius that is known to be accepted.
        """

        def get_point(candidate_radius: float) -> Array:
            return self._task.x + self.project_to_radius(perturbation, candidate_radius)

        reduction = initial_reduction
        while (lower := max(radius * (1 - reduction), min_radius)) < radius:
            if not self._criterion((yield get_point(lower)[None])):
                break
            radius, reduction = lower, 2 * reduction
        resolution = float(self._task.threat.norm == "l0")  # an L0 radius is an integer
        return (
            yield from bisect_boundary(
                get_point, lower, radius, absolute=resolution, relative=tolerance, criterion=self._criterion
            )
        )

    def project_to_boundary(
        self, perturbation: Array, *, tolerance: float, initial_reduction: float = 0.5
    ) -> Search[Array]:
        """Return an accepted `perturbation` projected to the radius from `find_minimum_radius`."""
        initial_radius = compute_norm(perturbation, self._task.threat.norm)
        radius = yield from self.find_minimum_radius(
            perturbation, initial_radius, tolerance=tolerance, initial_reduction=initial_reduction
        )
        return perturbation if radius == initial_radius else self.project_to_radius(perturbation, radius)


def prune_pixels(task: Task, perturbation: Array, criterion: Criterion = is_adversarial) -> Search[Array]:
    """Reset the unnecessary pixels of an accepted perturbation, in ascending order of magnitude.

    Pixels are reset in groups, whose size doubles after an accepted query and halves after a rejected one.

    Returns:
        A sparser perturbation for which `criterion` still holds, shape (C, H, W).
    """
    magnitudes = np.square(perturbation).sum(axis=0).ravel()
    pixels = np.flatnonzero(magnitudes)
    pixels, group_size, required_count = pixels[np.argsort(magnitudes[pixels])], 1, 0
    while len(pixels) and required_count < MAX_REQUIRED_PIXELS:
        pruned = perturbation.copy()
        pruned.reshape(len(perturbation), -1)[:, pixels[:group_size]] = 0
        if criterion((yield (task.x + pruned)[None])):
            perturbation, pixels, group_size = pruned, pixels[group_size:], 2 * group_size
        elif group_size > 1:
            group_size //= 2
        else:
            pixels, required_count = pixels[1:], required_count + 1
    return perturbation
