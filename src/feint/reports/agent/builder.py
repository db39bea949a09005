"""The report builder for agent runs, and their comparison by attacked return or minimum eps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from feint.agents.limitations import list_limitations
from feint.agents.metrics import MeanEstimate, compute_paired_difference
from feint.agents.results import AgentRun
from feint.agents.threat_model import DynamicsThreat, ObservationThreat, get_attack_surface
from feint.agents.warnings import collect_warnings
from feint.core.arrays import round_eps_to_level
from feint.core.errors import FeintError
from feint.core.formatting import (
    MISSING,
    format_count,
    format_distinct,
    format_interval,
    format_number,
    format_percent,
    format_signed,
)
from feint.core.results import LabeledRows, RunWarning
from feint.reports.agent import charts, page, summary
from feint.reports.base import ComparisonEntry, ComparisonMetric, GateMetric, RunReportBuilder
from feint.reports.command_line import CommandBuilder
from feint.reports.html import Block, Command, Page, Section, Table, Tile
from feint.reports.plotting import (
    ATTACKED_COLOR,
    CONTROL_COLOR,
    Axis,
    Chart,
    Series,
    create_reference_line,
    get_color,
)
from feint.sweeps.results import Sweep


class AgentReportBuilder(RunReportBuilder[AgentRun]):
    pairing_advice = "repeat one of them with the other's settings"
    shows_pairing_values = True

    @property
    def model_name(self) -> str:
        return self.run.policy

    def collect_warnings(self) -> list[RunWarning]:
        return collect_warnings(self.run)

    def build_summary_rows(self) -> LabeledRows:
        return summary.build_result_rows(self.run) + summary.build_setting_rows(self.run)

    def build_json_metrics(self) -> dict[str, Any]:
        return summary.build_json_metrics(self.run)

    def build_page(self) -> Page:
        run = self.run
        verdict, tiles = (
            (str(self.error), []) if self.error else (page.build_verdict(run), page.build_tiles(run))
        )
        sections = self.build_detail_sections()
        sections += self.build_closing_sections(
            self.build_reproduction_blocks(summary.build_setting_rows(run))
        )
        return Page(
            "Agent report", f"{run.policy} in {run.env}", verdict, tiles, self.build_threat_rows(), sections
        )

    def build_rows(self) -> list[dict[str, Any]]:
        return [
            {"played": name, "eps": eps, "episode": index, "return": value, "length": episodes.lengths[index]}
            | ({} if episodes.distances is None else {"distance": episodes.distances[index]})
            for name, eps, episodes in page.list_episode_sets(self.run)
            for index, value in enumerate(episodes.returns)
        ]

    def format_eps(self, eps: float) -> str:
        return summary.format_agent_eps(self.run, eps)

    def resolve_eps(self, eps: float) -> float:
        return round_eps_to_level(eps) if isinstance(self.run.threat, ObservationThreat) else eps

    def describe_access(self) -> str:
        return self.run.strongest_method.access

    def build_threat_rows(self, eps_text: str | None = None) -> LabeledRows:
        run, eps, surface = self.run, self.run.threat.eps, get_attack_surface(self.run.threat)
        eps_text = eps_text or ("the minimum that suffices" if eps is None else self.format_eps(eps))
        units = {
            "observations": f", in {run.units}",
            "actions": f" of {run.units}",
            "dynamics": " of each value",
        }
        access = ", ".join(dict.fromkeys(result.access for result in run.results))
        return [
            ("Threat model", f"perturbed {surface}"),
            ("Eps", eps_text + units[surface]),
            *(
                [("Access to the policy", access)]
                if access and not isinstance(run.threat, DynamicsThreat)
                else []
            ),
            ("Search steps", f"{run.budget:,}"),
            ("Episodes", f"{len(run.clean.returns):,} of at most {format_count(run.max_steps, 'step')}"),
        ]

    def build_shared_setting_rows(self) -> LabeledRows:
        return summary.build_shared_setting_rows(self.run)

    def build_command(self, eps_values: Sequence[float] = ()) -> Command | str:
        run = self.run
        if run.call is None:
            return (
                "This run was made from Python objects or text arguments, which are not stored. "
                "Repeat that call with these settings."
            )
        policy, env = dict(run.call["policy"]), dict(run.call["env"])
        command = CommandBuilder("agent", policy.pop("source"), env.pop("source"))
        command.add_options({"threat": get_attack_surface(run.threat)})
        command.add_eps(eps_values or [run.threat.eps])
        command.add_options(run.threat.model_dump(mode="json", exclude={"eps"}))
        command.add_options({"budget": run.budget, "episodes": len(run.clean.returns), "seed": run.seed})
        command.add_methods(run.methods)
        command.add_options(
            policy | ({"normalization": "none"} if policy.get("normalization") is False else {})
        )
        for name, value in env.pop("kwargs").items():
            command.add_options({"env_arg": f"{name}={value}"})
        command.add_options(env)
        return command.build_command()

    def build_detail_sections(self) -> list[Section]:
        run = self.run
        title = f"{run.cost_name.capitalize()} by episode"
        episode_chart = charts.create_episode_chart(run, charts.get_conditions(run), title)
        search_charts = [charts.create_search_chart(run), charts.create_eps_chart(run)]
        return [
            Section(
                "Episodes", [episode_chart, charts.create_reward_chart(run), page.build_episode_table(run)]
            ),
            Section("Perturbed dynamics", [page.build_dynamics_table(run)]),
            page.build_video_section(run),
            Section("Search", [*search_charts, page.build_search_table(run)]),
        ]

    def get_gate_metric(self, eps: float) -> GateMetric:
        drop, name = self.run.return_drop, f"retained return at eps {self.format_eps(eps)}"
        if drop.retained_fraction is None:
            return GateMetric(name, None, "The clean return is 0, so the retained fraction is undefined.")
        clean, attacked = format_distinct(drop.clean.mean_cost, drop.attacked.mean_cost)
        remark = f"The mean return is {clean} clean and {attacked} attacked."
        return GateMetric(name, drop.retained_fraction, remark, list_limitations(self.run))

    def select_deciding_runs(self, sweep: Sweep) -> dict[float, AgentRun]:
        # An attack at a smaller eps is also allowed at a larger one.
        runs: dict[float, AgentRun] = {}
        for eps, run in sweep.finished.items():
            runs[eps] = min([run, *runs.values()], key=lambda candidate: candidate.return_drop.change.mean)
        return runs

    def summarize_sweep(self, sweep: Sweep) -> tuple[list[Tile], list[dict[str, Any]]]:
        name = self.run.cost_name
        tiles, results = [page.build_mean_tile(f"Clean {name}", sweep.first.clean)], []
        for eps, run in self.select_deciding_runs(sweep).items():
            attack = run.strongest
            tile = page.build_mean_tile(f"{name.capitalize()} at {self.format_eps(eps)}", attack.outcome)
            tiles.append(replace(tile, detail=f"{tile.detail}; by {self._name_attack(run, eps)}"))
            estimate = MeanEstimate.from_values(attack.outcome.costs)
            results.append(
                {"eps": eps, "mean": estimate.mean, "interval": estimate.interval}
                | {"retained": run.return_drop.retained_fraction, "by": attack.method, "found_at": attack.eps}
            )
        return tiles, results

    def describe_sweep_cost(self, sweep: Sweep) -> str:
        step_count = sum(result.search.steps for run in sweep.runs.values() for result in run.results)
        return format_count(step_count, "search step")

    def build_sweep_overview(self, sweep: Sweep, eps_axis: Axis) -> list[Block | None]:
        runs, name = self.select_deciding_runs(sweep), self.run.cost_name
        clean = MeanEstimate.from_values(sweep.first.clean.costs)
        attacked = [MeanEstimate.from_values(run.return_drop.attacked.costs) for run in runs.values()]
        band = [estimate.interval for estimate in (clean, *attacked) if estimate.interval]
        controls = {eps: run.control.mean_cost for eps, run in sweep.finished.items() if run.control}
        means = [estimate.mean for estimate in (clean, *attacked)]
        series = [
            create_reference_line("Clean", [0, *runs], clean.mean),
            Series("Random", [0, *controls], [clean.mean, *controls.values()], CONTROL_COLOR, "marked"),
            Series("Attacked", [0, *runs], means, ATTACKED_COLOR, "marked", band),
        ]
        rows = [
            [
                self.format_eps(eps),
                self._name_attack(run, eps) if run.return_drop.change.mean < 0 else MISSING,
                format_number(estimate.mean),
                format_interval(estimate.interval),
                format_percent(run.return_drop.retained_fraction),
            ]
            for (eps, run), estimate in zip(runs.items(), attacked, strict=True)
        ]
        caption = "An attack at a smaller eps counts too." + " The band is a 95% confidence interval." * bool(
            band
        )
        title, y = f"{name.capitalize()} against eps", charts.create_cost_axis(self.run)
        column_names = ("Eps", "Strongest attack", f"Mean {name}", "95% confidence interval", "Retained")
        return [
            Chart("return-by-eps", title, eps_axis, y, series, caption),
            Table(column_names, rows, text_column_count=2),
        ]

    def get_pairing_conditions(self) -> dict[str, Any]:
        environment = {
            f"environment's {key}": value for key, value in self.run.identity["environment"].items()
        }
        return environment | {"seed": self.run.seed, "number of episodes": len(self.run.clean.returns)}

    def create_comparison_metric(
        self, runs: dict[str, AgentRun], eps: float | None
    ) -> ComparisonMetric[AgentRun]:
        if self.run.threat.eps is not None:
            return AttackedReturnMetric(runs, eps)
        if eps is not None:
            raise FeintError(f"eps is {eps:g}, but each agent was attacked at its own minimum eps; omit eps")
        for name, run in runs.items():
            if run.least_eps is None:
                raise FeintError(f"{name} found no minimum eps; evaluate with a smaller loss, or with an eps")
        return MinimumEpsMetric(runs)

    def _name_attack(self, run: AgentRun, eps: float) -> str:
        attack = run.strongest
        return attack.method + ("" if attack.eps == eps else f" at {self.format_eps(attack.eps)}")


class AttackedReturnMetric(ComparisonMetric[AgentRun]):
    """Compares agents by mean attacked return or distance to the goal, paired by episode seed."""

    def __init__(self, runs: dict[str, AgentRun], eps: float | None) -> None:
        super().__init__(runs, eps)
        self.name = f"attacked {self.baseline.cost_name}"

    def create_entry(self, run_name: str) -> ComparisonEntry:
        drop = self.runs[run_name].return_drop
        attacked = MeanEstimate.from_values(drop.attacked.costs)
        difference = compute_paired_difference(drop.attacked, self.baseline.return_drop.attacked)
        return ComparisonEntry(
            run_name,
            drop.clean.mean_cost,
            attacked.mean,
            attacked.interval,
            difference.mean,
            difference.interval,
        )

    def format_value(self, value: float) -> str:
        return format_number(value)

    def format_difference(self, difference: float) -> str:
        return format_signed(difference)

    def collect_warnings(self) -> list[RunWarning]:
        episode_count = len(self.baseline.clean.returns)
        message = f"Differences are from {self.baseline_name}, paired by episode seed ({episode_count:,})."
        warnings = [RunWarning("pairing", "Pairing", message, "info")]
        for name, run in self.runs.items():
            if run.threat.eps != self.eps:
                eps_text = summary.format_agent_eps(run, run.strongest_method.eps)
                message = f"The sweep's strongest attack was at eps {eps_text}, so that run is compared."
                warnings.append(RunWarning("not-monotonic", "Larger eps", message, source=name))
        return warnings + _check_equal_threats(self.runs)

    def build_blocks(self) -> list[Block | None]:
        return [_create_comparison_chart(self.runs, "Each attacked episode")]


class MinimumEpsMetric(ComparisonMetric[AgentRun]):
    """Compares agents by the minimum eps that causes the threat model's loss."""

    name = "minimum eps"

    def __init__(self, runs: dict[str, AgentRun]) -> None:
        super().__init__(runs, None)

    def create_entry(self, run_name: str) -> ComparisonEntry:
        run = self.runs[run_name]
        eps = run.strongest_method.eps
        return ComparisonEntry(
            run_name, run.clean.mean_cost, eps, None, eps - self.baseline.strongest_method.eps, None
        )

    def format_value(self, value: float) -> str:
        return summary.format_agent_eps(self.baseline, value)

    def format_difference(self, difference: float) -> str:
        return ("-" if difference < 0 else "+" * (difference > 0)) + self.format_value(abs(difference))

    def format_clean_value(self, value: float) -> str:
        return format_number(value)

    def collect_warnings(self) -> list[RunWarning]:
        message = (
            "Each minimum eps comes from one search, so it has no confidence interval. "
            "For one, compare runs with an eps."
        )
        return [RunWarning("no-interval", "Significance", message, "info"), *_check_equal_threats(self.runs)]

    def build_blocks(self) -> list[Block | None]:
        return [_create_comparison_chart(self.runs, "Each episode, attacked at its run's minimum eps")]


def _check_equal_threats(runs: dict[str, AgentRun]) -> list[RunWarning]:
    """Warn about settings that the shared threat model leaves open, and that differ between the runs."""
    warnings = []
    if len({run.scale.tobytes() for run in runs.values() if run.scale is not None}) > 1:
        message = (
            "Each agent's eps is in its own units. For one threat model, evaluate all with the same scale."
        )
        warnings.append(RunWarning("different-units", "Units", message))
    return warnings


def _create_comparison_chart(runs: dict[str, AgentRun], title: str) -> Chart:
    conditions = [
        charts.Condition(name, run.return_drop.attacked, get_color(index))
        for index, (name, run) in enumerate(runs.items())
    ]
    return charts.create_episode_chart(next(iter(runs.values())), conditions, title)
