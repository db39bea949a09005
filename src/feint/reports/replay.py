"""The summary and report of a replay."""

from dataclasses import asdict
from typing import Any, get_args

from feint.classifiers.records import Status
from feint.classifiers.replay.results import Replay, collect_replay_warnings
from feint.core.formatting import format_count, format_percent, format_query_count
from feint.core.results import LabeledRows, RunWarning
from feint.reports.base import ReportBuilder
from feint.reports.classifier.builder import ClassifierReportBuilder
from feint.reports.classifier.summary import describe_proportion
from feint.reports.html import Page, Section, Table, Tile, WarningList

SOURCE_WARNING_CODES = ("unfinished", "input-mismatch", "targeted", "predicted-labels")
"""The warnings of the source run that change what its examples mean."""


class ReplayReportBuilder(ReportBuilder):
    def __init__(self, replay: Replay) -> None:
        self.replay, self.source_builder = replay, ClassifierReportBuilder(replay.source)

    def collect_warnings(self) -> list[RunWarning]:
        # A partial run's examples are valid, so its errors do not invalidate the replay.
        source_warnings = [
            RunWarning(item.code, item.title, item.message, "info", source="the source run")
            for item in self.source_builder.warnings
            if item.code in SOURCE_WARNING_CODES
        ]
        bound = (
            "These examples were found for another model, so the accuracy on them is not a robust accuracy: "
            "a search on this model can find more."
        )
        return [
            *collect_replay_warnings(self.replay),
            *source_warnings,
            *(RunWarning("setup", "Setup", note, "info") for note in self.replay.notes),
            RunWarning("bound", "Interpretation", bound, "info"),
        ]

    def build_summary_rows(self) -> LabeledRows:
        counts = ", ".join(f"{count:,} {status}" for status, count in self._get_counts().items())
        rows = [(tile.label, f"{tile.value}  ({tile.detail})") for tile in self._build_tiles()]
        return [*rows, ("Examples", counts), ("Model", self.replay.model), *self._build_setting_rows()]

    def build_json_metrics(self) -> dict[str, Any]:
        replay = self.replay
        return {
            "kind": "replay",
            "model": replay.model,
            "source_model": replay.source.model,
            "n": len(replay.records),
            "accuracy": replay.accuracy,
            "transfer_rate": replay.transfer_rate,
            "counts": self._get_counts(),
            "queries": replay.queries,
            "stochastic": replay.is_stochastic,
            "threat": replay.source.threat.model_dump(),
        }

    def build_page(self) -> Page:
        replay = self.replay
        verdict = (
            f"Of {format_count(len(replay.records), 'adversarial example')} for {replay.source.model}, "
            f"{replay.counts['fooled']:,} fooled {replay.model}."
        )
        table = Table(("Status", "Examples"), [[name, f"{n:,}"] for name, n in self._get_counts().items()])
        sections = [Section("Results", [table]), Section("Warnings and checks", [WarningList(self.checks)])]
        return Page(
            "Replay", replay.model, verdict, self._build_tiles(), self._build_setting_rows(), sections
        )

    def build_rows(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.replay.records))

    def _get_counts(self) -> dict[str, int]:
        return {status: self.replay.counts[status] for status in get_args(Status)}

    def _build_tiles(self) -> list[Tile]:
        replay, rate = self.replay, self.replay.metrics.transfer_rate
        detail = f"of {len(replay.records):,}; errors and misclassified clean inputs count against it"
        tiles = [Tile("Accuracy on the examples", format_percent(replay.accuracy), detail)]
        if rate.total:
            tiles.append(Tile("Transfer rate", format_percent(rate.value), describe_proportion(rate)))
        return tiles

    def _build_setting_rows(self) -> LabeledRows:
        source_rows = dict(self.source_builder.build_threat_rows())
        return [
            ("Examples from", self.replay.source.model),
            *((label, source_rows[label]) for label in ("Perturbation", "Goal")),
            ("Cost", format_query_count(self.replay.queries)),
        ]
