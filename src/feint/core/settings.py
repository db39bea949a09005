"""Validated, immutable settings: the base class of threat models and methods, stored as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from feint.core.errors import FeintError


class Settings(BaseModel):
    """Keyword-only frozen settings. An invalid value raises a one-line `FeintError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            detail = error.errors()[0]
            if detail["type"] == "value_error":
                raise FeintError(str(detail["ctx"]["error"])) from None
            class_name, field = type(self).__name__, detail["loc"][0]
            if detail["type"] == "extra_forbidden":
                field_names = ", ".join(type(self).model_fields) or "none"
                raise FeintError(
                    f"{class_name} has no setting {field!r}; its settings: {field_names}"
                ) from None
            if detail["type"] == "missing":
                raise FeintError(f"{class_name} needs a value for {field}") from None
            raise FeintError(f"{class_name}'s {field} is {detail['input']!r}: {detail['msg']}") from None


def validate_integer(name: str, value: Any, *, minimum: int) -> int:
    """Return `value` as an `int`. Integral floats such as `1e4` and NumPy integers are accepted.

    Args:
        name: The parameter's name, for the error message.
        value: The value to validate.
        minimum: The smallest valid value.
    """
    try:
        if not isinstance(value, bool) and int(value) == value and value >= minimum:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FeintError(f"{name} is {value!r}, but must be an integer, at least {minimum}")
