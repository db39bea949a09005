"""The interfaces that every model loader returns: `LoadedModel`, which opens as a `ModelAdapter`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from feint.classifiers.data.base import InputSpec
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.config import Model, OutputScale
from feint.core.arrays import Array
from feint.core.settings import validate_integer

IMAGENET_INPUT_SIZE = 3 * 224 * 224
"""The number of values in one 224 px RGB image."""
CPU_MAX_BATCH_SIZE = 64
"""The default limit on rows per batch on a CPU."""
CPU_MAX_BATCH_VALUES = 4 * IMAGENET_INPUT_SIZE
"""The default limit on values per batch on a CPU. Larger batches exceed the cache."""
GPU_MAX_BATCH_SIZE = 512
"""The default limit on rows per batch on a GPU."""
GPU_MAX_BATCH_VALUES = 128 * IMAGENET_INPUT_SIZE
"""The default limit on values per batch on a GPU."""
GPU_CONCURRENCY = 2
"""Concurrent model calls on a GPU, so that the attack overlaps inference."""

GradientFunction = Callable[[Array, Callable[[Array], Array]], tuple[Array, Array]]
"""Takes a batch and a function from output to weights. Returns the output and the weighted input gradient."""


@dataclass(frozen=True)
class DifferentiableNetwork:
    """A model as a torch function, for attacks that keep their state on the model's device."""

    forward: Callable[[Any], Any]
    """Maps a float32 tensor on `device`, in the form that `ModelAdapter.predict` takes, to the scores."""
    device: Any
    is_converted: bool = False
    """Whether it is a translation of the model, whose outputs may differ from those of `predict`."""


@dataclass(frozen=True)
class ModelAdapter:
    """A model that is ready to be queried."""

    predict: Callable[[Array], Any]
    """Maps a batch to the model output, with one row per input."""
    takes_raw: bool
    """Whether batches have the layout and dtype of the user's inputs, rather than float32 NCHW in [0, 1]."""
    batch_size: int
    identity: dict[str, Any]
    """The known values that determine the outputs. Resume checks the rest against stored clean outputs."""
    packages: tuple[str, ...] = ()
    """The libraries that run the model."""
    differentiate: GradientFunction | None = None
    """None unless the model provides input gradients."""
    concurrency: int = 1
    """The maximum number of concurrent `predict` calls, each on its own thread."""
    is_remote: bool = False
    """Whether queries are so expensive that each output is stored on arrival."""
    get_retry_count: Callable[[], int] = lambda: 0
    """Returns the number of requests that were retried since the adapter was opened."""
    load_network: Callable[[], DifferentiableNetwork] | None = None
    """Imports torch and may convert the model, which can raise `FeintError`. None without gradients."""
    no_gradient_reason: str = "a function, an estimator or a served model has no gradients"
    """Why `load_network` is None."""


@dataclass(frozen=True)
class LoadedModel:
    """A model that is loaded, but not yet bound to an input space."""

    name: str
    """The display name in reports."""
    open_adapter: Callable[[InputSpace], AbstractContextManager[ModelAdapter]]
    input_spec: InputSpec = field(default_factory=InputSpec)
    is_bgr: bool = False
    """Whether the model declares BGR inputs. A `Model` setting overrides this and the fields below."""
    multi_label: bool = False
    output_scale: OutputScale | None = None
    get_notes: Callable[[InputSpace], list[str]] = lambda space: []
    """Returns the assumptions that the adapter makes for these inputs, for the run's notes."""


def wrap_network(
    adapter: ModelAdapter, wrapper: Callable[[Callable[[Any], Any], Any], Any]
) -> Callable[[], DifferentiableNetwork] | None:
    """Return a `load_network` whose network computes `wrapper(forward, batch)` with that of `adapter`."""
    if (load_network := adapter.load_network) is None:
        return None

    def load_wrapped_network() -> DifferentiableNetwork:
        network = load_network()
        return replace(network, forward=partial(wrapper, network.forward))

    return load_wrapped_network


def remove_gradients(adapter: ModelAdapter, reason: str) -> ModelAdapter:
    """Return `adapter` without its gradient functions, with `reason` as its `no_gradient_reason`."""
    return replace(adapter, differentiate=None, load_network=None, no_gradient_reason=reason)


def choose_batch_size(model: Model, space: InputSpace, is_on_gpu: bool = False) -> int:
    """Return `model.batch_size`, or a default that decreases with the input size."""
    if model.batch_size is not None:
        return validate_integer("batch_size", model.batch_size, minimum=1)
    max_rows = GPU_MAX_BATCH_SIZE if is_on_gpu else CPU_MAX_BATCH_SIZE
    max_values = GPU_MAX_BATCH_VALUES if is_on_gpu else CPU_MAX_BATCH_VALUES
    return min(max_rows, max(1, max_values // math.prod(space.shape)))
