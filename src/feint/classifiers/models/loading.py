"""Detect the type of a model source, load it, and open it as a `ModelAdapter`."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import ScoreWeighting
from feint.classifiers.models.base import LoadedModel, ModelAdapter, choose_batch_size, wrap_network
from feint.classifiers.models.config import CHECKPOINT_SUFFIXES, PICKLE_SUFFIXES, Model
from feint.classifiers.models.heads import Head, wrap_head
from feint.classifiers.models.model_zoos import ZOO_LOADERS, load_zoo_model
from feint.classifiers.models.onnx.loading import load_onnx
from feint.classifiers.models.remote_config import Served
from feint.classifiers.models.sklearn import is_estimator, load_estimator, load_pickled_estimator
from feint.classifiers.models.tensor_spec import to_callable_input
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedModel(Model):
    """A model with the head that was resolved against the data, so that workers open it identically."""

    head: Head


def open_model(model: Model, space: InputSpace) -> AbstractContextManager[ModelAdapter]:
    """Load `model` and open it, with its head, for inputs from `space`."""
    loaded_model = load_model(model)
    head = model.head if isinstance(model, ResolvedModel) else create_head(model, loaded_model)
    return open_with_head(loaded_model, space, head)


def create_head(model: Model, loaded_model: LoadedModel) -> Head:
    """Return the single-label head that the settings and the model declare."""
    return Head(threshold=model.threshold, output_scale=model.output_scale or loaded_model.output_scale)


@contextmanager
def open_with_head(loaded_model: LoadedModel, space: InputSpace, head: Head) -> Iterator[ModelAdapter]:
    """Open an adapter for inputs from `space` that returns the class scores of `head`."""
    with loaded_model.open_adapter(space) as adapter:
        yield wrap_head(adapter, head)


def load_model(model: Model) -> LoadedModel:
    """Load `model`. Its adapter takes RGB inputs and returns the model's own output, without a head."""
    loaded_model = _load_source(model)
    if not (model.channel_order == "bgr" if model.channel_order else loaded_model.is_bgr):
        return loaded_model

    @contextmanager
    def open_bgr_adapter(space: InputSpace) -> Iterator[ModelAdapter]:
        with loaded_model.open_adapter(space) as adapter:
            yield _reverse_channels(adapter, space)

    return replace(loaded_model, open_adapter=open_bgr_adapter)


def _reverse_channels(adapter: ModelAdapter, space: InputSpace) -> ModelAdapter:
    """Return an adapter that reverses the channel axis of each batch, before any normalization."""
    if space.layout == "flat" or space.unit_shape[0] != 3:
        raise FeintError(
            f"channel_order 'bgr' needs 3-channel images, but the inputs have shape {space.shape}"
        )
    channel_axis = 3 if adapter.takes_raw and space.layout == "hwc" else 1

    def compute_gradients(batch: Array, compute_weights: ScoreWeighting) -> tuple[Array, Array]:
        assert adapter.differentiate is not None
        output, gradient = adapter.differentiate(np.flip(batch, channel_axis).copy(), compute_weights)
        return output, np.flip(gradient, 1).copy()

    return replace(
        adapter,
        predict=lambda batch: adapter.predict(np.flip(batch, channel_axis).copy()),
        differentiate=compute_gradients if adapter.differentiate else None,
        load_network=wrap_network(adapter, lambda forward, batch: forward(batch.flip(channel_axis))),
        identity=adapter.identity | {"channel_order": "bgr"},
    )


def _load_source(model: Model) -> LoadedModel:
    source = model.source
    if model.hub_name and model.hub_name.partition("/")[0] in ZOO_LOADERS:
        return load_zoo_model(model)
    if _is_instance(source, "torch.nn", "Module"):
        from feint.classifiers.models.pytorch import load_module

        return load_module(model)
    model.reject_settings("models other than torch modules", "transform")
    if isinstance(source, Served):
        from feint.classifiers.models.remote.adapter import load_remote_model

        return load_remote_model(model)
    if model.path is not None and not model.path.is_dir():
        return _load_file(model, model.path)
    if isinstance(source, str | os.PathLike) or _is_instance(source, "transformers", "Pipeline"):
        for package in ("transformers", "torch"):
            import_extra(package, extra="huggingface", needed_for=f"the Hugging Face model {source}")
        from feint.classifiers.models.huggingface import load_huggingface_model

        return load_huggingface_model(model)
    if _is_instance(source, "torch.export", "ExportedProgram"):
        from feint.classifiers.models.torch_export import load_program

        return load_program(model)
    if is_estimator(source):
        return load_estimator(model)
    if not callable(source):
        raise FeintError(
            f"model has the unsupported type {type(source).__name__}; pass a path, a torch module, "
            "an object with predict_proba, or a function from a batch to scores"
        )
    return _load_callable(model)


def _is_instance(source: Any, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, without an import: if `source` is an instance, its module is already loaded."""
    return (
        any(base.__name__ == class_name for base in type(source).__mro__)
        and module_name in sys.modules
        and isinstance(source, getattr(sys.modules[module_name], class_name))
    )


def _load_file(model: Model, path: Path) -> LoadedModel:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FeintError(f"there is no model file at {path}; check the path")
    if suffix in CHECKPOINT_SUFFIXES:
        raise FeintError(
            f"{path.name} is a checkpoint, which needs the model's code; load it in Python and pass the "
            "model (on the command line as module:attribute), or export it to ONNX or with torch.export"
        )
    if suffix not in (".pt2", *PICKLE_SUFFIXES):
        return load_onnx(model, path)
    if not model.trust_code:
        raise FeintError(
            f"{path.name} contains pickles, so loading it can execute arbitrary code; if you trust its "
            "source, pass feint.Model(path, trust_code=True), or --trust-code"
        )
    if suffix in PICKLE_SUFFIXES:
        return load_pickled_estimator(model, path)
    import_extra("torch", extra="torch", needed_for="a torch.export file")
    from feint.classifiers.models.torch_export import load_program
    from feint.core.torch_utils import read_program

    return replace(load_program(replace(model, source=read_program(path))), name=path.name)


def _load_callable(model: Model) -> LoadedModel:
    if model.has_normalization:
        raise FeintError("a callable receives the inputs unchanged; apply mean and std inside it")
    model.reject_settings("a callable", "layout", "output", "device")

    name = getattr(model.source, "__name__", type(model.source).__name__)

    def predict_batch(batch: Array, space: InputSpace) -> Any:
        output = model.source(to_callable_input(batch, space))
        if callable(output):
            raise FeintError(
                f"{name} returned a model for a batch, so it is a factory; pass the model "
                f"that it creates (on the command line, define a {name} without required parameters)"
            )
        return output

    def open_adapter(space: InputSpace) -> AbstractContextManager[ModelAdapter]:
        return nullcontext(
            ModelAdapter(
                lambda batch: predict_batch(batch, space),
                takes_raw=True,
                batch_size=choose_batch_size(model, space),
                identity={},
            )
        )

    return LoadedModel(name, open_adapter)
