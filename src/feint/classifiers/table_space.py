"""The input space of tabular data, with per-feature bounds and frozen, integer and categorical features."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from feint.classifiers.input_space import FLOAT32_EPSILON, InputSpace, clip_and_quantize
from feint.core.arrays import Array
from feint.core.errors import import_extra
from feint.optim.norms import Norm, compute_norm, project_onto_ball

RADIUS_TOLERANCE = 1e-13
"""Relative float64 error by which integer steps may exceed a radius."""
STEP_TOLERANCE = 1e-3
"""Fraction of an integer step that is treated as rounding error."""


@dataclass(frozen=True, eq=False)
class TableSpace(InputSpace):
    """Raw rows contain every feature. Unit inputs contain the free ones, each scaled by its own range."""

    low: Array
    high: Array
    feature_names: tuple[str, ...]
    frozen_mask: Array
    """Boolean mask of the features that cannot be perturbed, shape (features,)."""
    integer_mask: Array
    """Boolean mask of the integer features, shape (features,). Their bounds are integers too."""
    categories: Mapping[int, list[Any]]
    """The values of each text or categorical feature, by feature index. Rows contain indices into them."""
    uses_data_frames: bool
    """Whether a callable model receives its batches as data frames."""
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The pandas dtypes that `to_frame` restores, by feature name."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    @cached_property
    def free_indices(self) -> Array:
        """The indices of the features that are not frozen."""
        return np.flatnonzero(~self.frozen_mask)

    @cached_property
    def unit_shape(self) -> tuple[int, ...]:
        return 1, 1, len(self.free_indices)

    @cached_property
    def is_lossless(self) -> bool:
        return False

    @cached_property
    def rounding_error(self) -> float:
        magnitudes = np.maximum(np.abs(self.low), np.abs(self.high))[self.free_indices] / self._free_ranges
        storage_error = np.finfo(self.dtype).eps * magnitudes.max(initial=0, where=~self._free_integer_mask)
        return FLOAT32_EPSILON + float(storage_error)

    @property
    def stored_format(self) -> dict[str, Any]:
        return super().stored_format | {
            "bounds": (self.low.tolist(), self.high.tolist()),
            "features": self.feature_names,
            "frozen": np.flatnonzero(self.frozen_mask).tolist(),
            "integer": np.flatnonzero(self.integer_mask).tolist(),
            "categories": {
                self.feature_names[index]: list(map(str, values)) for index, values in self.categories.items()
            },
        }

    @cached_property
    def feature_steps(self) -> Array:
        """Each free feature's integer step as a fraction of its range, or 0 if it is continuous."""
        return self._free_integer_mask / self._free_ranges

    @cached_property
    def _free_ranges(self) -> Array:
        return (self.high - self.low)[self.free_indices]

    @cached_property
    def _free_integer_mask(self) -> Array:
        return self.integer_mask[self.free_indices]

    def clip_and_quantize(self, candidates: Array, x: Array) -> Array:
        """Round each integer feature to the nearest value that does not increase the Linf norm."""
        clipped = clip_and_quantize(candidates, is_quantized=False)
        is_integer, ranges = self._free_integer_mask, self._free_ranges
        # In a partial row, the features cannot be identified.
        if not is_integer.any() or clipped.shape[-1] != len(self.free_indices):
            return clipped
        perturbations = clipped - x
        max_steps = np.floor((np.abs(perturbations).max(axis=-1, keepdims=True) + FLOAT32_EPSILON) * ranges)
        steps = np.rint(x * ranges) + np.rint(perturbations * ranges).clip(-max_steps, max_steps)
        return np.where(is_integer, (steps / ranges).clip(0, 1), clipped).astype(np.float32)

    def get_linf_radius(self, radius: float) -> Array:
        steps = np.floor(radius * self._free_ranges * (1 + RADIUS_TOLERANCE))
        continuous_radius = max(radius - self.rounding_error, 0.0)
        return np.where(self._free_integer_mask, steps / self._free_ranges, continuous_radius)

    def project_perturbation(self, perturbation: Array, norm: Norm, radius: float) -> Array:
        """Round the integer features inside the ball, and rescale the others to preserve the norm."""
        perturbation = super().project_perturbation(perturbation, norm, radius)
        if not (is_integer := self._free_integer_mask).any():
            return perturbation
        p, ranges = 2 if norm == "l2" else 1, self._free_ranges[is_integer]

        def compute_cost(steps: Array) -> Any:
            return np.sum((steps / ranges) ** p)

        exact_steps = np.abs(perturbation[0, 0, is_integer]) * ranges
        steps = np.floor(exact_steps + STEP_TOLERANCE)
        max_cost = radius**p * (1 + RADIUS_TOLERANCE)
        if compute_cost(steps) > max_cost:
            steps = np.floor(exact_steps)
        # Round up in order of decreasing remainder, while the result stays inside the ball.
        slack = max_cost - compute_cost(steps)
        min_remainder = STEP_TOLERANCE if is_integer.all() else 0.5
        for index in np.argsort(steps - exact_steps)[: np.count_nonzero(exact_steps - steps > min_remainder)]:
            if (cost := ((steps[index] + 1) ** p - steps[index] ** p) / ranges[index] ** p) <= slack:
                steps[index], slack = steps[index] + 1, slack - cost
        remaining_radius = max(compute_norm(perturbation, norm) ** p - compute_cost(steps), 0.0) ** (1 / p)
        continuous_part = perturbation * ~is_integer
        scale = max(remaining_radius / (compute_norm(continuous_part, norm) or 1.0), 1)
        result = project_onto_ball(continuous_part * scale, norm, remaining_radius)
        result[0, 0, is_integer] = np.copysign(steps / ranges, perturbation[0, 0, is_integer])
        return result

    def to_unit(self, raw: Array) -> Array:
        unit = (raw[:, self.free_indices] - self.low[self.free_indices]) / self._free_ranges
        return unit.astype(np.float32, order="C").reshape(-1, *self.unit_shape)

    def to_raw(self, unit: Array, origin: Array | None = None) -> Array:
        assert origin is not None
        free = self.free_indices
        offsets = (unit.astype(np.float64) - self.to_unit(origin[None]))[:, 0, 0] * self._free_ranges
        values = origin[free] + np.where(self._free_integer_mask, np.rint(offsets), offsets)
        rows = np.repeat(origin[None], len(unit), axis=0)
        rows[:, free] = values.clip(self.low[free], self.high[free])
        return rows

    def compute_perturbation(self, raw: Array, origin: Array) -> Array:
        difference = raw[self.free_indices].astype(np.float64) - origin[self.free_indices]
        return (difference / self._free_ranges).reshape(self.unit_shape)

    def to_frame(self, rows: Array) -> Any:
        """Convert raw rows of shape (N, features) to a data frame, decoding integers and categories."""
        pandas = import_extra("pandas", extra="tables", needed_for="a model that takes data frames")
        columns = {}
        for index, (name, column) in enumerate(zip(self.feature_names, rows.T, strict=True)):
            if index in self.categories:
                column = np.array(self.categories[index], object)[column.astype(np.intp)]
            elif self.integer_mask[index]:
                column = column.astype(np.int64)
            columns[name] = pandas.Series(column, dtype=self.dtypes.get(name))
        return pandas.DataFrame(columns)
