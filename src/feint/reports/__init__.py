"""Summaries, reports and exports. They format the metrics of stored results, and make no queries."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feint.benchmarks.results import Benchmark
from feint.classifiers.replay.results import Replay
from feint.classifiers.results import Run
from feint.core.errors import import_extra
from feint.core.output_files import REPORT_NAME, write_file, write_files
from feint.core.report_formats import select_report_format, validate_extension
from feint.core.storage import PathLike
from feint.reports import export, html
from feint.reports.base import ReportBuilder
from feint.reports.benchmark import BenchmarkReportBuilder
from feint.reports.comparison import Comparison, ComparisonReportBuilder
from feint.reports.dispatch import create_run_builder
from feint.reports.gate_result import GateResult
from feint.reports.input_files import check_not_inputs
from feint.reports.junit import render_junit
from feint.reports.latex import render_latex
from feint.reports.markdown import render_markdown
from feint.reports.plotting import create_figure
from feint.reports.replay import ReplayReportBuilder
from feint.reports.sweep import SweepReportBuilder
from feint.sweeps.results import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_DPI = 200
"""Resolution of exported raster plots."""


def create_builder(result: object) -> ReportBuilder:
    """Return the report builder for any result."""
    if isinstance(result, Sweep):
        return SweepReportBuilder(result)
    if isinstance(result, Comparison):
        return ComparisonReportBuilder(result)
    if isinstance(result, Replay):
        return ReplayReportBuilder(result)
    if isinstance(result, Benchmark):
        return BenchmarkReportBuilder(result)
    return create_run_builder(result)


def render_report(result: object) -> str:
    """Return the report as a self-contained HTML document."""
    return html.render_page(create_builder(result).build_page(), "page.html")


def render_notebook_cell(result: object) -> str:
    """Return the report as an HTML fragment with scoped styles and collapsed details."""
    return html.render_page(create_builder(result).build_page(), "notebook.html")


def write_report(result: object, path: PathLike, gate_result: GateResult | None = None) -> Path:
    """Write the report in the format of the extension of `path`, as `ExportMixin.report` describes."""
    path = Path(path).expanduser()
    report_format = select_report_format(path)
    path = path / REPORT_NAME if path.is_dir() else path
    check_not_inputs(result, [path])
    match report_format:
        case "HTML":
            text = render_report(result)
        case "Markdown":
            text = render_markdown(create_builder(result).build_page(), gate_result)
        case "LaTeX":
            text = render_latex(create_builder(result).build_page())
        case "JUnit":
            text = render_junit(create_builder(result).build_summary(), _name_subject(result), gate_result)
        case "JSON":
            text = _render_json(result, gate_result) + "\n"
        case "CSV":
            return export_csv(result, path)
    return export.write_text(text, path)


def build_rows(result: object) -> list[dict[str, Any]]:
    """Return one row per input or episode, all with the same columns."""
    rows = create_builder(result).build_rows()
    empty_row = {column: None for row in rows for column in row}  # only some runs may have class names
    return [empty_row | row for row in rows]


def create_frame(result: object) -> Any:
    pandas = import_extra("pandas", extra="tables", needed_for="a data frame")
    rows = build_rows(result)
    columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
    # Nullable arrays keep large class indices exact; pandas would convert a column with None to floats.
    return pandas.DataFrame(
        {name: pandas.array(values) if None in values else values for name, values in columns.items()}
    )


def export_csv(result: object, path: PathLike) -> Path:
    validate_extension(Path(path), "CSV")
    check_not_inputs(result, [Path(path)])
    return write_file(path, export.create_csv_writer(build_rows(result)))


def export_json(result: object, path: PathLike | None = None) -> str:
    text = _render_json(result)
    if path is not None:
        validate_extension(Path(path), "JSON")
        check_not_inputs(result, [Path(path)])
        export.write_text(text + "\n", path)
    return text


def create_figures(result: object) -> "dict[str, Figure]":
    return {chart.name: create_figure(chart) for chart in create_builder(result).build_page().charts}


def save_plots(result: object, directory: PathLike, suffix: str = "png") -> list[Path]:
    writers = {
        Path(directory, f"{name}.{suffix}"): partial(figure.savefig, format=suffix, dpi=PLOT_DPI)
        for name, figure in create_figures(result).items()
    }
    check_not_inputs(result, writers)
    return write_files(writers)


def save_examples(run: object, path: PathLike) -> list[Path]:
    assert isinstance(run, Run)
    return export.write_examples(run, Path(path).expanduser())


def _render_json(result: object, gate_result: GateResult | None = None) -> str:
    gate_fields = {} if gate_result is None else {"gate": gate_result.to_dict()}
    summary = create_builder(result).build_summary()
    return json.dumps(summary.to_dict() | gate_fields | {"rows": build_rows(result)}, indent=2)


def _name_subject(result: object) -> str:
    if isinstance(result, Comparison):
        return "comparison"
    if isinstance(result, Replay):
        return result.model
    return create_run_builder(result.first if isinstance(result, Sweep | Benchmark) else result).model_name
