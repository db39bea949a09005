"""The input space: layout, bounds and 8-bit quantization.

*Raw* inputs have the user's shape, dtype and range. Attacks work on *unit* inputs: float32, CHW, in [0, 1].
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from feint.core.arrays import LEVELS, Array, round_eps_to_level
from feint.core.errors import FeintError
from feint.optim.norms import Norm, project_onto_ball, round_inside_ball

Layout = Literal["chw", "hwc", "hw", "flat"]

MAX_INPUT_ELEMENTS = 50_000_000
"""Maximum number of elements in one input."""
BOUNDS_TOLERANCE = 1e-6
"""Distance outside the bounds, relative to their magnitude, that counts as float32 rounding error."""
FLOAT32_EPSILON = 1.2e-7
"""The float32 machine epsilon, rounded up."""
LEVEL_COUNT_TOLERANCE = 1e-7
"""Relative error by which a radius of k/255 may fall short after conversion to float32."""
QUANTIZED_RADIUS_MARGIN = 1e-6
"""Fraction by which a projection shrinks the radius before 8-bit rounding."""
FLOAT_RADIUS_MARGIN = 1e-5
"""Fraction by which a projection shrinks the radius for float inputs."""
TRUNCATION_OFFSET = 1e-3
"""Added to the 8-bit scale factor so that truncation to uint8 yields the nearest level."""
# Zero-dimensional arrays avoid a scalar conversion in each call of `clip_and_quantize`.
_ZERO, _ONE, _LEVELS = (np.array(value, dtype=np.float32) for value in (0, 1, LEVELS))


@dataclass(frozen=True)
class InputSpace:
    """The shape, dtype, layout and bounds of one raw input. The bounds are scalars, except in a table."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    layout: Layout
    low: Any
    high: Any

    @cached_property
    def unit_shape(self) -> tuple[int, ...]:
        """The shape of a unit input. A flat vector of length D has the shape (1, 1, D)."""
        if self.layout == "hwc":
            return (self.shape[2], *self.shape[:2])
        return (1,) * (3 - len(self.shape)) + self.shape

    @cached_property
    def is_quantized(self) -> bool:
        return self.dtype == np.uint8

    @cached_property
    def feature_steps(self) -> Array:
        """Each feature's integer step as a fraction of its range. Empty unless the inputs are tabular."""
        return np.zeros(0)

    @cached_property
    def is_lossless(self) -> bool:
        """Whether the round trip from raw to unit inputs is exact."""
        return self.is_quantized or (self.dtype == np.float32 and (self.low, self.high) == (0, 1))

    @cached_property
    def rounding_error(self) -> float:
        """The maximum floating-point error of a coordinate, as a fraction of the range."""
        return FLOAT32_EPSILON * max(1, max(abs(self.low), abs(self.high)) / (self.high - self.low))

    @property
    def stored_format(self) -> dict[str, Any]:
        """The JSON description that a run stores."""
        return {
            "shape": self.shape,
            "dtype": self.dtype.name,
            "layout": self.layout,
            "bounds": (self.low, self.high),
        }

    def clip_and_quantize(self, candidates: Array, x: Array) -> Array:
        """Return the nearest valid unit inputs to `candidates`, shape (..., C, H, W), for the clean `x`."""
        return clip_and_quantize(candidates, self.is_quantized)

    def get_linf_radius(self, radius: float) -> Any:
        """Return the largest coordinate change that stays within a Linf `radius` after rounding."""
        return count_levels(radius) / LEVELS if self.is_quantized else max(radius - self.rounding_error, 0.0)

    def project_perturbation(self, perturbation: Array, norm: Norm, radius: float) -> Array:
        """Project a perturbation into a ball, such that it stays inside after rounding.

        Args:
            perturbation: Shape (C, H, W), as a fraction of the range.
            norm: `"l1"` or `"l2"`.
            radius: The ball's radius, as a fraction of the range.
        """
        if self.is_quantized:
            levels = project_onto_ball(perturbation, norm, radius * (1 - QUANTIZED_RADIUS_MARGIN)) * LEVELS
            return round_inside_ball(levels, norm, radius * LEVELS) / LEVELS
        # Rounding errors are independent, so their sum is far below its worst case.
        error = self.rounding_error * (perturbation.size**0.5 if norm == "l1" else 2)
        return project_onto_ball(perturbation, norm, max(radius * (1 - FLOAT_RADIUS_MARGIN) - error, 0.0))

    def to_unit(self, raw: Array) -> Array:
        """Convert raw inputs of shape (N, *shape) to unit inputs of shape (N, C, H, W)."""
        if self.layout == "hwc":
            raw = raw.transpose(0, 3, 1, 2)
        unit: Array = raw.astype(np.float32 if self.is_lossless else np.float64, order="C")
        if self.low:
            unit -= self.low
        unit /= self.high - self.low
        return unit.astype(np.float32, copy=False).reshape(-1, *self.unit_shape)

    def to_raw(self, unit: Array, origin: Array | None = None) -> Array:
        """Convert unit inputs of shape (N, C, H, W) to raw inputs of shape (N, *shape).

        Args:
            unit: Clipped and quantized unit inputs.
            origin: The raw clean input, to which the perturbations are added. Required unless `is_lossless`.
        """
        if self.is_quantized:
            return self._restore_layout((unit * np.float32(LEVELS + TRUNCATION_OFFSET)).astype(np.uint8))
        if self.is_lossless:
            return self._restore_layout(unit)
        assert origin is not None
        perturbations = self._restore_layout(unit.astype(np.float64) - self.to_unit(origin[None]))
        return np.clip(origin + perturbations * (self.high - self.low), self.low, self.high).astype(
            self.dtype
        )

    def compute_perturbation(self, raw: Array, origin: Array) -> Array:
        """Return `raw - origin` for one input: float64, shape (C, H, W), as a fraction of the range."""
        difference = (raw.astype(np.float64) - origin) / (self.high - self.low)
        return difference.transpose(2, 0, 1) if self.layout == "hwc" else difference.reshape(self.unit_shape)

    def _restore_layout(self, batch: Array) -> Array:
        if self.layout != "hwc":
            return batch.reshape(-1, *self.shape)
        return np.stack(list(batch.swapaxes(0, 1)), axis=-1)  # faster than a transposed copy


def infer_input_space(
    shape: tuple[int, ...], dtype: np.dtype[Any], layout: Layout | None, bounds: Any
) -> InputSpace:
    """Validate the format of images or vectors, and return their space.

    Args:
        shape: The shape of one raw input.
        dtype: uint8, float32 or float64.
        layout: None infers it from `shape`.
        bounds: `(low, high)`. None means (0, 255) for uint8 and (0, 1) for floats.
    """
    if dtype not in (np.uint8, np.float32, np.float64):
        raise FeintError(f"the inputs are {dtype}; convert them to uint8 (8-bit images), float32 or float64")
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise FeintError(
            f"one input has the shape {shape}, more than {MAX_INPUT_ELEMENTS:,} values; resize the inputs "
            "to the model's size (for image files: feint.Data(inputs, size=...), or --size)"
        )
    limits = np.asarray(bounds if bounds is not None else (0, 255 if dtype == np.uint8 else 1), object)
    is_pair = limits.shape == (2,) and all(map(np.isscalar, limits))
    if not (is_pair and -np.inf < limits[0] < limits[1] < np.inf):
        raise FeintError(f"bounds is {bounds!r}; pass two numbers, the minimum and the maximum input value")
    if dtype == np.uint8 and tuple(limits) != (0, 255):
        raise FeintError(f"bounds is {bounds!r}, but uint8 inputs span 0 to 255; omit bounds")
    return InputSpace(shape, dtype, _resolve_layout(shape, layout), *map(float, limits))


def _resolve_layout(shape: tuple[int, ...], layout: Layout | None) -> Layout:
    if not 1 <= len(shape) <= 3 or 0 in shape:
        raise FeintError(
            f"one input has the shape {shape}; pass a batch of vectors or images, with the batch axis first"
        )
    candidates: list[Layout] = ["flat"] if len(shape) == 1 else ["hw"] if len(shape) == 2 else ["chw", "hwc"]
    if layout is not None and layout not in candidates:
        raise FeintError(f"layout is {layout!r}, but an input of shape {shape} is {' or '.join(candidates)}")
    if layout is not None or len(candidates) == 1:
        return layout or candidates[0]
    for channel_counts in ((1, 3), (2, 4)):
        may_be_chw, may_be_hwc = shape[0] in channel_counts, shape[2] in channel_counts
        if may_be_chw != may_be_hwc:
            return "chw" if may_be_chw else "hwc"
        if may_be_chw:
            break
    raise FeintError(
        f"cannot infer the channel axis of inputs of shape {shape}; "
        "set layout to 'chw' or 'hwc' (feint.Data(inputs, layout=...), or --layout)"
    )


def clip_and_quantize(candidates: Array, is_quantized: bool) -> Array:
    """Return a float32 copy of `candidates`, clipped to [0, 1] and optionally rounded to 8-bit levels."""
    result = candidates.astype(np.float32, order="C", copy=False).clip(_ZERO, _ONE)
    if is_quantized:
        result *= _LEVELS
        np.rint(result, out=result)
        result /= _LEVELS
    return result


def clip_rounding_error(values: Array, low: Any, high: Any) -> Array:
    """Return a copy of `values` in which those within rounding error outside `low` to `high` are clipped."""
    clipped = values.clip(low, high).astype(values.dtype)
    tolerance = BOUNDS_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
    return np.where(np.abs(clipped - values) <= tolerance, clipped, values)


def count_levels(radius: float) -> int:
    """Return the number of 8-bit levels within a Linf `radius`: 8 for `8 / 255`, also in float32."""
    return int(radius * LEVELS * (1 + LEVEL_COUNT_TOLERANCE))


def resolve_eps(eps: float, norm: Norm, is_quantized: bool) -> float:
    """Return k/255 if `eps` is a truncated decimal form of it, such as 0.0078 for 2/255, and otherwise `eps`.

    Args:
        eps: Radius as a fraction of the input range.
        norm: Only a Linf radius is quantized to levels.
        on_grid: Whether the inputs are 8-bit. Float inputs can use any radius exactly.
    """
    return round_eps_to_level(eps) if is_quantized and norm == "linf" else eps
