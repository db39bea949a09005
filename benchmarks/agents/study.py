"""Repeat the study of Xiao et al., "Characterizing Attacks on Deep Reinforcement Learning".

Prints the tables of docs/agent-study.md.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.agents import episodes
from benchmarks.agents.episodes import Table
from benchmarks.agents.recorded_frames import evaluate_recorded_frames
from benchmarks.agents.victims import load_study_victims, parse_agents_directory
from feint.agents.records import EpisodeResults
from feint.core.statistics import compute_mean_interval

COMPARISONS = [
    ("obs-nn-wb, td", "obs-fgsm-wb"),
    ("obs-nn-wb, value", "obs-fgsm-wb"),
    ("obs-nn-wb, critic", "obs-fgsm-wb"),
    ("obs-imi-bb, same", "random"),
    ("obs-imi-bb, other", "random"),
    ("obs-imi-bb, other", "obs-imi-bb, same"),
    ("obs-sfd-bb, 20 rounds", "obs-fd-bb"),
    ("obs-seq-fgsm-wb, largest", "obs-seq-fgsm-wb, smallest"),
    ("obs-seq-fd-bb, largest", "obs-seq-fd-bb, smallest"),
    ("obs-seq-sfd-bb, largest", "obs-seq-sfd-bb, smallest"),
    ("obs-seq-fgsm-wb, largest", "obs-seq-rand-bb"),
]
COMPARISON_RESULTS = ("lower", "unclear", "higher")
SIGNIFICANCE_MARKS = {"lower": " ↓", "unclear": "", "higher": " ↑"}


def compare_costs(costs: Any, reference_costs: Any) -> str:
    """Return "lower", "unclear" or "higher", by the paired 95% confidence interval of the difference."""
    low, high = compute_mean_interval(np.subtract(costs, reference_costs)) or (0, 0)
    return "lower" if high < 0 else "higher" if low > 0 else "unclear"


def format_interval(values: Any) -> str:
    """Format the mean and the half-width of its 95% confidence interval."""
    mean, (_, high) = float(np.mean(values)), compute_mean_interval(values) or (0, 0)
    digits = 0 if abs(mean) + high - mean >= 100 else 2 if abs(mean) < 5 else 1
    return f"{mean:,.{digits}f} ± {high - mean:,.{digits}f}"


def format_cell(column: dict[str, EpisodeResults], row: str) -> str:
    mark = (
        "" if row == "clean" else SIGNIFICANCE_MARKS[compare_costs(column[row].costs, column["random"].costs)]
    )
    return format_interval(column[row].costs) + mark


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def print_observation_table(name: str, table: Table) -> None:
    largest_eps_column = list(table.values())[-1]
    rows = (
        [
            row,
            *(format_cell(column, row) for column in table.values()),
            f"{results.share_changed:.0%}",
            f"{results.queries_per_step:.3g}",
        ]
        for row, results in largest_eps_column.items()
    )
    print_table(
        name, ["Attack", *(f"eps {label}" for label in table), "Actions changed", "Queries per step"], rows
    )


def print_comparison_table(tables: Iterable[Table]) -> None:
    columns = [column for table in tables for column in table.values()]
    rows = []
    for first, second in COMPARISONS:
        counts = Counter(
            compare_costs(column[first].costs, column[second].costs)
            for column in columns
            if first in column and second in column
        )
        rows.append([first, second, *(counts[result] for result in COMPARISON_RESULTS)])
    print_table("Comparisons", ["Return under", "against", *COMPARISON_RESULTS], rows)


def format_dynamics_rows(name: str, table: Table) -> Iterator[list[str]]:
    for label, column in table.items():
        random_costs, learned_costs = (
            [column[f"{method} {seed}"].mean_cost for seed in range(episodes.DYNAMICS_SEARCH_COUNT)]
            for method in ("env-rand-bb", "env-search-bb")
        )
        baselines = (format_cell(column, row) for row in ("clean", "random"))
        yield [
            name,
            label,
            *baselines,
            format_interval(random_costs),
            format_interval(learned_costs),
            compare_costs(learned_costs, random_costs),
        ]


def main() -> None:
    agents = load_study_victims(parse_agents_directory(__doc__))
    observation_tables = {
        name: episodes.evaluate_observation_attacks(victim) for name, victim in agents.items()
    }
    dynamics_tables = {
        name: episodes.evaluate_dynamics_attacks(agents[name]) for name in episodes.GOAL_STATES
    }
    frame_tables = {
        name: evaluate_recorded_frames(victim) for name, victim in agents.items() if victim.is_atari
    }
    action_columns = {name: episodes.evaluate_action_attacks(victim) for name, victim in agents.items()}

    print_comparison_table(observation_tables.values())
    for name, table in observation_tables.items():
        print_observation_table(name, table)
    for name, methods in frame_tables.items():
        header = ["Method", "Queries per frame", *(f"Changed at {label}" for label in agents[name].threats)]
        rows = (
            [
                method,
                f"{metrics['queries']:,.0f}",
                *(f"{fraction:.0%}" for fraction in metrics["changed"].values()),
            ]
            for method, metrics in methods.items()
        )
        print_table(f"{name}, recorded frames", header, rows)
    header = ["Agent", "clean", "random", "act-nn-wb"]
    print_table(
        "Actions",
        header,
        ([name, *(format_cell(column, row) for row in column)] for name, column in action_columns.items()),
    )
    header = [
        "Agent",
        "Parameters, objective",
        "clean",
        "random",
        "env-rand-bb",
        "env-search-bb",
        "Learned is",
    ]
    print_table(
        "Dynamics",
        header,
        (row for name, table in dynamics_tables.items() for row in format_dynamics_rows(name, table)),
    )


if __name__ == "__main__":
    main()
