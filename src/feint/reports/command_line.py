"""Format a stored call as the shell command that reproduces it. Options are named after the settings."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from feint.core.arrays import LEVELS
from feint.core.formatting import format_eps
from feint.reports.html import Command

MAX_LIST_LENGTH = 32
"""A longer list is replaced by a placeholder."""
NEGATED_OPTIONS = {
    "multi_label": "--single-label",
    "random": "--deterministic",
    "atari": "--no-atari",
    "binary": "--no-binary",
}
"""The option that sets each boolean setting to false."""


class CommandBuilder:
    def __init__(self, *arguments: str) -> None:
        self._arguments = ["feint", *arguments]
        self._remarks: list[str] = []

    def add_options(self, settings: Mapping[str, Any]) -> None:
        """Add an option for each setting that has a value."""
        for name, value in settings.items():
            option = f"--{name.replace('_', '-')}"
            if value is True:
                self._arguments += [option]
            elif value is False:
                self._arguments += [NEGATED_OPTIONS[name]] if name in NEGATED_OPTIONS else []
            elif isinstance(value, str | int | float):
                self._arguments += [option, _format_value(value)]
            elif value and _is_short_list(value):
                self._arguments += [option, ",".join(map(_format_value, value))]
            elif value:
                self._arguments += [option, name.upper()]
                self.add_remark(f"Replace {name.upper()} with the file or the values that the run was given.")

    def add_eps(self, eps_values: Sequence[float | None]) -> None:
        self.add_options(
            {"eps": ",".join(_format_exact_eps(eps) for eps in eps_values if eps is not None) or None}
        )

    def add_methods(self, methods: Sequence[Mapping[str, Any]]) -> None:
        for method in methods:
            self.add_options({"method": format_method(method)})

    def add_remark(self, text: str) -> None:
        self._remarks.append(text)

    def build_command(self) -> Command:
        return Command(shlex.join(self._arguments), " ".join(self._remarks))


def format_method(method: Mapping[str, Any]) -> str:
    """Format a method with all its settings, so that the command does not depend on defaults."""
    settings = (f"{name}={value}" for name, value in method.items() if name != "name" and value is not None)
    return f"{method['name']}:{','.join(settings)}".rstrip(":")


def _format_exact_eps(eps: float) -> str:
    return format_eps(eps) if eps <= 1 and eps == round(eps * LEVELS) / LEVELS else _format_value(eps)


def _format_value(value: Any) -> str:
    return "_" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


def _is_short_list(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) > MAX_LIST_LENGTH:
        return False
    return all(not isinstance(item, list | tuple | dict) and "," not in str(item) for item in value)
