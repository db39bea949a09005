"""Load ONNX files, which declare their input dtype, layout and batch size, and optionally metadata."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.class_names import parse_class_literal
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import (
    GPU_CONCURRENCY,
    LoadedModel,
    ModelAdapter,
    choose_batch_size,
    remove_gradients,
)
from feint.classifiers.models.config import Model
from feint.classifiers.models.onnx.gradients import add_gradients
from feint.classifiers.models.onnx.quantization import find_quantization
from feint.classifiers.models.onnx.tensors import ColumnInputs, OnnxOutput, has_column_inputs
from feint.classifiers.models.tensor_spec import InputConverter, infer_input_spec
from feint.core.arrays import Array
from feint.core.batch_splitter import BatchSplitter
from feint.core.errors import FeintError
from feint.core.onnx_runtime import CUDA_PROVIDER, compute_onnx_digest, get_input_dtype, open_onnx

PredictFunction = Callable[[Array], Array]

CLASS_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")
"""The metadata properties that may list class names, in order of preference."""
ESTIMATOR_CONVERTERS = ("skl2onnx", "OnnxMLTools", "CatBoost")
"""The producers whose models take tables."""
PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_1_1": (-1, 1),
}
"""The input values for black and white, by the ONNX property `Image.NominalPixelRange`."""


@dataclass(frozen=True)
class OnnxMetadata:
    """The input format and class names that a file's metadata properties declare."""

    is_bgr: bool
    pixel_range: tuple[int, int] | None
    class_names: list[str] | None


def parse_metadata(properties: Mapping[str, str]) -> OnnxMetadata:
    """Keys and enumerated values are case-insensitive, as the ONNX specification requires."""
    values = {key.lower(): value for key, value in properties.items()}
    pixel_format = values.get("image.bitmappixelformat") or values.get("channel_order", "")
    name_lists = (parse_class_literal(values[key]) for key in CLASS_NAME_KEYS if key in values)
    return OnnxMetadata(
        is_bgr=pixel_format.lower().startswith("bgr"),
        pixel_range=PIXEL_RANGES.get(values.get("image.nominalpixelrange", "").lower()),
        class_names=next(filter(None, name_lists), None),
    )


def load_onnx(model: Model, path: Path) -> LoadedModel:
    """Load a model with one input tensor, or with one input per table column."""
    session = open_onnx(path, model.device)
    nodes, is_on_gpu = session.get_inputs(), CUDA_PROVIDER in session.get_providers()
    if len(nodes) != 1 and not has_column_inputs(nodes):
        raise FeintError(
            f"{path.name} takes the inputs {[node.name for node in nodes]}; "
            "export it with one input or one input per table column, or wrap it in a function"
        )
    node, output = nodes[0], OnnxOutput(session, path, model.output)
    metadata = parse_metadata(session.get_modelmeta().custom_metadata_map)

    def create_adapter(
        predict: PredictFunction, takes_raw: bool, batch_size: int, identity: dict[str, Any]
    ) -> ModelAdapter:
        return ModelAdapter(
            predict,
            takes_raw,
            batch_size,
            {"file": compute_onnx_digest(path), "output": output.name, **identity},
            ("onnxruntime-gpu" if is_on_gpu else "onnxruntime",),
            concurrency=GPU_CONCURRENCY if is_on_gpu else 1,
        )

    def open_column_adapter(space: InputSpace) -> AbstractContextManager[ModelAdapter]:
        columns = ColumnInputs(nodes, space)
        is_single_row = any(column.shape[0] == 1 for column in nodes)
        predict = _split_batches(lambda rows: output.compute_scores(columns.create_feed(rows)), is_single_row)
        adapter = create_adapter(predict, True, choose_batch_size(model, space, is_on_gpu), {})
        return nullcontext(remove_gradients(adapter, "the ONNX model has one input per column"))

    def run_session(batch: Array) -> Array:
        return output.compute_scores({node.name: batch})

    def open_tensor_adapter(space: InputSpace) -> AbstractContextManager[ModelAdapter]:
        dtype, quantization = get_input_dtype(node), find_quantization(path, node, is_input=True)
        scaled_model = model
        if metadata.pixel_range and not model.has_normalization and (dtype.kind == "f" or quantization):
            black, white = metadata.pixel_range
            scaled_model = replace(model, mean=-black / (white - black), std=1 / (white - black))
        converter = InputConverter(node.shape, dtype, scaled_model, space, quantization)
        run_model = run_session if converter.fixed_batch_size else _split_batches(run_session)
        predict = partial(converter.predict_batch, run_model)
        batch_size = converter.align_batch_size(choose_batch_size(model, space, is_on_gpu))
        adapter = create_adapter(predict, converter.takes_raw, batch_size, converter.identity)
        return nullcontext(add_gradients(adapter, path, output, converter, space, model.device))

    if len(nodes) > 1:
        model.reject_settings("an ONNX model with one input per column", "mean", "std", "layout")
        input_spec = InputSpec(
            is_tabular=True, feature_names=[node.name for node in nodes], feature_count=len(nodes)
        )
    else:
        input_spec = infer_input_spec(node.shape, model.layout)
        is_estimator = output.is_map or session.get_modelmeta().producer_name in ESTIMATOR_CONVERTERS
        input_spec = replace(input_spec, is_tabular=is_estimator and input_spec.feature_count is not None)
    input_spec = _add_class_names(input_spec, output, metadata.class_names)
    return LoadedModel(
        path.name, open_column_adapter if len(nodes) > 1 else open_tensor_adapter, input_spec, metadata.is_bgr
    )


def _split_batches(predict: PredictFunction, is_single_row: bool = False) -> PredictFunction:
    """Wrap `predict` to split batches on out-of-memory errors, or always into single rows."""
    splitter = BatchSplitter(1) if is_single_row else BatchSplitter()
    return lambda batch: np.concatenate(splitter.map_slices(lambda rows: predict(batch[rows]), len(batch)))


def _add_class_names(
    input_spec: InputSpec, output: OnnxOutput, metadata_names: list[str] | None
) -> InputSpec:
    """Name the classes by the graph's labels, else by the metadata if its length fits the output."""
    if output.keys and output.keys != list(range(len(output.keys))):
        class_values = output.keys if isinstance(output.keys[0], int) else None
        return replace(input_spec, class_names=list(map(str, output.keys)), class_values=class_values)
    if metadata_names and output.class_count in (None, len(metadata_names)):
        return replace(input_spec, class_names=metadata_names)
    return input_spec
