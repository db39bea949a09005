"""Torch implementations of the standard ONNX operators, from opset 7 on.

An operator is a function of the node's inputs (positional, None if omitted) and attributes (keywords, with
the specification's names and defaults). An attribute that a later opset turned into an input is the same
parameter. An unsupported variant raises NotImplementedError with a message that names it.
"""

from collections.abc import Callable
from typing import Any

from feint.core.onnx_operators import elementwise, layers, quantization, reductions, resize, spatial, tensors

_OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.OPERATORS,
    **layers.OPERATORS,
    **quantization.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **spatial.OPERATORS,
    **tensors.OPERATORS,
}
# Operators whose semantics changed: the last opset with the earlier semantics, and their implementation.
_LEGACY_OPERATORS: dict[str, tuple[int, Callable[..., Any]]] = {
    **layers.LEGACY_OPERATORS,
    **resize.LEGACY_OPERATORS,
}

MULTI_OUTPUT_OPERATORS = frozenset({"DynamicQuantizeLinear", "Split"})
"""Operators that return a sequence of tensors. The others return their first output only."""
RANDOM_OPERATORS = frozenset({"Dropout", "RandomNormalLike", "RandomUniformLike"})
"""Operators that draw from torch's default generator, and so are excluded from constant folding."""


def find_operator(name: str, opset: int) -> Callable[..., Any] | None:
    """Return the implementation of the operator `name` in version `opset`, or None if there is none."""
    if name in _LEGACY_OPERATORS and opset <= _LEGACY_OPERATORS[name][0]:
        return _LEGACY_OPERATORS[name][1]
    return _OPERATORS.get(name)
