"""User-facing errors, whose messages name the value, the expectation and the fix."""

import importlib
from types import ModuleType


class FeintError(ValueError):
    """An error that the user can fix: an invalid setting, input, model or run directory."""


def import_extra(module: str, *, extra: str, needed_for: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module to import.
        extra: The extra of feint that installs it.
        needed_for: The feature that requires it, for the error message.

    Raises:
        FeintError: With the install command, if the module is missing.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeintError(
            f"{needed_for} needs {error.name}, which is not installed; "
            f"run `pip install '.[{extra}]'` in your clone of feint"
        ) from error
