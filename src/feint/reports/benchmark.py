"""The summary and report of a benchmark: one table row and one curve per method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feint.benchmarks.results import Benchmark
from feint.classifiers.metrics import MultiSeedMetrics, SeedStatistic
from feint.core.formatting import MISSING, format_count, format_number, format_query_count
from feint.core.results import LabeledRows, RunWarning
from feint.reports.base import ReportBuilder, merge_warnings
from feint.reports.classifier import charts, summary
from feint.reports.classifier.builder import ClassifierReportBuilder
from feint.reports.html import Block, KeyValueList, Page, Section, Table
from feint.reports.plotting import MAX_CURVE_POINTS, Chart, Series, get_color

CURVE_CAPTION = "Each curve is the mean over the seeds, and its band spans their minimum and maximum."


@dataclass(frozen=True)
class _Column:
    key: str
    """The name in CSV and JSON, where values are fractions, query counts and distances in the run's norm."""
    heading: str
    compute_statistic: Callable[[MultiSeedMetrics], SeedStatistic]
    format_value: Callable[[float], str]


class BenchmarkReportBuilder(ReportBuilder):
    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark, self.first_builder = benchmark, ClassifierReportBuilder(benchmark.first)
        self.is_minimum_norm = benchmark.first.threat.eps is None

    def collect_warnings(self) -> list[RunWarning]:
        benchmark, warnings = self.benchmark, []
        if not benchmark.complete:
            progress = f"{benchmark.finished} of {format_count(benchmark.size, 'run')}"
            message = (
                f"The benchmark is unfinished, with {progress} done. Resume it, with a larger max_queries "
                "(--max-queries) if it reached that limit."
            )
            warnings.append(RunWarning("unfinished", "Unfinished", message, "error"))
        if len(benchmark.seeds) == 1:
            warnings.append(RunWarning("single-seed", "Seeds", "One seed gives no spread.", "info"))
        return warnings + merge_warnings(self._warnings_by_run)

    def build_summary_rows(self) -> LabeledRows:
        rows = []
        if self._metrics:
            table = self._build_table()
            lines = [list(map(str, row)) for row in (table.column_names, *table.rows)]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            rows = [(line[0], "  ".join(map(str.rjust, line[1:], widths[1:]))) for line in lines]
            rows.append(("Table", table.caption))
        return [*rows, *self._build_threat_rows(), *self._build_setting_rows()]

    def build_json_metrics(self) -> dict[str, Any]:
        benchmark = self.benchmark
        return {
            "kind": "benchmark",
            "complete": benchmark.complete,
            "model": benchmark.first.model,
            "n": benchmark.first.size,
            "threat": benchmark.first.threat.model_dump(),
            "budget": benchmark.budget,
            "seeds": benchmark.seeds,
            "success_eps": benchmark.success_eps if math.isfinite(benchmark.success_eps) else None,
            "results": self.build_rows(),
        }

    def build_page(self) -> Page:
        benchmark = self.benchmark
        verdict = (
            f"{format_count(len(benchmark.runs), 'method')}, each with "
            f"{format_count(len(benchmark.seeds), 'seed')}, on the same "
            f"{format_count(benchmark.first.size, 'input')}."
        )
        blocks: list[Block | None] = [self._build_table(), *self._create_charts()] if self._metrics else []
        sections = [
            Section("Results by method", blocks),
            *self.build_closing_sections([KeyValueList(self._build_setting_rows())]),
        ]
        return Page(
            "Benchmark",
            benchmark.first.model,
            str(self.error or verdict),
            [],
            self._build_threat_rows(),
            sections,
        )

    def build_rows(self) -> list[dict[str, Any]]:
        """Return one row per method, with each metric's mean and standard deviation over the seeds."""
        rows = []
        for name, metrics in self._metrics.items():
            row: dict[str, Any] = {"method": name, "seeds": len(self.benchmark.seeds)}
            for column in self._columns:
                statistic = column.compute_statistic(metrics)
                row |= {column.key: statistic.mean, f"{column.key}_std": statistic.std}
            warnings = (self._warnings_by_run[_name_run(name, seed)] for seed in self.benchmark.seeds)
            codes = {item.code for items in warnings for item in items if item.severity == "warning"}
            rows.append(row | {"warnings": " ".join(sorted(codes))})
        return rows

    @property
    def _metrics(self) -> dict[str, MultiSeedMetrics]:
        return {} if self.error else self.benchmark.metrics

    @cached_property
    def _warnings_by_run(self) -> dict[str, list[RunWarning]]:
        return {
            _name_run(name, seed): ClassifierReportBuilder(run).warnings
            for name, runs in self.benchmark.runs.items()
            for seed, run in runs.items()
        }

    @cached_property
    def _columns(self) -> list[_Column]:
        checkpoints, scale = self.benchmark.checkpoints, charts.get_distance_scale(self.benchmark.first)

        def create_success_column(count: int) -> _Column:
            return _Column(
                f"success_rate_at_{count}",
                f"ASR (%), at {count:,}",
                lambda metrics: metrics.compute_success_rates([count])[0],
                lambda rate: f"{100 * rate:.1f}",
            )

        def create_distance_column(count: int) -> _Column:
            return _Column(
                f"median_distance_at_{count}",
                f"Distance, at {count:,}",
                lambda metrics: metrics.compute_median_distances([count])[0],
                lambda distance: format_number(distance * scale),
            )

        columns = [
            *map(create_success_column, checkpoints),
            _Column(
                "mean_success_queries",
                "Queries, mean",
                lambda item: item.mean_success_queries,
                "{:,.0f}".format,
            ),
            _Column(
                "median_success_queries",
                "Queries, median",
                lambda item: item.median_success_queries,
                "{:,.0f}".format,
            ),
        ]
        if self.is_minimum_norm:
            return [*columns, *map(create_distance_column, checkpoints)]
        return [
            *columns,
            _Column(
                "median_success_distance",
                "Distance, median",
                lambda metrics: metrics.median_success_distance,
                lambda distance: format_number(distance * scale),
            ),
        ]

    def _build_table(self) -> Table:
        rows = [
            [name, *(_format_statistic(column, metrics) for column in self._columns)]
            for name, metrics in self._metrics.items()
        ]
        seed_count, unit = len(self.benchmark.seeds), charts.get_distance_label(self.benchmark.first)
        scope = "over all attacked inputs" if self.is_minimum_norm else "over the successful attacks"
        caption = f"Mean ± standard deviation over {seed_count} seeds. " * (seed_count > 1) + (
            f"ASR is the attack success rate {self._describe_success()} after that many queries, of the "
            "inputs that the model classifies correctly. Queries are those to the first success, over the "
            f"successful attacks. Distance is the median {scope}: {unit}."
        )
        if any(MISSING in row[1:] for row in rows):
            caption += f" {MISSING} marks a value that a seed with too few successes leaves undefined."
        return Table(("Method", *(column.heading for column in self._columns)), rows, caption=caption)

    def _create_charts(self) -> list[Chart | None]:
        benchmark, success_series, distance_series = self.benchmark, [], []
        counts = np.unique(
            [*np.geomspace(1, benchmark.budget, MAX_CURVE_POINTS).round(), *benchmark.checkpoints]
        )
        scale = charts.get_distance_scale(benchmark.first)
        for index, (name, metrics) in enumerate(self._metrics.items()):
            success_series.append(_create_series(name, index, counts, metrics.compute_success_rates(counts)))
            if self.is_minimum_norm:
                medians = metrics.compute_median_distances(counts)
                distance_series.append(_create_series(name, index, counts, medians, scale))
        caption = f"Success {self._describe_success()}. {CURVE_CAPTION}"
        return [
            charts.create_success_chart(benchmark.budget, success_series, caption),
            charts.create_median_distance_chart(benchmark.first, distance_series, CURVE_CAPTION),
        ]

    def _describe_success(self) -> str:
        if not math.isfinite(eps := self.benchmark.success_eps):
            return "at any distance"
        is_pooled = self.is_minimum_norm and self.benchmark.given_success_eps is None
        return (
            f"within {self.first_builder.format_eps(eps)}" + " (the median distance of all runs)" * is_pooled
        )

    def _build_threat_rows(self) -> LabeledRows:
        runs = (run for runs in self.benchmark.runs.values() for run in runs.values())
        # White-box access and surrogates belong to single methods, whose warnings and settings name them.
        run = min(runs, key=lambda run: (run.white_box, run.surrogates))
        return ClassifierReportBuilder(run).build_threat_rows()

    def _build_setting_rows(self) -> LabeledRows:
        benchmark = self.benchmark
        runs = [(name, run) for name, runs in benchmark.runs.items() for run in runs.values()]
        shared_rows = dict(summary.build_shared_setting_rows(benchmark.first))
        guided_names = ", ".join(dict.fromkeys(name for name, run in runs if run.surrogates))
        return [
            ("Seeds", ", ".join(map(str, benchmark.seeds))),
            *([("With surrogates", guided_names)] if guided_names else []),
            (
                "Total cost",
                format_query_count(sum(run.metrics.query_count + run.setup_queries for _, run in runs)),
            ),
            *((label, shared_rows[label]) for label in ("Units", "Versions")),
        ]


def _name_run(method_name: str, seed: int) -> str:
    return f"{method_name} (seed {seed})"


def _format_statistic(column: _Column, metrics: MultiSeedMetrics) -> str:
    statistic = column.compute_statistic(metrics)
    values = (value for value in (statistic.mean, statistic.std) if value is not None)
    return " ± ".join(map(column.format_value, values)) or MISSING


def _create_series(
    label: str, color_index: int, counts: Any, statistics: list[SeedStatistic], scale: float = 1
) -> Series | None:
    """Return the curve through the query counts at which every seed has a finite value."""
    points = [(count, item) for count, item in zip(counts, statistics, strict=True) if item.mean is not None]
    if not points:
        return None
    means = [scale * (item.mean or 0) for _, item in points]
    band = [(scale * min(item.values), scale * max(item.values)) for _, item in points]
    return Series(label, [count for count, _ in points], means, get_color(color_index), "line", band)
