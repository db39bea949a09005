"""Refuse to write over the files that a run read, even if an earlier export created them."""

from collections.abc import Iterable
from pathlib import Path

from feint.benchmarks.results import Benchmark
from feint.classifiers.results import Run
from feint.core.errors import FeintError
from feint.core.run_directory import DATABASE_NAME

REPORT_EXTENSIONS = (".html", ".htm", ".md", ".markdown", ".xml", ".tex")
"""No data loader reads these, so such a file in an input directory is not an input."""


def check_not_inputs(result: object, output_paths: Iterable[Path]) -> None:
    """Raise `FeintError` if one of `output_paths` is an input file of `result` or of a run behind it."""
    runs = result.runs.values() if hasattr(result, "runs") else [getattr(result, "source", result)]
    runs = [result.first] if isinstance(result, Benchmark) else runs
    input_paths = {Path(path) for run in runs if isinstance(run, Run) for path in run.input_paths}
    input_paths = set(filter(Path.exists, input_paths))
    for path in output_paths:
        if (path := path.expanduser()).is_file() and any(_is_input(path, item) for item in input_paths):
            raise FeintError(f"{path} is one of this run's input files; choose another path")


def _is_input(path: Path, input_path: Path) -> bool:
    if not input_path.is_dir():
        return path.samefile(input_path)
    if path.suffix.lower() in REPORT_EXTENSIONS:
        return False
    for directory in path.resolve().parents:
        if directory.samefile(input_path):
            return True
        if (directory / DATABASE_NAME).exists():  # a run stored inside the input directory owns its files
            break
    return False
