"""Operators that reduce a tensor over axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from feint.core.onnx_operators.dtypes import Integers, convert_to_list


def _create_reduction(reduce_last_axis: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Create an operator that merges the reduced axes into the last one and applies `reduce_last_axis`."""

    def reduce_axes(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        reduced_axes = [] if axes is None else sorted(axis % x.ndim for axis in convert_to_list(axes))
        if not reduced_axes and not noop_with_empty_axes:
            reduced_axes = list(range(x.ndim))
        kept_axes = [axis for axis in range(x.ndim) if axis not in reduced_axes]
        merged = x.permute(kept_axes + reduced_axes).unsqueeze(-1).flatten(len(kept_axes))
        result = reduce_last_axis(merged).to(x.dtype)
        kept_shape = [1 if axis in reduced_axes else size for axis, size in enumerate(x.shape)]
        return result.reshape(kept_shape) if keepdims else result

    return reduce_axes


def _find_argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


OPERATORS: dict[str, Callable[..., Any]] = {
    "ArgMax": _find_argmax,
    "ReduceL1": _create_reduction(lambda x: x.abs().sum(-1)),
    "ReduceL2": _create_reduction(lambda x: torch.linalg.vector_norm(x, dim=-1)),
    "ReduceLogSumExp": _create_reduction(lambda x: x.logsumexp(-1)),
    "ReduceMax": _create_reduction(lambda x: x.amax(-1)),
    "ReduceMean": _create_reduction(lambda x: x.mean(-1) if x.is_floating_point() else x.double().mean(-1)),
    "ReduceMin": _create_reduction(lambda x: x.amin(-1)),
    "ReduceProd": _create_reduction(lambda x: x.prod(-1)),
    "ReduceSum": _create_reduction(lambda x: x.sum(-1)),
    "ReduceSumSquare": _create_reduction(lambda x: x.square().sum(-1)),
}
