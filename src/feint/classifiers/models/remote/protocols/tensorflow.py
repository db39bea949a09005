"""TensorFlow Serving's REST API, which KServe's V1 protocol also implements."""

import re
from base64 import b64encode
from functools import partial
from typing import Any

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import RemoteClient
from feint.classifiers.models.remote.connection import create_json_body
from feint.classifiers.models.remote.protocols.image_upload import encode_png, validate_png_inputs
from feint.classifiers.models.remote.protocols.tensors import (
    TensorSpec,
    choose_input,
    create_input_converter,
    create_tensor_adapter,
    format_tensor_advice,
    parse_predictions,
)
from feint.core.arrays import Array
from feint.core.errors import FeintError

NUMPY_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_UINT8": "uint8"}
MODEL_URL_PATTERN = re.compile(
    r"(?P<model>.*/v1/models/[^/:]+)(?P<selector>/(versions|labels)/[^/:]+)?(:predict)?/?"
)


def create_adapter(client: RemoteClient, model: Model, space: InputSpace, batch_size: int) -> ModelAdapter:
    """Return an adapter that sends tensors, or PNG files if the signature takes strings."""
    served = client.served
    predict_url, version, inputs = _resolve_endpoint(client)
    input_spec = choose_input(inputs, served.input_name)
    if input_spec.dtype in ("DT_HALF", "DT_BFLOAT16"):
        raise FeintError(
            f"the input {input_spec.name!r} is {input_spec.dtype}, which TensorFlow Serving's REST API "
            "does not accept; export a signature that takes float32 and casts it"
        )

    def send_instances(rows: Any, advice: str) -> Any:
        instances = [{served.input_name: row} for row in rows] if served.input_name else rows
        parse_output = partial(parse_predictions, row_count=len(rows), output=model.output)
        return client.send_query(
            predict_url, create_json_body({"instances": instances}), parse_output, advice
        )

    def send_png_files(batch: Array) -> Any:
        files = [{"b64": b64encode(encode_png(image)).decode()} for image in batch]
        return send_instances(files, "feint sent PNG files, so check that the model decodes those")

    identity = {"version": version, "output": model.output}
    if input_spec.dtype == "DT_STRING":
        validate_png_inputs(model, space)
        return ModelAdapter(send_png_files, takes_raw=False, batch_size=batch_size, identity=identity)
    converter = create_input_converter(input_spec, model, space)
    return create_tensor_adapter(
        converter, lambda batch: send_instances(batch, format_tensor_advice(batch)), batch_size, **identity
    )


def fetch_input_specs(client: RemoteClient) -> list[TensorSpec]:
    """Return the input tensors of the default signature. Empty if the metadata is unavailable."""
    return _resolve_endpoint(client)[2]


def _resolve_endpoint(client: RemoteClient) -> tuple[str, int | None, list[TensorSpec]]:
    """Return the query URL, the version and the inputs. Responses omit the version, so the URL pins it."""
    if not (match := MODEL_URL_PATTERN.fullmatch(client.served.redacted_url)):
        return client.served.redacted_url, None, []
    model_url = match["model"] + (match["selector"] or "")
    if not (metadata := client.fetch_metadata(f"{model_url}/metadata", _parse_metadata)):
        return f"{model_url}:predict", None, []
    version, inputs = metadata
    return f"{match['model']}/versions/{version}:predict", version, inputs


def _parse_metadata(metadata: Any) -> tuple[int, list[TensorSpec]]:
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    inputs = [
        TensorSpec(
            name,
            tuple(int(axis["size"]) for axis in tensor["tensor_shape"].get("dim", [])),
            NUMPY_DTYPES.get(tensor["dtype"], tensor["dtype"]),
        )
        for name, tensor in signature["inputs"].items()
    ]
    return int(metadata["model_spec"]["version"]), inputs
