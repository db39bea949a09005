"""Redact a remote model's credentials from error messages and logs, and detect them in outputs."""

import html
import json
import logging
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlsplit

import numpy as np

from feint.classifiers.models.remote_config import Served

EXCERPT_END_LENGTH = 160
"""The number of characters that an excerpt keeps at each end of a long message."""
MIN_SECRET_LENGTH = 6
"""Shorter header and query values are treated as settings: redacting every "1" would garble messages."""
CREDENTIAL_NAME_PATTERN = re.compile(r"key|token|secret|auth|sig|pass|pwd|cred|code|session|cookie|jwt", re.I)
"""Matches the name of a header or query parameter that carries a credential."""
WORD_PATTERN = re.compile(r"(?:[a-z]{0,20}(?:[A-Z][a-z]{2,20}){0,4}|[A-Z]{1,8})\d{0,4}")
"""Matches a word of a setting such as `resnet50` or `SkinCancer`, but not a random key."""
HTTP_LOGGERS = (
    "httpx2",
    *(f"httpcore2.{name}" for name in ("connection", "http11", "http2", "proxy", "socks")),
)


class Redactor(logging.Filter):
    """Redacts each secret, also in the escaped encodings in which a server may echo it."""

    def __init__(self, served: Served) -> None:
        super().__init__()
        credentials, settings = _collect_request_values(served)
        self._redaction_pattern = "|".join(map(re.escape, _list_encodings(credentials | settings)))
        # A short password may be part of a class name by chance, so it must be a separate word.
        self._credential_pattern = "|".join(
            re.escape(text)
            if len(text) >= MIN_SECRET_LENGTH
            else f"(?<![A-Za-z]){re.escape(text)}(?![A-Za-z])"
            for text in _list_encodings(credentials)
        )

    def redact_text(self, text: str) -> str:
        return re.sub(self._redaction_pattern, "***", text) if self._redaction_pattern else text

    def has_secret(self, value: Any) -> bool:
        """Return whether any string in `value`, a decoded response, contains a credential."""
        if not self._credential_pattern:
            return False
        if isinstance(value, np.ndarray):
            return value.dtype.kind in "OSUT" and self.has_secret(value.tolist())
        if isinstance(value, Mapping):
            return self.has_secret(list(value.items()))
        if isinstance(value, list | tuple):
            return any(self.has_secret(item) for item in value if not isinstance(item, float))
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return isinstance(text, str) and bool(re.search(self._credential_pattern, text))

    def format_excerpt(self, text: str) -> str:
        """Return `text` as one short redacted line. Both ends remain, as a cause may follow an echo."""
        line = " ".join(self.redact_text(text).split())
        if len(line) > 2 * EXCERPT_END_LENGTH:
            line = f"{line[:EXCERPT_END_LENGTH]} [...] {line[-EXCERPT_END_LENGTH:]}"
        return "".join(filter(str.isprintable, line))

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (redacted := self.redact_text(message)) != message:
            record.msg, record.args = redacted, ()
        return True

    @contextmanager
    def filter_http_logs(self) -> Iterator[None]:
        """Redact the logs of httpx2, which contain URLs, and of httpcore2, which contain response headers."""
        for name in HTTP_LOGGERS:
            logging.getLogger(name).addFilter(self)
        try:
            yield
        finally:
            for name in HTTP_LOGGERS:
                logging.getLogger(name).removeFilter(self)


def _collect_request_values(served: Served) -> tuple[set[str], set[str]]:
    """Return the credentials of a request, and its other header and query values.

    The other values are redacted too, but may occur in class names, as `?model=melanoma` does.
    """
    parts = urlsplit(served.url)
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    credentials, settings = {served.token or "", password or user}, set[str]()
    if user or password:
        credentials.add(b64encode(f"{user}:{password}".encode()).decode())
    named_values = [("user", user), ("query", parts.query)]
    for pair in parts.query.split("&"):
        name, _, value = pair.partition("=")
        named_values += [(name, value or pair), (name, unquote_plus(value or pair))]
    for name, value in served.headers.items():
        named_values += [(name, value), (name, value.split()[-1])]
    for name, value in named_values:
        if len(value) >= MIN_SECRET_LENGTH:
            is_plain_text = all(map(WORD_PATTERN.fullmatch, re.split(r"[-_.,/+ ]", value)))
            is_setting = is_plain_text and not CREDENTIAL_NAME_PATTERN.search(name)
            (settings if is_setting else credentials).add(value)
    return credentials - {""}, settings


def _list_encodings(secrets: set[str]) -> list[str]:
    """Return each secret verbatim and escaped for URLs, HTML and JSON, longest first."""
    encodings = set(secrets)
    for secret in secrets:
        as_json = json.dumps(secret)[1:-1]
        encodings |= {quote(secret), quote(secret, safe=""), html.escape(secret)}
        encodings |= {as_json, as_json.replace("/", "\\/")}
    return sorted(encodings, key=len, reverse=True)
