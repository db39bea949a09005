"""What all results share: typed warnings, the summary and the export methods."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from feint.core.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Severity = Literal["error", "warning", "info", "passed"]
"""`error`: the result has no valid metrics, so it fails a gate and cannot be compared.
`warning`: the metrics may mislead. `info`: an assumption or a definition.
`passed`: a check that found no problem, which only the HTML report lists."""

type LabeledRows = list[tuple[str, str]]

INCREASE_BUDGET = "Resume the run with a larger budget."


@dataclass(frozen=True)
class RunWarning:
    """One finding about how far a result can be trusted."""

    code: str
    """A stable identifier for programs, such as `not-converged`."""
    title: str
    message: str
    severity: Severity = "warning"
    source: str = ""
    """In a sweep or a comparison, the runs that it applies to. Empty if it applies to all."""

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


@dataclass(frozen=True, repr=False)
class Summary:
    """A result as terminal text, with `str()`, and as JSON."""

    rows: LabeledRows
    warnings: Sequence[RunWarning]
    metrics: dict[str, Any]

    @property
    def notes(self) -> list[str]:
        """The text of each warning."""
        return [str(warning) for warning in self.warnings]

    def __repr__(self) -> str:
        width = max(len(label) for label, _ in self.rows)
        rows = [f"{label:<{width}}  {text}" for label, text in self.rows]
        notes = ["Warning: " * (warning.severity == "warning") + str(warning) for warning in self.warnings]
        return "\n".join([*rows, "", *notes])

    def to_dict(self) -> dict[str, Any]:
        return {**self.metrics, "notes": self.notes, "warnings": list(map(asdict, self.warnings))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)


class ExportMixin:
    """The export methods of a result. `feint.reports` depends on results, so it is imported on use."""

    def summary(self) -> Summary:
        """Return the metrics with their confidence intervals, the settings and the warnings."""
        from feint.reports import create_builder

        return create_builder(self).build_summary()

    def report(self, path: PathLike, gate: Any = None) -> Path:
        """Write a report in the format of the file's extension.

        Args:
            path: A `.html` (self-contained), `.md`, `.xml` (JUnit), `.json`, `.csv` or `.tex` (LaTeX
                tables) file. A directory gets `report.html`.
            gate: A result of `feint.gate`, which Markdown, JUnit and JSON include.
        """
        from feint.reports import write_report

        return write_report(self, path, gate)

    def to_frame(self) -> Any:
        """Return a pandas data frame with one row per input or episode."""
        from feint.reports import create_frame

        return create_frame(self)

    def to_csv(self, path: PathLike) -> Path:
        """Write the rows of `to_frame` as CSV, without pandas."""
        from feint.reports import export_csv

        return export_csv(self, path)

    def to_json(self, path: PathLike | None = None) -> str:
        """Return the summary and the rows as JSON, and write it to `path` if that is given."""
        from feint.reports import export_json

        return export_json(self, path)

    def plots(self) -> "dict[str, Figure]":
        """Return the report's charts as Matplotlib figures, by name."""
        from feint.reports import create_figures

        return create_figures(self)

    def _repr_html_(self) -> str:
        from feint.reports import render_notebook_cell

        return render_notebook_cell(self)

    def __repr__(self) -> str:
        return str(self.summary())


class ExampleExportMixin(ExportMixin):
    """The export methods of a result that holds adversarial examples."""

    def save_adversarial(self, folder: PathLike) -> list[Path]:
        """Write the adversarial examples losslessly, with their true labels.

        Args:
            folder: A directory, which gets 8-bit images as PNG, other inputs as `.npy`, `labels.csv`, and
                for tables `rows.csv`. Or a `.npz` file, which gets `images`, `labels` and `indices`.

        Returns:
            The files that hold the examples.
        """
        from feint.reports import save_examples

        return save_examples(self, folder)


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the versions that a result depends on: feint, Python, NumPy and `packages`."""
    return {"feint": version("feint"), "python": platform.python_version()} | {
        name: version(name) for name in ("numpy", *packages)
    }
