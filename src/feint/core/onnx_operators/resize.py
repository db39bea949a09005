"""The Resize operator, as one interpolation matrix per resized axis."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_NEAREST_MODES: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
}


def _compute_coordinates(
    input_size: int, output_size: int, scale: float, transformation: str
) -> NDArray[Any]:
    """Return the input coordinate of each output index. float32 breaks ties as ONNX Runtime does."""
    indices = np.arange(output_size, dtype=np.float32)
    half_pixel = (indices + 0.5) / scale - 0.5
    match transformation:
        case "half_pixel":
            return half_pixel
        case "half_pixel_symmetric":
            return half_pixel + (input_size - output_size / scale) / 2
        case "pytorch_half_pixel":
            return half_pixel if output_size > 1 else indices
        case "align_corners":
            return indices * (input_size - 1) / max(output_size - 1, 1)
        case "asymmetric":
            return indices / scale
    raise NotImplementedError(f"coordinate_transformation_mode={transformation}")


@lru_cache(maxsize=64)
def _compute_matrix(
    input_size: int,
    output_size: int,
    scale: float,
    transformation: str,
    mode: str,
    nearest_mode: str,
    cubic_coefficient: float,
    antialias: int,
    exclude_outside: int,
) -> NDArray[Any]:
    """Return the interpolation weights, of shape (output_size, input_size)."""
    coordinates = _compute_coordinates(input_size, output_size, scale, transformation)
    if mode == "nearest":
        if nearest_mode == "legacy":  # unspecified up to opset 10, so this follows ONNX Runtime
            nearest_mode = "ceil" if scale < 1 else "floor"
        return np.eye(input_size)[
            _NEAREST_MODES[nearest_mode](coordinates).clip(0, input_size - 1).astype(int)
        ]
    kernel_scale = min(scale, 1.0) if antialias else 1.0
    radius = math.ceil(2 / kernel_scale) + 1
    indices = np.arange(-radius, input_size + radius)
    offsets: Any = indices - coordinates[:, None]
    distance = np.abs(offsets) * kernel_scale
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:  # Keys' cubic convolution kernel
        inner = ((cubic_coefficient + 2) * distance - (cubic_coefficient + 3)) * distance**2 + 1
        outer = cubic_coefficient * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [inner, outer])
    matrix = weights[:, radius:-radius].copy()
    if not exclude_outside:  # indices outside the input read its edge
        matrix[:, 0] += weights[:, :radius].sum(axis=1)
        matrix[:, -1] += weights[:, -radius:].sum(axis=1)
    return matrix / matrix.sum(axis=1, keepdims=True)


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes = axes or range(x.ndim)
    input_sizes = np.array([x.shape[axis] for axis in axes], dtype=np.float32)
    if sizes is None or not sizes.numel():
        assert scales is not None
        factors = np.array(scales.tolist(), dtype=np.float32)
        output_sizes = np.floor(input_sizes * factors)
    else:
        output_sizes = np.array(sizes.tolist(), dtype=np.float32)
        factors = output_sizes / input_sizes
        if keep_aspect_ratio_policy != "stretch":
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
            output_sizes = np.floor(input_sizes * factors + 0.5)
    options = (coordinate_transformation_mode, mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    for axis, output_size, factor in zip(axes, output_sizes, factors, strict=True):
        if factor != 1 or coordinate_transformation_mode.startswith("tf_"):
            matrix = _compute_matrix(x.shape[axis], int(output_size), float(factor), *options)
            x = (x.movedim(axis, -1) @ torch.from_numpy(matrix.T).to(x.device, x.dtype)).movedim(-1, axis)
    return x


def _upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    return _resize(
        x,
        scales=torch.as_tensor(scales),
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="legacy",
    )


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": _resize, "Upsample": _upsample}
LEGACY_OPERATORS: dict[str, tuple[int, Callable[..., Any]]] = {"Resize": (10, _upsample)}
