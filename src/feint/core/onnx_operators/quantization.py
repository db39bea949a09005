"""Operators that round, clip or quantize. Rounding has a straight-through gradient; saturation has none."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from feint.core.onnx_operators.dtypes import QUANTIZED_RANGES, convert_dtype
from feint.core.onnx_operators.spatial import convolve


def round_straight_through(x: Tensor, rounding: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """Return `rounding(x)` with the gradient of the identity."""
    detached = x.detach()
    return rounding(detached) + (x - detached).nan_to_num(0.0)  # inf - inf is NaN


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Clamp `x`. Unlike `torch.clamp`, a value equal to a bound, such as a black pixel, has gradient 1."""
    if min is None and max is None:
        return x
    clamped = x.detach().clamp(min, max)
    return torch.where(clamped == x, x, clamped)


def _cast(x: Tensor, to: int | None, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # `saturate` and `round_mode` apply only to 8-bit floats, which `convert_dtype` rejects.
    dtype = convert_dtype(to)
    if to not in QUANTIZED_RANGES:
        return x.to(dtype)
    minimum, maximum = QUANTIZED_RANGES[to]
    integers = round_straight_through(x, torch.trunc) if x.is_floating_point() else x.long()
    return ((integers - minimum) % (maximum - minimum + 1) + minimum).to(dtype)


def _broadcast_parameter(parameter: Tensor | None, x: Tensor, axis: int, block_size: int) -> Tensor | int:
    """Align a per-tensor, per-axis or blocked scale or zero point with `x`. An omitted one is 0."""
    if parameter is None:
        return 0
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    output_type: int | None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    data_type = output_dtype or output_type
    if data_type not in QUANTIZED_RANGES:
        raise NotImplementedError(f"the data type {TensorProto.DataType.Name(data_type or 0)}")
    levels = round_straight_through(x / _broadcast_parameter(scale, x, axis, block_size)).float()
    levels = levels + _broadcast_parameter(zero_point, x, axis, block_size)
    return _clip(levels, *QUANTIZED_RANGES[data_type])


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels = x - _broadcast_parameter(zero_point, x, axis, block_size)
    values = levels * _broadcast_parameter(scale, x, axis, block_size)
    return values.to(convert_dtype(output_dtype) if output_dtype else scale.dtype)


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    minimum, maximum = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(maximum > minimum, (maximum - minimum) / 255, 1.0)
    zero_point = (-minimum / scale).clamp(0, 255).round()
    return _quantize(x, scale, zero_point, output_type=TensorProto.UINT8), scale, zero_point


def _multiply_integer_matrices(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return (a - _broadcast_parameter(a_zero_point, a, -2, 0)) @ (
        b - _broadcast_parameter(b_zero_point, b, -1, 0)
    )


def _convolve_integers(
    x: Tensor,
    weight: Tensor,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    x = x - _broadcast_parameter(x_zero_point, x, 1, 0)
    return convolve(x, weight - _broadcast_parameter(weight_zero_point, weight, 0, 0), **attributes)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "CastLike": lambda x, like, *, output_type, saturate=1: (
        _cast(x, output_type) if output_type else x.to(like)
    ),
    "Ceil": lambda x: round_straight_through(x, torch.ceil),
    "Clip": _clip,
    "ConvInteger": _convolve_integers,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Floor": lambda x: round_straight_through(x, torch.floor),
    "MatMulInteger": _multiply_integer_matrices,
    "QuantizeLinear": _quantize,
    "Round": round_straight_through,
}
