"""A custom request and response format, defined by the user's `encode` and `decode` functions."""

from typing import Any

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import RemoteClient
from feint.classifiers.models.remote.connection import RequestBody, Response, create_json_body
from feint.classifiers.models.remote.protocols.tensors import validate_row_count
from feint.classifiers.models.tensor_spec import to_callable_input
from feint.core.arrays import Array
from feint.core.errors import FeintError


def create_adapter(client: RemoteClient, model: Model, space: InputSpace, batch_size: int) -> ModelAdapter:
    """Return an adapter that sends each raw batch as one request."""
    served = client.served
    encode, decode = served.encode, served.decode
    assert encode is not None and decode is not None
    if any(setting is not None for setting in (model.mean, model.std, model.layout, model.output)):
        raise FeintError("encode receives the inputs unchanged; remove mean, std, layout and output")

    def predict_batch(batch: Array) -> Any:
        def parse_output(response: Response) -> Any:
            return validate_row_count(decode(response.parse_json_or_bytes()), len(batch))

        inputs = to_callable_input(batch, space)
        advice = f"check encode, or lower the batch size from {len(batch)}"
        return client.send_query(served.redacted_url, _create_body(encode(inputs)), parse_output, advice)

    return ModelAdapter(predict_batch, takes_raw=True, batch_size=batch_size, identity={})


def _create_body(encoded: Any) -> RequestBody:
    if isinstance(encoded, bytes):
        return RequestBody(encoded, {"Content-Type": "application/octet-stream"})
    try:
        return create_json_body(encoded)
    except TypeError as error:
        raise FeintError(f"encode must return bytes, or JSON values and NumPy arrays ({error})") from None
