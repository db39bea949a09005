"""Input conversion and response parsing shared by the protocols that send tensors."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.connection import Response
from feint.classifiers.models.remote_config import Served
from feint.classifiers.models.tensor_spec import InputConverter, choose_output
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.errors import FeintError


@dataclass(frozen=True)
class TensorSpec:
    """An input tensor in the server's metadata. `shape` has the batch axis, and is empty if unknown."""

    name: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    """The NumPy dtype name if there is one, else the protocol's name."""


def choose_input(inputs: Sequence[TensorSpec], requested_name: str | None) -> TensorSpec:
    """Return the input named `requested_name`, or the only input."""
    if not inputs:
        return TensorSpec(requested_name)
    matches = [input_spec for input_spec in inputs if requested_name in (None, input_spec.name)]
    if len(matches) != 1:
        raise FeintError(
            f"the model's inputs are {[input_spec.name for input_spec in inputs]}; select one "
            "(feint.Served(url, input_name=...), or --input-name), or pass encode and decode for several"
        )
    return matches[0]


def create_input_converter(input_spec: TensorSpec, model: Model, space: InputSpace) -> InputConverter:
    """Take the dtype and shape from the user's settings, else from `input_spec`, else from `space`."""
    served: Served = model.source
    if isinstance(space, TableSpace) and space.categories:
        raise FeintError(
            f"the column {space.feature_names[min(space.categories)]} contains text, but the model takes a "
            "numeric tensor; encode it as the model's numeric codes, or pass feint.Served encode and decode"
        )
    needs_float64 = space.layout == "flat" and space.dtype not in (np.float32, np.uint8)
    dtype = served.dtype or input_spec.dtype or ("float64" if needs_float64 else "float32")
    if dtype not in ("float16", "float32", "float64", "uint8"):
        raise FeintError(f"the model takes {dtype}, not floats or uint8; pass feint.Served encode and decode")
    if served.shape:
        row_shape = served.shape
        if len(row_shape) == 4 and space.layout != "flat":
            raise FeintError(f"shape is {row_shape}, but must describe one row; remove the batch axis")
    elif input_spec.shape:
        row_shape = input_spec.shape[1:]
    elif model.layout and space.layout != "flat":
        row_shape = (
            space.unit_shape if model.layout == "chw" else (*space.unit_shape[1:], space.unit_shape[0])
        )
    else:
        row_shape = space.shape
    return InputConverter((*(input_spec.shape[:1] or (-1,)), *row_shape), np.dtype(dtype), model, space)


def format_tensor_advice(batch: Array) -> str:
    """Return the advice for a server that rejects `batch`."""
    return (
        f"feint sent {batch.dtype} of shape {batch.shape}; if the model takes something else, set "
        "the batch size, or feint.Served's shape, dtype or input_name (--input-shape and the like)"
    )


def create_tensor_adapter(
    converter: InputConverter, send_tensor: Callable[[Array], Any], batch_size: int, **identity: Any
) -> ModelAdapter:
    """Return an adapter that sends each batch as one request, padded to any fixed batch size."""

    def predict_batch(batch: Array) -> Any:
        tensor = converter(batch)
        if converter.fixed_batch_size:
            tensor = np.resize(tensor, (converter.fixed_batch_size, *converter.row_shape))
        return send_tensor(tensor)[: len(batch)]

    identity |= {"dtype": converter.dtype.name, **converter.identity}
    return ModelAdapter(
        predict_batch, converter.takes_raw, converter.fixed_batch_size or batch_size, identity
    )


def validate_row_count[Outputs: Sized](outputs: Outputs, row_count: int) -> Outputs:
    """Return `outputs`, or raise `ValueError` unless it has `row_count` rows."""
    if isinstance(outputs, str | bytes | dict) or len(outputs) != row_count:
        raise ValueError(f"expected one output for each of {row_count} inputs")
    return outputs


def parse_predictions(response: Response, *, row_count: int, output: str | None) -> Any:
    """Parse the `predictions` of TensorFlow Serving or MLflow: rows, objects, or an object of columns."""
    predictions = response.parse_json()["predictions"]
    if isinstance(predictions, dict):
        columns = zip(*predictions.values(), strict=True)
        predictions = [dict(zip(predictions, row, strict=True)) for row in columns]
    first_row = validate_row_count(predictions, row_count)[0]
    if not isinstance(first_row, dict):
        return predictions
    if output is None:
        if first_row.keys() == {"label", "score"}:
            return [[row] for row in predictions]
        if len(first_row) > 1 and first_row.keys() == set(
            class_keys := [str(index) for index in range(len(first_row))]
        ):
            return [[row[key] for key in class_keys] for row in predictions]
        if len(first_row) > 1 and all(map(_is_score, first_row.values())):  # One column per class.
            return predictions
    vector_names = [
        name for name, value in first_row.items() if isinstance(value, list) and any(map(_is_score, value))
    ]
    name = choose_output(list(first_row), vector_names, output)
    return [row[name] for row in predictions]


def _is_score(value: Any) -> bool:
    return value is None or isinstance(value, float)
