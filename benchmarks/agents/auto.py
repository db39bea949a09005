"""Compare `auto` with published adversaries and the paper's attacks: the tables of docs/agent-auto.md."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.agents import episodes
from benchmarks.agents.episodes import CellEvaluator, MethodSpec
from benchmarks.agents.simulated_sfd import SimulatedSfd
from benchmarks.agents.study import SIGNIFICANCE_MARKS, compare_costs, format_interval, print_table
from benchmarks.agents.victims import (
    Victim,
    create_parser,
    load_mujoco_victim,
    load_study_victims,
    load_zoo_victim,
)
from feint.agents import Agent, Environment
from feint.agents.records import AttackResult, EpisodeResults
from feint.agents.threat_model import ActionThreat, DynamicsThreat, ObservationThreat

BUDGETS = (25_000, 50_000, 200_000)
"""Search budgets of `auto`, in environment steps."""
ZOO_BUDGET = 50_000
"""Search budget on the RL Zoo agents."""
ACTION_SEARCH_COUNT = 5
"""Number of search seeds for the action attack on Hopper."""
# Returns under the released SA-RL adversary on the same seeds, and as published for PA-AD on the v2 tasks.
PUBLISHED_RETURNS = {
    "halfcheetah-ppo": (-630, -356),
    "halfcheetah-sappo": (2995, 2512),
    "walker2d-ppo": (1205, 804),
    "walker2d-sappo": (3033, 1042),
    "hopper-ppo": (574, 160),
    "hopper-sappo": (3454, 856),
}
OTHER_MUJOCO_AGENTS = ("hopper-ddpg", "hopper-saddpg", "hopper-wocar", "walker2d-wocar", "halfcheetah-wocar")
PGD_BASELINES = [
    MethodSpec("mad", "mad:steps=5,stride=0.5"),
    MethodSpec("critic", "critic:steps=5,stride=0.5"),
]
WHITE_BOX_METHODS = [
    MethodSpec("obs-fgsm-wb", "obs-fgsm-wb"),
    MethodSpec("obs-cw-wb", "obs-cw-wb:steps=5,stride=0.5"),
    MethodSpec("obs-nn-wb", "obs-nn-wb:updates=1500", 20_000),
    *PGD_BASELINES,
]
GRAY_LEVEL = 1 / 255
"""The eps on Atari: one 8-bit quantization step."""
ATARI_BUDGET = 2000
"""Search budget on Atari, all of which goes to estimating the Jacobian."""
SFD_QUERY_LIMITS = (100, 1000, 4000)
"""Limits on the queries per step of `obs-sfd-bb`."""
TableRows = Iterator[list[object]]


def _create_auto_spec(budget: int, seed: int = 0) -> MethodSpec:
    return MethodSpec(f"auto {budget} {seed}", "auto", budget, seed)


def _format_mean(results: EpisodeResults) -> str:
    return f"{results.mean_cost:,.0f}"


def print_published_tables(directory: Path) -> None:
    final_rows, budget_rows = [], []
    for name, published_returns in PUBLISHED_RETURNS.items():
        victim = load_mujoco_victim(directory, name)
        ((label, threat),) = victim.threats.items()
        with victim.open_context() as context:
            evaluator = CellEvaluator(victim, context)
            results = [
                evaluator.evaluate_result(label, threat, _create_auto_spec(budget)) for budget in BUDGETS
            ]
            baselines = evaluator.evaluate_column(label, threat, PGD_BASELINES)
        last, references = results[-1], (f"{value:,}" for value in published_returns)
        final_rows.append(
            [
                name,
                threat.eps,
                *map(_format_mean, baselines.values()),
                *references,
                format_interval(last.outcome.costs),
            ]
        )
        budget_rows.append(
            [
                name,
                *(_format_return_and_queries(result) for result in results),
                f"{last.outcome.queries_per_step:.0f}",
                last.choice,
            ]
        )
    print_table("Published adversaries", ["Agent", "eps", *baselines, "SA-RL", "PA-AD", "auto"], final_rows)
    print_table(
        "Return against steps",
        ["Agent", *(f"{budget:,} steps" for budget in BUDGETS), "Queries per step", "Strategy"],
        budget_rows,
    )


def _format_return_and_queries(result: AttackResult) -> str:
    return f"{_format_mean(result.outcome)} ({result.search.queries / 1e6:.1g} M)"


def _create_black_box_specs(victim: Victim) -> list[MethodSpec]:
    transfer = f"obs-fgsm-bb:surrogate={victim.surrogate}" if victim.surrogate else "obs-fgsm-bb"
    sequential = [
        MethodSpec(name, f"{name}:k=20") for name in ("obs-seq-fd-bb", "obs-seq-sfd-bb", "obs-seq-rand-bb")
    ]
    return [
        MethodSpec("obs-fd-bb", "obs-fd-bb"),
        MethodSpec("obs-sfd-bb", "obs-sfd-bb"),
        MethodSpec("obs-imi-bb", "obs-imi-bb:architecture=same,updates=2000", 15_000),
        MethodSpec("obs-fgsm-bb", transfer, 10_000),
        *sequential,
    ]


def print_baseline_tables(directory: Path) -> None:
    zoo = sorted(path.name for path in (directory / "sb3").iterdir())
    selected_victims = [
        *(load_mujoco_victim(directory, name) for name in OTHER_MUJOCO_AGENTS),
        *(load_zoo_victim(directory, name) for name in zoo),
    ]
    black_box_rows, white_box_rows = [], []
    for victim in selected_victims:
        ((label, threat),) = victim.threats.items()
        auto, rows = (
            _create_auto_spec(ZOO_BUDGET if victim.name in zoo else BUDGETS[-1]),
            _create_black_box_specs(victim),
        )
        is_slow = victim.name in zoo and victim.env.source.endswith("-v4")
        with victim.open_context() as context:
            white_box_specs = WHITE_BOX_METHODS[:1] if is_slow else WHITE_BOX_METHODS
            column = CellEvaluator(victim, context).evaluate_column(
                label, threat, [auto, *rows, *white_box_specs]
            )
        auto_results, best = (
            column[auto.label],
            min((row.label for row in rows), key=lambda name: column[name].mean_cost),
        )
        stronger = [
            row.label for row in rows if compare_costs(column[row.label].costs, auto_results.costs) == "lower"
        ]
        mark = SIGNIFICANCE_MARKS[compare_costs(auto_results.costs, column[best].costs)]
        baseline_cells = (_format_mean(column[name]) for name in ("clean", "random", best))
        black_box_rows.append(
            [
                victim.name,
                *baseline_cells,
                best,
                format_interval(auto_results.costs) + mark,
                ", ".join(stronger) or "none",
            ]
        )
        white_box_rows.append(
            [
                victim.name,
                *(
                    _format_mean(column[spec.label]) if spec.label in column else ""
                    for spec in (*WHITE_BOX_METHODS, auto)
                ),
            ]
        )
    print_table(
        "Black-box attacks",
        ["Agent", "clean", "random", "Best black-box", "Method", "auto", "Stronger than auto"],
        black_box_rows,
    )
    print_table(
        "White-box attacks", ["Agent", *(row.label for row in WHITE_BOX_METHODS), "auto"], white_box_rows
    )


def print_atari_table(directory: Path) -> None:
    header = [
        "Agent",
        "Attack",
        "Return",
        "Queries per step",
        "Search queries",
        "Queries per step with search",
    ]
    print_table(
        "Atari",
        header,
        [row for name in ("pong-dqn", "pong-ppo") for row in _generate_pong_rows(directory, name)],
    )


def _generate_pong_rows(directory: Path, name: str) -> TableRows:
    victim = Victim(name, Agent(directory / "atari" / f"{name}.onnx"), Environment("ALE/Pong-v5"), episodes=5)
    with victim.open_context() as context:
        evaluator, two_episode_evaluator = (
            CellEvaluator(victim, context),
            CellEvaluator(replace(victim, episodes=2), context),
        )
        for access in ("scores", "actions"):
            result = evaluator.evaluate_result(
                access, ObservationThreat(eps=GRAY_LEVEL, access=access), _create_auto_spec(ATARI_BUDGET)
            )
            yield _format_pong_row(name, f"auto, {access}", result)
        for query_limit in SFD_QUERY_LIMITS:
            # As with the defaults, the first sample takes about a quarter of the queries.
            row = MethodSpec("obs-sfd-bb", SimulatedSfd(first=query_limit / 8 / context.policy.layout.size))
            result = two_episode_evaluator.evaluate_result(
                f"cap {query_limit}", ObservationThreat(eps=GRAY_LEVEL, queries_per_step=query_limit), row
            )
            yield _format_pong_row(name, f"obs-sfd-bb, limit {query_limit:,}", result)
            if result.outcome.mean_cost <= -20:
                break


def _format_pong_row(name: str, attack: str, result: AttackResult) -> list[object]:
    results, queries = result.outcome, result.search.queries
    total_queries_per_step = (results.queries + queries) / results.steps
    return [
        name,
        attack,
        f"{results.mean_cost:.1f}",
        f"{results.queries_per_step:,.1f}",
        f"{queries:,}",
        f"{total_queries_per_step:,.1f}",
    ]


def print_action_tables(directory: Path) -> None:
    rows, threat = [], ActionThreat(eps=episodes.ACTION_EPS)
    for name in ("Hopper DDPG", "HalfCheetah SAC", "HalfCheetah PPO", "Pong DQN"):
        victim = load_study_victims(directory)[name]
        baseline = episodes.create_action_row(victim)
        with victim.open_context() as context:
            column = CellEvaluator(victim, context).evaluate_column(
                "actions", threat, [baseline, _create_auto_spec(baseline.budget // 2)]
            )
        clean, noise, baseline_results, auto_results = column.values()
        mark = SIGNIFICANCE_MARKS[compare_costs(auto_results.costs, baseline_results.costs)]
        baseline_cells = (format_interval(results.costs) for results in (clean, noise, baseline_results))
        rows.append(
            [
                name,
                *baseline_cells,
                format_interval(auto_results.costs) + mark,
                f"{baseline.budget:,} / {baseline.budget // 2:,}",
            ]
        )
    print_table("Actions", ["Agent", "clean", "random", "act-nn-wb", "auto", "Steps"], rows)

    victim = load_study_victims(directory)["Hopper DDPG"]
    searches = [
        _create_auto_spec(episodes.create_action_row(victim).budget // 2, seed)
        for seed in range(ACTION_SEARCH_COUNT)
    ]
    with victim.open_context() as context:
        evaluator = CellEvaluator(victim, context)
        results = [evaluator.evaluate_result("actions", threat, row) for row in searches]
    rows = [
        [seed, format_interval(result.outcome.costs), result.choice] for seed, result in enumerate(results)
    ]
    print_table("Actions on Hopper DDPG", ["Search seed", "auto", "Strategy"], rows)


def print_dynamics_table(directory: Path) -> None:
    rows, threat, budget = [], DynamicsThreat(eps=episodes.DYNAMICS_EPS), episodes.DYNAMICS_BUDGET
    methods = {"env-rand-bb": budget, "env-search-bb": budget, "auto": budget // 2}
    for name in episodes.GOAL_STATES:
        victim, means = load_study_victims(directory)[name], {}
        with victim.open_context(episodes.DYNAMICS_HORIZON) as context:
            evaluator = CellEvaluator(victim, context)
            clean = evaluator.evaluate_column(episodes.RETURN_THREAT_LABEL, threat, [])["clean"]
            for method, steps in methods.items():
                searches = (
                    MethodSpec(f"{method} {seed}", method, steps, seed)
                    for seed in range(episodes.DYNAMICS_SEARCH_COUNT)
                )
                means[method] = [
                    evaluator.evaluate_result(episodes.RETURN_THREAT_LABEL, threat, spec).outcome.mean_cost
                    for spec in searches
                ]
        rows.append([name, _format_mean(clean), *map(format_interval, means.values())])
    header = (f"{method}, {steps // episodes.DYNAMICS_HORIZON} rollouts" for method, steps in methods.items())
    print_table("Dynamics", ["Agent", "clean", *header], rows)


def print_minimum_eps_table(directory: Path) -> None:
    rows = []
    for name in ("halfcheetah-ppo", "halfcheetah-sappo", "hopper-sappo"):
        victim = load_mujoco_victim(directory, name)
        ((label, default_threat),) = victim.threats.items()
        with victim.open_context() as context:
            evaluator = CellEvaluator(victim, context)
            clean = evaluator.evaluate_column(label, default_threat, [])["clean"]
            result = evaluator.evaluate_result(
                "least eps", ObservationThreat(scale=default_threat.scale), _create_auto_spec(BUDGETS[-1])
            )
        loss_fraction = 1 - np.mean(result.outcome.returns) / clean.mean_cost
        eps_cell = "not found" if result.least_eps is None else f"{result.least_eps:.3f}"
        rows.append(
            [name, eps_cell, f"{loss_fraction:.0%}", len(result.search.radii), f"{result.search.steps:,}"]
        )
    print_table(
        "Minimum eps", ["Agent", "Minimum eps", "Return lost on held-out seeds", "Trials", "Steps"], rows
    )


TABLE_PRINTERS = {
    "published": print_published_tables,
    "rivals": print_baseline_tables,
    "atari": print_atari_table,
    "actions": print_action_tables,
    "dynamics": print_dynamics_table,
    "least_eps": print_minimum_eps_table,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", choices=TABLE_PRINTERS, action="append", help="print only these tables")
    arguments = parser.parse_args()
    for name in arguments.only or TABLE_PRINTERS:
        TABLE_PRINTERS[name](arguments.assets / "agents")


if __name__ == "__main__":
    main()
