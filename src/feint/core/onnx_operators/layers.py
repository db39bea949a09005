"""Dense, attention, normalization and softmax layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    # Architecture tracing identifies dense layers by their calls to `linear`.
    return functional.linear(a, b.T) if b.ndim == 2 else a @ b


def _apply_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = _multiply_matrices(a.mT if transA else a, b.mT if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else torch.add(product, c, alpha=beta)


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if softcap:
        raise NotImplementedError(f"softcap={softcap}")
    has_head_axis = query.ndim == 4
    if not has_head_axis:
        query = torch.unflatten(query, 2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (torch.unflatten(each, 2, (kv_num_heads, -1)).transpose(1, 2) for each in (key, value))
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(group_size, 1) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(is_future, -torch.inf)
    is_masked_row = scores.isneginf().all(-1, keepdim=True)
    output = scores.masked_fill(is_masked_row, 0).softmax(-1).masked_fill(is_masked_row, 0) @ value
    return output if has_head_axis else output.transpose(1, 2).flatten(2)


def _scale_channels(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(bias.reshape(shape), x, scale.reshape(shape)).to(x.dtype)


def _normalize_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise NotImplementedError("training_mode=1" if training_mode else "spatial=0")
    factor = scale * torch.rsqrt(variance + epsilon)
    return _scale_channels(x, factor, bias - mean * factor)


def _normalize_groups(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    repeat_count = x.shape[1] // len(scale)  # before opset 21, the parameters are per group
    scale, bias = scale.repeat_interleave(repeat_count), bias.repeat_interleave(repeat_count)
    groups = x.reshape(len(x), num_groups, -1)
    normalized = functional.layer_norm(groups, groups.shape[-1:], eps=epsilon)
    return _scale_channels(normalized.reshape(x.shape), scale, bias)


def _normalize_layer(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    normalized = functional.layer_norm(x, x.shape[axis:], eps=epsilon)
    return normalized * scale if bias is None else torch.addcmul(bias, normalized, scale)


def _normalize_rms(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


def _normalize_local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = functional.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": _apply_attention,
    "BatchNormalization": _normalize_batch,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Gemm": _apply_gemm,
    "GroupNormalization": _normalize_groups,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: _normalize_groups(
        x, scale, bias, num_groups=x.shape[1], epsilon=epsilon
    ),
    "LayerNormalization": _normalize_layer,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "LRN": _normalize_local_response,
    "MatMul": _multiply_matrices,
    "RMSNormalization": _normalize_rms,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
}
# Up to opset 12, these normalize over all axes from `axis` on.
LEGACY_OPERATORS: dict[str, tuple[int, Callable[..., Any]]] = {
    "LogSoftmax": (12, lambda x, axis=1: x.flatten(axis).log_softmax(-1).reshape(x.shape)),
    "Softmax": (12, lambda x, axis=1: x.flatten(axis).softmax(-1).reshape(x.shape)),
}
