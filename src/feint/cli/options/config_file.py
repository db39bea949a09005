"""`--config FILE`: read a command's settings from a TOML file. The command line overrides them."""

import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer.core import TyperGroup

from feint.core.errors import FeintError

PYPROJECT_NAME = "pyproject.toml"
"""In a file of this name, the settings are under `[tool.feint]`."""
SECRET_KEY_PATTERN = re.compile(r"token|secret|passw|api-?key|auth|credential|cookie", re.I)
"""Matches the names of settings and headers that would hold a credential."""
SECRET_ADVICE = "keep it in an environment variable, and name that in token-env"
COUNT_OR_LIST_PARAMETERS = ("seeds",)
"""The parameters for which `4` is a count and `4,` is a list of one item."""


def apply_config_file(context: typer.Context, path: Path | None) -> None:
    """Make the settings in `path` the defaults of the command that is being parsed.

    Top-level keys apply to that command. A table applies to the command of its name, and overrides them.
    Error messages never quote a value, which may be a secret.
    """
    if path is None:
        return
    settings = _read_settings(path.expanduser())
    commands = cast(TyperGroup, context.find_root().command).commands
    tables = {name: settings.pop(name) for name in commands if isinstance(settings.get(name), dict)}
    for name, value in settings.items():
        if isinstance(value, dict) and (matches := get_close_matches(name, commands, n=1)):
            raise FeintError(
                f"{path} has the table [{name}], which is no command; did you mean [{matches[0]}]"
            )
    # The tables of other commands are converted too, so that a mistake in one is found at once.
    table_defaults = {name: _convert_table(table, commands[name], path) for name, table in tables.items()}
    defaults = _convert_table(settings, context.command, path) | table_defaults.get(
        str(context.info_name), {}
    )
    if not defaults:
        raise FeintError(f"{path} has no settings for this command; add a table [{context.info_name}]")
    context.default_map = defaults


ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        help="A TOML file of settings, named like these options, which override it.",
        callback=apply_config_file,
        is_eager=True,
    ),
]


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FeintError(f"cannot read --config {path} ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise FeintError(f"{path} is not UTF-8, which TOML requires; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise FeintError(
            f'{path} is not valid TOML: {error}. Text, fractions and percentages need quotes: eps = "8/255"'
        ) from None
    return dict(settings.get("tool", {}).get("feint", {})) if path.name == PYPROJECT_NAME else settings


def _convert_table(table: Mapping[str, Any], command: Any, path: Path) -> dict[str, Any]:
    """Return the values of `table` by parameter name, as the command line would give them."""
    parameters = {
        flag.lstrip("-").replace("_", "-").lower(): parameter
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag != "--config"
    }
    defaults = {}
    for key, value in table.items():
        if (parameter := parameters.get(key.replace("_", "-"))) is None:
            raise FeintError(f"{path} has the key {key!r}, {_describe_unknown_key(key, command, parameters)}")
        if parameter.name in defaults:
            raise FeintError(f"{path} sets {key} twice, under two names; keep one")
        defaults[parameter.name] = _convert_value(value, parameter, f"{key} in {path}")
        if f"--{key.replace('_', '-')}" in parameter.secondary_opts:  # a negated flag, such as no-white-box
            defaults[parameter.name] = not value
    for header in defaults.get("header", ()):
        if SECRET_KEY_PATTERN.search(header.partition(":")[0]):
            raise FeintError(f"a header in {path} holds a credential; {SECRET_ADVICE} with token-header")
    return defaults


def _describe_unknown_key(key: str, command: Any, parameters: Mapping[str, Any]) -> str:
    name = key.replace("_", "-").lower()
    matches = get_close_matches(name, parameters, n=1)
    if SECRET_KEY_PATTERN.search(name):
        return f"but a settings file must not hold a credential; {SECRET_ADVICE}"
    advice = f"did you mean {matches[0]!r}" if matches else f"see `feint {command.name} --help`"
    return f"which is no option of `feint {command.name}`; {advice}"


def _convert_value(value: Any, parameter: Any, description: str) -> Any:
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise FeintError(f"{description} must be true or false, without quotes")
        return value
    items = value if isinstance(value, list) else [value]
    if not items or not all(type(item) in (str, int, float) for item in items):
        raise FeintError(f"{description} must be a string, a number or a non-empty list of those")
    texts = list(map(str, items))
    if parameter.multiple or parameter.nargs == -1:
        return texts
    if len(texts) > 1 and any("," in text for text in texts):
        raise FeintError(f"{description} has an item with a comma, which separates the items; remove it")
    is_explicit_list = isinstance(value, list) and parameter.name in COUNT_OR_LIST_PARAMETERS
    return ",".join(texts) + ("," if is_explicit_list else "")
