"""Differentiate an ONNX model by converting it to torch on first use."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import ScoreWeighting
from feint.classifiers.models.base import DifferentiableNetwork, ModelAdapter, remove_gradients
from feint.classifiers.models.onnx.tensors import OnnxOutput
from feint.classifiers.models.tensor_spec import InputConverter
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.batch_splitter import BatchSplitter


def add_gradients(
    adapter: ModelAdapter,
    path: Path,
    output: OnnxOutput,
    converter: InputConverter,
    space: InputSpace,
    device: str | None,
) -> ModelAdapter:
    """Return `adapter` with gradient functions, or with the reason why it has none.

    Args:
        adapter: Runs the file with ONNX Runtime.
        path: The ONNX file, which has one input.
        output: The output that contains the scores.
        converter: Converts the adapter's batches to the file's input.
        space: The input space.
        device: The inference device. None is the CPU.
    """
    if missing := [package for package in ("torch", "onnx") if find_spec(package) is None]:
        advice = "run `pip install '.[torch]'` in your clone of feint"
        return remove_gradients(adapter, f"{missing[0]} is not installed; {advice}")
    if path.suffix.lower() == ".ort":
        return remove_gradients(adapter, "an .ort file cannot be converted to torch; pass the .onnx file")

    @cache
    def load_network() -> DifferentiableNetwork:
        from feint.classifiers.models.pytorch import resolve_device
        from feint.core.onnx_to_torch import TorchNetwork

        torch_device = resolve_device(device or "cpu")
        network = TorchNetwork(path, output.name).to(torch_device)

        def compute_scores(batch: Any) -> Any:
            scores = network(converter.convert_tensor(batch)).reshape(len(batch), -1)
            if quantization := output.quantization:
                return (scores - quantization.zero_point) * quantization.scale
            return scores

        return DifferentiableNetwork(compute_scores, torch_device, is_converted=True)

    def compute_gradients(batch: Array, compute_weights: ScoreWeighting) -> tuple[Array, Array]:
        """The output is ONNX Runtime's, so that only the gradient depends on the conversion."""
        from feint.core.torch_utils import compute_input_gradient

        network, scores = load_network(), adapter.predict(batch).reshape(len(batch), -1).astype(float)
        weights = np.reshape(compute_weights(scores), scores.shape)

        def differentiate_rows(rows: slice) -> Array:
            return compute_input_gradient(
                lambda points: network.forward(points.to(network.device)),
                batch[rows],
                lambda _: weights[rows],
            )[1]

        gradient = np.concatenate(splitter.map_slices(differentiate_rows, len(batch)))
        if adapter.takes_raw:
            free_indices = space.free_indices if isinstance(space, TableSpace) else slice(None)
            gradient = (gradient * (space.high - space.low))[:, free_indices].astype(np.float32)
        return scores, gradient.reshape(-1, *space.unit_shape)

    splitter = BatchSplitter()
    return replace(adapter, load_network=load_network, differentiate=compute_gradients)
