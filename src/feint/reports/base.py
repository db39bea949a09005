"""The interfaces that each result type implements for summaries, reports, sweeps, comparisons and gates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from feint.core.errors import FeintError
from feint.core.formatting import Interval, format_eps
from feint.core.limitations import SearchLimitation
from feint.core.results import LabeledRows, RunWarning, Summary
from feint.reports.html import Bar, Block, Command, KeyValueList, Page, Section, Tile, WarningList
from feint.reports.plotting import Axis
from feint.sweeps.results import Sweep

EPS_TOLERANCE = 1e-3
"""Relative difference within which two eps values match. Reports show four significant digits."""


class ReportBuilder(ABC):
    """Formats one result as a summary, an HTML page and export rows."""

    @abstractmethod
    def collect_warnings(self) -> list[RunWarning]:
        """Return the result's warnings and passed checks, errors first."""

    @abstractmethod
    def build_summary_rows(self) -> LabeledRows: ...

    @abstractmethod
    def build_json_metrics(self) -> dict[str, Any]: ...

    @abstractmethod
    def build_page(self) -> Page: ...

    @abstractmethod
    def build_rows(self) -> list[dict[str, Any]]:
        """Return one row of plain values per input or episode."""

    @cached_property
    def checks(self) -> list[RunWarning]:
        """The warnings together with the passed checks."""
        return self.collect_warnings()

    @property
    def warnings(self) -> list[RunWarning]:
        return [check for check in self.checks if check.severity != "passed"]

    @property
    def error(self) -> RunWarning | None:
        """Why the result has no valid metrics, if it has none."""
        return next((check for check in self.checks if check.severity == "error"), None)

    def build_summary(self) -> Summary:
        return Summary(self.build_summary_rows(), self.warnings, self.build_json_metrics())

    def build_closing_sections(self, reproduction_blocks: Sequence[Block]) -> list[Section]:
        return [
            Section("Warnings and checks", [WarningList(self.checks)]),
            Section("Reproduction", reproduction_blocks),
        ]


@dataclass(frozen=True)
class GateMetric:
    """The fraction that a gate compares with its threshold."""

    name: str
    value: float | None
    """None if it is undefined, which `remark` then explains."""
    remark: str = ""
    limitations: Sequence[SearchLimitation] = ()
    """Why the true value may be lower. Without a value, they make the gate inconclusive and not failed."""
    min_value: float = -math.inf
    """The lowest value that the metric can have."""


@dataclass(frozen=True)
class ComparisonEntry:
    """One compared run: accuracies for a classifier, mean returns or distances to the goal for an agent."""

    name: str
    clean: float
    attacked: float
    """For agents' minimum-eps runs, the minimum eps."""
    interval: Interval | None
    difference: float | None
    """`attacked` minus the baseline's. None for the baseline."""
    difference_interval: Interval | None
    white_box: float | None = None
    """A classifier's white-box robust accuracy, if it was measured."""

    @property
    def differs(self) -> bool:
        """Whether the confidence interval for the difference excludes 0."""
        low, high = self.difference_interval or (0, 0)
        return low > 0 or high < 0


class ComparisonMetric[RunT](ABC):
    """The metric by which comparable runs are compared with the first, the baseline."""

    name: str
    difference_unit: ClassVar[str] = ""
    """Appended to a formatted difference, so it starts with a space."""

    def __init__(self, runs: dict[str, RunT], eps: float | None) -> None:
        self.runs, self.eps = runs, eps
        self.baseline_name, self.baseline = next(iter(runs.items()))

    @abstractmethod
    def create_entry(self, run_name: str) -> ComparisonEntry: ...

    @abstractmethod
    def format_value(self, value: float) -> str: ...

    @abstractmethod
    def format_difference(self, difference: float) -> str: ...

    @abstractmethod
    def collect_warnings(self) -> list[RunWarning]:
        """Return the warnings about the comparison itself, without those of the runs."""

    @abstractmethod
    def build_blocks(self) -> list[Block | None]:
        """Return the charts and tables that follow the table of entries."""

    def build_json_fields(self) -> dict[str, Any]:
        """Return the JSON fields that only this type of comparison has."""
        return {}

    def format_clean_value(self, value: float) -> str:
        return self.format_value(value)

    def build_cell(self, entry: ComparisonEntry) -> str | Bar:
        return self.format_value(entry.attacked)


class RunReportBuilder[RunT](ReportBuilder):
    """Formats one run, and supplies what sweeps, comparisons and gates need from its type."""

    pairing_advice: ClassVar[str]
    """How to make `get_pairing_conditions` equal."""
    shows_pairing_values: ClassVar[bool]
    """Whether those conditions are readable values, and not hashes."""

    def __init__(self, run: RunT) -> None:
        self.run = run

    @property
    @abstractmethod
    def model_name(self) -> str: ...

    @abstractmethod
    def format_eps(self, eps: float) -> str: ...

    @abstractmethod
    def resolve_eps(self, eps: float) -> float:
        """Return the radius that `eps` denotes for this run's inputs, such as 2/255 for 0.0078."""

    @abstractmethod
    def describe_access(self) -> str:
        """Return what the attacker observes of the model."""

    @abstractmethod
    def build_threat_rows(self, eps_text: str | None = None) -> LabeledRows:
        """Return the threat model for a page header, with `eps_text` in place of the run's eps."""

    @abstractmethod
    def build_shared_setting_rows(self) -> LabeledRows:
        """Return the settings that do not depend on eps."""

    @abstractmethod
    def build_command(self, eps_values: Sequence[float] = ()) -> Command | str:
        """Return the command that reproduces the run or its sweep over `eps_values`, or why there is none."""

    @abstractmethod
    def build_detail_sections(self) -> list[Section]:
        """Return the sections that a sweep's page shows too."""

    @abstractmethod
    def get_gate_metric(self, eps: float) -> GateMetric: ...

    @abstractmethod
    def select_deciding_runs(self, sweep: Sweep) -> dict[float, RunT]:
        """Return, for each finished eps of `sweep`, the run that determines its result."""

    @abstractmethod
    def summarize_sweep(self, sweep: Sweep) -> tuple[list[Tile], list[dict[str, Any]]]:
        """Return the clean result and the result at each eps as tiles, and the latter as JSON objects."""

    @abstractmethod
    def describe_sweep_cost(self, sweep: Sweep) -> str: ...

    @abstractmethod
    def build_sweep_overview(self, sweep: Sweep, eps_axis: Axis) -> list[Block | None]: ...

    @abstractmethod
    def get_pairing_conditions(self) -> dict[str, Any]:
        """Return what must be equal, apart from the threat model, for two runs to be paired."""

    @abstractmethod
    def create_comparison_metric(
        self, runs: dict[str, RunT], eps: float | None
    ) -> ComparisonMetric[RunT]: ...

    def get_white_box_gate_metric(self, eps: float) -> GateMetric:
        raise FeintError("this type of run has no white-box reference; use fail_under")

    def select_eps(self, evaluated: Sequence[float], requested: float | None) -> float:
        """Return the item of `evaluated` that `requested` denotes, by default the largest.

        Raises:
            FeintError: If no item matches `requested`, as given or as `resolve_eps` reads it.
        """
        if requested is None:
            return max(evaluated)
        for candidate in (requested, self.resolve_eps(requested)):
            _, nearest = min((abs(eps - candidate), eps) for eps in evaluated)
            if math.isclose(nearest, candidate, rel_tol=EPS_TOLERANCE):
                return nearest
        raise FeintError(
            f"the searches were made at eps {', '.join(map(format_eps, evaluated))}, so they say nothing "
            f"about eps {format_eps(requested)}; give one of those values"
        )

    def build_reproduction_blocks(self, setting_rows: LabeledRows) -> list[Block]:
        return [self.build_command(), KeyValueList(setting_rows)]


def merge_warnings(warnings_by_source: Mapping[str, Sequence[RunWarning]]) -> list[RunWarning]:
    """Return each distinct warning once, with its sources unless every source has it."""
    sources: dict[RunWarning, list[str]] = {}
    for source, warnings in warnings_by_source.items():
        for warning in warnings:
            sources.setdefault(warning, []).append(source)
    return [
        warning if len(names) == len(warnings_by_source) else replace(warning, source=", ".join(names))
        for warning, names in sources.items()
    ]
