"""`feint methods`: list the attacks, or the settings of one attack."""

from typing import Annotated

import typer

from feint.core.errors import FeintError


def print_methods(
    name: Annotated[str | None, typer.Argument(help="Show this attack's settings.")] = None,
) -> None:
    """List the attacks and the threat models that each supports."""
    from feint.agents import methods as agent_methods
    from feint.classifiers import methods as classifier_methods

    registries = {"classifiers": classifier_methods, "agents": agent_methods}
    if name is None:
        for domain, registry in registries.items():
            _print_table(f"For {domain}", ("Method", "Requires", "Description"), registry.list_methods())
        return
    matches = {
        domain: registry.METHODS[name] for domain, registry in registries.items() if name in registry.METHODS
    }
    if not matches:
        raise FeintError(f"there is no method {name!r}; `feint methods` lists them")
    for domain, method_class in matches.items():
        rows = [
            (setting, str(field.default), " ".join((field.description or "").split()))
            for setting, field in method_class.model_fields.items()
        ]
        column_names = ("Setting", "Default", "Description")
        _print_table(f"{name}, for {domain}", column_names, rows or [("(none)", "", "")])


def _print_table(title: str, column_names: tuple[str, ...], rows: list[tuple[str, str, str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*column_names, title=title, title_justify="left", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table, "")
