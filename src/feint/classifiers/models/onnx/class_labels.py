"""Find the classes of a converted scikit-learn, LightGBM or XGBoost model in its ONNX graph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.arrays import Array
from feint.core.onnx_graph import find_producer, read_graph

LABEL_TYPES = ("tensor(int64)", "tensor(int32)", "tensor(string)")
VALUE_PRESERVING_OPERATORS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")


@dataclass(frozen=True)
class LabelOutput:
    """The output with each input's predicted class."""

    name: str
    classes: list[Any]
    """Integers or strings, in the order of the score columns."""
    may_contradict_scores: bool
    """True for a support vector machine's raw scores: it decides by vote, and negates binary scores."""

    def align_scores(self, scores: Array, labels: Array) -> Array:
        """Swap each row's maximum into its label's column. `scores` has shape (N, classes), `labels` (N,)."""
        label_columns = (labels.reshape(-1, 1) == np.array(self.classes, labels.dtype)).argmax(axis=1)
        rows, aligned_scores = np.arange(len(scores)), scores.copy()
        aligned_scores[rows, scores.argmax(axis=1)] = scores[rows, label_columns]
        aligned_scores[rows, label_columns] = scores.max(axis=1)
        return aligned_scores


def find_label_output(path: Path, outputs: list[Any]) -> LabelOutput | None:
    """Return the first integer or string output of a session, if the graph lists its classes."""
    if (name := next((output.name for output in outputs if output.type in LABEL_TYPES), None)) is None:
        return None
    graph = read_graph(path)
    if (node := find_producer(graph, name, VALUE_PRESERVING_OPERATORS)) is None:
        return None
    if node.op_type == "ArrayFeatureExtractor":
        tensors = (tensor for tensor in graph.initializer if tensor.name == node.input[0])
        values = [
            value for item in tensors for value in (*item.int32_data, *item.int64_data, *item.string_data)
        ]
    else:
        attributes = (item for item in node.attribute if item.name.startswith("classlabels_"))
        values = [value for item in attributes for value in (*item.ints, *item.strings)]
    classes = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    is_uncalibrated_svm = node.op_type == "SVMClassifier" and all(
        item.name != "prob_a" for item in node.attribute
    )
    return LabelOutput(name, classes, is_uncalibrated_svm) if classes else None
