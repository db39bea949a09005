"""Convolution and pooling over one to three spatial axes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Padding = list[tuple[int, int]]
"""The number of elements added before and after each spatial axis."""


def _compute_padding(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Padding:
    rank = x.ndim - 2
    if not auto_pad.startswith("SAME"):
        return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank
    padding = []
    for size, kernel_size, stride, dilation in zip(
        x.shape[2:], kernel_shape, strides, dilations, strict=True
    ):
        total = max(0, (size - 1) // stride * stride + (kernel_size - 1) * dilation + 1 - size)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        padding.append((before, total - before))
    return padding


def _compute_ceil_padding(
    x: Tensor, kernel_shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int], padding: Padding
) -> Padding:
    """Return the additional padding that completes the last window under `ceil_mode`."""
    additional = []
    for size, kernel_size, stride, dilation, (before, after) in zip(
        x.shape[2:], kernel_shape, strides, dilations, padding, strict=True
    ):
        last_start = before + size + after - (kernel_size - 1) * dilation - 1
        extension = -last_start % stride
        starts_in_padding = last_start + extension >= before + size  # such a window is dropped
        additional.append((0, 0 if starts_in_padding else extension))
    return additional


def _apply_padding(x: Tensor, padding: Padding, value: float = 0.0) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Apply the Conv operator to `x` of shape (N, C, *spatial)."""
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = _compute_padding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if any(before != after for before, after in padding):
        x, padding = _apply_padding(x, padding), [(0, 0)] * rank
    function = getattr(functional, f"conv{rank}d")
    return function(x, weight, bias, strides, [before for before, _ in padding], dilations, group)


def _apply_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = _compute_padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    ceil_padding = _compute_ceil_padding(x, kernel_shape, strides, dilations, padding) if ceil_mode else []
    x = _apply_padding(_apply_padding(x, padding, -torch.inf), ceil_padding, -torch.inf)
    return getattr(functional, f"max_pool{rank}d")(x, kernel_shape, strides, 0, dilations)


def _apply_average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if any(dilation != 1 for dilation in dilations):
        raise NotImplementedError(f"dilations={dilations}")
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, [1] * rank
    padding = _compute_padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    ceil_padding = _compute_ceil_padding(x, kernel_shape, strides, dilations, padding) if ceil_mode else []

    def average_windows(values: Tensor, padding_value: float) -> Tensor:
        padded = _apply_padding(_apply_padding(values, padding, padding_value), ceil_padding)
        return getattr(functional, f"avg_pool{rank}d")(padded, kernel_shape, strides)

    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    return average_windows(x, 0) / average_windows(ones, count_include_pad)


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _apply_average_pool,
    "Conv": convolve,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "MaxPool": _apply_max_pool,
}
