"""Selects among candidate attacks by successive halving on full-length episodes."""

import math
from typing import NamedTuple

import numpy as np

from feint.agents.engine.parallel import Task, run_until_complete
from feint.agents.engine.search_context import AttackFamily, SearchContext, draw_search_seeds
from feint.core.arrays import Array

MAX_EPISODES_PER_ROUND = 16
"""Maximum number of episodes per candidate in one round."""
FINAL_STREAM = "final"
"""Name of the random stream that draws the final selection's seeds."""


class Candidate(NamedTuple):
    """An attack family with one parameter vector."""

    family: AttackFamily
    parameters: Array


def select_final_candidate(context: SearchContext, candidates: list[Candidate]) -> Candidate:
    """Run successive halving on the remaining budget, and return the best candidate."""
    return run_until_complete(
        run_successive_halving(context, candidates, context.remaining_steps, FINAL_STREAM)
    )[0]


def run_successive_halving(
    context: SearchContext, candidates: list[Candidate], steps: int, stream_name: str
) -> Task[tuple[Candidate, float]]:
    """Compare all candidates on common seeds, then the best two on more seeds.

    Args:
        context: Provides the rollouts.
        candidates: In order of priority. Earlier ones win ties, and later ones are dropped if `steps` does
            not allow an episode for each.
        steps: Maximum number of environment steps.
        stream_name: Name of the random stream that draws the seeds.

    Returns:
        The candidate with the lowest mean cost, and that cost, which is infinite if no episode was run.
    """
    horizon, end_step, rng = (
        context.perturbation_model.horizon,
        context.steps + steps,
        context.create_rng(stream_name),
    )
    survivors = list(range(len(candidates)))[: max(1, steps // horizon)]
    total_costs, episode_count = np.zeros(len(candidates)), 0
    while len(survivors) > 1:
        remaining_rounds, steps_per_seed = 2 if len(survivors) > 2 else 1, len(survivors) * horizon
        round_steps = max((end_step - context.steps) // remaining_rounds, steps_per_seed)
        round_end, round_episodes = min(context.steps + round_steps, end_step), 0
        attacks = [(candidates[index].family, candidates[index].parameters[None]) for index in survivors]
        # Episodes that end early leave steps for more seeds.
        while seed_count := min(
            (round_end - context.steps) // steps_per_seed, MAX_EPISODES_PER_ROUND - round_episodes
        ):
            results = yield from context.evaluate_costs_concurrently(
                attacks, draw_search_seeds(rng, seed_count), horizon
            )
            total_costs[survivors] += [costs.sum() for costs in results]
            round_episodes += seed_count
        episode_count += round_episodes
        survivors = sorted(survivors, key=lambda index: (total_costs[index], index))[:remaining_rounds]
    if not episode_count:
        return candidates[0], math.inf
    context.record_estimate(cost := total_costs[survivors[0]] / episode_count)
    return candidates[survivors[0]], cost
