"""Match a model's declared tensors: input dtype, layout, shape and normalization, and the score output."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feint.classifiers.data.base import InputSpec
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.config import Model
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import LEVELS, Array
from feint.core.errors import FeintError

DynamicShape = list[int | None]
"""A shape with None for each dynamic axis."""

UNIT_RANGE_TOLERANCE = 0.02
"""How far a calibrated input range may extend beyond [0, 1] and still count as that range."""
SCORE_KEYS = ("logits", "scores", "probabilities", "probs")
"""The names that identify the scores among a model's outputs, in order of preference."""


def parse_shape(shape: Sequence[Any]) -> DynamicShape:
    """Parse a declared shape, in which a dynamic axis is a name, -1 or None."""
    return [size if isinstance(size, int) and size > 0 else None for size in shape]


def infer_input_spec(shape: Sequence[Any], layout: str | None) -> InputSpec:
    """Infer the image size and channel count, or the feature count, from a declared shape.

    Args:
        shape: The model's input shape, batch axis first.
        layout: `"chw"` or `"hwc"`, if the user has set it.

    Returns:
        A specification with None for each value that `shape` does not determine.
    """
    row_shape = parse_shape(shape)[1:]
    if len(row_shape) == 1:
        return InputSpec(feature_count=row_shape[0])
    if len(row_shape) == 2 and 1 not in row_shape:
        row_shape, layout = [1, *row_shape], "chw"
    if len(row_shape) != 3:
        return InputSpec()
    chw_by_layout = {"chw": row_shape, "hwc": [row_shape[2], *row_shape[:2]]}
    matches = [chw for name, chw in chw_by_layout.items() if layout in (None, name) and chw[0] in (1, 3)]
    if len(matches) != 1:
        return InputSpec()
    channel_count, height, width = matches[0]
    if 1 in (height, width):  # A flattened image.
        return InputSpec()
    return InputSpec(size=(height, width) if height and width else None, channels=channel_count)


def choose_output(names: Sequence[str], score_names: Sequence[str], requested_name: str | None) -> str:
    """Return `requested_name`, else the only one of `score_names`, else the only one of `names`."""
    matches = [name for name in names if name == requested_name] if requested_name else score_names or names
    if len(matches) != 1:
        raise FeintError(
            f"the model's outputs are {list(names[:20])}; select the one with the scores "
            "(feint.Model(model, output=...), or --output)"
        )
    return matches[0]


def list_score_candidates(shapes: Mapping[str, Sequence[Any]]) -> list[str]:
    """Return the outputs that may be the scores: one of `SCORE_KEYS`, else those with one vector per input.

    Args:
        shapes: The shape of each floating-point or quantized output, batch axis first.
    """
    vector_names = [name for name, shape in shapes.items() if sum(size != 1 for size in shape[1:]) <= 1]
    return [key for key in SCORE_KEYS if key in shapes][:1] or vector_names or list(shapes)


def is_normalized(space: InputSpace) -> bool:
    """Return whether the inputs are normalized images. Raw pixels never have a negative lower bound."""
    return space.layout != "flat" and bool(space.low < 0)


def to_callable_input(raw_batch: Array, space: InputSpace) -> Any:
    """Return a raw batch as the user's functions receive it: a data frame or the array itself."""
    return (
        space.to_frame(raw_batch) if isinstance(space, TableSpace) and space.uses_data_frames else raw_batch
    )


@dataclass(frozen=True)
class Quantization:
    """The real value of an integer `q` is `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    def quantize_values(self, values: Array, dtype: np.dtype[Any]) -> Array:
        limits = np.iinfo(dtype)
        return (np.rint(values / self.scale) + self.zero_point).clip(limits.min, limits.max).astype(dtype)

    def dequantize_values(self, integers: Array) -> Array:
        return (integers.astype(np.float64) - self.zero_point) * self.scale


class Normalizer:
    """Applies `mean` and `std` to a batch: NCHW images in [0, 1], or float vectors in their own units."""

    def __init__(self, model: Model, space: InputSpace) -> None:
        self.takes_raw = space.layout == "flat" and not space.is_quantized
        self.is_active = model.has_normalization
        self._mean = _parse_statistic("mean", 0 if model.mean is None else model.mean, space)
        self._std = _parse_statistic("std", 1 if model.std is None else model.std, space)
        if not self.is_active and is_normalized(space):  # Undo the scaling to [0, 1].
            self.is_active, value_range = True, space.high - space.low
            self._mean, self._std = self._mean - space.low / value_range, self._std / value_range
        if (self._std <= 0).any():
            raise FeintError(f"std is {model.std}, but must be positive")
        self.derivative = (space.high - space.low if self.takes_raw else 1) / self._std
        """The derivative of the network's input with respect to a candidate in [0, 1]."""
        self.identity = {"mean": self._mean.ravel().tolist(), "std": self._std.ravel().tolist()}

    def __call__(self, batch: Array) -> Array:
        return (batch - self._mean) / self._std if self.is_active else batch

    def normalize_tensor(self, batch: Any) -> Any:
        """Like calling the normalizer, but for a torch tensor."""
        if not self.is_active:
            return batch
        return (batch - batch.new_tensor(self._mean)) / batch.new_tensor(self._std)


def _parse_statistic(name: str, value: Any, space: InputSpace) -> Array:
    """Return the setting `mean` or `std` in a shape that broadcasts against a batch."""
    values = np.asarray(value, dtype=np.float32).ravel()
    is_flat = space.layout == "flat"
    axis_name, count = ("feature", space.shape[0]) if is_flat else ("channel", space.unit_shape[0])
    if values.size not in (1, count) or not np.isfinite(values).all():
        raise FeintError(f"{name} is {value}; expected one number, or one per {axis_name} ({count})")
    return values if is_flat else values[:, None, None]


class InputConverter:
    """Converts the batches that a `ModelAdapter` receives to the tensor that the model declares.

    Args:
        shape: The declared shape, batch axis first. Empty if the rank is unknown.
        dtype: The declared dtype.
        model: The settings `mean`, `std` and `layout`.
        space: The input space.
        quantization: Maps real values to an integer `dtype`.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        dtype: np.dtype[Any],
        model: Model,
        space: InputSpace,
        quantization: Quantization | None = None,
    ) -> None:
        declared_shape = parse_shape(shape)
        self.dtype, self._normalizer = dtype, Normalizer(model, space)
        self.takes_raw = self._normalizer.takes_raw
        has_real_values = self._normalizer.is_active or self.takes_raw
        if quantization and not has_real_values:
            quantization = _resolve_pixel_quantization(quantization, dtype)
        self._quantization = quantization
        if dtype.kind != "f" and not quantization and (dtype != space.dtype or has_real_values):
            raise FeintError(
                f"the model takes {dtype}; pass uint8 inputs without mean or std, or export it with floats"
            )
        self.is_channels_last, self.row_shape = _resolve_layout(declared_shape[1:], space, model.layout)
        self.fixed_batch_size = declared_shape[0] if declared_shape else None
        self.identity = {"channels_last": self.is_channels_last, **self._normalizer.identity}
        if quantization and (has_real_values or quantization != Quantization(1 / LEVELS, 0)):
            self.identity["quantization"] = [quantization.scale, quantization.zero_point]

    def __call__(self, batch: Array) -> Array:
        if self._quantization:
            tensor = self._quantization.quantize_values(self._normalizer(batch), self.dtype)
        else:
            tensor = self._normalizer(batch) if self.dtype.kind == "f" else np.rint(batch * LEVELS)
        tensor = tensor.transpose(0, 2, 3, 1) if self.is_channels_last else tensor
        return np.ascontiguousarray(tensor, dtype=self.dtype).reshape(-1, *self.row_shape)

    def convert_tensor(self, batch: Any) -> Any:
        """Like calling the converter, but for a float32 torch tensor. Rounding passes gradients through."""
        tensor = self._normalizer.normalize_tensor(batch)
        if self.dtype.kind != "f":
            quantization, limits = self._quantization or Quantization(1 / LEVELS, 0), np.iinfo(self.dtype)
            tensor = (tensor / quantization.scale + quantization.zero_point).clamp(limits.min, limits.max)
            tensor = tensor.detach().round() + (tensor - tensor.detach())
        tensor = tensor.permute(0, 2, 3, 1) if self.is_channels_last else tensor
        return tensor.reshape(-1, *self.row_shape)

    def predict_batch(self, run_model: Callable[[Array], Array], batch: Array) -> Array:
        """Call `run_model` on the converted `batch`, split and padded to any fixed batch size."""
        tensor, size = self(batch), self.fixed_batch_size
        if size is None:
            return run_model(tensor)
        chunks = np.resize(tensor, (math.ceil(len(tensor) / size), size, *self.row_shape))
        return np.concatenate([run_model(chunk).reshape(size, -1) for chunk in chunks])[: len(tensor)]

    def align_batch_size(self, batch_size: int) -> int:
        """Round `batch_size` down to a positive multiple of the fixed batch size, to avoid padding."""
        size = self.fixed_batch_size or 1
        return max(batch_size // size, 1) * size


def _resolve_pixel_quantization(quantization: Quantization, dtype: np.dtype[Any]) -> Quantization:
    """Return the quantization of pixels in [0, 1] for a model that was given no `mean` or `std`."""
    limits = np.iinfo(dtype)
    low, high = quantization.dequantize_values(np.array([limits.min, limits.max]))
    is_unit_range = low >= -UNIT_RANGE_TOLERANCE and high <= 1 + UNIT_RANGE_TOLERANCE
    if is_unit_range and not np.isclose(high - low, 1):
        return quantization
    # The integers span black to white: by convention for uint8, and where they represent 0-1 or 0-255.
    if is_unit_range or dtype == np.uint8 or np.allclose([low, high], [0, LEVELS]):
        return Quantization(1 / (limits.max - limits.min), limits.min)
    raise FeintError(
        f"the model's {dtype} input represents {low:.3g} to {high:.3g}; set the mean and std that it was "
        "trained with (--mean, --std): 0.5 and 0.5 for -1 to 1, or 0 and 1 for 0 to 1"
    )


def _resolve_layout(
    declared_shape: DynamicShape, space: InputSpace, layout: str | None
) -> tuple[bool, tuple[int, ...]]:
    """Return whether the model takes channels last, and the concrete shape of one row."""
    channel_count, height, width = space.unit_shape
    layouts: list[tuple[bool, tuple[int, ...]]]
    if space.layout == "flat":
        layouts = [(False, space.shape)]
    else:
        layouts = [(False, (channel_count, height, width)), (True, (height, width, channel_count))]
        layouts += [(False, (height, width))] * (channel_count == 1)
    # A model may take an image as one vector, and a vector in any shape.
    static_shape = tuple(size or 0 for size in declared_shape)
    value_count = math.prod(static_shape)
    if value_count == math.prod(space.unit_shape) and (space.layout == "flat" or value_count in static_shape):
        layouts = [(False, static_shape)] + [(True, static_shape)] * (channel_count > 1)
    matches = [
        (is_channels_last, shape)
        for is_channels_last, shape in layouts
        if (not declared_shape or len(shape) == len(declared_shape))
        and all(size in (None, actual) for size, actual in zip(declared_shape, shape, strict=False))
        and (layout is None or space.layout == "flat" or is_channels_last == (layout == "hwc"))
    ]
    expected_shape = tuple(size or "any" for size in declared_shape)
    if not matches:
        raise FeintError(
            f"the model takes rows of shape {expected_shape}, but the inputs have shape {space.shape}; "
            "resize or convert them to match"
        )
    if len(matches) > 1:
        raise FeintError(
            f"the model's input shape {expected_shape} has an ambiguous layout; "
            "set 'chw' or 'hwc' (feint.Model(path, layout=...), or --model-layout)"
        )
    return matches[0]
