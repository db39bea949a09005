"""The Open Inference Protocol over REST (KServe, Triton, MLServer), with JSON or binary tensors."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import RemoteClient
from feint.classifiers.models.remote.connection import RequestBody, Response, create_json_body
from feint.classifiers.models.remote.protocols.tensors import (
    TensorSpec,
    choose_input,
    create_input_converter,
    create_tensor_adapter,
    format_tensor_advice,
    validate_row_count,
)
from feint.classifiers.models.tensor_spec import choose_output
from feint.core.arrays import Array
from feint.core.errors import FeintError

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
NUMPY_DTYPES = {
    "BOOL": "bool",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}
PROTOCOL_DATATYPES = {dtype: datatype for datatype, dtype in NUMPY_DTYPES.items()}


def _encode_request(
    name: str, batch: Array, *, output: str | None, shared_parameters: dict[str, str], binary: bool
) -> RequestBody:
    """Encode `batch` as the input `name`. `shared_parameters` apply to both the request and the input."""
    tensor = {"name": name, "shape": batch.shape, "datatype": PROTOCOL_DATATYPES[batch.dtype.name]}
    request: dict[str, Any] = {"outputs": [{"name": output}]} if output else {}
    if not binary:
        parameters = {"parameters": shared_parameters} if shared_parameters else {}
        return create_json_body(
            request | parameters | {"inputs": [tensor | parameters | {"data": batch.ravel()}]}
        )
    data = batch.astype(batch.dtype.newbyteorder("<"), copy=False).tobytes()
    request["inputs"] = [tensor | {"parameters": shared_parameters | {"binary_data_size": len(data)}}]
    header = create_json_body(
        request | {"parameters": shared_parameters | {"binary_data_output": True}}
    ).content
    return RequestBody(
        header + data, {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(header))}
    )


def _decode_response(response: Response) -> dict[str, Any]:
    """Return the response's JSON, with each binary output's bytes as its `data`."""
    stream = BytesIO(response.content)
    payload: dict[str, Any] = json.loads(stream.read(int(response.headers.get(JSON_LENGTH_HEADER, -1))))
    for tensor in payload["outputs"]:
        if (size := (tensor.get("parameters") or {}).get("binary_data_size")) is not None:
            tensor["data"] = stream.read(size)
            if len(tensor["data"]) != size:
                raise ValueError("a binary tensor is truncated")
    return payload


def _decode_tensor(tensor: dict[str, Any]) -> Array:
    data, datatype = tensor["data"], tensor["datatype"]
    if datatype == "BYTES":
        values = np.array(list(_decode_strings(data)) if isinstance(data, bytes) else data, dtype=str)
    elif datatype == "BF16" and isinstance(data, bytes):  # The upper 16 bits of a float32.
        values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif datatype == "BF16":
        values = np.array(data, dtype=np.float32)
    elif isinstance(data, bytes):
        values = np.frombuffer(data, np.dtype(NUMPY_DTYPES[datatype]).newbyteorder("<"))
    else:
        values = np.array(data, dtype=NUMPY_DTYPES[datatype])  # JSON null becomes NaN.
    return values.reshape(tensor["shape"])


def _decode_strings(data: bytes) -> Iterator[str]:
    stream = BytesIO(data)
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length, "little")).decode()


def create_adapter(client: RemoteClient, model: Model, space: InputSpace, batch_size: int) -> ModelAdapter:
    """Return an adapter whose batch size is lowered to the server's limit, if it declares one."""
    served = client.served
    model_url, server_url = _get_urls(client)
    input_spec = choose_input(fetch_input_specs(client), served.input_name)
    server_metadata = (
        client.fetch_metadata(f"{server_url}/v2", _parse_server_metadata, is_optional=True)
        if server_url
        else None
    )
    server_name, extensions = server_metadata or ("", [])
    max_batch_size = None
    if "model_configuration" in extensions:
        max_batch_size = client.fetch_metadata(f"{model_url}/config", _parse_max_batch_size, is_optional=True)
        batch_size = min(batch_size, max_batch_size or batch_size)
    if is_unbatched := _is_unbatched_shape(input_spec.shape, space, max_batch_size):
        input_spec = replace(input_spec, shape=(1, *input_spec.shape))
    encode_batch = partial(
        _encode_request,
        input_spec.name or "input-0",
        output=model.output,
        # Without a content type, MLServer does not decode the tensor to an array.
        shared_parameters={"content_type": "np"} if server_name == "mlserver" else {},
        binary="binary_tensor_data" in extensions if served.binary is None else served.binary,
    )
    inference_url, versions = f"{model_url}/infer" if server_url else served.redacted_url, set[str]()

    def parse_output(response: Response, row_count: int) -> Any:
        payload = _decode_response(response)
        if version := payload.get("model_version"):
            versions.add(str(version))
        if len(versions) > 1:
            raise FeintError(
                f"{model_url} changed its model during the run (versions {', '.join(sorted(versions))}); "
                "pin one by adding /versions/VERSION after the model's name, and start a new run"
            )
        values = _extract_scores(payload["outputs"], model.output)
        values = validate_row_count(values.reshape(1, -1) if row_count == 1 else values, row_count)
        return values.tolist() if values.dtype.kind == "U" else values

    def send_tensor(batch: Array) -> Any:
        tensor = batch[0] if is_unbatched else batch
        return client.send_query(
            inference_url,
            encode_batch(tensor),
            partial(parse_output, row_count=len(batch)),
            format_tensor_advice(tensor),
        )

    return create_tensor_adapter(
        create_input_converter(input_spec, model, space), send_tensor, batch_size, output=model.output
    )


def fetch_input_specs(client: RemoteClient) -> list[TensorSpec]:
    """Return the input tensors in the model's metadata. Empty if it is unavailable."""
    model_url, server_url = _get_urls(client)
    return (client.fetch_metadata(model_url, _parse_input_specs) if server_url else None) or []


def _get_urls(client: RemoteClient) -> tuple[str, str]:
    """Return the model's URL, and the server's URL or an empty string if the path is not standard."""
    model_url = client.served.redacted_url.rstrip("/").removesuffix("/infer")
    return model_url, model_url.rpartition("/v2/models/")[0]


def _parse_server_metadata(metadata: Any) -> tuple[str, list[str]]:
    return metadata["name"], list(metadata.get("extensions") or [])


def _parse_input_specs(metadata: Any) -> list[TensorSpec]:
    return [
        TensorSpec(
            tensor["name"],
            tuple(map(int, tensor["shape"])),
            NUMPY_DTYPES.get(tensor["datatype"], tensor["datatype"]),
        )
        for tensor in metadata["inputs"]
    ]


def _parse_max_batch_size(config: Any) -> int:
    return int(config.get("max_batch_size", 0))


def _is_unbatched_shape(shape: tuple[int, ...], space: InputSpace, max_batch_size: int | None) -> bool:
    """Return whether `shape` describes a single input. `max_batch_size` is Triton's, if known."""
    if max_batch_size or not shape:
        return False
    if min(shape) > 0:
        return shape[0] > 1 and math.prod(shape) == math.prod(space.shape)
    if max_batch_size is None and len(shape) < 3:  # Other servers declare [-1] for a tensor of any rank.
        return False
    return _is_input_shape(shape, space) and not _is_input_shape(shape[1:], space)


def _is_input_shape(shape: tuple[int, ...], space: InputSpace) -> bool:
    """Return whether `shape`, in which -1 is a dynamic axis, matches one input in some layout."""
    channel_count, height, width = space.unit_shape
    layouts: list[tuple[int, ...]] = [space.shape]
    if space.layout != "flat":
        layouts = [space.unit_shape, (height, width, channel_count)] + [(height, width)] * (
            channel_count == 1
        )
    return any(
        len(layout) == len(shape)
        and all(size in (-1, actual) for size, actual in zip(shape, layout, strict=True))
        for layout in layouts
    ) or (min(shape, default=0) > 0 and math.prod(shape) == math.prod(space.shape))


def _extract_scores(outputs: list[dict[str, Any]], requested_name: str | None) -> Array:
    tensors_by_name = {tensor["name"]: tensor for tensor in outputs}
    float_names = [
        name for name, tensor in tensors_by_name.items() if tensor["datatype"].startswith(("FP", "BF"))
    ]
    return _decode_tensor(tensors_by_name[choose_output(list(tensors_by_name), float_names, requested_name)])
