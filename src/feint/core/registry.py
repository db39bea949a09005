"""Resolve the `method` argument, such as `"square:p=0.1"`, against a registry of attack classes."""

from collections.abc import Mapping
from typing import Any

from feint.core.errors import FeintError
from feint.core.settings import Settings


def resolve_methods[M: Settings](method: Any, registry: Mapping[str, type[M]], base: type[M]) -> list[M]:
    """Return the configured methods that a `method` argument specifies.

    Args:
        method: A name with optional settings, an instance of `base`, or a list of either.
        registry: The method classes by name.
        base: The base class of the methods.
    """
    methods = []
    for item in method if isinstance(method, list | tuple) else [method]:
        if not isinstance(item, str | base):
            raise FeintError(f"method is {item!r}; give a name, a configured method, or a list of them")
        methods.append(parse_method(item, registry) if isinstance(item, str) else item)
    if not methods:
        raise FeintError(f"the list of methods is empty; choose from {', '.join(registry)}")
    return methods


def parse_method[M: Settings](text: str, registry: Mapping[str, type[M]]) -> M:
    """Create the method that `text` specifies as `name` or `name:setting=value,setting=value`."""
    name, _, assignments = text.partition(":")
    if (method_class := registry.get(name.strip().lower())) is None:
        raise FeintError(f"there is no method {name!r}; choose from {', '.join(registry)}")
    settings = {}
    for assignment in filter(str.strip, assignments.split(",")):
        key, separator, value = assignment.partition("=")
        if not separator:
            raise FeintError(
                f"cannot read {assignment!r} in {text!r}; write {name}:setting=value,setting=value"
            )
        settings[key.strip()] = value.strip()
    return method_class(**settings)
