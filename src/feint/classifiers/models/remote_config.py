"""`Served`: the URL, protocol, credentials and request limits of a remote model."""

import re
from collections.abc import Callable
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from feint.core.settings import Settings

Protocol = Literal["open-inference", "tensorflow", "mlflow", "image"]

CUSTOM_PROTOCOL = "own"
"""The protocol name for `encode` and `decode`. Stored runs contain it."""

_PROTOCOL_PATH_PATTERNS: dict[Protocol, str] = {
    "open-inference": r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?$",
    "tensorflow": r":predict$|/v1/models/[^/:]+(/(versions|labels)/[^/:]+)?$",
    "mlflow": r"/invocations$",
}
_PROTOCOLS_BY_SETTING = {
    "shape": ("open-inference", "tensorflow", "mlflow"),
    "dtype": ("open-inference", "tensorflow", "mlflow"),
    "input_name": ("open-inference", "tensorflow", "mlflow", "image"),
    "binary": ("open-inference",),
    "top_k": ("image",),
    "decode": ("image", CUSTOM_PROTOCOL),
}


class Served(Settings):
    """A classifier behind a URL. Pass it to `evaluate` or `Model` as the model."""

    url: str = Field(repr=False)
    protocol: Protocol | None = None
    """By default it is inferred from the URL's path."""
    # No setting names an environment variable, so an untrusted run directory cannot exfiltrate one.
    token: str | None = Field(None, repr=False)
    """Sent as a bearer token. Take it from the environment: `token=os.environ["NAME"]`."""
    headers: dict[str, str] = Field({}, repr=False)
    """Sent with every request, and redacted like the token."""

    shape: tuple[PositiveInt, ...] | None = None
    """The shape of one row. By default the server's, else that of the inputs."""
    dtype: Literal["float16", "float32", "float64", "uint8"] | None = None
    """By default the server's, else float32."""
    input_name: str | None = None
    """The name of the input tensor, or of the form field that takes the image."""
    binary: bool | None = None
    """Whether tensors are sent as bytes. By default, if the server advertises the extension."""
    top_k: PositiveInt | None = None
    """The number of labels to request from an image endpoint."""
    encode: Callable[[Any], Any] | None = None
    """For a custom format: maps a batch to the request's JSON value or bytes."""
    decode: Callable[[Any], Any] | None = None
    """Maps the response's JSON value, or else its bytes, to the model output."""

    concurrency: int = Field(4, ge=1, le=256)
    """The maximum number of requests in flight."""
    rate: PositiveFloat | None = 10.0
    """The maximum requests per second, including retries. None disables the limit."""
    timeout: PositiveFloat = 60.0
    """The maximum time in seconds from sending a request to the end of its response."""
    retries: NonNegativeInt = 8
    """The maximum number of retries per request after transient errors."""

    def __init__(self, url: str, **settings: Any) -> None:
        super().__init__(url=url, **settings)

    @property
    def redacted_url(self) -> str:
        """The URL without the parts that may contain credentials."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def resolved_protocol(self) -> str:
        """`protocol`, the one that the URL implies, or `CUSTOM_PROTOCOL`."""
        if self.encode is not None:
            return CUSTOM_PROTOCOL
        path = urlsplit(self.url).path.rstrip("/")
        matches = (name for name, pattern in _PROTOCOL_PATH_PATTERNS.items() if re.search(pattern, path))
        if (protocol := self.protocol or next(matches, None)) is None:
            raise ValueError(
                f"cannot infer the protocol of {self.redacted_url}; pass the model's full URL, or "
                "'open-inference', 'tensorflow', 'mlflow' or 'image' "
                "(feint.Served(url, protocol=...), or --protocol)"
            )
        return protocol

    def to_stored_settings(self) -> dict[str, Any] | None:
        """Return the constructor arguments as JSON, or None if they include functions or possible secrets."""
        parts = urlsplit(self.url)
        if self.token or self.headers or parts.query or "@" in parts.netloc or self.decode:
            return None
        return self.model_dump(mode="json", exclude_defaults=True) | {"url": self.redacted_url}

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url := url.strip())
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
                return url
        except ValueError:
            pass
        raise ValueError("the model's URL is not valid; write it as http://HOST:PORT/PATH, or with https")

    @field_validator("token", mode="before")
    @classmethod
    def _validate_token(cls, token: Any) -> Any:
        return None if token is None else _validate_header_value("the token", token)

    @field_validator("headers", mode="before")
    @classmethod
    def _validate_headers(cls, headers: Any) -> Any:
        if not hasattr(headers, "items") or not all(
            re.fullmatch(r"[\w.-]+", str(name), re.A) for name in headers
        ):
            raise ValueError("headers must map names such as X-Api-Key to their values")
        return {name: _validate_header_value(f"the header {name}", value) for name, value in headers.items()}

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.encode and (self.protocol or not self.decode):
            raise ValueError("a custom format takes both encode and decode, and no protocol")
        if self.decode and not (self.encode or self.protocol):
            raise ValueError("decode requires encode, or protocol='image'")
        protocol = self.resolved_protocol
        for name, protocols in _PROTOCOLS_BY_SETTING.items():
            if getattr(self, name) is not None and protocol not in protocols:
                raise ValueError(f"{name} does not apply to the {protocol} format; remove it")
        if self.top_k and self.input_name:
            raise ValueError("top_k sends JSON and input_name sends a multipart form; set only one")
        has_login = "@" in urlsplit(self.url).netloc
        if has_login + bool(self.token) + ("authorization" in map(str.lower, self.headers)) > 1:
            raise ValueError("pass only one of a token, an Authorization header and a login in the URL")
        return self


def _validate_header_value(description: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[ -~]+", value.strip()):
        raise ValueError(f"{description} must be one line of ASCII text, and not empty")
    return value.strip()
