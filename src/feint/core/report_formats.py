"""Select a report's format by the extension of its file."""

from pathlib import Path
from typing import Literal

from feint.core.errors import FeintError

type ReportFormat = Literal["HTML", "Markdown", "JUnit", "JSON", "CSV", "LaTeX"]

FORMAT_BY_EXTENSION: dict[str, ReportFormat] = {
    ".html": "HTML",
    ".htm": "HTML",
    ".md": "Markdown",
    ".markdown": "Markdown",
    ".xml": "JUnit",
    ".json": "JSON",
    ".csv": "CSV",
    ".tex": "LaTeX",
}


def select_report_format(path: Path) -> ReportFormat:
    """Return the format of the extension of `path`, or HTML for a directory, a device or a pipe.

    Raises:
        FeintError: If the extension is unknown.
    """
    path = path.expanduser()
    if path.is_dir():
        return "HTML"
    if report_format := FORMAT_BY_EXTENSION.get(path.suffix.lower()):
        return report_format
    if path.is_char_device() or path.is_fifo() or path.is_relative_to("/dev"):
        return "HTML"
    raise FeintError(
        f"cannot select a format for {path}; use the extension .html, .md (Markdown), .xml (JUnit), "
        ".json, .csv or .tex (LaTeX)"
    )


def validate_extension(path: Path, expected_format: ReportFormat) -> None:
    """Raise `FeintError` if the extension of `path` denotes another format than `expected_format`."""
    if (actual_format := FORMAT_BY_EXTENSION.get(path.suffix.lower(), expected_format)) != expected_format:
        raise FeintError(
            f"{path} has the extension of {actual_format}, but would get {expected_format}; rename it, or "
            "write it with report() (--out), which follows the extension"
        )
