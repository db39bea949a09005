"""Image upload, as at Hugging Face endpoints: one lossless PNG per request, `{label, score}` in return."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import httpx2
import numpy as np
from PIL import Image

from feint.classifiers.input_space import InputSpace
from feint.classifiers.models.base import ModelAdapter
from feint.classifiers.models.config import Model
from feint.classifiers.models.remote.client import RemoteClient
from feint.classifiers.models.remote.connection import RequestBody, Response, create_json_body
from feint.classifiers.models.remote_config import Served
from feint.core.arrays import LEVELS, Array
from feint.core.errors import FeintError

UPLOAD_ADVICE = "feint sent a PNG file; for a multipart form, set the field (input_name, or --input-name)"


def validate_png_inputs(model: Model, space: InputSpace) -> None:
    """Raise `FeintError` unless PNG files represent the inputs exactly."""
    if space.layout == "flat" or space.unit_shape[0] > 4:
        raise FeintError(f"the server takes image files, but inputs of shape {space.shape} are not images")
    if not space.is_quantized:
        raise FeintError(
            f"the server takes image files, which cannot represent perturbations of {space.dtype} inputs; "
            "pass image files or uint8 arrays, such as np.rint(inputs * 255).astype(np.uint8)"
        )
    if any(setting is not None for setting in (model.mean, model.std, model.layout)):
        raise FeintError(
            "the server takes image files and does its own preprocessing; remove mean, std and layout"
        )


def encode_png(candidate: Array) -> bytes:
    """Encode an image of shape (C, H, W) in [0, 1] as an 8-bit PNG."""
    pixels = np.rint(candidate * LEVELS).astype(np.uint8)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def create_adapter(client: RemoteClient, model: Model, space: InputSpace, batch_size: int) -> ModelAdapter:
    """Return an adapter with a batch size of 1."""
    served = client.served
    validate_png_inputs(model, space)

    def parse_output(response: Response) -> Any:
        if served.decode:
            return served.decode(response.parse_json_or_bytes())
        return _parse_classification(
            response.parse_json()[model.output] if model.output else response.parse_json()
        )

    def predict_batch(batch: Array) -> Any:
        (candidate,) = batch
        return [
            client.send_query(
                served.redacted_url,
                _create_upload_body(encode_png(candidate), served),
                parse_output,
                UPLOAD_ADVICE,
            )
        ]

    identity = {"top_k": served.top_k, "output": model.output}
    return ModelAdapter(predict_batch, takes_raw=False, batch_size=1, identity=identity)


def _create_upload_body(png: bytes, served: Served) -> RequestBody:
    if served.top_k:
        return create_json_body({"inputs": b64encode(png).decode(), "parameters": {"top_k": served.top_k}})
    if served.input_name:
        form = httpx2.Request(
            "POST", served.redacted_url, files={served.input_name: ("query.png", png, "image/png")}
        )
        return RequestBody(form.read(), {"Content-Type": form.headers["Content-Type"]})
    return RequestBody(png, {"Content-Type": "image/png"})


def _parse_classification(value: Any) -> Any:
    """Accept labels with scores, names, scores or one class. Anything else is malformed."""
    if value is None:
        raise ValueError("the body is null")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # A batch of size 1.
        (value,) = value
    if isinstance(value, dict) and "label" in value:
        value = [value] if "score" in value else value["label"]
    if isinstance(value, dict):
        if len(value) < 2 or not all(
            score is None or type(score) in (int, float) for score in value.values()
        ):
            raise ValueError(
                "the body has no labels with scores; select their field with output, or --output"
            )
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [{"label": entry["label"], "score": entry["score"]} for entry in value]
    return value
