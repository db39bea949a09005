"""A progress bar on standard error, shown only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@cache
def _get_console() -> Console:
    return Console(stderr=True)  # A single console lets bars nest.


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar of `total` units, and yield the function that advances it by a number of units."""
    if not _get_console().is_terminal:
        yield lambda _: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=_get_console(), transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total))
