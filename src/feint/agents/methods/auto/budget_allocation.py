"""Allocates the budget of `auto`: a first phase for every tuner, the rest for the best, then selection."""

import math
from functools import partial

import numpy as np

from feint.agents.engine.oracle import sample_signs
from feint.agents.engine.parallel import Task
from feint.agents.engine.search_context import AttackFamily, SearchContext, Subsearch, draw_search_seeds
from feint.agents.methods.auto.cma_es import CmaEsTuner
from feint.agents.methods.auto.experience import RoundConfig
from feint.agents.methods.auto.policy_iteration import PolicyIterationTuner
from feint.agents.methods.auto.strategies import StrategySet
from feint.agents.methods.auto.successive_halving import (
    Candidate,
    run_successive_halving,
    select_final_candidate,
)
from feint.core.arrays import Array

CONSTANT_SCREENING_FRACTION = 0.15
"""Fraction of the budget for screening constant perturbations."""
CMA_ES_FRACTION = 0.25
"""Fraction of the budget for the first phase of all CMA-ES tuners."""
POLICY_ITERATION_FRACTION = 0.14
"""Fraction of the budget for the first phase of policy iteration."""
PRELIMINARY_SELECTION_FRACTION = 0.05
"""Fraction of the budget for comparing the value-based adversary with the untuned attacks."""
FINAL_SELECTION_FRACTION = 0.12
"""Fraction of the budget for the final successive halving."""
POLICY_ITERATION_REMAINDER_FRACTION = 0.5
"""Fraction of the second phase for policy iteration, if it leads. It plateaus, while CMA-ES may not."""
FINALIST_COUNT = 7
"""Two constant perturbations, three checkpoints of the value-based adversary and two linear adversaries."""
PRELIMINARY_STREAM = "heat"
"""Name of the random stream that draws the preliminary selection's seeds."""

CONSTANT_HORIZON = 500
"""Maximum episode length when screening constant perturbations."""
MAX_CONSTANT_VERTICES = 32
"""Maximum number of constant perturbations that are screened."""
CONSTANT_BATCH_SIZE = 4
"""Number of constant perturbations that are evaluated together."""
CONSTANT_FINALIST_COUNT = 2
"""Constant perturbations in the final selection. Failures are stochastic, so one would too often lose."""


def tune_and_select_strategy(context: SearchContext, strategies: StrategySet) -> Candidate:
    """Spend the remaining budget, and return the candidate with the lowest cost on search seeds."""
    budget = context.remaining_steps
    all_cma_tuners = [CmaEsTuner(context, family) for family in strategies.evolved]
    value_tuner = strategies.value_based and PolicyIterationTuner(
        context, strategies.actuator, strategies.value_based
    )
    cma_steps = int(CMA_ES_FRACTION * budget) // max(len(all_cma_tuners), 1)
    value_steps = int(POLICY_ITERATION_FRACTION * budget) if value_tuner else 0
    preliminary_steps = int(PRELIMINARY_SELECTION_FRACTION * budget)
    cma_tuners = [tuner for tuner in all_cma_tuners if tuner.can_run_generation(cma_steps)]
    *untuned, noise = (Candidate(family, family.initial_parameters) for family in strategies.untuned)
    untuned += [
        Candidate(tuner.family, tuner.family.initial_parameters)
        for tuner in all_cma_tuners
        if tuner not in cma_tuners
    ]

    def screen_constants(subsearch: SearchContext) -> Task[list[Candidate]]:
        return (
            (yield from _screen_constant_perturbations(subsearch, strategies.constant))
            if strategies.constant
            else []
        )

    def train_and_preselect(subsearch: SearchContext) -> Task[tuple[Candidate, float] | None]:
        trained = []
        if value_tuner:
            yield from value_tuner.run_rounds(subsearch, value_tuner.plan_rounds(value_steps))
            trained = value_tuner.get_candidates()
        if not (cma_tuners or trained):
            return None
        return (
            yield from run_successive_halving(
                subsearch, [*trained, *untuned, noise], preliminary_steps, PRELIMINARY_STREAM
            )
        )

    constants, *_, preliminary = context.run_concurrently(
        [
            (int(CONSTANT_SCREENING_FRACTION * budget) if strategies.constant else 0, screen_constants),
            *((cma_steps, partial(tuner.run_generations, steps=cma_steps)) for tuner in cma_tuners),
            (value_steps + preliminary_steps, train_and_preselect),
        ]
    )
    if preliminary is None:
        return select_final_candidate(context, [*constants, *untuned, noise])

    final_steps = int(FINAL_SELECTION_FRACTION * budget)
    if constants:  # they must not displace the tuned candidates from a short selection
        final_steps = max(final_steps, min(FINALIST_COUNT * context.perturbation_model.horizon, budget // 4))
    preselected, preselected_cost = preliminary
    candidates = [
        preselected,
        *(candidate for tuner in cma_tuners for candidate in tuner.get_candidates()[:2]),
    ]
    cma_tuner = min(cma_tuners, key=lambda tuner: tuner.best_cost, default=None)
    if cma_tuner and value_tuner and not cma_tuner.has_started_cma_es:
        cma_tuner = None
    if cma_tuner and cma_tuner.best_cost < preselected_cost < math.inf:
        value_tuner = None
    tuning_steps = max(0, context.remaining_steps - final_steps)
    candidates = _continue_tuning(context, value_tuner, cma_tuner, tuning_steps) + candidates
    return select_final_candidate(context, [*candidates[:1], *constants, *candidates[1:]])


def _continue_tuning(
    context: SearchContext, value_tuner: PolicyIterationTuner | None, cma_tuner: CmaEsTuner | None, steps: int
) -> list[Candidate]:
    """Run two more stages of each tuner, and return the best candidate of each stage, the latest first."""
    subsearches: list[Subsearch] = []
    if value_tuner:
        stage_steps = int(steps * (POLICY_ITERATION_REMAINDER_FRACTION if cma_tuner else 1)) // 2
        stages = [value_tuner.plan_rounds(stage_steps) for _ in range(2)]
        planned_steps = sum(config.step_count for stage in stages for config in stage)
        subsearches.append((planned_steps, partial(_continue_policy_iteration, value_tuner, stages)))
        steps -= planned_steps
    if cma_tuner:
        subsearches.append((steps, partial(_continue_cma_es, cma_tuner)))
    return [candidate for candidates in context.run_concurrently(subsearches) for candidate in candidates][
        ::-1
    ]


def _continue_policy_iteration(
    tuner: PolicyIterationTuner, stages: list[list[RoundConfig]], context: SearchContext
) -> Task[list[Candidate]]:
    candidates = []
    for rounds, use_novelty_bonus in zip(stages, (True, False), strict=True):
        yield from tuner.run_rounds(context, rounds, use_novelty_bonus=use_novelty_bonus)
        candidates += tuner.get_candidates()
    return candidates


def _continue_cma_es(tuner: CmaEsTuner, context: SearchContext) -> Task[list[Candidate]]:
    candidates = []
    for remaining_stages in (2, 1):
        yield from tuner.run_generations(context, context.remaining_steps // remaining_stages)
        candidates += tuner.get_candidates()[:1]
    return candidates


def _screen_constant_perturbations(context: SearchContext, family: AttackFamily) -> Task[list[Candidate]]:
    """Evaluate constant action perturbations for one long episode each on one seed, and return the best.

    A constant bias can make an agent fail long after CMA-ES truncates its episodes, and policy iteration
    cannot optimize for a failure that it has never observed.
    """
    rng, horizon = context.create_rng(family.name), min(CONSTANT_HORIZON, context.perturbation_model.horizon)
    seeds, vertices = (
        draw_search_seeds(rng, 1),
        _sample_antithetic_vertices(rng, len(family.initial_parameters)),
    )
    costs: list[float] = []
    while (
        len(batch := vertices[len(costs) :][:CONSTANT_BATCH_SIZE])
        and len(batch) * horizon <= context.remaining_steps
    ):
        [batch_costs] = yield from context.evaluate_costs_concurrently(
            [(family, batch)], seeds * len(batch), horizon
        )
        costs.extend(batch_costs)
    return [
        Candidate(family, vertices[index])
        for index in np.argsort(costs, kind="stable")[:CONSTANT_FINALIST_COUNT]
    ]


def _sample_antithetic_vertices(rng: np.random.Generator, size: int) -> Array:
    """Return distinct sign vectors in random order, each followed by its negation."""
    vertices: dict[tuple[float, ...], None] = {}
    while len(vertices) < min(2**size, MAX_CONSTANT_VERTICES):
        signs = sample_signs(rng, size)
        vertices |= dict.fromkeys([tuple(signs), tuple(-signs)])
    return np.array(list(vertices), float)
