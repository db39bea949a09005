"""Convert a small ONNX victim to a torch module, for the white-box attacks."""

from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn


class ConstantNormalization(nn.Module):
    """Subtracts a constant tensor from its input, or divides by it."""

    constant: torch.Tensor

    def __init__(self, constant: torch.Tensor, *, divide: bool) -> None:
        super().__init__()
        self.register_buffer("constant", constant)
        self._divide = divide

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / self.constant if self._divide else x - self.constant


def convert_onnx_to_torch(path: Path) -> nn.Module:
    """Convert the ONNX graph in `path`, which must be sequential."""
    graph = onnx.load(path).graph
    weights = {proto.name: torch.tensor(numpy_helper.to_array(proto)) for proto in graph.initializer}
    return nn.Sequential(
        *(_convert_node(node, [weights[name] for name in node.input[1:]]) for node in graph.node)
    )


def _convert_node(node: onnx.NodeProto, weights: list[torch.Tensor]) -> nn.Module:
    attributes = {proto.name: helper.get_attribute_value(proto) for proto in node.attribute}
    layer: nn.Module
    match node.op_type:
        case "Sub" | "Div":
            return ConstantNormalization(weights[0], divide=node.op_type == "Div")
        case "Relu":
            return nn.ReLU()
        case "Flatten":
            return nn.Flatten()
        case "MaxPool":
            return nn.MaxPool2d(attributes["kernel_shape"], attributes["strides"], attributes["pads"][:2])
        case "Conv":
            out_channels, in_channels, height, width = weights[0].shape
            layer = nn.Conv2d(
                in_channels, out_channels, (height, width), attributes["strides"], attributes["pads"][:2]
            )
        case "Gemm" if attributes.get("transB"):
            layer = nn.Linear(weights[0].shape[1], weights[0].shape[0])
        case op_type:
            raise ValueError(f"cannot convert ONNX operator {op_type} to torch")
    layer.load_state_dict({"weight": weights[0], "bias": weights[1]})
    return layer
