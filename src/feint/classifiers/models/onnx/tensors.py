"""Convert between row batches and the inputs and outputs of an ONNX Runtime session."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.onnx.class_labels import find_label_output
from feint.classifiers.models.onnx.quantization import QUANTIZED_TYPES, find_quantization
from feint.classifiers.models.tensor_spec import choose_output, list_score_candidates, parse_shape
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.onnx_runtime import get_input_dtype

PROBE_AXIS_SIZE = 32
"""The size of each dynamic axis, other than the batch axis, in the input that reveals a map's keys."""


def has_column_inputs(nodes: Sequence[Any]) -> bool:
    """Return whether each input takes one value per row, for any number of rows or for one."""
    shapes = [parse_shape(node.shape) for node in nodes]
    return all(shape[:1] in ([None], [1]) and shape[1:] in ([], [1]) for shape in shapes)


class ColumnInputs:
    """Splits raw rows, whose features are in the order of `nodes`, into one tensor per input."""

    def __init__(self, nodes: Sequence[Any], space: InputSpace) -> None:
        if not isinstance(space, TableSpace):
            names = [node.name for node in nodes]
            raise FeintError(f"the model takes the columns {names}; pass a CSV file or a data frame")
        self._nodes, self._dtypes = nodes, [get_input_dtype(node) for node in nodes]
        self._categories = {index: np.array(values, object) for index, values in space.categories.items()}
        for index, (node, dtype) in enumerate(zip(nodes, self._dtypes, strict=True)):
            has_text = any(isinstance(value, str) for value in space.categories.get(index, ()))
            is_continuous = not (space.integer_mask[index] or space.frozen_mask[index])
            if (has_text and dtype.kind != "O") or (is_continuous and dtype.kind != "f"):
                raise FeintError(
                    f"the input {node.name!r} is a {node.type}, but its column contains "
                    f"{'text' if has_text else 'continuous values'}; convert the column, or list it in "
                    "integer or frozen"
                )

    def create_feed(self, rows: Array) -> dict[str, Array]:
        """Return the session inputs by name, for raw `rows` of shape (N, features)."""
        feed = {}
        for index, (node, dtype) in enumerate(zip(self._nodes, self._dtypes, strict=True)):
            column = rows[:, index]
            if index in self._categories:
                column = self._categories[index][column.astype(np.intp)]
            elif dtype.kind == "O":  # Numeric codes that the model takes as strings.
                column = np.array([str(value).removesuffix(".0") for value in column.tolist()])
            column = column.astype(str) if dtype.kind == "O" else column
            feed[node.name] = column.astype(dtype).reshape(-1, *node.shape[1:])
        return feed


class OnnxOutput:
    """The output of `session` that contains the scores. `name` selects it among several.

    It may be a tensor, a quantized tensor, maps by class, a sequence of tensors, or one output per class.
    """

    def __init__(self, session: Any, path: Path, name: str | None) -> None:
        nodes = {node.name: node for node in session.get_outputs()}
        float_names = [key for key, node in nodes.items() if "float" in node.type or "double" in node.type]
        tensor_names = [key for key in float_names if nodes[key].type.startswith("tensor")]
        quantized_names = [key for key, node in nodes.items() if node.type in QUANTIZED_TYPES]
        score_names = tensor_names or float_names or quantized_names
        label_output = find_label_output(path, list(nodes.values()))
        labels = label_output.classes if label_output else None
        has_class_outputs = (
            name is None
            and len(score_names) == len(labels or ()) > 1
            and all(parse_shape(nodes[key].shape)[1:] in ([], [1]) for key in score_names)
        )
        self._class_output_names = score_names if has_class_outputs else None
        candidates = list_score_candidates({key: nodes[key].shape for key in score_names})
        self.name = score_names[0] if has_class_outputs else choose_output(list(nodes), candidates, name)
        self._session, node = session, nodes[self.name]
        self.quantization = find_quantization(path, node, is_input=False)
        self._label_output = label_output if self.name in tensor_names else None
        self._is_label_major = parse_shape(node.shape)[1:] == [None, 2]
        """Whether the shape is (labels, batch, 2), as for a multi-label forest."""
        self.is_map = "map(" in node.type
        self.keys = labels if self.name in score_names else None
        """The classes in column order, if they are known before the first query."""
        if self.is_map:
            self.keys = self._probe_keys() or (sorted(labels) if labels else None)
        column_count = len(self.keys) if self.keys else None
        if (
            not self.keys
            and node.type.startswith("tensor")
            and len(node.shape) == 2
            and self.name in (*float_names, *quantized_names)
        ):
            column_count = parse_shape(node.shape)[1]
        self.class_count = max(column_count, 2) if column_count else None
        """None if the output does not declare it. One column is a binary head."""

    def compute_scores(self, feed: dict[str, Array]) -> Array:
        """Run the model on the inputs `feed`, and return one row per input."""
        if self._class_output_names:
            return np.column_stack(self._session.run(self._class_output_names, feed))
        if self._label_output and self._label_output.may_contradict_scores:
            return self._label_output.align_scores(
                *self._session.run([self.name, self._label_output.name], feed)
            )
        value, row_count = self._session.run([self.name], feed)[0], len(next(iter(feed.values())))
        if self.is_map:
            return self._stack_maps([value] if isinstance(value, dict) else value)
        if self._is_label_major:
            return np.asarray(value[..., 1].T)
        if isinstance(value, list):
            return _stack_sequence(value, row_count)
        if row_count == 1 and value.shape[:1] != (1,):  # The graph squeezes the batch axis.
            value = value[None]
        return self.quantization.dequantize_values(value) if self.quantization else value

    def _probe_keys(self) -> list[Any] | None:
        feed = {}
        for node in self._session.get_inputs():
            row_count, *row_shape = parse_shape(node.shape) or [1]
            shape = (row_count or 1, *(size or PROBE_AXIS_SIZE for size in row_shape))
            feed[node.name] = np.full(
                shape, "" if node.type == "tensor(string)" else 0, get_input_dtype(node)
            )
        with suppress(Exception):  # An encoder may reject the placeholder categories.
            value = self._session.run([self.name], feed)[0]
            return sorted(value if isinstance(value, dict) else value[0])
        return None

    def _stack_maps(self, maps: list[dict[Any, float]]) -> Array:
        keys = self.keys or sorted(maps[0])
        if self.keys is None and isinstance(keys[0], int) and keys != list(range(len(keys))):
            raise FeintError(
                f"the output {self.name!r} has the classes {keys[:8]}, which do not count from 0; export the "
                "model without ZipMap, and pass labels as column indices"
            )
        return np.array([[scores[key] for key in keys] for scores in maps])


def _stack_sequence(tensors: list[Array], row_count: int) -> Array:
    """Accept one tensor for the batch, one per input, or one of shape (row_count, 2) per binary label."""
    if len(tensors) == 1 and tensors[0].shape[:1] == (row_count,):
        return tensors[0]
    if len(tensors) == row_count and all(tensor.ndim == 1 or len(tensor) == 1 for tensor in tensors):
        return np.stack([tensor.ravel() for tensor in tensors])
    if all(tensor.shape == (row_count, 2) for tensor in tensors):
        return np.column_stack([tensor[:, 1] for tensor in tensors])
    raise FeintError(
        f"the model returns a sequence with the shapes {[tensor.shape for tensor in tensors[:8]]} for "
        f"{row_count} inputs; export it with one row of scores per input"
    )
