"""The ZO-ADMM paper's ImageNet experiments, on few images: a query costs 100 times one on CIFAR-10."""

from collections.abc import Iterator
from pathlib import Path

import feint
from benchmarks.papers.experiments import (
    DECISION_BASED_MIN_L2,
    IMAGENET,
    SCORE_BASED_MIN_L2,
    ExperimentResult,
    compute_mean,
    run_experiment,
)
from benchmarks.papers.small_images import COMPARISON_COLUMNS, compare_at_equal_l2
from benchmarks.papers.tables import Row, print_table

BOUNDED_LINF = feint.Threat(norm="linf", eps=0.05)
UNBOUNDED_L2 = feint.Threat(norm="l2", eps=1000)
"""This eps exceeds the diameter of the input space, so an attack ends at its first success."""


def run_fixed_eps_attack(
    assets: Path, method: str, threat: feint.Threat, *, targeted: bool
) -> ExperimentResult:
    input_count, budget = (8, 20_000) if targeted else (20, 5000)
    return run_experiment(
        assets, IMAGENET, method, threat, input_count=input_count, budget=budget, targeted=targeted
    )


def print_report(assets: Path) -> None:
    header = ["Goal", "Attack", "Success", "Mean queries", "L2"]
    print_table("ImageNet, first success", header, _iterate_first_success_rows(assets))
    print_table("ImageNet, queries to an equal L2", COMPARISON_COLUMNS, _iterate_comparison_rows(assets))


def _iterate_first_success_rows(assets: Path) -> Iterator[Row]:
    for targeted, method, threat in [
        (False, "zoo", UNBOUNDED_L2),
        (False, "nes", BOUNDED_LINF),
        (False, "bandits", BOUNDED_LINF),
        (False, "zo-admm", BOUNDED_LINF),
        (True, "nes", BOUNDED_LINF),
        (True, "zo-admm", BOUNDED_LINF),
    ]:
        result = run_fixed_eps_attack(assets, method, threat, targeted=targeted)
        goal = "targeted" if targeted else "untargeted"
        mean_queries = compute_mean([outcome.queries for outcome in result.successes])
        yield goal, method, result.format_success_count(), mean_queries, result.compute_mean_norm("l2")


def _iterate_comparison_rows(assets: Path) -> Iterator[Row]:
    for method_a, method_b, threat, budget in [
        ("zo-admm", "autozoom", SCORE_BASED_MIN_L2, 4000),
        ("zo-admm:samples=1,directions=50", "boundary", DECISION_BASED_MIN_L2, 6000),
    ]:
        results = (
            run_experiment(assets, IMAGENET, method, threat, input_count=5, budget=budget, targeted=False)
            for method in (method_a, method_b)
        )
        yield f"{method_a} ({threat.access})", method_b, *compare_at_equal_l2(*results)
