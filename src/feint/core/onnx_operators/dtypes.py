"""Torch representations of ONNX data types and tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

Integers = Tensor | Sequence[int]
"""A list of integers that is an attribute in some opsets and an input in others."""

QUANTIZED_RANGES: dict[int | None, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
}
"""Minimum and maximum of the integer types that are represented as float32, so that they have gradients."""

_DTYPES: dict[int | None, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    **dict.fromkeys(QUANTIZED_RANGES, torch.float32),
}


def convert_dtype(data_type: int | None) -> torch.dtype:
    """Return the torch dtype that represents a `TensorProto` data type."""
    if data_type not in _DTYPES:
        raise NotImplementedError(f"the data type {TensorProto.DataType.Name(data_type or 0)}")
    return _DTYPES[data_type]


def convert_tensor(tensor: TensorProto) -> Tensor:
    """Copy an ONNX tensor to a torch tensor of the dtype that `convert_dtype` returns."""
    dtype, array = convert_dtype(tensor.data_type), numpy_helper.to_array(tensor)
    if dtype in (torch.float32, torch.bfloat16):  # torch cannot read NumPy's extension dtypes
        array = array.astype(np.float32, copy=False)
    return torch.tensor(array, dtype=dtype)


def convert_to_list(values: Integers) -> list[int]:
    """Return an attribute, or an input of any rank, as a flat list."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values)
