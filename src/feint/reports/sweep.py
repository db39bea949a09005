"""The summary and report of a sweep over eps."""

from dataclasses import replace
from typing import Any

from feint.core.formatting import format_count
from feint.core.results import LabeledRows, RunWarning
from feint.reports.base import GateMetric, ReportBuilder, merge_warnings
from feint.reports.dispatch import create_run_builder
from feint.reports.html import KeyValueList, Page, Section
from feint.reports.plotting import Axis
from feint.sweeps.results import Sweep


class SweepReportBuilder(ReportBuilder):
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.builders = {eps: create_run_builder(run) for eps, run in sweep.runs.items()}
        self.first_builder = self.builders[sweep.eps[0]]
        self.deciding_runs = self.first_builder.select_deciding_runs(sweep)
        """The run that determines the result at each finished eps."""

    def collect_warnings(self) -> list[RunWarning]:
        """Return the sweep's own warnings, then those of its runs from the largest eps down."""
        sweep, warnings = self.sweep, []
        if not sweep.complete:
            progress = f"{len(sweep.finished)} of {format_count(len(sweep.eps), 'radius', 'radii')}"
            message = f"The sweep is unfinished, with {progress} done. Resume it for the rest."
            warnings.append(RunWarning("unfinished", "Unfinished", message, "error"))
        runs = self.deciding_runs
        if runs and (run := runs[max(runs)]) is not sweep.runs[max(runs)]:
            message = (
                f"The searches at larger eps did less harm than the one at {self._name_eps(run.threat.eps)}, "
                "so a stronger attack likely exists."
            )
            warnings.append(RunWarning("not-monotonic", "Larger eps", message))
        builders = reversed(self.builders.items())
        return warnings + merge_warnings({self._name_eps(eps): builder.warnings for eps, builder in builders})

    def build_summary_rows(self) -> LabeledRows:
        sweep = self.sweep
        rows = [] if sweep.complete else [("Unfinished", f"{len(sweep.finished)} of {len(sweep.eps)} radii")]
        tiles, _ = self.first_builder.summarize_sweep(sweep)
        rows += [(tile.label, f"{tile.value}  ({tile.detail})") for tile in tiles]
        return [*rows, *self._build_threat_rows(), *self._build_setting_rows()]

    def build_json_metrics(self) -> dict[str, Any]:
        return {
            "kind": "sweep",
            "subject": self.sweep.subject,
            "complete": self.sweep.complete,
            "eps": self.sweep.eps,
            "results": self.first_builder.summarize_sweep(self.sweep)[1],
            "runs": [builder.build_summary().to_dict() for builder in self.builders.values()],
        }

    def build_page(self) -> Page:
        """Return the overview, then the details of the run that determines the result at the largest eps."""
        sweep, runs = self.sweep, self.deciding_runs or self.sweep.runs
        builder = create_run_builder(runs[max(runs)])
        run_page, eps_name = builder.build_page(), self._name_eps(builder.run.threat.eps)
        sections = []
        if sweep.finished and not builder.error:
            ticks = [(0.0, "0"), *((eps, builder.format_eps(eps)) for eps in sweep.finished if eps)]
            sections.append(
                Section("Results by eps", builder.build_sweep_overview(sweep, Axis("Eps", ticks=ticks)))
            )
            for section in builder.build_detail_sections():
                sections.append(replace(section, title=f"{section.title}, at {eps_name}"))
        settings = KeyValueList(self._build_setting_rows())
        sections += self.build_closing_sections([builder.build_command(sweep.eps), settings])
        tiles = [replace(tile, detail=f"at {eps_name}: {tile.detail}") for tile in run_page.tiles[:1]]
        return Page(
            f"{sweep.subject.capitalize()} sweep",
            run_page.title,
            str(self.error or run_page.verdict),
            [] if self.error else [*tiles, *run_page.tiles[1:]],
            self._build_threat_rows(),
            sections,
        )

    def build_rows(self) -> list[dict[str, Any]]:
        """Return each run's rows with the sweep's eps as the first column, also for clean episodes."""
        return [
            {"eps": eps} | row | {"eps": eps}
            for eps, builder in self.builders.items()
            for row in builder.build_rows()
        ]

    def get_gate_metric(self, eps: float) -> GateMetric:
        """Return the deciding run's value, with the limitations of the search at `eps` itself."""
        metric = create_run_builder(self.deciding_runs[eps]).get_gate_metric(eps)
        if metric.value is None or self.deciding_runs[eps] is self.sweep.runs[eps]:
            return metric
        return replace(metric, limitations=self.builders[eps].get_gate_metric(eps).limitations)

    def get_white_box_gate_metric(self, eps: float) -> GateMetric:
        return self.builders[eps].get_white_box_gate_metric(eps)

    def _name_eps(self, eps: float) -> str:
        return f"eps {self.first_builder.format_eps(eps)}"

    def _build_threat_rows(self) -> LabeledRows:
        eps_text = ", ".join(map(self.first_builder.format_eps, self.sweep.eps))
        return self.builders[max(self.builders)].build_threat_rows(eps_text)

    def _build_setting_rows(self) -> LabeledRows:
        builder = self.first_builder
        return [("Total cost", builder.describe_sweep_cost(self.sweep)), *builder.build_shared_setting_rows()]
