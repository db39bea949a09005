"""Converts a feed-forward ONNX graph to a differentiable torch module. Needs the `torch` extra."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, inliner, shape_inference
from torch import Tensor

from feint.core.errors import FeintError
from feint.core.onnx_operators import MULTI_OUTPUT_OPERATORS, RANDOM_OPERATORS, find_operator
from feint.core.onnx_operators.dtypes import convert_dtype, convert_tensor

_STANDARD_DOMAINS = ("", "ai.onnx")


class UnsupportedOperatorError(FeintError):
    """An ONNX graph uses an operator, or a variant of one, that has no torch implementation.

    Attributes:
        operator: The operator's name, prefixed with its domain unless that is the standard one.
    """

    def __init__(self, path: Path, operator: str, variant: str = "") -> None:
        super().__init__(path, operator, variant)  # pickle reconstructs the error from these
        self.operator = operator

    def __str__(self) -> str:
        path, operator, variant = self.args
        return (
            f"{path} uses the ONNX operator {operator}{f' with {variant}' if variant else ''}, which feint "
            "cannot differentiate; pass the model as a torch module, or use a method that only queries it"
        )


@dataclass(frozen=True)
class _Node:
    """An operator with its attributes bound. An empty name denotes an omitted optional input."""

    operator: str
    function: Callable[..., Any]
    input_names: list[str]
    output_names: list[str]


class TorchGraph(torch.nn.Module):
    """The subgraph that one output of an ONNX file depends on.

    Weights are buffers, so `to(device)` moves them. Integers of up to 16 bits are represented as float32,
    and rounding has a straight-through gradient, so quantized graphs are differentiable.

    Args:
        path: The ONNX file.
        output_name: The output to compute. The default is the graph's first.

    Attributes:
        input_shapes: Declared shape of each input, with None for a dynamic axis.

    Raises:
        UnsupportedOperatorError: On construction or, for an unsupported attribute value, on the first call.
    """

    def __init__(self, path: Path, output_name: str | None = None) -> None:
        super().__init__()
        model = onnx.load(path)
        if model.functions:
            model = inliner.inline_local_functions(model)
        self._path, self._output_name = path, output_name or model.graph.output[0].name
        weights = {weight.name: weight for weight in model.graph.initializer}
        inputs = {each.name: each.type.tensor_type for each in model.graph.input if each.name not in weights}
        self.input_shapes = {
            name: tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim)
            for name, tensor_type in inputs.items()
        }
        self._input_dtypes: dict[str, torch.dtype] = {}

        constants: dict[str, Tensor | None] = {"": None}
        self._nodes: list[_Node] = []
        for node in self._convert_nodes(model):
            with self._report_unsupported(node.operator):
                for name in (weights.keys() & node.input_names) - constants.keys():
                    constants[name] = convert_tensor(weights[name])
                for name in inputs.keys() & node.input_names:
                    self._input_dtypes[name] = convert_dtype(inputs[name].elem_type)
            if node.operator not in RANDOM_OPERATORS and all(name in constants for name in node.input_names):
                constants |= self._run_node(node, constants)
            else:
                self._nodes.append(node)

        self._last_use = {name: index for index, node in enumerate(self._nodes) for name in node.input_names}
        self._last_use[self._output_name] = len(self._nodes)
        # ONNX names may contain dots, which buffer names must not.
        self._buffer_names = {
            name: f"constant_{index}" for index, name in enumerate(constants) if name in self._last_use
        }
        for name, buffer_name in self._buffer_names.items():
            self.register_buffer(buffer_name, constants[name])

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Compute the output from `inputs`, which maps input names to tensors of the declared shapes."""
        values = {name: self._buffers[buffer_name] for name, buffer_name in self._buffer_names.items()}
        values |= {name: inputs[name].to(dtype) for name, dtype in self._input_dtypes.items()}
        for index, node in enumerate(self._nodes):
            values |= self._run_node(node, values)
            for name in node.input_names:
                if self._last_use[name] == index:
                    values.pop(name, None)
        output = values[self._output_name]
        assert output is not None
        return output

    def _run_node(self, node: _Node, values: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        with self._report_unsupported(node.operator):
            result = node.function(*(values[name] for name in node.input_names))
        results = result if node.operator in MULTI_OUTPUT_OPERATORS else [result]
        return {name: tensor for name, tensor in zip(node.output_names, results, strict=False) if name}

    def _convert_nodes(self, model: onnx.ModelProto) -> list[_Node]:
        """Convert the nodes that the output depends on, in topological order."""
        opset = max(
            (each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0
        )
        element_types = _infer_element_types(model)
        required_names, nodes = {self._output_name}, []
        for node in reversed(model.graph.node):
            if required_names.isdisjoint(node.output):
                continue
            operator = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
            function = find_operator(operator, opset)
            if function is None:
                raise UnsupportedOperatorError(self._path, operator)
            if operator not in MULTI_OUTPUT_OPERATORS and not required_names.isdisjoint(node.output[1:]):
                raise UnsupportedOperatorError(self._path, operator, "more than one output")
            required_names.update(filter(None, node.input))
            with self._report_unsupported(operator):
                function = _bind_attributes(function, node, element_types.get(node.output[0]))
            nodes.append(_Node(operator, function, list(node.input), list(node.output)))
        return nodes[::-1]

    @contextmanager
    def _report_unsupported(self, operator: str) -> Iterator[None]:
        """Add the file and the operator to a NotImplementedError, whose message names the variant."""
        try:
            yield
        except NotImplementedError as error:
            raise UnsupportedOperatorError(self._path, operator, str(error)) from error


class TorchNetwork(torch.nn.Module):
    """An ONNX file with one input, as a torch module that accepts any batch size.

    Args:
        path: The ONNX file. The first axis of its input is the batch axis, dynamic or fixed.
        output_name: The output to compute. The default is the graph's first.

    Attributes:
        input_shape: Declared shape of the input, batch axis included, with None for a dynamic axis.
    """

    def __init__(self, path: Path, output_name: str | None = None) -> None:
        super().__init__()
        self.graph = TorchGraph(path, output_name)
        if len(self.graph.input_shapes) != 1:
            raise FeintError(
                f"{path} has the inputs {list(self.graph.input_shapes)}; export it with one input"
            )
        ((self._input_name, self.input_shape),) = self.graph.input_shapes.items()

    def forward(self, batch: Tensor) -> Tensor:
        """Map a batch of shape (N, *input_shape[1:]) to outputs of shape (N, ...)."""
        fixed_size = self.input_shape[0] if self.input_shape else None
        if fixed_size is None:
            return self.graph({self._input_name: batch})
        # The graph may hard-code its batch size, as in a Reshape, so vectorize over batches of that size.
        row_count = len(batch)
        if padding := -row_count % fixed_size:
            batch = torch.cat([batch, batch[-1:].expand(padding, *batch.shape[1:])])
        inputs = {self._input_name: torch.unflatten(batch, 0, (-1, fixed_size))}
        outputs = torch.vmap(self.graph, randomness="different")(inputs)
        has_batch_axis = outputs.shape[1:2] == (fixed_size,)
        return outputs.flatten(0, 1)[:row_count] if has_batch_axis else outputs


def _infer_element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Map the name of each node output to its `TensorProto` data type, where ONNX can infer it."""
    graph = model.graph
    # Weights are declared as inputs, because shape inference copies the model and is limited to 2 GiB.
    declarations = {each.name: each for each in graph.input} | {
        weight.name: helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.initializer
    }
    typed_graph = helper.make_graph(graph.node, graph.name, list(declarations.values()), graph.output)
    inferred = shape_inference.infer_shapes(helper.make_model(typed_graph, opset_imports=model.opset_import))
    values = [*inferred.graph.value_info, *inferred.graph.output]
    return {each.name: each.type.tensor_type.elem_type for each in values}


def _bind_attributes(
    function: Callable[..., Any], node: onnx.NodeProto, output_type: int | None
) -> Callable[..., Any]:
    """Bind the node's attributes, and `output_type` and `output_count` if `function` declares them.

    Raises:
        NotImplementedError: `function` does not accept one of the node's attributes or inputs.
    """
    attributes = {each.name: _convert_attribute(each) for each in node.attribute}
    if not inspect.isfunction(function):  # a torch builtin, which has no signature
        if attributes:
            raise NotImplementedError(f"the attributes {sorted(attributes)}")
        return function
    signature = inspect.signature(function)
    metadata = {"output_type": output_type, "output_count": len(node.output)}
    attributes |= {name: value for name, value in metadata.items() if name in signature.parameters}
    try:
        signature.bind(*node.input, **attributes)
    except TypeError:
        attribute_names = sorted(each.name for each in node.attribute)
        raise NotImplementedError(f"{len(node.input)} inputs and the attributes {attribute_names}") from None
    return partial(function, **attributes)


def _convert_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return convert_tensor(value)
    return value.decode() if isinstance(value, bytes) else value
