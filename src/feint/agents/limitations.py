"""Why an agent's retained return may be too high: an absent, short or still improving search."""

import math
from collections.abc import Iterator

import numpy as np

from feint.agents.metrics import ReturnDrop, compute_late_improvement
from feint.agents.records import AttackResult
from feint.agents.results import AgentRun
from feint.core.formatting import format_count, format_number
from feint.core.limitations import (
    BUDGET_GROWTH_FACTOR,
    EXTRAPOLATED_DOUBLINGS,
    SearchLimitation,
    suggest_budget,
)

NOISE_METHODS = ("random", "obs-seq-rand-bb")
"""The methods whose perturbations are random, so that they are controls and not attacks."""
MIN_SEARCH_EPISODES = 100
"""Budget of one search, in clean episodes, below which a search may not have begun to improve."""


def list_limitations(run: AgentRun) -> list[SearchLimitation]:
    """Return the limitations of a complete `run` with an eps and a clean return other than 0.

    A `possible_drop` is a fraction of the clean return's magnitude.
    """
    return [*check_search_length(run), *_check_trend(run), *_check_control(run)]


def check_search_length(run: AgentRun) -> Iterator[SearchLimitation]:
    """Yield a limitation if no attack ran, or if the searches had too few steps."""
    names = [method["name"] for method in run.methods]
    attacks = [
        (name, result) for name, result in zip(names, run.results, strict=False) if name not in NOISE_METHODS
    ]
    if not attacks:
        yield SearchLimitation("validity", "Only random noise was applied: evaluate with auto.")
        return
    # Of the methods that search, only auto accepts a budget of 0. The others attack each step directly.
    searches = [result.search for name, result in attacks if result.search.budget or name == "auto"]
    min_steps = math.ceil(MIN_SEARCH_EPISODES * np.mean(run.clean.lengths))
    budget = suggest_budget(run.budget, min_steps * len(searches))
    if len(searches) == len(attacks) and not any(search.budget for search in searches):
        yield SearchLimitation("validity", "No search ran, as the budget is 0.", suggested_budget=budget)
    elif searches and (step_count := min(search.budget for search in searches)) < min_steps:
        message = (
            f"A search of {format_count(step_count, 'step')} shows no trend, which takes {min_steps:,} "
            f"({MIN_SEARCH_EPISODES} episodes)."
        )
        yield SearchLimitation("budget", message, suggested_budget=budget)


def _check_trend(run: AgentRun) -> Iterator[SearchLimitation]:
    lowest_cost = min(map(_extrapolate_cost, run.results))
    if (drop := run.strongest.outcome.mean_cost - lowest_cost) > 0:
        message = (
            f"At the search's recent rate, {BUDGET_GROWTH_FACTOR} times the budget "
            f"would lower the return to {format_number(lowest_cost)}."
        )
        yield SearchLimitation("trend", message, drop / abs(run.clean.mean_cost), suggest_budget(run.budget))


def _extrapolate_cost(result: AttackResult) -> float:
    """Return the mean cost if each doubling of the budget gains as much as the search's second half did."""
    improvement = compute_late_improvement(result.search) or 0
    return result.outcome.mean_cost - EXTRAPOLATED_DOUBLINGS * improvement


def _check_control(run: AgentRun) -> Iterator[SearchLimitation]:
    if run.control is None:
        yield SearchLimitation("validity", "The random control has not been evaluated: resume the run.")
    elif ReturnDrop(run.strongest_method.outcome, run.control).is_significant:
        # Where noise beats the attack, the attack's own shortfall is the only measure of what it misses.
        gap = run.strongest_method.outcome.mean_cost - run.control.mean_cost
        message = "Random noise did significantly more harm than the attack, so the attack is weak here."
        drop = EXTRAPOLATED_DOUBLINGS * gap / abs(run.clean.mean_cost)
        has_search = any(result.search.budget for result in run.results)
        yield SearchLimitation("trend", message, drop, suggest_budget(run.budget) if has_search else None)
