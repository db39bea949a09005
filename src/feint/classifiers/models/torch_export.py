"""Load `torch.export` programs, which declare their input dtype, layout and batch size limits."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import LoadedModel, ModelAdapter, remove_gradients
from feint.classifiers.models.config import Model
from feint.classifiers.models.pytorch import create_torch_adapter, resolve_device, select_scores
from feint.classifiers.models.tensor_spec import InputConverter, infer_input_spec
from feint.core.arrays import LEVELS
from feint.core.errors import FeintError
from feint.core.torch_utils import get_batch_size_limits


def load_program(model: Model) -> LoadedModel:
    """Load the `ExportedProgram` in `model.source`. It has gradients unless it takes integers."""
    program: ExportedProgram = model.source
    if len(input_names := program.graph_signature.user_inputs) != 1:
        raise FeintError(f"the program takes the inputs {list(input_names)}; export it with one input")
    if any(map(_is_batch_norm_in_training_mode, program.graph.nodes)):
        raise FeintError(
            "the program was exported in training mode, so its outputs depend on the rest of the batch; "
            "call the module's eval() before torch.export.export"
        )
    if model.device is not None:
        program = move_to_device_pass(program, resolve_device(model.device))
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == input_names[0])
    module, takes_integers = program.module(), not example.is_floating_point()
    min_batch_size, max_batch_size = get_batch_size_limits(program, example.shape[0])
    _, keywords = program.call_spec.in_spec.unflatten([None])

    def run_padded_batch(batch: torch.Tensor) -> torch.Tensor:
        row_count = len(batch)
        if row_count < min_batch_size:
            batch = batch[torch.arange(min_batch_size) % row_count]
        output = module(**dict.fromkeys(keywords, batch)) if keywords else module(batch)
        return select_scores(output, model.output, len(batch))[:row_count]

    def open_adapter(space: InputSpace) -> AbstractContextManager[ModelAdapter]:
        dtype = torch.empty(0, dtype=example.dtype if takes_integers else torch.float32).numpy().dtype
        converter = InputConverter(example.shape, np.dtype(dtype), model, space)

        def run_program(batch: torch.Tensor) -> Any:
            batch = (batch * LEVELS).round() if takes_integers else batch
            batch = batch.permute(0, 2, 3, 1) if converter.is_channels_last else batch
            batch = batch.to(example.device, example.dtype).contiguous().reshape(-1, *converter.row_shape)
            chunks = torch.split(batch, min(max_batch_size, len(batch)))
            return torch.cat([run_padded_batch(chunk) for chunk in chunks])

        adapter = create_torch_adapter(run_program, module, replace(model, output=None), space)
        if takes_integers:
            adapter = remove_gradients(adapter, "the program takes integers, which have no gradients")
        return nullcontext(
            replace(
                adapter,
                batch_size=converter.align_batch_size(adapter.batch_size),
                identity=adapter.identity | converter.identity,
            )
        )

    return LoadedModel("ExportedProgram", open_adapter, infer_input_spec(example.shape, model.layout))


def _is_batch_norm_in_training_mode(node: torch.fx.Node) -> bool:
    """Return whether `node` is a batch norm that has running statistics and ignores them."""
    if "batch_norm" not in str(node.target) or not hasattr(node.target, "_schema"):
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    arguments = dict(zip(names, node.args, strict=False))
    return bool(arguments.get("training")) and arguments.get("running_mean") is not None
