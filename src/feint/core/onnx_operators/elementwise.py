"""Elementwise arithmetic, logic, activations and noise."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.onnx_operators.dtypes import QUANTIZED_RANGES, convert_dtype
from feint.core.onnx_operators.quantization import round_straight_through

_SELU_ALPHA = 1.6732631921768188
_SELU_GAMMA = 1.0507010221481323


def _divide(a: Tensor, b: Tensor, *, output_type: int | None) -> Tensor:
    if output_type in QUANTIZED_RANGES:
        return round_straight_through(a / b, torch.trunc)
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _apply_dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> Tensor:
    return functional.dropout(x, 0.5 if ratio is None else float(ratio)) if training_mode else x


def _sample_normal(
    x: Tensor, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float = 0
) -> Tensor:
    return mean + scale * torch.randn_like(x, dtype=convert_dtype(dtype) if dtype else None)


def _sample_uniform(x: Tensor, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float = 0) -> Tensor:
    return low + (high - low) * torch.rand_like(x, dtype=convert_dtype(dtype) if dtype else None)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Cos": torch.cos,
    "Div": _divide,
    "Dropout": _apply_dropout,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: functional.hardtanh(alpha * x + beta, 0.0, 1.0),
    "HardSwish": lambda x: functional.hardswish(x),
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Max": lambda *operands: reduce(torch.maximum, operands),
    "Mean": lambda *operands: reduce(torch.add, operands) / len(operands),
    "Min": lambda *operands: reduce(torch.minimum, operands),
    "Mish": lambda x: functional.mish(x),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "RandomNormalLike": _sample_normal,
    "RandomUniformLike": _sample_uniform,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: gamma * functional.elu(x, alpha),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Softsign": lambda x: functional.softsign(x),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *operands: reduce(torch.add, operands),
    "Swish": lambda x, alpha=1.0: x * torch.sigmoid(alpha * x),
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
