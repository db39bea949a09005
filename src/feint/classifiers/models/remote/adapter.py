"""Load a remote model, and open the adapter for its protocol."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from feint.classifiers.data.base import InputSpec
from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import LoadedModel, ModelAdapter, choose_batch_size
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import open_client
from feint.classifiers.models.remote.protocols import custom, image_upload, mlflow, open_inference, tensorflow
from feint.classifiers.models.remote.protocols.tensors import choose_input
from feint.classifiers.models.remote_config import CUSTOM_PROTOCOL, Served
from feint.classifiers.models.tensor_spec import infer_input_spec

ADAPTER_FACTORIES = {
    "open-inference": open_inference.create_adapter,
    "tensorflow": tensorflow.create_adapter,
    "mlflow": mlflow.create_adapter,
    "image": image_upload.create_adapter,
    CUSTOM_PROTOCOL: custom.create_adapter,
}
"""By protocol. Each takes the client, the model, the input space and a maximum batch size."""
INPUT_SPEC_FETCHERS = {
    "open-inference": open_inference.fetch_input_specs,
    "tensorflow": tensorflow.fetch_input_specs,
}
"""For the protocols whose servers declare their input tensors."""


def load_remote_model(model: Model) -> LoadedModel:
    """Load a model whose source is a `Served`. This may request metadata, but sends no query."""
    model.reject_settings("a served model", "device")
    return LoadedModel(model.source.redacted_url, partial(_open_adapter, model), _infer_input_spec(model))


def _infer_input_spec(model: Model) -> InputSpec:
    """Infer the image size and channel count from the user's `shape` or the server's metadata."""
    served: Served = model.source
    if served.shape:
        return infer_input_spec((-1, *served.shape), model.layout)
    if served.resolved_protocol not in INPUT_SPEC_FETCHERS:
        return InputSpec()
    with open_client(served) as client:
        shape = choose_input(INPUT_SPEC_FETCHERS[served.resolved_protocol](client), served.input_name).shape
    # Triton declares no batch axis for a model without batching.
    if shape == (-1, -1, -1):
        return InputSpec()
    is_single_image = len(shape) == 3 and (shape[0] == 3 or (shape[2] in (1, 3) and shape[0] * shape[1] > 0))
    return infer_input_spec((1, *shape) if is_single_image else shape, model.layout)


@contextmanager
def _open_adapter(model: Model, space: InputSpace) -> Iterator[ModelAdapter]:
    served: Served = model.source
    protocol, batch_size = served.resolved_protocol, choose_batch_size(model, space)
    with open_client(served) as client:
        adapter = ADAPTER_FACTORIES[protocol](client, model, space, batch_size)
        yield replace(
            adapter,
            identity={"url": served.redacted_url, "protocol": protocol, **adapter.identity},
            packages=("httpx2",),
            concurrency=served.concurrency,
            is_remote=True,
            get_retry_count=lambda: client.retry_count,
        )
