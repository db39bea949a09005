"""Runs one method's search within a step budget, and evaluates the resulting attack."""

from time import perf_counter

from feint.agents.engine.evaluation import roll_out_attacked
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.rollout_cache import RolloutCache
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.method import DYNAMICS_KEY, EPS_KEY, STRATEGY_KEY, LearnedArrays, Method
from feint.agents.methods.minimum_eps import get_attacking_method, search_minimum_eps
from feint.agents.records import AttackResult, SearchCost
from feint.core.arrays import Array
from feint.core.progress import show_progress


def run_search(
    method: Method,
    perturbation_model: PerturbationModel,
    budget: int,
    seed: int,
    cache: RolloutCache | None = None,
) -> tuple[LearnedArrays, SearchCost]:
    """Run the method's search, or the minimum-eps search if the threat model has no eps.

    Args:
        method: The method whose attack is trained or tuned.
        perturbation_model: The threat model, applied to the policy and the environment.
        budget: Maximum number of environment steps.
        seed: Seed of all random streams of the search.
        cache: Stored rollouts, for resuming.

    Returns:
        The learned arrays and the cost of the search.
    """
    start_time = perf_counter()
    with show_progress(f"Search steps of {method.name}", budget) as advance:
        context = SearchContext(perturbation_model, budget, seed, advance, cache)
        learned = (
            search_minimum_eps(method, context)
            if perturbation_model.threat.eps is None
            else method.search(context)
        )
    return learned, SearchCost(
        budget=budget,
        steps=context.steps,
        queries=context.queries,
        seconds=perf_counter() - start_time,
        trace=context.trace,
        radii=context.eps_trials,
    )


def evaluate_attack(
    method: Method,
    perturbation_model: PerturbationModel,
    learned: LearnedArrays,
    search_cost: SearchCost,
    seeds: list[int],
) -> tuple[AttackResult, dict[str, Array]]:
    """Roll out one evaluation episode per seed under the attack that `run_search` found.

    Returns:
        The result, and the action trace of the first episode.
    """
    if EPS_KEY in learned:
        perturbation_model = perturbation_model.with_eps(learned[EPS_KEY].item())
    attacker = get_attacking_method(method, learned)
    episodes = roll_out_attacked(
        perturbation_model,
        attacker.attack(perturbation_model, learned),
        seeds,
        method.name,
        is_batch_invariant=attacker.is_batch_invariant(perturbation_model),
    )
    result = AttackResult(
        method=method.label,
        access=perturbation_model.access,
        eps=perturbation_model.eps,
        search=search_cost,
        outcome=episodes.to_results(perturbation_model),
        choice=learned[STRATEGY_KEY].item() if STRATEGY_KEY in learned else None,
        changes=perturbation_model.dynamics.describe_changes(learned[DYNAMICS_KEY])
        if DYNAMICS_KEY in learned
        else [],
    )
    return result, episodes.action_trace
