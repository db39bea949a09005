"""Options that several commands share, option groups, and parsers for option values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from fractions import Fraction
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from feint.cli.options.config_file import ConfigOption
from feint.core.errors import FeintError


def create_option(panel: str, help_text: str, *flags: str, **settings: Any) -> Any:
    """Return a Typer option that `--help` lists in the section `panel`."""
    return typer.Option(*flags, help=help_text, rich_help_panel=panel, **settings)


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees each field of a dataclass parameter as an option, and `--config`."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    flat_parameters = [
        field.replace(kind=Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in (signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    flat_parameters.append(Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=ConfigOption))

    @wraps(command)
    def call_command(config: Path | None, **arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in signature(group).parameters})
        command(**arguments)

    call_command.__signature__ = signature(command).replace(parameters=flat_parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return call_command


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Remove the options that are None, so that the library's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def parse_number(text: str) -> float:
    """Parse a decimal, a fraction or a percentage: `0.03`, `8/255`, `0.5/255` or `3%`."""
    numerator, slash, denominator = text.strip().removesuffix("%").partition("/")
    try:
        value = Fraction(numerator) / Fraction(denominator if slash else 1)
        return float(value / 100 if text.strip().endswith("%") else value)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a number; write it as 0.03, 8/255 or 3%") from None


def parse_number_list(text: str | None) -> Any:
    """Parse a list such as `0.5,0.5,0.5` or `[0.5 0.5 0.5]`. None stays None."""
    return None if text is None else list(map(parse_number, text.strip("[]() ").replace(",", " ").split()))


def parse_name_list(text: str) -> list[str]:
    """Parse a comma-separated list such as `age, sex`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_eps_list(text: str | None) -> list[float]:
    """Parse `--eps` into no value, one value, or several for a sweep."""
    if text is not None and re.search(r"\d,0\d", text):
        raise typer.BadParameter(f"{text!r} has a decimal comma; write 0.03, and commas only between values")
    return [] if text is None else list(map(parse_number, text.split(",")))


SeedOption = Annotated[int, typer.Option(help="Random seed.")]
OutputDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--out", help="Run directory; repeating the command resumes it.", show_default="a new one in runs/"
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]
MethodOption = Annotated[
    list[str] | None,
    typer.Option(
        help="An attack from `feint methods`, as name or name:setting=value. Repeatable.", show_default="auto"
    ),
]


@dataclass(frozen=True)
class WorkerOptions:
    """Options that distribute a run over processes or machines."""

    workers: Annotated[int, create_option("Parallelism", "Number of local worker processes.")] = 1
    cluster: Annotated[
        str | None, create_option("Parallelism", "Address of a Dask scheduler.", metavar="ADDRESS")
    ] = None

    def resolve_workers(self) -> int | str:
        """Return the library's `workers` argument: a process count or a scheduler address."""
        if self.cluster and self.workers != 1:
            raise FeintError("--workers and --cluster are both given; a cluster has its own workers")
        return self.cluster or self.workers
