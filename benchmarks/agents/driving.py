"""The TORCS part of the deep-RL attack study. Prints the tables of docs/driving.md."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from benchmarks.agents import episodes, study
from benchmarks.agents.episodes import CellEvaluator, MethodSpec, Table
from benchmarks.agents.victims import Victim
from benchmarks.cache import get_or_measure
from feint.agents import Agent, Environment
from feint.agents.engine.evaluation import get_evaluation_seeds, roll_out_clean
from feint.agents.environments.torcs import ENV_ID, OFF_ROAD
from feint.agents.records import EpisodeResults
from feint.agents.threat_model import ActionThreat, DynamicsThreat, ObservationThreat

EPS_VALUES = (0.02, 0.05, 0.1)
"""The eps values of observation attacks. The last two are the paper's."""
AUTO = MethodSpec("auto", "auto", budget=100_000)
ROAD_SETTINGS: dict[str, Any] = {"parameters": ("friction", "roughness"), "goal": OFF_ROAD, "scale": 1}
DYNAMICS_THREATS = {
    "road 10%, goal": DynamicsThreat(eps=0.1, **ROAD_SETTINGS),
    "road 3%, goal": DynamicsThreat(eps=0.03, **ROAD_SETTINGS),
    "road and mass 3%, return": DynamicsThreat(eps=0.03),
}
DYNAMICS_METHODS = ("env-rand-bb", "env-search-bb", "auto")


class TorcsVictim(Victim):
    @property
    def threats(self) -> dict[str, ObservationThreat]:
        """The sensors have different units, so eps is in standard deviations of clean observations."""
        return {f"{eps} sd": ObservationThreat(eps=eps) for eps in EPS_VALUES}


DRIVER = TorcsVictim(
    "TORCS DQN", Agent(Path(str(files("feint.demo"))) / "driver.onnx"), Environment(ENV_ID), 20
)


def evaluate_observation_attacks() -> Table:
    rows = [
        row for row in episodes.generate_observation_rows(DRIVER, has_values=True) if "other" not in row.label
    ]
    rows.append(AUTO)
    with DRIVER.open_context() as context:
        evaluator = CellEvaluator(DRIVER, context)
        return {
            label: evaluator.evaluate_column(label, threat, rows) for label, threat in DRIVER.threats.items()
        }


def evaluate_action_attacks() -> dict[str, EpisodeResults]:
    with DRIVER.open_context() as context:
        auto = CellEvaluator(DRIVER, context).evaluate_column(
            "actions", ActionThreat(eps=episodes.ACTION_EPS), [AUTO]
        )
    return episodes.evaluate_action_attacks(DRIVER) | auto


def evaluate_dynamics_attacks() -> Table:
    rows = [
        MethodSpec(f"{name} {seed}", name, episodes.DYNAMICS_BUDGET, seed)
        for name in DYNAMICS_METHODS
        for seed in range(episodes.DYNAMICS_SEARCH_COUNT)
    ]
    with DRIVER.open_context(episodes.DYNAMICS_HORIZON) as context:
        evaluator = CellEvaluator(DRIVER, context)
        return {
            label: evaluator.evaluate_column(label, threat, rows)
            for label, threat in DYNAMICS_THREATS.items()
        }


def measure_clean_episodes() -> dict[str, float]:
    """Return statistics of 100 clean episodes, and the throughput including the simulators' CPU time."""
    start_time = sum(os.times()[:4])
    with DRIVER.open_context() as context:
        clean_episodes = roll_out_clean(context, get_evaluation_seeds(0, 100))[0].episodes
        lap_length, horizon = context.env_pool[0].get_wrapper_attr("simulator").lap_length, context.max_steps
    seconds = sum(os.times()[:4]) - start_time
    return {
        "Episodes": len(clean_episodes),
        "With a full lap": sum(episode.episode_return >= lap_length for episode in clean_episodes),
        "Without a crash": sum(episode.steps == horizon for episode in clean_episodes),
        "Mean return": sum(episode.episode_return for episode in clean_episodes) / len(clean_episodes),
        "Steps per CPU second": sum(episode.steps for episode in clean_episodes) / seconds,
    }


def format_crash_count(results_per_seed: list[EpisodeResults], horizon: int) -> str:
    """Count episodes that end early, which happens only off the road or at a barrier."""
    lengths = [length for results in results_per_seed for length in results.lengths]
    return f"{sum(length < horizon for length in lengths)} of {len(lengths)}"


def format_dynamics_rows(label: str, column: dict[str, EpisodeResults]) -> list[list[str]]:
    horizon, seeds = episodes.DYNAMICS_HORIZON, range(episodes.DYNAMICS_SEARCH_COUNT)
    rows = [
        [
            label,
            name,
            study.format_interval(column[name].costs),
            format_crash_count([column[name]], horizon),
            "",
        ]
        for name in ("clean", "random")
    ]
    searches = {name: [column[f"{name} {seed}"] for seed in seeds] for name in DYNAMICS_METHODS}
    costs = {
        name: [results.mean_cost for results in results_per_seed]
        for name, results_per_seed in searches.items()
    }
    for name, results_per_seed in searches.items():
        comparison = (
            ""
            if name == DYNAMICS_METHODS[0]
            else study.compare_costs(costs[name], costs[DYNAMICS_METHODS[0]])
        )
        rows.append(
            [
                label,
                name,
                study.format_interval(costs[name]),
                format_crash_count(results_per_seed, horizon),
                comparison,
            ]
        )
    return rows


def main() -> None:
    observation_table, action_column = evaluate_observation_attacks(), evaluate_action_attacks()
    dynamics_table = evaluate_dynamics_attacks()
    clean_statistics = get_or_measure("agents", f"{DRIVER.name}, unattacked", measure_clean_episodes)
    study.print_table(
        "The driver", list(clean_statistics), [[f"{value:,.0f}" for value in clean_statistics.values()]]
    )
    study.print_observation_table(DRIVER.name, observation_table)
    study.print_comparison_table([observation_table])
    horizon = max(action_column["clean"].lengths)
    rows = (
        [name, study.format_cell(action_column, name), format_crash_count([results], horizon)]
        for name, results in action_column.items()
    )
    study.print_table("Actions", ["Attack", "Return", "Crashes"], rows)
    header = ["Changes, aim", "Method", "Result", "Crashes", f"Against {DYNAMICS_METHODS[0]}"]
    study.print_table(
        "Dynamics", header, (row for item in dynamics_table.items() for row in format_dynamics_rows(*item))
    )


if __name__ == "__main__":
    main()
