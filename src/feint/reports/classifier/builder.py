"""The report builder for classifier runs, and their comparison by robust accuracy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from feint.classifiers.limitations import list_limitations, list_white_box_limitations
from feint.classifiers.records import Record, Status
from feint.classifiers.replay.cross import CrossReplay, collect_cross_replay_warnings
from feint.classifiers.results import Run
from feint.classifiers.warnings import INPUT_MISMATCH_CODE, collect_warnings
from feint.core.errors import FeintError
from feint.core.formatting import (
    MISSING,
    format_count,
    format_expected_count,
    format_interval,
    format_percent,
    format_query_count,
)
from feint.core.results import LabeledRows, RunWarning
from feint.reports.base import ComparisonEntry, ComparisonMetric, GateMetric, RunReportBuilder, merge_warnings
from feint.reports.classifier import charts, page, summary
from feint.reports.command_line import CommandBuilder
from feint.reports.html import Bar, Block, Command, Page, Section, Table, Tile
from feint.reports.plotting import CLEAN_COLOR, Axis, Chart, Series, create_color_ramp, get_color
from feint.sweeps.results import Sweep

SERVED_OPTION_NAMES = {"shape": "input_shape", "dtype": "input_dtype", "top_k": "ask_top"}
"""The settings of `Served` whose command-line options have other names."""


class ClassifierReportBuilder(RunReportBuilder[Run]):
    pairing_advice = "evaluate both on the same data with the same settings"
    shows_pairing_values = False

    @property
    def model_name(self) -> str:
        return self.run.model

    @property
    def has_input_mismatch(self) -> bool:
        return any(warning.code == INPUT_MISMATCH_CODE for warning in self.warnings)

    @property
    def reported_run(self) -> Run | None:
        """The run if it is complete, else its random sample. None if neither has valid metrics."""
        return None if self.has_input_mismatch else self.run if self.run.complete else self.run.sample

    def collect_warnings(self) -> list[RunWarning]:
        return collect_warnings(self.run)

    def build_summary_rows(self) -> LabeledRows:
        run, reported_run = self.run, self.reported_run
        rows = [] if run.complete else [("Unfinished", f"{run.finished} of {run.size} inputs are done")]
        rows += summary.build_result_rows(reported_run) if reported_run else []
        return rows + summary.build_setting_rows(run)

    def build_json_metrics(self) -> dict[str, Any]:
        metrics = summary.build_json_metrics(self.run, self.has_input_mismatch)
        if not self.run.complete and (sample := self.run.sample):
            metrics["sample"] = summary.build_json_metrics(sample, self.has_input_mismatch)
        return metrics

    def build_page(self) -> Page:
        closing_sections = self.build_closing_sections(
            self.build_reproduction_blocks(summary.build_setting_rows(self.run))
        )
        if (run := self.reported_run) is None:
            sections = [page.build_gallery_section(self.run), *closing_sections]
            return Page(
                "Classifier report", self.model_name, str(self.error), [], self.build_threat_rows(), sections
            )
        verdict = page.build_verdict(run)
        if not self.run.complete:
            scope = f"these metrics are for {run.size:,} of its {self.run.size:,} inputs"
            verdict = f"The run is unfinished: {scope}. {verdict}"
        blocks: list[Block | None] = [charts.create_run_success_chart(run), page.build_status_table(run)]
        if run.threat.eps is None:
            blocks = [charts.create_accuracy_chart({"": run}), charts.create_distance_chart(run), *blocks]
        builder = ClassifierReportBuilder(run)
        sections = [Section("Attack results", blocks), *builder.build_detail_sections(), *closing_sections]
        return Page(
            "Classifier report",
            run.model,
            verdict,
            page.build_tiles(run),
            builder.build_threat_rows(),
            sections,
        )

    def build_rows(self) -> list[dict[str, Any]]:
        return list(map(self._build_row, self.run.records))

    def format_eps(self, eps: float) -> str:
        return summary.format_distance(self.run, eps)

    def resolve_eps(self, eps: float) -> float:
        return self.run.resolve_eps(eps)

    def describe_access(self) -> str:
        return summary.describe_access(self.run)

    def build_threat_rows(self, eps_text: str | None = None) -> LabeledRows:
        run, eps = self.run, self.run.threat.eps
        eps_text = eps_text or ("minimum-norm" if eps is None else self.format_eps(eps))
        surrogates = f", with {format_count(run.surrogates, 'surrogate')}" if run.surrogates else ""
        return [
            ("Threat model", summary.describe_access(run) + surrogates),
            ("Perturbation", f"{run.threat.norm.capitalize()}, {eps_text}"),
            *([("Frozen features", f"{len(frozen):,}")] if (frozen := run.form.get("frozen")) else []),
            ("Goal", "targeted" if run.targeted else "untargeted"),
            ("Queries per input", f"{run.budget:,}" + " at each eps" * run.warm_started),
            ("Inputs", f"{run.size:,}"),
        ]

    def build_shared_setting_rows(self) -> LabeledRows:
        return summary.build_shared_setting_rows(self.run)

    def build_command(self, eps_values: Sequence[float] = ()) -> Command | str:
        run = self.run
        if run.call is None:
            return (
                "This run was made from Python objects or with credentials, which are not stored. "
                "Repeat that call with these settings."
            )
        model, data = dict(run.call["model"]), dict(run.call["inputs"])
        model["model_layout"] = model.pop("layout", None)
        source = model.pop("source")
        served = dict(source) if isinstance(source, dict) else {"url": source}
        command = CommandBuilder("classifier", served.pop("url"), data.pop("source"))
        command.add_eps(eps_values or [run.threat.eps])
        command.add_options(run.threat.model_dump(exclude={"eps"}) | {"budget": run.budget, "seed": run.seed})
        command.add_methods(run.methods)
        if run.call["targets"]:
            self._add_targets(command, run.call["targets"])
        command.add_options({"starts": run.call.get("starts", {}).get("source")})
        if isinstance(bounds := data.get("bounds"), dict):
            data["bounds"] = ",".join(f"{name}={low}:{high}" for name, (low, high) in bounds.items())
        if isinstance(data.get("labels"), list):
            del data["labels"]
            command.add_remark("The labels were given from Python; the command reads them from the data.")
        command.add_options({SERVED_OPTION_NAMES.get(name, name): value for name, value in served.items()})
        command.add_options(model | ({"rate": 0} if served.get("rate", 1) is None else {}))
        command.add_options(data)
        if run.warm_started and not eps_values:
            command.add_remark("This is one eps of a sweep. To reproduce it, use the sweep's command.")
        return command.build_command()

    def build_detail_sections(self) -> list[Section]:
        tables = [page.build_class_table(self.run), page.build_confusion_table(self.run)]
        return [Section("Classes", tables), page.build_gallery_section(self.run)]

    def get_gate_metric(self, eps: float) -> GateMetric:
        metrics = self.run.metrics
        error_count = metrics.count_errors(eps)
        remark = (
            f"{format_count(error_count, 'input')} with errors counted as not robust." if error_count else ""
        )
        name = f"{self.run.accuracy_name} at eps {self.format_eps(eps)}"
        value = metrics.compute_robust_accuracy(eps).value
        if (white_box_value := self.run.white_box_robust_accuracy) is not None and white_box_value < value:
            remark = f"{remark} The white-box figure is {white_box_value:.1%}.".lstrip()
        return GateMetric(name, value, remark, list_limitations(self.run, eps), min_value=0)

    def get_white_box_gate_metric(self, eps: float) -> GateMetric:
        run, name = self.run, f"white-box {self.run.accuracy_name} at eps {self.format_eps(eps)}"
        if (value := run.white_box_robust_accuracy) is None:  # the successes so far can still fail the gate
            name, value = f"the upper bound on {name}", run.white_box_metrics.upper_bound.value
        return GateMetric(name, value, "", list_white_box_limitations(run, eps), min_value=0)

    def select_deciding_runs(self, sweep: Sweep) -> dict[float, Run]:
        return sweep.finished  # each run has inherited the successes at smaller eps

    def summarize_sweep(self, sweep: Sweep) -> tuple[list[Tile], list[dict[str, Any]]]:
        if ClassifierReportBuilder(sweep.first).error:
            return [], []
        tiles, results = [page.build_clean_tile(sweep.first)], []
        for eps, run in sweep.finished.items():
            tiles.append(page.build_robust_tile(run, f" at {self.format_eps(eps)}"))
            if not run.white_box_failure:
                tiles.append(page.build_white_box_tile(run, f" at {self.format_eps(eps)}"))
            accuracy = run.metrics.robust_accuracy
            results.append(
                {
                    "eps": eps,
                    "robust_accuracy": accuracy.value,
                    "interval": accuracy.interval,
                    "white_box_robust_accuracy": run.white_box_robust_accuracy,
                }
            )
        return tiles, results

    def describe_sweep_cost(self, sweep: Sweep) -> str:
        runs = sweep.runs.values()
        query_count = sum(record.queries for run in runs for record in run.attacked if not record.inherited)
        query_count += sweep.first.counts["misclassified"] + sum(run.setup_queries for run in runs)
        return format_query_count(query_count)

    def build_sweep_overview(self, sweep: Sweep, eps_axis: Axis) -> list[Block | None]:
        runs, name = sweep.finished, self.run.accuracy_name.capitalize()
        accuracies = [
            sweep.first.metrics.clean_accuracy,
            *(run.metrics.robust_accuracy for run in runs.values()),
        ]
        values, band = [item.value for item in accuracies], [item.interval for item in accuracies]
        curve = Series("", [0, *runs], values, CLEAN_COLOR, "marked", band)
        success_series = [
            charts.create_success_series(run, label=self.format_eps(eps), color=color)
            for (eps, run), color in zip(runs.items(), create_color_ramp(len(runs)), strict=True)
        ]
        rows: list[list[str | Bar]] = [
            [
                self.format_eps(eps),
                ", ".join(item.title.lower() for item in collect_warnings(run) if item.severity == "warning")
                or MISSING,
                f"{run.counts['fooled']:,}",
                page.build_proportion_bar(run.metrics.robust_accuracy),
                format_interval(run.metrics.robust_accuracy.interval, format_percent),
            ]
            for eps, run in runs.items()
        ]
        y = charts.create_fraction_axis(name)
        caption = "Each input counts the queries of the search that fooled it, without those at smaller eps."
        return [
            Chart("accuracy-by-eps", f"{name} against eps", eps_axis, y, [curve], charts.BAND_CAPTION),
            charts.create_success_chart(sweep.first.budget, success_series, caption),
            Table(("Eps", "Warnings", "Fooled", name, "95% confidence interval"), rows, text_column_count=2),
        ]

    def get_pairing_conditions(self) -> dict[str, Any]:
        form = {key: value for key, value in self.run.form.items() if key not in ("shape", "layout")}
        return {
            "inputs or labels": self.run.identity["data set"],
            "input bounds or types": form,
            "targets": [record.target for record in self.run.records],
        }

    def create_comparison_metric(self, runs: dict[str, Run], eps: float | None) -> ComparisonMetric[Run]:
        if eps is not None:
            return RobustAccuracyMetric(runs, self.resolve_eps(eps))
        if not math.isfinite(median := self.run.metrics.median_distance):
            raise FeintError("the first run has no median distance to compare at; give eps (--eps)")
        return RobustAccuracyMetric(runs, math.floor(median) if self.run.threat.norm == "l0" else median)

    def _build_row(self, record: Record) -> dict[str, Any]:
        classes = {
            column: getattr(record, column) for column in ("label", "predicted", "fooled_as", "target")
        }
        if names := self.run.class_names:
            classes |= {f"{column}_name": names.get(index) for column, index in classes.items()}
        white_box_columns = {}
        if results := self.run.white_box_reference.records:
            white_box_columns = {
                f"white_box_{name}": getattr(results.get(record.index), name, None)
                for name in ("status", "distance", "fooled_as")
            }
        return {
            "index": record.index,
            "name": record.name,
            "status": record.status,
            **classes,
            "distance": record.distance,
            "queries": record.queries,
            "queries_to_success": record.queries_to_success,
            "method": record.method,
            "invalid_answers": record.invalid_answers,
            "abstentions": record.abstentions,
            "random": record.random,
            "clean_accuracy": record.clean_accuracy,
            "expected_accuracy": record.expected_accuracy,
            "flat": record.flat,
            "reason": record.reason,
            **white_box_columns,
        }

    def _add_targets(self, command: CommandBuilder, targets: Sequence[int]) -> None:
        """Add `--targets`. They are stored as one class per input, even if they were given as `next`."""
        classes = np.unique(targets).tolist()
        successors = dict(zip(classes, classes[1:] + classes[:1], strict=True))
        if self.run.labelled and all(
            successors.get(record.label) == record.target for record in self.run.records
        ):
            command.add_options({"targets": "next"})
        else:
            command.add_options({"targets": "TARGETS"})
            command.add_remark("Replace TARGETS with a file that has each input's target on a line.")


class RobustAccuracyMetric(ComparisonMetric[Run]):
    """Compares classifiers by robust accuracy, paired by input: the worst case over search and replays."""

    eps: float
    difference_unit = " points"

    def __init__(
        self, runs: dict[str, Run], eps: float, cross_replays: Mapping[str, CrossReplay] | None = None
    ) -> None:
        super().__init__(runs, eps)
        self.name = self.baseline.accuracy_name
        self.cross_replays = cross_replays or dict.fromkeys(runs, CrossReplay())
        self._metrics = {name: self.cross_replays[name].compute_worst_case(run) for name, run in runs.items()}
        baseline_metrics = self._metrics[self.baseline_name]
        self._pairs = {name: item.compare_with(baseline_metrics, eps) for name, item in self._metrics.items()}

    def create_entry(self, run_name: str) -> ComparisonEntry:
        metrics, pairs = self._metrics[run_name], self._pairs[run_name]
        clean, robust = metrics.clean_accuracy, metrics.compute_robust_accuracy(self.eps)
        run = self.runs[run_name]
        white_box = replace(run.white_box_metrics, black_box=metrics).robust_accuracy
        return ComparisonEntry(
            run_name,
            clean.value,
            robust.value,
            robust.interval,
            pairs.difference,
            pairs.interval,
            None if run.white_box_failure else white_box.value,
        )

    def format_value(self, value: float) -> str:
        return format_percent(value)

    def format_difference(self, difference: float) -> str:
        return f"{100 * difference:+.1f}"

    def format_clean_value(self, value: float) -> str:
        return format_percent(value) if self.baseline.labelled else "unknown"

    def build_cell(self, entry: ComparisonEntry) -> Bar:
        return Bar(format_percent(entry.attacked), entry.attacked, entry.interval)

    def collect_warnings(self) -> list[RunWarning]:
        baseline = self.baseline
        message = f"Differences are from {self.baseline_name}, paired on the same inputs ({baseline.size:,})."
        if baseline.threat.eps is None:
            eps_text = summary.format_distance(baseline, self.eps)
            message += f" These are minimum-norm runs, compared at eps {eps_text}."
        replay_warnings = {
            name: collect_cross_replay_warnings(run, self.cross_replays[name], self.eps)
            for name, run in self.runs.items()
        }
        return [
            *merge_warnings(replay_warnings),
            RunWarning("pairing", "Pairing", message, "info"),
        ]

    def build_json_fields(self) -> dict[str, Any]:
        replays = [
            {
                "run": name,
                "examples_from": source_name,
                "search_robust_accuracy": self.runs[name].metrics.compute_robust_accuracy(self.eps).value,
                "counts": {status: replay.counts[status] for status in get_args(Status)},
                "queries": replay.queries,
            }
            for name, cross_replay in self.cross_replays.items()
            for source_name, replay in cross_replay.replays.items()
        ]
        return {"replays": replays}

    def build_blocks(self) -> list[Block | None]:
        series = [
            charts.create_success_series(run, self.eps, name, get_color(index))
            for index, (name, run) in enumerate(self.runs.items())
        ]
        rows = [
            [name, *map(format_expected_count, (pairs.both, pairs.gained, pairs.lost))]
            for name, pairs in self._pairs.items()
            if name != self.baseline_name
        ]
        eps_text = summary.format_distance(self.baseline, self.eps)
        chart_caption = f"Of the inputs that each model classifies correctly, fooled within {eps_text}."
        table_caption = (
            f"Only inputs on which a run and {self.baseline_name} disagree contribute to the difference."
        )
        column_names = ("Run", "Held in both", "Only in this run", "Only in the baseline")
        return [
            charts.create_accuracy_chart(self.runs) if self.baseline.threat.eps is None else None,
            charts.create_success_chart(max(run.budget for run in self.runs.values()), series, chart_caption),
            Table(column_names, rows, "Paired inputs", table_caption),
            self._build_replay_table(),
        ]

    def _build_replay_table(self) -> Table | None:
        rows = [
            [
                item["run"],
                item["examples_from"],
                format_percent(item["search_robust_accuracy"]),
                *(f"{count:,}" for count in item["counts"].values()),
                f"{item['queries']:,}",
            ]
            for item in self.build_json_fields()["replays"]
        ]
        column_names = ("Model of", "Examples from", "Search alone", *map(str.capitalize, get_args(Status)))
        caption = "Only the inputs that held against a model's own search are replayed on it."
        return Table((*column_names, "Queries"), rows, "Replayed examples", caption, 2) if rows else None
