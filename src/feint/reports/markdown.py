"""Render a report page as GitHub Flavored Markdown, without its charts and images. All text is escaped."""

import re
from collections.abc import Iterable, Sequence

from feint.reports.gate_result import GateResult
from feint.reports.html import Animation, Bar, Block, Command, Gallery, KeyValueList, Page, Table, WarningList

MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>|&~$#@]|^[-+=]|(?<=\d)[.)](?= |$)|:(?=[\w/+-])|(?<=www)\.", re.I)
"""The characters that could start inline markup, a block, an automatic link or an emoji code."""


def render_markdown(page: Page, gate_result: GateResult | None = None) -> str:
    """Return the page as Markdown, with the gate's checks first if there is a gate."""
    parts = [f"# {page.report_type}: {escape_markdown(page.title)}"]
    for check in gate_result.checks if gate_result is not None else ():
        parts.append(f"**{check.outcome.capitalize()}:** {escape_markdown(check.reason)}")
    parts.append(escape_markdown(page.verdict))
    if page.tiles:
        rows = [(tile.label, tile.value, tile.detail) for tile in page.tiles]
        parts.append(_render_table(Table(("Metric", "Value", "Detail"), rows, text_column_count=3)))
    parts.append(_render_block(KeyValueList(page.threat_rows)))
    for section in page.sections:
        if any(isinstance(block, Gallery | Animation) for block in section.blocks):
            continue
        if blocks := list(filter(None, map(_render_block, section.blocks))):
            parts += [f"## {escape_markdown(section.title)}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def escape_markdown(text: str) -> str:
    """Return `text` as one line that renders literally in a paragraph, a heading or a table cell."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(printable_text.split()))


def _render_block(block: Block | None) -> str:
    """Return the block as Markdown, or an empty string for a block of images."""
    match block:
        case str():
            return escape_markdown(block)
        case Table():
            return _render_table(block)
        case KeyValueList():
            return _render_list(block.rows)
        case WarningList():
            return _render_list((f"{item.title} ({item.severity})", str(item)) for item in block.warnings)
        case Command():
            fence = "`" * max(3, *(len(run) + 1 for run in ["", *re.findall("`+", block.text)]))
            return f"{fence}sh\n{block.text}\n{fence}\n\n{escape_markdown(block.caption)}".rstrip()
    return ""


def _render_list(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{escape_markdown(label)}:** {escape_markdown(text)}" for label, text in rows)


def _render_table(table: Table) -> str:
    column_indices = range(len(table.column_names))
    alignments = "".join("---|" if index < table.text_column_count else "--:|" for index in column_indices)
    lines = [_render_row(table.column_names), f"|{alignments}", *map(_render_row, table.rows)]
    title = table.title and f"### {escape_markdown(table.title)}"
    # The caption of a table that draws confidence intervals describes the drawing.
    has_drawing = any(isinstance(cell, Bar) and cell.interval for row in table.rows for cell in row)
    caption = "" if has_drawing else escape_markdown(table.caption)
    return "\n\n".join(filter(None, [title, "\n".join(lines), caption]))


def _render_row(cells: Sequence[str | Bar]) -> str:
    texts = (escape_markdown(cell if isinstance(cell, str) else cell.text) for cell in cells)
    return f"| {' | '.join(texts)} |"
