"""Find the scale and zero point of an ONNX model's quantized input or output."""

from pathlib import Path
from typing import Any

from feint.classifiers.models.tensor_spec import Quantization
from feint.core.errors import FeintError, import_extra

QUANTIZED_TYPES = ("tensor(int8)", "tensor(uint8)", "tensor(int16)", "tensor(uint16)")
SHAPE_OPERATORS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
"""Operators that pass quantized values through unchanged."""
INPUT_SCALE_INDEX = dict.fromkeys(("DequantizeLinear", "QLinearConv", "QLinearMatMul", "QGemm"), 1)
"""For each operator that consumes a quantized tensor, the operand with its scale. The zero point is next."""
OUTPUT_SCALE_INDEX = {
    "QuantizeLinear": 1,
    "QLinearSoftmax": 3,
    "QLinearSigmoid": 3,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearAdd": 6,
    "QGemm": 7,
}
"""The same for each operator that produces a quantized tensor."""


def find_quantization(path: Path, tensor: Any, *, is_input: bool) -> Quantization | None:
    """Return the parameters of a session's input or output `tensor`, or None if it is not quantized."""
    if tensor.type not in QUANTIZED_TYPES or path.suffix.lower() == ".ort":
        return None
    content, scale_index = path.read_bytes(), INPUT_SCALE_INDEX if is_input else OUTPUT_SCALE_INDEX
    if not any(operator.encode() in content for operator in scale_index):
        return None  # Unquantized integers, which need no onnx package.
    onnx = import_extra("onnx", extra="onnx", needed_for=f"the quantized inputs or outputs of {path.name}")
    graph = onnx.load_from_string(content).graph
    nodes = {name: node for node in graph.node for name in (node.input if is_input else node.output)[:1]}
    node = nodes.get(tensor.name)
    while node is not None and node.op_type in SHAPE_OPERATORS:
        node = nodes.get(node.output[0] if is_input else node.input[0])
    if node is None or node.op_type not in scale_index:
        return None
    constants = {item.name: item for item in graph.initializer}
    constants |= {item.output[0]: item.attribute[0].t for item in graph.node if item.op_type == "Constant"}
    names = [name for name in node.input[scale_index[node.op_type] :][:2] if name]
    values = [
        onnx.numpy_helper.to_array(constants[name], str(path.parent)) for name in names if name in constants
    ]
    if len(values) != len(names) or any(value.size != 1 for value in values):
        raise FeintError(
            f"{tensor.name!r} in {path.name} has no single constant scale and zero point; "
            "export the model with float inputs and outputs"
        )
    return Quantization(values[0].item(), values[1].item() if len(values) == 2 else 0)
