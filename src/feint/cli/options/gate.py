"""Options of the CI gate, and of the report files that hold its result."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feint.cli.options.common import create_option, parse_number
from feint.core.errors import FeintError
from feint.core.report_formats import select_report_format

if TYPE_CHECKING:
    from feint.reports.gate_result import GateResult

_create_option = partial(create_option, "CI gate")
_create_threshold_option = partial(_create_option, parser=parse_number, metavar="FRACTION")

REPORT_HELP = "A report file: .html, .md, .xml (JUnit), .json, .csv or .tex. Repeatable."


def validate_report_paths(paths: list[Path] | None) -> list[Path] | None:
    """Reject an unknown extension while the command line is parsed, before any query."""
    for path in paths or ():
        select_report_format(path)
    return paths


ReportPathsOption = Annotated[
    list[Path] | None, _create_option(REPORT_HELP, "--report", callback=validate_report_paths)
]
OutputPathsOption = Annotated[
    list[Path] | None, typer.Option("--out", "--report", help=REPORT_HELP, callback=validate_report_paths)
]
"""The same for the commands that make no run directory, in which `--out` names a report."""
FixedBudgetOption = Annotated[
    bool,
    _create_option(
        "An attacker has no more than the run's budget, so the search need not converge.",
        "--fixed-budget/--no-fixed-budget",
    ),
]
MinDifferenceOption = Annotated[
    float | None,
    _create_threshold_option(
        "Exit with status 3 if a run's difference from the baseline is below this, such as -2%, "
        "and with 4 if the search cannot tell."
    ),
]


@dataclass(frozen=True)
class GateOptions:
    """The arguments of `feint.gate`."""

    fail_under: Annotated[
        float | None,
        _create_threshold_option(
            "Exit with status 3 if robust accuracy, or the return retained, is below this, such as 60%, "
            "and with 4 if the search cannot tell."
        ),
    ] = None
    fail_under_white_box: Annotated[
        float | None, _create_threshold_option("The same for a classifier's white-box robust accuracy.")
    ] = None
    fixed_budget: FixedBudgetOption = False

    def __post_init__(self) -> None:
        if self.fixed_budget and not self.has_threshold:
            raise FeintError("--fixed-budget applies to a gate; give --fail-under too, or omit it")

    @property
    def has_threshold(self) -> bool:
        return self.fail_under is not None or self.fail_under_white_box is not None

    def validate_threat(self, threat: Any) -> None:
        """Reject, before the first query, a gate that could not be evaluated."""
        if self.has_threshold:
            from feint.reports.gate import validate_gate

            validate_gate(threat, self.fail_under, fail_under_white_box=self.fail_under_white_box)

    def evaluate_gate(self, result: Any, eps: float | None = None) -> "GateResult | None":
        """Return the gate's result, or None if no threshold is set."""
        from feint.reports.gate import gate

        return gate(result, eps=eps, **vars(self)) if self.has_threshold else None
