"""Read the nodes and constants of an ONNX graph without the `onnx` package, which the base install lacks."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

_SCHEMA = {
    "Model": {"graph": (7, "Graph")},
    "Graph": {"node": (1, "Node[]"), "initializer": (5, "Tensor[]")},
    "Node": {
        "input": (1, "string[]"),
        "output": (2, "string[]"),
        "op_type": (4, "string"),
        "attribute": (5, "Attribute[]"),
    },
    "Attribute": {"name": (1, "string"), "ints": (8, "int64[]"), "strings": (9, "bytes[]")},
    "Tensor": {
        "int32_data": (5, "int32[]"),
        "string_data": (6, "bytes[]"),
        "int64_data": (7, "int64[]"),
        "name": (8, "string"),
    },
}
"""The subset of onnx.proto that is parsed: each field's number and type, with `[]` if it is repeated."""


def read_graph(path: Path) -> Any:
    """Return the file's graph, with the fields in `_SCHEMA`. It is empty for ONNX Runtime's own format."""
    return _create_model_class().FromString(b"" if path.suffix.lower() == ".ort" else path.read_bytes()).graph


def find_producer(graph: Any, tensor_name: str, skipped_operators: Collection[str]) -> Any:
    """Return the node that computes a tensor, following the first input of `skipped_operators`, or None."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(tensor_name)
    while node is not None and node.op_type in skipped_operators:
        node = producers.get(node.input[0])
    return node


@cache
def _create_model_class() -> Any:
    file = FileDescriptorProto(name="onnx_subset.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            type_name = declaration.removesuffix("[]")
            label = "LABEL_OPTIONAL" if type_name == declaration else "LABEL_REPEATED"
            field = message.field.add(name=name, number=number, label=label)
            if type_name in _SCHEMA:
                field.type_name = type_name
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
