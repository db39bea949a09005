"""Operators that create, reshape, index or pad tensors."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.core.onnx_operators.dtypes import Integers, convert_to_list


def _create_constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


def _fill_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(1) if value is None else value
    return torch.full(shape.tolist(), value.item(), dtype=value.dtype, device=shape.device)


def _create_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    return start + delta * torch.arange(count, dtype=start.dtype, device=start.device)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())]
    )


def _unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    new_axes = convert_to_list(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(new_axes)) for axis in new_axes), x)


def _slice(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for start, end, axis, step in zip(*map(convert_to_list, (starts, ends, axes, steps)), strict=True):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # torch has no negative steps
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _split(
    x: Tensor, split: Integers | None = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    if split is not None:
        return x.split_with_sizes(convert_to_list(split), axis)
    size = math.ceil(x.shape[axis] / output_count)
    return x.tensor_split([size * index for index in range(1, output_count)], axis)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    selected = x.index_select(axis, indices.flatten() % x.shape[axis])
    return selected.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise NotImplementedError(f"batch_dims={batch_dims}")
    return x[indices.unbind(-1)]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise NotImplementedError(f"reduction={reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _pad(
    x: Tensor, pads: Integers, value: Any = None, axes: Integers | None = None, *, mode: Any = "constant"
) -> Tensor:
    amounts = convert_to_list(pads)
    padded_axes = [axis % x.ndim for axis in convert_to_list(range(x.ndim) if axes is None else axes)]
    padding = {axis: (amounts[i], amounts[i + len(padded_axes)]) for i, axis in enumerate(padded_axes)}
    if mode == "constant":
        reversed_amounts = [
            amount for axis in reversed(range(x.ndim)) for amount in padding.get(axis, (0, 0))
        ]
        return functional.pad(
            x, reversed_amounts, value=0 if value is None else torch.as_tensor(value).item()
        )
    for axis, (before, after) in padding.items():
        if before or after:  # a negative amount crops; the modes have the same names in NumPy
            indices = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            indices = np.pad(indices, (max(before, 0), max(after, 0)), mode)
            x = x.index_select(axis, torch.from_numpy(indices).to(x.device))
    return x


def _move_depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _move_space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Constant": _create_constant,
    "ConstantOfShape": _fill_shape,
    "DepthToSpace": _move_depth_to_space,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel()),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _create_range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Shape": lambda x, start=0, end=None: torch.tensor(
        x.shape[start:end], dtype=torch.int64, device=x.device
    ),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Slice": _slice,
    "SpaceToDepth": _move_space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(convert_to_list(axes)),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
