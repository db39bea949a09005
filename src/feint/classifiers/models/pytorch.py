"""Load torch modules as classifiers, with batched inference and input gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import ScoreWeighting
from feint.classifiers.models.base import (
    GPU_CONCURRENCY,
    DifferentiableNetwork,
    LoadedModel,
    ModelAdapter,
    choose_batch_size,
    remove_gradients,
)
from feint.classifiers.models.config import Model
from feint.classifiers.models.preprocessing import Preprocessing, parse_transform
from feint.classifiers.models.tensor_spec import (
    SCORE_KEYS,
    Normalizer,
    choose_output,
    is_normalized,
    list_score_candidates,
)
from feint.classifiers.models.timm_config import read_timm_config
from feint.classifiers.table_space import TableSpace
from feint.core.arrays import Array
from feint.core.batch_splitter import BatchSplitter, is_out_of_memory
from feint.core.errors import FeintError
from feint.core.torch_utils import compute_input_gradient

ForwardFunction = Callable[[torch.Tensor], Any]


def load_module(model: Model, *, is_pretrained: bool = False) -> LoadedModel:
    """Load a `torch.nn.Module`, with the user's transform or the preprocessing that timm declares.

    Args:
        model: Its source is the module. `mean` or `std` replaces timm's preprocessing.
        is_pretrained: Whether a timm module is known to have the weights that its `pretrained_cfg` describes.
    """
    model.reject_settings("a torch module", "layout")
    module, name = model.source, type(model.source).__name__
    if model.transform is not None:
        model.reject_settings("a module with a transform", "mean", "std")
        preprocessing = parse_transform(model.transform)
        open_transformed = partial(open_with_preprocessing, module, module, preprocessing, model)
        return LoadedModel(name, open_transformed, preprocessing.input_spec)
    if not model.has_normalization and (config := read_timm_config(module, is_pretrained)):
        return LoadedModel(
            name,
            lambda space: open_with_preprocessing(
                module, module, config.create_preprocessing(space), model, space
            ),
            config.create_preprocessing().input_spec,
            get_notes=config.describe_preprocessing,
        )

    @contextmanager
    def open_adapter(space: InputSpace) -> Iterator[ModelAdapter]:
        with _use_eval_mode(module, model.device):
            yield create_torch_adapter(module, module, model, space)

    return LoadedModel(name, open_adapter)


@contextmanager
def open_with_preprocessing(
    forward: ForwardFunction,
    module: torch.nn.Module,
    preprocessing: Preprocessing,
    model: Model,
    space: InputSpace,
) -> Iterator[ModelAdapter]:
    """Open an adapter that applies `preprocessing` and then `forward`, which runs `module`.

    Inputs that are already normalized bypass the preprocessing.
    """
    channel_count = preprocessing.channel_count or 3
    if space.layout == "flat" or space.unit_shape[0] not in (1, channel_count):
        raise FeintError(
            f"the model takes {channel_count}-channel images, but the inputs have shape {space.shape}"
        )
    with _use_eval_mode(module, model.device):
        if is_normalized(space):
            yield create_torch_adapter(forward, module, model, space)
            return
        preprocess, is_differentiable = preprocessing.create_function(space)
        parameter = _get_float_parameter(module)
        adapter = create_torch_adapter(
            lambda batch: forward(preprocess(batch).to(parameter.device, parameter.dtype)),
            module,
            model,
            space,
            dtype=torch.float32,
        )
        if not is_differentiable:
            adapter = remove_gradients(adapter, "the model's preprocessing is not differentiable")
        yield replace(
            adapter,
            identity={key: value for key, value in adapter.identity.items() if key not in ("mean", "std")}
            | {"preprocessing": preprocessing.identity},
        )


def resolve_device(name: Any) -> torch.device:
    """Return the device `name`, or raise `FeintError` if it is unavailable."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise FeintError(f"torch cannot use the device {name!r} ({cause}); remove device") from error


@contextmanager
def _use_eval_mode(module: torch.nn.Module, device: Any) -> Iterator[None]:
    """Put `module` in evaluation mode, and on `device` unless that is None. Restore both on exit."""
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    original_device = _get_float_parameter(module).device
    if device is not None:
        module.to(resolve_device(device))
    try:
        module.eval()
    except NotImplementedError:
        raise FeintError(
            "model is the module of an exported program; pass the program, without .module()"
        ) from None
    try:
        yield
    finally:
        if device is not None:
            module.to(original_device)
        for submodule, is_training in training_flags.items():
            submodule.training = is_training


def create_torch_adapter(
    forward: ForwardFunction,
    module: torch.nn.Module,
    model: Model,
    space: InputSpace,
    dtype: torch.dtype | None = None,
) -> ModelAdapter:
    """Return an adapter with input gradients that splits batches on out-of-memory errors.

    Args:
        forward: Maps normalized images of shape (N, C, H, W), or rows of shape (N, features), to the output.
        module: Owns the weights, which determine the device and the adapter's identity.
        model: The settings `mean`, `std`, `output` and `batch_size`.
        space: The input space.
        dtype: The dtype that `forward` takes. Defaults to that of the weights.
    """
    normalizer, parameter = Normalizer(model, space), _get_float_parameter(module)
    forward_splitter, backward_splitter = BatchSplitter(), BatchSplitter()
    row_shape = space.shape if space.layout == "flat" else space.unit_shape
    free_indices = space.free_indices if isinstance(space, TableSpace) else slice(None)

    def compute_scores(batch: torch.Tensor) -> Any:
        batch = batch.to(device=parameter.device, dtype=dtype or parameter.dtype)
        return select_scores(forward(batch), model.output, len(batch))

    def run_inference(batch: Array) -> Any:
        with torch.no_grad():
            chunks = forward_splitter.map_slices(
                lambda rows: _move_to_cpu(compute_scores(torch.from_numpy(batch[rows]))), len(batch)
            )
        if len(chunks) == 1:
            return chunks[0]
        return torch.cat(chunks) if isinstance(chunks[0], torch.Tensor) else np.concatenate(chunks)

    def run_backward_pass(batch: Array, compute_weights: ScoreWeighting) -> tuple[Array, Array]:
        if len(batch) <= backward_splitter.max_batch_size:
            try:
                return compute_input_gradient(compute_scores, batch, compute_weights)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        # The weights depend on the whole output, so a split batch first takes a pass without gradients.
        output = run_inference(batch).double().numpy()
        weights = np.reshape(compute_weights(output), output.shape)
        chunks = backward_splitter.map_slices(
            lambda rows: compute_input_gradient(compute_scores, batch[rows], lambda _: weights[rows])[1],
            len(batch),
        )
        return output, np.concatenate(chunks)

    def compute_gradients(batch: Array, compute_weights: ScoreWeighting) -> tuple[Array, Array]:
        output, gradient = run_backward_pass(normalizer(batch).reshape(-1, *row_shape), compute_weights)
        return output, (gradient * normalizer.derivative)[..., free_indices].reshape(-1, *space.unit_shape)

    is_on_gpu = parameter.device.type != "cpu"
    return ModelAdapter(
        predict=lambda batch: run_inference(normalizer(batch).reshape(-1, *row_shape)),
        takes_raw=normalizer.takes_raw,
        batch_size=choose_batch_size(model, space, is_on_gpu),
        identity={"weights": _hash_weights(module), **normalizer.identity}
        | ({} if model.output is None else {"output": model.output}),
        packages=("torch",),
        differentiate=compute_gradients,
        concurrency=GPU_CONCURRENCY if is_on_gpu else 1,
        load_network=lambda: DifferentiableNetwork(
            lambda batch: compute_scores(normalizer.normalize_tensor(batch).reshape(-1, *row_shape)),
            parameter.device,
        ),
    )


def select_scores(output: Any, name: str | None, row_count: int) -> Any:
    """Return the scores in a module's output for `row_count` inputs, batch axis first.

    Of a dict or tuple, that is the entry `name`, else `logits`, else the only float vector or matrix.
    """
    if (entries := _get_entries(output)) is not None:
        shapes = {
            key: value.shape
            for key, value in entries.items()
            if getattr(value, "ndim", 0) and (key in SCORE_KEYS or _is_float_tensor(value))
        }
        candidates = list_score_candidates(shapes)
        scores = entries[choose_output(list(entries), candidates, None if name is None else str(name))]
    elif name is not None:
        raise FeintError(f"output is {name!r}, but the module returns no dict or tuple; remove output")
    else:
        scores = getattr(output, "logits", output)
    is_squeezed = row_count == 1 and isinstance(scores, torch.Tensor) and scores.shape[:1] != (1,)
    return scores[None] if is_squeezed else scores


def _get_entries(output: Any) -> dict[str, Any] | None:
    """Return the entries of a dict or tuple by name, or None for any other output, such as a list of rows."""
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if (isinstance(output, tuple) and any(map(_is_float_tensor, output))) or (
        isinstance(output, tuple | list) and any(getattr(item, "ndim", 0) > 1 for item in output)
    ):
        return dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    return None


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _move_to_cpu(output: Any) -> Any:
    return output.cpu() if isinstance(output, torch.Tensor) else output


def _get_float_parameter(module: torch.nn.Module) -> torch.Tensor:
    """Return a tensor with the device and floating-point dtype of `module`."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def _hash_weights(module: torch.nn.Module) -> str:
    digest = xxh3_128()
    for tensor in chain(module.parameters(), module.buffers()):
        if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()
