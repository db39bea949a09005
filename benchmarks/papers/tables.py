"""Print benchmark results as Markdown tables."""

import math
from collections.abc import Iterable, Sequence

Row = Sequence[str | float]


def print_table(title: str, header: Sequence[str], rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header)):
        _print_row(row)
    for row in rows:
        _print_row(row)


def _print_row(row: Row) -> None:
    print("|", " | ".join(map(_format_cell, row)), "|", flush=True)


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    if not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
