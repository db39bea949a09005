"""The `feint` entry point: subcommand registration, logging, error messages and exit statuses."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from feint.cli.agent import run_agent_command
from feint.cli.benchmark import run_benchmark_command
from feint.cli.classifier import run_classifier_command
from feint.cli.demo import run_demo_command
from feint.cli.methods import print_methods
from feint.cli.options.common import flatten_option_groups
from feint.cli.replay import run_replay_command
from feint.cli.runs import compare_runs, export_run, resume_stored_run, write_report
from feint.core.errors import FeintError

INTERRUPT_STATUS = 130
"""Exit status after SIGINT."""
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo_command,
    "classifier": run_classifier_command,
    "agent": run_agent_command,
    "benchmark": run_benchmark_command,
    "resume": resume_stored_run,
    "report": write_report,
    "compare": compare_runs,
    "replay": run_replay_command,
    "export": export_run,
    "methods": print_methods,
}

app = typer.Typer(
    help="Measure the robustness of a classifier or an RL agent to black-box adversarial attacks.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in COMMANDS.items():
    app.command(_name)(flatten_option_groups(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"feint {version('feint')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Declare the options that precede the subcommand. Their callbacks handle them."""


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. An error is one line, or a traceback if `FEINT_DEBUG=1`."""
    command = typer.main.get_command(app)
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with _log_to_stderr(), command.make_context("feint", arguments or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as exit_request:
        return exit_request.exit_code
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("FEINT_DEBUG"):
            raise
        message = " ".join([_format_error(error), *getattr(error, "__notes__", [])])
        typer.echo(" ".join(message.split()), err=True)
        return INTERRUPT_STATUS if isinstance(error, KeyboardInterrupt) else getattr(error, "exit_code", 1)
    return 0


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(
            self.format(record), file=sys.stderr
        )  # resolved on each call, since a progress bar redirects it


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the library's INFO messages, such as the maximum number of queries that a run may send."""
    logger, handler = logging.getLogger("feint"), _StderrHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _format_error(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Stopped."
    if hasattr(error, "format_message"):  # a usage error
        return f"Error: {error.format_message().rstrip('.')}. See --help."
    type_prefix = "" if isinstance(error, FeintError) else f"{type(error).__name__}: "
    return f"Error: {type_prefix}{str(error).rstrip('.')}."
