"""Options that configure a remote classifier behind an HTTP endpoint."""

import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from feint.cli.options.common import create_option, drop_unset_options, parse_number_list
from feint.core.errors import FeintError

_create_option = partial(create_option, "Served model")


@dataclass(frozen=True)
class ServedOptions:
    protocol: Annotated[
        Literal["open-inference", "tensorflow", "mlflow", "image"] | None,
        _create_option(
            "open-inference, tensorflow, mlflow or image.", metavar="NAME", show_default="from the URL"
        ),
    ] = None
    token_env: Annotated[
        str | None, _create_option("Environment variable that contains the token.", metavar="NAME")
    ] = None
    token_header: Annotated[
        str | None,
        _create_option(
            "Header that carries the token, without a scheme.", metavar="NAME", show_default="bearer"
        ),
    ] = None
    header: Annotated[
        list[str] | None, _create_option("An additional header, as 'Name: value'. Repeatable.")
    ] = None
    input_shape: Annotated[str | None, _create_option("Shape of one input, such as 3,224,224.")] = None
    input_dtype: Annotated[
        Literal["float16", "float32", "float64", "uint8"] | None,
        _create_option("float16, float32, float64 or uint8.", metavar="NAME"),
    ] = None
    input_name: Annotated[str | None, _create_option("The input tensor, or the form field for an image.")] = (
        None
    )
    binary: Annotated[
        bool | None,
        _create_option("Send tensors in binary form.", "--binary/--no-binary", show_default="if supported"),
    ] = None
    ask_top: Annotated[int | None, _create_option("Number of labels to request from an image endpoint.")] = (
        None
    )
    concurrency: Annotated[int | None, _create_option("Maximum concurrent requests.", show_default="4")] = (
        None
    )
    rate: Annotated[
        float | None,
        _create_option("Maximum requests per second; 0 disables the limit.", min=0, show_default="10"),
    ] = None
    timeout: Annotated[float | None, _create_option("Request timeout in seconds.", show_default="60")] = None
    retries: Annotated[
        int | None, _create_option("Maximum retries of a failed request.", show_default="8")
    ] = None

    def resolve_source(self, text: str) -> Any:
        """Return a `Served` if `text` is a URL, and otherwise `text`."""
        if "://" in text:
            return self._create_served(text)
        if re.match(r"[\w.-]+:\d+(/|$)", text):
            raise FeintError("MODEL looks like a server's address; put http:// or https:// before it")
        if names := list(drop_unset_options(**vars(self))):
            raise FeintError(f"--{names[0].replace('_', '-')} is for a model behind a URL; omit it")
        return text

    def _create_served(self, url: str) -> Any:
        from feint.classifiers.models.remote_config import Served

        token, headers = self._read_token(), self._parse_headers()
        if self.token_header:
            token, headers = None, headers | {self.token_header: token}
        settings = drop_unset_options(
            protocol=self.protocol,
            shape=parse_number_list(self.input_shape),
            dtype=self.input_dtype,
            input_name=self.input_name,
            binary=self.binary,
            top_k=self.ask_top,
            concurrency=self.concurrency,
            timeout=self.timeout,
            retries=self.retries,
        )
        settings |= {} if self.rate is None else {"rate": self.rate or None}
        return Served(url, token=token, headers=headers, **settings)

    def _read_token(self) -> str | None:
        if self.token_env is None:
            if self.token_header:
                raise FeintError("--token-header needs --token-env, the variable that contains the token")
            return None
        if not os.environ.get(self.token_env):  # not quoted, since it may be the token by mistake
            raise FeintError(
                "the variable that --token-env names is empty; export it, and give its name without $"
            )
        return os.environ[self.token_env]

    def _parse_headers(self) -> dict[str, Any]:
        pairs = [text.partition(":") for text in self.header or []]
        if not all(colon for _, colon, _ in pairs):
            raise FeintError("a --header has no colon; write it as 'Name: value'")
        return {name.strip(): value for name, _, value in pairs}
