"""Tests of whether scores predict the labels along a ray from the clean input.

No test matches a particular defense. Each checks a property that a search needs of its scores.
"""

import math
from typing import NamedTuple

import numpy as np

from feint.classifiers.methods.auto.class_margins import estimate_margin_std, get_score_scale
from feint.classifiers.methods.auto.lp_ball import DITHER_WIDTH
from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.core.arrays import EPSILON, LEVELS, Array
from feint.optim.norms import compute_norm

BRACKET_RATIO = 1.3
"""The maximum ratio of the scales between which the margin is expected to be linear."""
FINE_BRACKET_RATIO = 1.005
"""The ratio of the scales to which the boundary is located before its labels are tested for noise."""
BOUNDARY_OFFSETS = (0.002, 0.003, 0.004, 0.005)
"""The relative offsets of that test's pairs of points. Random labels pass it at most once in 256 times."""
ROUGHNESS_BRACKET_RATIO = 1.04
"""The ratio of the scales to which the boundary is located before it is tested for roughness."""
ROUGHNESS_OFFSET = 0.01
"""The relative offset of that test's points from the bracket."""
MIN_ROUGHNESS_OFFSET = 5 / LEVELS
"""The lower bound of the offset's L2 norm, so that noise of half a level does not cross a smooth boundary."""
ROUGHNESS_PAIR_COUNT = 8
"""The number of points on each side."""
MIN_FLIP_COUNT = 2
"""The number of them with the other side's label that makes a boundary rough."""
MAX_ROUGHNESS_FRACTION = 0.5
"""The largest discontinuity that roughness explains, relative to the clean margin."""
MIN_SCALE = 0.05
"""The smallest scale at which a ray is queried."""
MAX_MEAN_INTERPOLATION_ERRORS = (0.04, 0.12, 0.22)
"""The mean error that is accepted after one, two and three midpoints, relative to the margin's change over
the bracket. A discontinuity gives 0.5."""
CURVATURE_TOLERANCE = 0.015
"""The error that curvature may explain, relative to the largest margin on the ray."""
QUANTIZATION_TOLERANCE = 3.0
"""The same for 8-bit quantization, per ratio of one level to the perturbation's L2 norm."""
MAX_MARGIN_TO_CHANGE_RATIO = 7.0
"""The upper bound of that largest margin, relative to the margin's change over the bracket."""
NOISE_TOLERANCE = 3.0
"""The error that noise and rounding may explain, in standard deviations."""
MAX_COMPONENT_CONCENTRATION = 0.05
"""Rounding averages out if no value holds more than this fraction of a bracket's squared length."""
MAX_MIDPOINT_OFFSET = 0.1
"""Otherwise, how far rounding may move a midpoint, relative to the bracket's length."""


class RayPoint(NamedTuple):
    """The model's output at `x + scale * perturbation`."""

    scale: float
    result: QueryResult
    is_crossed: bool
    """Whether the point lies beyond the ray's decision boundary."""
    margin: float
    """Positive before the boundary, and NaN where the scores do not show it."""


class Ray:
    """The points `x + scale * perturbation`, and the decision boundary on them.

    Args:
        task: The input under attack.
        perturbation: Shape (C, H, W).
        rng: Random generator.
        leaves_true_class: Whether the boundary is that of the true class, even in a targeted attack.
    """

    def __init__(
        self, task: Task, perturbation: Array, rng: np.random.Generator, leaves_true_class: bool = False
    ) -> None:
        self._task, self.perturbation, self._rng = task, perturbation, rng
        self._ignores_target = leaves_true_class and task.target is not None
        dither = rng.random(task.x.shape, np.float32) - 0.5  # makes the mean of a rounded point linear
        self._origin = task.x + task.quantization_step * DITHER_WIDTH * dither
        self._length = compute_norm(perturbation, "l2") + EPSILON
        self._max_scale = (
            math.sqrt(task.x.size) / self._length
        )  # the root mean square is then the input range
        top_scores = task.clean.scores[0, :2] / get_score_scale(task.clean)
        self._clean_margin = float(top_scores[0] - top_scores[-1])
        self._points: dict[float, RayPoint] = {}

    def query_point(self, scale: float) -> Search[RayPoint]:
        """Return the output at `scale`, with at most one query."""
        if scale not in self._points:
            result = yield (self._origin + np.float32(scale) * self.perturbation)[None]
            margin = result.margin[0]
            if self._ignores_target:
                is_true_class, scores = result.ranking[0] == self._task.label, result.scores[0]
                margin = math.nan
                if is_true_class.any() and not is_true_class.all():
                    margin = scores[is_true_class][0] - scores[~is_true_class][0]
            is_visible = result.valid[0] and math.isfinite(margin) and self._task.threat.k != 1
            margin = float(margin) / get_score_scale(self._task.clean) if is_visible else math.nan
            self._points[scale] = RayPoint(scale, result, self._is_crossed(result), margin)
        return self._points[scale]

    def bracket_boundary(
        self, scale: float, max_ratio: float = BRACKET_RATIO
    ) -> Search[tuple[RayPoint, RayPoint] | None]:
        """Return points on both sides of the boundary, or None if there are none.

        Args:
            scale: The first scale to query. The search moves outward or inward from it in growing steps.
            max_ratio: The maximum ratio of the two points' scales.
        """
        point = first = yield from self.query_point(min(scale, self._max_scale))
        previous, factor = first, BRACKET_RATIO ** (-1 if first.is_crossed else 1)
        while point.is_crossed == first.is_crossed:
            if point.scale < MIN_SCALE if first.is_crossed else point.scale >= self._max_scale:
                return None
            previous, point = point, (yield from self.query_point(min(point.scale * factor, self._max_scale)))
            factor *= factor
        inner, outer = (point, previous) if first.is_crossed else (previous, point)
        while outer.scale > 1.001 * max_ratio * inner.scale:
            middle = yield from self.query_point(math.sqrt(inner.scale * outer.scale))
            inner, outer = (inner, middle) if middle.is_crossed else (middle, outer)
        return inner, outer

    def is_margin_linear(self, inner: RayPoint, outer: RayPoint) -> Search[bool]:
        """Return whether the margin is linear across the boundary, or True if that cannot be tested.

        A margin that is locally linear and changes its sign with the label is proportional to the distance
        from the boundary. This takes at most three queries.
        """
        errors, initial_change = [], abs(inner.margin - outer.margin)
        for max_mean_error in MAX_MEAN_INTERPOLATION_ERRORS:
            middle = yield from self.query_point((inner.scale + outer.scale) / 2)
            error = abs(middle.margin - (inner.margin + outer.margin) / 2)
            if math.isnan(error) or not _is_midpoint(inner, middle, outer):
                return True
            error -= self._estimate_error_tolerance(middle, initial_change)
            errors.append(max(error, 0) / (abs(inner.margin - outer.margin) + EPSILON))
            if sum(errors) <= max_mean_error * len(errors):
                return True
            inner, outer = (inner, middle) if middle.is_crossed else (middle, outer)
        return False

    def is_boundary_rough(self, inner: RayPoint, outer: RayPoint) -> Search[bool]:
        """Return whether the labels are erratic at the boundary, and the scores no more than that explains.

        Preprocessing such as JPEG compression makes the true margin discontinuous, and the labels with it.
        A defense that keeps a smooth model's labels does not.
        """
        task = self._task
        while outer.scale > ROUGHNESS_BRACKET_RATIO * inner.scale:
            middle = yield from self.query_point((inner.scale + outer.scale) / 2)
            inner, outer = (inner, middle) if middle.is_crossed else (middle, outer)
        if abs(inner.margin - outer.margin) > MAX_ROUGHNESS_FRACTION * self._clean_margin:
            return False
        offset = max(ROUGHNESS_OFFSET * outer.scale, MIN_ROUGHNESS_OFFSET / self._length)
        flip_count = 0
        for is_crossed in (False, True) * ROUGHNESS_PAIR_COUNT:
            scale = outer.scale + offset if is_crossed else inner.scale - offset
            noise = (self._rng.random(task.x.shape, np.float32) - 0.5) / LEVELS
            result = yield (task.x + np.float32(scale) * self.perturbation + noise)[None]
            flip_count += self._is_crossed(result) != is_crossed
            if flip_count == MIN_FLIP_COUNT:
                return True
        return False

    def _is_crossed(self, result: QueryResult) -> bool:
        return bool(result.ranking[0, 0] != self._task.label if self._ignores_target else result.fooled[0])

    def is_boundary_deterministic(self, inner: RayPoint, outer: RayPoint) -> Search[bool]:
        """Return whether the points next to the boundary all have the label of their side.

        The bracket must be within `FINE_BRACKET_RATIO`, where noise that reaches the labels randomizes them.
        """
        for offset in BOUNDARY_OFFSETS:
            if (yield from self.query_point(inner.scale * (1 - offset))).is_crossed:
                return False
            if not (yield from self.query_point(outer.scale * (1 + offset))).is_crossed:
                return False
        return True

    def _estimate_error_tolerance(self, point: RayPoint, margin_change: float) -> float:
        """Return the interpolation error that curvature, quantization and noise can explain.

        Args:
            point: A midpoint.
            margin_change: The margin's change over the first bracket. It bounds the tolerance, so that a
                small discontinuity is found where the scores are otherwise flat.
        """
        task = self._task
        margins = [self._clean_margin, *(other.margin for other in self._points.values())]
        reference_margin = min(float(np.nanmax(np.abs(margins))), MAX_MARGIN_TO_CHANGE_RATIO * margin_change)
        relative_step = task.quantization_step / (point.scale * self._length)
        fraction = CURVATURE_TOLERANCE + QUANTIZATION_TOLERANCE * relative_step
        return fraction * reference_margin + NOISE_TOLERANCE * estimate_margin_std(task, point.result)


def _is_midpoint(inner: RayPoint, middle: RayPoint, outer: RayPoint) -> bool:
    """Whether rounding has left `middle` halfway between the others, exactly or on average."""
    start, end = inner.result.sent, outer.result.sent
    squared_lengths = np.square(end - start)
    squared_offset = np.square(middle.result.sent - (start + end) / 2).sum()
    return bool(
        squared_lengths.max() < MAX_COMPONENT_CONCENTRATION * squared_lengths.sum()
        or squared_offset < MAX_MIDPOINT_OFFSET**2 * squared_lengths.sum()
    )
