"""The ZO-ADMM paper's MNIST and CIFAR-10 experiments: targeted minimum-norm attacks."""

from collections.abc import Iterator
from pathlib import Path

import feint
from benchmarks.papers.experiments import (
    CIFAR,
    DATASET_NAMES,
    DECISION_BASED_MIN_L2,
    MNIST,
    NORMS,
    SCORE_BASED_MIN_L2,
    ExperimentResult,
    compute_mean,
    compute_median,
    run_experiment,
)
from benchmarks.papers.tables import Row, print_table

INPUT_COUNT = 45
ATTACKS = {
    "C&W (white-box)": ("cw", SCORE_BASED_MIN_L2, 2000),
    "Transfer": ("transfer:replay_every=20", DECISION_BASED_MIN_L2, 50),
    "ZOO": ("zoo", SCORE_BASED_MIN_L2, 60_000),
    "ZOO, rate 0.01": ("zoo:rate=0.01", SCORE_BASED_MIN_L2, 60_000),
    "AutoZOOM": ("autozoom", SCORE_BASED_MIN_L2, 20_000),
    "ZO-ADMM, scores": ("zo-admm", SCORE_BASED_MIN_L2, 20_000),
    "ZO-ADMM, scores, paper's constants": (
        "zo-admm:rho={rho},gamma={gamma},alpha=10,nu=0.5",
        SCORE_BASED_MIN_L2,
        20_000,
    ),
    "BO-ADMM": ("bo-admm", SCORE_BASED_MIN_L2, 200),
    "BO-ZO-ADMM": ("bo-zo-admm", SCORE_BASED_MIN_L2, 20_000),
    "Boundary": ("boundary", DECISION_BASED_MIN_L2, 30_000),
    "ZO-ADMM, labels": ("zo-admm", DECISION_BASED_MIN_L2, 30_000),
    "ZO-ADMM, labels, paper's mu": ("zo-admm:nu=0.5,mu={mu}", DECISION_BASED_MIN_L2, 30_000),
}
"""The method, threat model and query budget of each table row."""
COMPARED_ATTACKS = [
    ("ZO-ADMM, scores", "ZOO"),
    ("ZO-ADMM, scores", "AutoZOOM"),
    ("BO-ZO-ADMM", "ZO-ADMM, scores"),
    ("ZO-ADMM, labels", "Boundary"),
    ("ZO-ADMM, labels, paper's mu", "Boundary"),
]
COMPARISON_COLUMNS = ["A", "B", "Common L2", "A's queries", "B's queries", "A fewer"]
PAPER_HYPERPARAMETERS: dict[str, dict[str, float]] = {
    MNIST: {"rho": 10, "gamma": 1, "mu": 1},
    CIFAR: {"rho": 2000, "gamma": 10, "mu": 0.1},
}


def run_named_attack(assets: Path, victim: str, name: str) -> ExperimentResult:
    """Return the cached result of `ATTACKS[name]` on `victim`."""
    method_template, threat, budget = ATTACKS[name]
    method = method_template.format(**PAPER_HYPERPARAMETERS[victim])
    return run_experiment(assets, victim, method, threat, input_count=INPUT_COUNT, budget=budget)


def print_report(assets: Path) -> None:
    header = ["Attack", "Budget", "Success", "L1", "L2", "Linf", "Queries to first success", "First L2", "µs"]
    for victim in (MNIST, CIFAR):
        print_table(f"Table 1, {DATASET_NAMES[victim]}", header, _iterate_table_1_rows(assets, victim))
    print_table("Queries to an equal L2", ["Victim", *COMPARISON_COLUMNS], _iterate_comparison_rows(assets))
    header = ["Victim", "BO-ZO-ADMM", "ZO-ADMM"]
    print_table("BO-ZO-ADMM to ZO-ADMM's first L2", header, _iterate_warm_start_rows(assets))
    print_table(
        "Distortions, MNIST", ["D", "Success", "L0", "L1", "L2", "Linf"], _iterate_distortion_rows(assets)
    )


def compare_at_equal_l2(result_a: ExperimentResult, result_b: ExperimentResult) -> Row:
    """Compare query counts at the larger of the two final distances of each input.

    Returns:
        The median of those distances, each attack's median queries, and how often A needs fewer.
    """
    distances, queries_a, queries_b = [], [], []
    for outcome_a, outcome_b in zip(result_a.outcomes, result_b.outcomes, strict=True):
        if outcome_a.trace and outcome_b.trace:
            distances.append(max(outcome_a.trace[-1][1], outcome_b.trace[-1][1]))
            queries_a.append(outcome_a.get_queries_to_reach(distances[-1]))
            queries_b.append(outcome_b.get_queries_to_reach(distances[-1]))
    fewer_count = sum(a < b for a, b in zip(queries_a, queries_b, strict=True))
    return *map(compute_median, (distances, queries_a, queries_b)), f"{fewer_count}/{len(distances)}"


def _iterate_table_1_rows(assets: Path, victim: str) -> Iterator[Row]:
    for name, (_, _, budget) in ATTACKS.items():
        result = run_named_attack(assets, victim, name)
        first_successes = [outcome.trace[0] for outcome in result.successes]
        yield (
            name,
            budget,
            result.format_success_count(),
            *map(result.compute_mean_norm, NORMS[1:]),
            compute_mean([queries for queries, _ in first_successes]),
            compute_mean([distance for _, distance in first_successes]),
            1e6 * result.seconds / sum(outcome.queries for outcome in result.outcomes),
        )


def _iterate_comparison_rows(assets: Path) -> Iterator[Row]:
    for names in COMPARED_ATTACKS:
        for victim in (MNIST, CIFAR):
            results = (run_named_attack(assets, victim, name) for name in names)
            yield DATASET_NAMES[victim], *names, *compare_at_equal_l2(*results)


def _iterate_warm_start_rows(assets: Path) -> Iterator[Row]:
    for victim in (MNIST, CIFAR):
        warm_outcomes, cold_outcomes = (
            run_named_attack(assets, victim, name).outcomes for name in ("BO-ZO-ADMM", "ZO-ADMM, scores")
        )
        pairs = [(warm, cold) for warm, cold in zip(warm_outcomes, cold_outcomes, strict=True) if cold.trace]
        yield (
            DATASET_NAMES[victim],
            compute_median([warm.get_queries_to_reach(cold.trace[0][1]) for warm, cold in pairs]),
            compute_median([cold.first_success_queries for _, cold in pairs]),
        )


def _iterate_distortion_rows(assets: Path) -> Iterator[Row]:
    for name, method, threat in [
        ("L0", "zo-admm", feint.Threat(norm="l0")),
        ("L1", "zo-admm", feint.Threat(norm="l1")),
        ("Elastic net, beta 10", "zo-admm:distortion=elastic-net,beta=10", feint.Threat(norm="l1")),
        ("Squared L2", "zo-admm", SCORE_BASED_MIN_L2),
    ]:
        result = run_experiment(assets, MNIST, method, threat, input_count=INPUT_COUNT, budget=20_000)
        yield name, result.format_success_count(), *map(result.compute_mean_norm, NORMS)
