"""Compare runs with a baseline, paired on the same inputs or episodes, and report the differences."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from feint.benchmarks.results import Benchmark
from feint.classifiers.replay.cross import cross_replay_runs
from feint.classifiers.replay.results import Replay
from feint.core.errors import FeintError
from feint.core.formatting import MISSING, describe_interval, format_interval
from feint.core.results import ExportMixin, LabeledRows, RunWarning
from feint.reports.base import (
    ComparisonEntry,
    ComparisonMetric,
    ReportBuilder,
    RunReportBuilder,
    merge_warnings,
)
from feint.reports.classifier.builder import RobustAccuracyMetric
from feint.reports.command_line import format_method
from feint.reports.dispatch import create_run_builder
from feint.reports.html import Bar, Command, Page, Section, Table, Tile
from feint.reports.sweep import SweepReportBuilder
from feint.runs import load_run
from feint.sweeps.results import Sweep

MAX_TILES = 4
"""Maximum number of runs with a tile in the page header."""
MAX_VALUE_LENGTH = 60
"""Number of characters of a setting that an error message quotes."""
ACCESS_FIELDS = ("access", "k")
"""The fields of a threat model in which compared runs may differ."""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(ExportMixin):
    """The paired differences between several runs and the first, the baseline."""

    metric: ComparisonMetric[Any]
    shared_eps_values: Sequence[float] = ()
    """If sweeps are compared, the eps values that all results have."""

    @property
    def runs(self) -> dict[str, Any]:
        """The runs by name."""
        return self.metric.runs

    @property
    def eps(self) -> float | None:
        """The radius at which the runs are compared. None for agents' minimum-eps runs."""
        return self.metric.eps

    @property
    def replays(self) -> dict[tuple[str, str], Replay]:
        """The replays, by (name of the run that found the examples, name of the run of the model)."""
        cross_replays = self.metric.cross_replays if isinstance(self.metric, RobustAccuracyMetric) else {}
        return {
            (source_name, name): replay
            for name, cross_replay in cross_replays.items()
            for source_name, replay in cross_replay.replays.items()
        }

    @cached_property
    def entries(self) -> list[ComparisonEntry]:
        baseline, *others = map(self.metric.create_entry, self.runs)
        return [replace(baseline, difference=None, difference_interval=None), *others]


def compare(
    *runs: Any,
    eps: float | None = None,
    models: Mapping[str, Any] | Sequence[Any] | None = None,
    inputs: Any = None,
    replay: bool = True,
) -> Comparison:
    """Compare runs of several models or methods with the first of them.

    Each classifier also gets the adversarial examples of the others, and its result is the worst case per
    input. That needs the model: one in `models`, or an unchanged local file that its run names.

    Args:
        runs: Runs, sweeps or their directories, or one dict of them by name.
        eps: The radius to compare at. By default the largest that sweeps share, and for minimum-norm
            runs the first one's median distance.
        models: The classifiers that the runs evaluated, as for `evaluate`: by run name, or one per run with
            None for those that are not available.
        inputs: For a table that was passed as a Python object: that table, for its column types.
        replay: False loads no model, and compares the stored results alone.

    Raises:
        FeintError: If a run is unfinished, or the runs differ in their data, norm or eps.
    """
    names = None
    if len(runs) == 1 and isinstance(runs[0], Mapping):
        names, runs = list(map(str, runs[0])), tuple(runs[0].values())
    elif len(runs) == 1 and isinstance(runs[0], list | tuple):
        runs = tuple(runs[0])
    if len(runs) < 2:
        raise FeintError(f"a comparison needs at least two runs, and got {len(runs)}")
    directories = [str(run) if isinstance(run, str | os.PathLike) else None for run in runs]
    results: list[Any] = [
        load_run(path) if path else run for run, path in zip(runs, directories, strict=True)
    ]
    labels = names or [path or f"run {index + 1}" for index, path in enumerate(directories)]
    for label, result in zip(labels, results, strict=True):
        if isinstance(result, Benchmark):
            raise FeintError(f"{label} is a benchmark; compare its runs, which are in METHOD/seed-N")
    first_builder = create_run_builder(results[0].first if isinstance(results[0], Sweep) else results[0])

    if shared_eps_values := _find_shared_eps_values(dict(zip(labels, results, strict=True))):
        eps = first_builder.select_eps(shared_eps_values, eps)
    builders = [
        create_run_builder(result.finished[eps] if eps is not None and isinstance(result, Sweep) else result)
        for result in results
    ]
    _validate_pairing(dict(zip(labels, builders, strict=True)))
    if (evaluated_eps := builders[0].run.threat.eps) is not None:
        eps = first_builder.select_eps([evaluated_eps], eps)
    deciding_runs = [
        first_builder.select_deciding_runs(result)[eps]
        if eps is not None and isinstance(result, Sweep)
        else result
        for result in results
    ]
    named_runs = dict(zip(names or _choose_names(builders, directories), deciding_runs, strict=True))
    metric = builders[0].create_comparison_metric(named_runs, eps)
    if replay and isinstance(metric, RobustAccuracyMetric):
        cross_replays = cross_replay_runs(named_runs, metric.eps, _name_models(models, named_runs), inputs)
        metric = RobustAccuracyMetric(named_runs, metric.eps, cross_replays)
    elif models is not None:
        raise FeintError(
            "models is for replaying a classifier's examples; omit it for agents or replay=False"
        )
    return Comparison(metric, shared_eps_values)


class ComparisonReportBuilder(ReportBuilder):
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.metric, self.entries = comparison, comparison.metric, comparison.entries
        self.builders = {name: create_run_builder(run) for name, run in comparison.runs.items()}
        self.baseline_builder = self.builders[self.metric.baseline_name]

    def collect_warnings(self) -> list[RunWarning]:
        warnings, eps, format_eps = [], self.comparison.eps, self.baseline_builder.format_eps
        if eps is not None and (eps_values := self.comparison.shared_eps_values):
            message = f"The comparison is at eps {format_eps(eps)}."
            if others := ", ".join(format_eps(value) for value in eps_values if value != eps):
                message += f" For another radius, give eps (--eps): {others}."
            warnings.append(RunWarning("comparison-eps", "Eps", message, "info"))
        warnings += [*self._check_attackers(), *self.metric.collect_warnings()]
        if sum(entry.difference_interval is not None for entry in self.entries) > 1:
            message = "The confidence intervals have no correction for multiple comparisons."
            warnings.append(RunWarning("multiple-comparisons", "Multiple comparisons", message, "info"))
        warnings += merge_warnings({name: builder.warnings for name, builder in self.builders.items()})
        has_errors = any(warning.code in ("errors", "replay-errors") for warning in warnings)
        message = (
            f"{'Apart from errors, each' if has_errors else 'Each'} {self.metric.name} is an upper bound. "
            "A higher one can also mean that the search was weaker on that model."
        )
        return [*warnings, RunWarning("comparison-bound", "Interpretation", message, "info")]

    def build_summary_rows(self) -> LabeledRows:
        metric, rows = self.metric, []
        for entry in self.entries:
            text = f"{metric.name} {metric.format_value(entry.attacked)}"
            text += self._describe_white_box(entry)
            text += f", clean {metric.format_clean_value(entry.clean)}"
            text += "" if entry.difference is None else f"; difference {self._describe_difference(entry)}"
            rows.append((entry.name, text))
        return rows

    def build_json_metrics(self) -> dict[str, Any]:
        entries = list(map(asdict, self.entries))
        fields = {"kind": "comparison", "measure": self.metric.name, "eps": self.metric.eps, "runs": entries}
        return fields | self.metric.build_json_fields()

    def build_page(self) -> Page:
        metric, names, builder = self.metric, list(self.builders), self.baseline_builder
        threat_rows = self._build_threat_rows()
        if _has_single_model(list(self.builders.values())):
            threat_rows.insert(0, ("Model", builder.model_name))
        sections = [
            Section("Results by run", [self._build_table(), *metric.build_blocks()]),
            *self.build_closing_sections(list(map(self._build_command, names))),
        ]
        title = " against ".join(reversed(names)) if len(names) == 2 else f"Comparison of {len(names)} runs"
        return Page("Comparison", title, self._build_verdict(), self._build_tiles(), threat_rows, sections)

    def build_rows(self) -> list[dict[str, Any]]:
        return [
            {"run": name} | row for name, builder in self.builders.items() for row in builder.build_rows()
        ]

    @property
    def _has_white_box(self) -> bool:
        return any(entry.white_box is not None for entry in self.entries)

    def _format_white_box(self, entry: ComparisonEntry) -> str:
        return "not measured" if entry.white_box is None else self.metric.format_value(entry.white_box)

    def _describe_white_box(self, entry: ComparisonEntry) -> str:
        return f", white-box {self._format_white_box(entry)}" if self._has_white_box else ""

    def _check_attackers(self) -> list[RunWarning]:
        """State the differences in budget and access, which favor the model with the weaker attacker."""
        warnings, runs = [], self.comparison.runs
        budgets = {name: f"{run.budget:,}" for name, run in runs.items()}
        access_levels = {name: builder.describe_access() for name, builder in self.builders.items()}
        for code, title, subject, values in (
            ("different-budget", "Budget", "budget", budgets),
            ("different-access", "Access", "access", access_levels),
        ):
            if len(set(values.values())) > 1:
                message = (
                    f"The attackers' {subject} differs: {_describe_values(values)}. The differences in "
                    f"{self.metric.name} include its effect."
                )
                warnings.append(RunWarning(code, title, message))
        return warnings

    def _build_threat_rows(self) -> LabeledRows:
        eps_text = None if self.metric.eps is None else self.baseline_builder.format_eps(self.metric.eps)
        values_by_label: dict[str, dict[str, str]] = {}
        for name, builder in self.builders.items():
            for label, text in builder.build_threat_rows(eps_text):
                values_by_label.setdefault(label, {})[name] = text
        return [(label, _describe_values(values)) for label, values in values_by_label.items()]

    def _describe_difference(self, entry: ComparisonEntry) -> str:
        metric, interval = self.metric, entry.difference_interval
        text = metric.format_difference(entry.difference or 0) + metric.difference_unit
        return f"{text} ({describe_interval(interval, metric.format_difference)})" if interval else text

    def _build_verdict(self) -> str:
        baseline, *others = self.entries
        names_by_relation: dict[str, list[str]] = {}
        for entry in others:
            relation = (
                "higher" if entry.attacked > baseline.attacked else "lower" if entry.difference else "equal"
            )
            if entry.difference_interval and not entry.differs:
                relation = "not significantly different"
            names_by_relation.setdefault(relation, []).append(entry.name)
        text = "; ".join(
            f"{relation} with {', '.join(names)}" for relation, names in names_by_relation.items()
        )
        text += f": {self._describe_difference(others[0])}" if len(others) == 1 else ""
        text += "" if others[0].difference_interval else ", with no confidence interval"
        return f"Against {baseline.name}, the {self.metric.name} is {text}."

    def _build_tiles(self) -> list[Tile]:
        metric, tiles = self.metric, []
        if len(self.entries) == 2:
            difference, interval = self.entries[1].difference or 0, self.entries[1].difference_interval
            value = metric.format_difference(difference) + metric.difference_unit
            detail = describe_interval(interval, metric.format_difference) if interval else ""
            tiles.append(Tile(f"Difference in {metric.name}", value, detail))
        for entry in self.entries[:MAX_TILES]:
            detail = f"; {describe_interval(entry.interval, metric.format_value)}" if entry.interval else ""
            detail += self._describe_white_box(entry)
            tiles.append(Tile(entry.name, metric.format_value(entry.attacked), metric.name + detail))
        return tiles

    def _build_table(self) -> Table:
        metric = self.metric
        rows: list[list[str | Bar]] = [
            [
                entry.name,
                metric.format_clean_value(entry.clean),
                metric.build_cell(entry),
                *[self._format_white_box(entry)] * self._has_white_box,
                MISSING if entry.difference is None else metric.format_difference(entry.difference),
                format_interval(entry.difference_interval, metric.format_difference),
            ]
            for entry in self.entries
        ]
        difference = "Difference" + (metric.difference_unit and f",{metric.difference_unit}")
        value_names = ["Clean", metric.name.capitalize(), *["White-box"] * self._has_white_box]
        return Table(("Run", *value_names, difference, "95% confidence interval"), rows)

    def _build_command(self, name: str) -> Command | str:
        command = self.builders[name].build_command()
        if isinstance(command, str):
            return f"{name}: {command}"
        return replace(command, caption=f"For {name}. {command.caption}")


def _find_shared_eps_values(results: Mapping[str, Any]) -> list[float]:
    """Return the eps values that all `results` have, or an empty list if none of them is a sweep."""
    if not any(isinstance(result, Sweep) for result in results.values()):
        return []
    eps_values = {}
    for name, result in results.items():
        if isinstance(result, Sweep) and (error := SweepReportBuilder(result).error):
            raise FeintError(f"{name} cannot be compared. {error}")
        eps_values[name] = (
            result.eps if isinstance(result, Sweep) else [create_run_builder(result).run.threat.eps]
        )
    if not (shared := set.intersection(*map(set, eps_values.values()))):
        lists = (
            f"{name} has {', '.join(map(_format_setting, values))}" for name, values in eps_values.items()
        )
        raise FeintError(f"the runs share no eps ({'; '.join(lists)}); evaluate them at the same radius")
    return sorted(shared)


def _validate_pairing(builders: Mapping[str, RunReportBuilder[Any]]) -> None:
    """Raise `FeintError` unless all runs have valid metrics, and the same data, norm and eps."""
    (baseline_name, baseline), *others = builders.items()
    for name, builder in builders.items():
        if type(builder) is not type(baseline):
            raise FeintError(
                f"of {baseline_name} and {name}, one is a classifier's run and the other an agent's"
            )
        if builder.error:
            raise FeintError(f"{name} cannot be compared. {builder.error}")
    expected_groups = _get_condition_groups(baseline)
    for name, builder in others:
        groups = zip(expected_groups, _get_condition_groups(builder), strict=True)
        for (expected, advice, shows_values), (actual, _, _) in groups:
            for key, value in expected.items():
                if actual.get(key) != value:
                    values = (
                        f" ({_format_setting(value)} and {_format_setting(actual.get(key))})" * shows_values
                    )
                    raise FeintError(f"{baseline_name} and {name} differ in their {key}{values}; {advice}")


def _get_condition_groups(builder: RunReportBuilder[Any]) -> list[tuple[dict[str, Any], str, bool]]:
    """Return (values that must be equal, how to make them equal, whether to quote them) triples."""
    threat = {key: value for key, value in builder.run.identity["threat"].items() if key not in ACCESS_FIELDS}
    return [
        (builder.get_pairing_conditions(), builder.pairing_advice, builder.shows_pairing_values),
        (threat, "repeat one of them with the other's threat model", True),
    ]


def _name_models(models: Any, runs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `models` argument by run name, without the entries that are None."""
    if isinstance(models, list | tuple) and len(models) == len(runs):
        models = dict(zip(runs, models, strict=True))
    if not (models is None or (isinstance(models, Mapping) and set(map(str, models)) <= set(runs))):
        raise FeintError(
            f"models must be a list of {len(runs)} models, or a dict with the runs' names: {', '.join(runs)}"
        )
    return {str(name): model for name, model in (models or {}).items() if model is not None}


def _describe_values(values_by_run: Mapping[str, str]) -> str:
    """Return the value that all runs share, or else each run's value with its name."""
    if len(distinct_values := set(values_by_run.values())) == 1:
        return distinct_values.pop()
    return ", ".join(f"{value} in {name}" for name, value in values_by_run.items())


def _format_setting(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:MAX_VALUE_LENGTH]


def _has_single_model(builders: Sequence[RunReportBuilder[Any]]) -> bool:
    """Return whether all runs evaluate one model. Different files often have the same name."""
    first, *others = (
        (builder.model_name, builder.run.identity.get("model", builder.run.identity.get("policy")))
        for builder in builders
    )
    return all(other == first for other in others)


def _choose_names(builders: Sequence[RunReportBuilder[Any]], directories: Sequence[str | None]) -> list[str]:
    """Return the shortest names that distinguish the runs."""
    models = [builder.model_name for builder in builders]
    methods = [", ".join(method["name"] for method in builder.run.methods) for builder in builders]
    settings = [", ".join(map(format_method, builder.run.methods)) for builder in builders]
    candidates: list[Sequence[str | None]] = [methods, settings] if _has_single_model(builders) else [models]
    candidates += [
        directories,
        [f"budget {builder.run.budget:,}" for builder in builders],
        [f"{model}, {method}" for model, method in zip(models, methods, strict=True)],
        [f"run {index + 1}" for index in range(len(builders))],
    ]
    return next(list(map(str, names)) for names in candidates if all(names) and len(set(names)) == len(names))
