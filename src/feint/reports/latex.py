"""Render the tables of a report page as LaTeX, for the `booktabs` package. All text is escaped."""

from collections.abc import Sequence

from feint.reports.html import Bar, Page, Table, WarningList

REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, `[` and `*` would be its arguments
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "–": "--",
    }
)
"""The LaTeX source of each character that does not typeset as itself."""


def render_latex(page: Page) -> str:
    """Return one `table` environment per table, preceded by the verdict and the warnings as comments."""
    comments = [f"{page.report_type}: {page.title}", page.verdict]
    comments += [f"{label}: {text}" for label, text in page.threat_rows]
    for block in page.blocks:
        if isinstance(block, WarningList):
            comments += [f"{item.title} ({item.severity}): {item}" for item in block.warnings]
    header = "\n".join(f"% {escape_latex(comment)}" for comment in comments)
    return (
        "\n\n".join([header, *(_render_table(block) for block in page.blocks if isinstance(block, Table))])
        + "\n"
    )


def escape_latex(text: str) -> str:
    """Return `text` as one line that typesets literally."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable_text.split()).translate(REPLACEMENTS)


def _render_table(table: Table) -> str:
    alignments = "l" * table.text_column_count + "r" * (len(table.column_names) - table.text_column_count)
    caption = escape_latex(". ".join(filter(None, [table.title, table.caption])))
    # A two-line heading keeps a table with many columns within the text width.
    headings = [name.replace(", ", "\n", 1).split("\n") for name in table.column_names]
    heading_cells = [r"\shortstack{" + r"\\".join(map(escape_latex, lines)) + "}" for lines in headings]
    lines = [
        r"\begin{table}[t]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        *([rf"\caption{{{caption}}}"] if caption else []),
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(heading_cells) + r" \\",
        r"\midrule",
        *map(_render_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _render_row(cells: Sequence[str | Bar]) -> str:
    return " & ".join(escape_latex(cell if isinstance(cell, str) else cell.text) for cell in cells) + r" \\"
