"""Command output: the run directory, the summary, the report and example files, and the CI gate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from feint.cli.options.gate import GateOptions
from feint.core.errors import FeintError
from feint.core.report_formats import FORMAT_BY_EXTENSION

if TYPE_CHECKING:
    from feint.reports.gate_result import GateResult

EXIT_STATUS_BY_OUTCOME = {"passed": 0, "failed": 3, "inconclusive": 4}
"""Exit status of a command with a gate. Errors have 1, and usage errors 2."""


def resolve_run_directory(output_directory: Path | None, name: str) -> Path:
    """Return `output_directory`, or if it is None, an unused path `runs/NAME-TIMESTAMP`."""
    if output_directory is not None:
        if output_directory.suffix.lower() in FORMAT_BY_EXTENSION and not output_directory.is_dir():
            raise FeintError(f"--out is the run's directory; for a report, give --report {output_directory}")
        return output_directory
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def report_result(
    result: Any,
    run_directory: Path,
    as_json: bool,
    gate_options: GateOptions,
    report_paths: list[Path] | None,
) -> None:
    """Print the summary of a stored run or sweep, write its output files, and enforce the gate."""
    gate_result = gate_options.evaluate_gate(result)
    print_summary(result, as_json, gate_result)
    typer.echo(f"Stored in {run_directory}", err=True)
    write_output_files(result, run_directory)
    finish_command(result, gate_result, report_paths)


def print_summary(result: Any, as_json: bool, gate_result: "GateResult | None" = None) -> None:
    """Print the summary to stdout, in JSON with the gate's result. All other messages go to stderr."""
    summary = result.summary()
    if gate_result is not None:
        summary = replace(summary, metrics=summary.metrics | {"gate": gate_result.to_dict()})
    typer.echo(summary.to_json() if as_json else str(summary))


def finish_command(result: Any, gate_result: "GateResult | None", report_paths: list[Path] | None) -> None:
    """Print the gate's result, write the reports with it, and exit with its status unless it passed."""
    if gate_result is not None:
        typer.echo(str(gate_result), err=True)
    for path in report_paths or ():
        typer.echo(f"Report: {result.report(path, gate_result)}", err=True)
    if gate_result is not None and not gate_result:
        raise typer.Exit(EXIT_STATUS_BY_OUTCOME[gate_result.outcome])


def write_output_files(result: Any, run_directory: Path) -> None:
    """Write the report and, for a classifier, the adversarial examples."""
    from feint.core.output_files import EXAMPLES_DIRECTORY_NAME

    if run := get_classifier_run(result):
        retry_command = f"feint export {run_directory} --adversarial DIRECTORY"
        with _warn_on_error("the adversarial examples", retry_command):
            run.save_adversarial(run_directory / EXAMPLES_DIRECTORY_NAME)
    with _warn_on_error("the report", f"feint report {run_directory}"):
        typer.echo(f"Report: {result.report(run_directory)}", err=True)


def get_classifier_run(result: Any) -> Any:
    """Return the run with the adversarial examples, which is a sweep's last run; or None for an agent."""
    run = getattr(result, "last", result)
    return run if hasattr(run, "save_adversarial") else None


@contextmanager
def _warn_on_error(description: str, retry_command: str) -> Iterator[None]:
    """Turn an error into a warning, since the result is already stored and printed."""
    try:
        yield
    except Exception as error:
        typer.echo(f"Warning: {description} could not be written: {error}. Try `{retry_command}`.", err=True)
