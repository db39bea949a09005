"""The NES paper's query-limited, partial-information and label-only settings: targeted, with a Linf eps."""

import math
from collections.abc import Iterator
from pathlib import Path

import feint
from benchmarks.papers.experiments import (
    CIFAR,
    DATASET_NAMES,
    IMAGENET,
    MNIST,
    ExperimentResult,
    compute_median,
    run_experiment,
)
from benchmarks.papers.imagenet import BOUNDED_LINF, run_fixed_eps_attack
from benchmarks.papers.small_images import INPUT_COUNT
from benchmarks.papers.tables import Row, print_table

EPS_BY_VICTIM = {MNIST: 0.3, CIFAR: 0.05, IMAGENET: 0.05}


def print_report(assets: Path) -> None:
    header = ["Victim", "Setting", "Budget", "Success", "Median queries", "Median radius reached"]
    print_table("NES", header, _iterate_rows(assets))


def _iterate_rows(assets: Path) -> Iterator[Row]:
    for victim, eps in EPS_BY_VICTIM.items():
        score_threat, label_threat = feint.Threat(eps=eps), feint.Threat(access="label", eps=eps)
        top_1_threat = feint.Threat(access="top-k", k=1, eps=eps)
        if victim == IMAGENET:
            result = run_fixed_eps_attack(assets, "nes", BOUNDED_LINF, targeted=True)
            yield _create_row(victim, "query-limited", 20_000, result)
            settings = [
                ("partial information, k = 1", "nes", top_1_threat, 4, 30_000),
                ("label only", "nes", label_threat, 2, 50_000),
            ]
        else:
            settings = [
                ("white-box PGD", "pgd", score_threat, INPUT_COUNT, 1000),
                ("query-limited", "nes", score_threat, INPUT_COUNT, 50_000),
                ("partial information, k = 1", "nes", top_1_threat, INPUT_COUNT, 50_000),
                ("label only", "nes", label_threat, INPUT_COUNT, 50_000),
                ("label only, m = 50", "nes:samples=50", label_threat, 9, 300_000),
            ]
        for name, method, threat, input_count, budget in settings:
            result = run_experiment(assets, victim, method, threat, input_count=input_count, budget=budget)
            yield _create_row(victim, name, budget, result)


def _create_row(victim: str, name: str, budget: int, result: ExperimentResult) -> Row:
    """In the median, a failure counts as infinitely many queries."""
    queries = compute_median([outcome.queries if outcome.sizes else math.inf for outcome in result.outcomes])
    distance = result.compute_median_distance(budget)
    return DATASET_NAMES[victim], name, budget, result.format_success_count(), queries, distance
