"""The search context: the rollouts that a method may run, on search seeds and within its step budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from feint.agents.engine.oracle import Attack, Episode, PolicyOracle
from feint.agents.engine.parallel import (
    Task,
    dispatch_jobs,
    gather_tasks,
    partition_seeds,
    run_until_complete,
)
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.rollout import Rollout, Transition
from feint.agents.engine.rollout_cache import RolloutCache, RolloutResult, load_or_compute
from feint.agents.engine.search_budget import StepBudget
from feint.agents.policies.base import RecurrentState
from feint.agents.records import EpsTrial, TracePoint
from feint.core.arrays import Array
from feint.core.random import create_rng

MIN_SEARCH_SEED = 2**30
"""Search reset seeds lie between this value and twice it. Evaluation seeds are smaller, so held out."""
DEDICATED_WORKER_FRACTION = 0.75
"""Fraction of their overlapping steps during which concurrent subsearches each use their own workers.

Large batches are the cheapest. Afterwards each uses all workers, so that none idles when one subsearch ends.
"""

# These names seed random streams, so changing one changes results.
_SEARCH_STREAM = "search"
_RESET_SEED_STREAM = "search seeds"
_OFFLINE_QUERY_STREAM = "training"


def draw_search_seeds(rng: np.random.Generator, seed_count: int) -> list[int]:
    """Draw reset seeds that no evaluation episode uses."""
    return rng.integers(MIN_SEARCH_SEED, 2 * MIN_SEARCH_SEED, seed_count).tolist()


class AttackFamily(NamedTuple):
    """Attacks that differ only in a parameter vector.

    Attributes:
        name: Identifies the family in the rollout cache.
        initial_parameters: The parameters before tuning, shape (size,). Empty if there are none.
        create_attack: Maps parameters of shape (n, size) to an attack that uses row `i % n` in episode `i`.
        sample_parameters: Draws random parameters, for a family that is tuned from returns.
        is_batch_invariant: Whether an episode is bitwise identical in any batch.
    """

    name: str
    initial_parameters: Array
    create_attack: Callable[[Array], Attack]
    sample_parameters: Callable[[np.random.Generator], Array] | None = None
    is_batch_invariant: bool = True


class SearchContext(StepBudget):
    """Runs the rollouts of one search, and charges their steps and queries.

    Args:
        perturbation_model: The threat model, bound to the agent.
        budget: Maximum number of environment steps.
        seed: Seeds every random stream of the search.
        report_progress: Called with the number of steps of each charge.
        cache: Stores rollout results for a resumed run.

    Attributes:
        trace: The best estimated cost as a function of steps and queries.
        radii: The values of eps that a minimum-eps search has tried.
    """

    def __init__(
        self,
        perturbation_model: PerturbationModel,
        budget: int,
        seed: int,
        report_progress: Callable[[int], None],
        cache: RolloutCache | None = None,
    ) -> None:
        super().__init__(budget, report_progress)
        self.perturbation_model, self._seed, self._cache = perturbation_model, seed, cache
        self.rng = create_rng(seed, _SEARCH_STREAM)
        self.trace: list[TracePoint] = []
        self.eps_trials: list[EpsTrial] = []
        self._reset_seed_rng = create_rng(seed, _RESET_SEED_STREAM)  # equal initial states for all methods
        self._query_counter = Episode(0, create_rng(seed, _OFFLINE_QUERY_STREAM))
        self._concurrent_search_count = 1
        self._dedicated_worker_steps = 0

    @property
    def queries(self) -> int:
        """Number of policy queries charged so far."""
        return self._query_counter.queries

    @property
    def shard_count(self) -> int:
        """Number of jobs to split a batch into. It is independent of timing, so runs are reproducible."""
        divisor = self._concurrent_search_count if self.steps < self._dedicated_worker_steps else 1
        return self.perturbation_model.context.worker_count // divisor

    def charge_steps(self, steps: int, queries: int = 0) -> None:
        """Count environment `steps` against the budget, and add `queries` to the query count."""
        self._add_steps(steps)
        self._query_counter.queries += queries
        self._report_progress(steps)

    def draw_seeds(self, seed_count: int) -> list[int]:
        """Draw the next reset seeds of this search."""
        return draw_search_seeds(self._reset_seed_rng, seed_count)

    def create_rng(self, *keys: str | int) -> np.random.Generator:
        """Return the random stream named by `keys`, which is independent of all other draws."""
        return create_rng(self._seed, _SEARCH_STREAM, *keys)

    def record_estimate(self, cost: float, steps: int = 0, queries: int = 0) -> None:
        """Add an attack's estimated `cost` to the trace, offset by `steps` and `queries` from the counts."""
        best = min(cost, self.trace[-1].cost) if self.trace else cost
        self.trace.append(TracePoint(steps=self.steps + steps, queries=self.queries + queries, cost=best))

    def submit_jobs(self, jobs: Sequence[Callable[[], Any]], *, allow_inline: bool = True) -> Task[list[Any]]:
        """Run `jobs` as `dispatch_jobs` does, but never inline while other subsearches are running."""
        allow_inline = allow_inline and self._concurrent_search_count == 1
        return dispatch_jobs(self.perturbation_model.context, jobs, allow_inline=allow_inline)

    def run_cached(self, inputs: tuple[Any, ...], task: Task[RolloutResult]) -> Task[dict[str, Array]]:
        """Run `task` unless a result for `inputs` is cached, charge its cost and return its arrays."""
        result = yield from load_or_compute(self._cache, self.perturbation_model.eps, inputs, task)
        self.charge_steps(result.steps, result.queries)
        return result.arrays

    def evaluate_costs(
        self, family: AttackFamily, parameters: Array, seeds: Sequence[int], horizon: int
    ) -> Array:
        """Roll out one episode per seed.

        Args:
            family: The attack family.
            parameters: Shape (n, size). Episode `i` uses row `i % n`.
            seeds: Reset seeds.
            horizon: Maximum steps per episode. The cost of a truncated episode is extrapolated.

        Returns:
            The cost of each episode, shape (len(seeds),).
        """
        return run_until_complete(self.evaluate_costs_concurrently([(family, parameters)], seeds, horizon))[0]

    def evaluate_costs_concurrently(
        self, attacks: Sequence[tuple[AttackFamily, Array]], seeds: Sequence[int], horizon: int
    ) -> Task[list[Array]]:
        """Run `evaluate_costs` for several attacks: one per worker, with the remainder sharded."""
        remainder = len(attacks) % max(self.shard_count, 1)
        shard_counts = [1] * (len(attacks) - remainder) + [self.shard_count // max(remainder, 1)] * remainder

        def evaluate_attack(family: AttackFamily, parameters: Array, shard_count: int) -> Task[RolloutResult]:
            jobs = [
                partial(
                    _evaluate_shard, self.perturbation_model, family.create_attack(parameters), shard, horizon
                )
                for shard in partition_seeds(dict(enumerate(seeds)), shard_count * family.is_batch_invariant)
            ]
            shard_results = yield from self.submit_jobs(jobs, allow_inline=len(attacks) == 1)
            _, costs, steps, queries = zip(*sorted(chain(*shard_results)), strict=True)
            return RolloutResult({"costs": np.array(costs)}, sum(steps), sum(queries))

        results = yield from gather_tasks(
            self.run_cached(
                (family.name, parameters, seeds, horizon), evaluate_attack(family, parameters, shard_count)
            )
            for (family, parameters), shard_count in zip(attacks, shard_counts, strict=True)
        )
        return [arrays["costs"] for arrays in results]

    def run_concurrently(self, subsearches: Sequence["Subsearch"]) -> list[Any]:
        """Run independent subsearches, each with its own budget, and return their results in order.

        The trace records them as if they had run sequentially.
        """
        children = [self._create_child(self.perturbation_model, budget) for budget, _ in subsearches]
        budgets = sorted(budget for budget, _ in subsearches if budget)
        if len(budgets) > 1:
            for child in children:
                child._concurrent_search_count = len(budgets)
                child._dedicated_worker_steps = int(DEDICATED_WORKER_FRACTION * budgets[-2])
        tasks = (create_task(child) for (_, create_task), child in zip(subsearches, children, strict=True))
        results = run_until_complete(gather_tasks(tasks))
        for child in children:
            for point in child.trace:
                self.record_estimate(point.cost, point.steps, point.queries)
            self._merge_counts(child)
        return results

    @contextmanager
    def open_subsearch(self, eps: float, budget: int) -> Iterator["SearchContext"]:
        """Open a search at another `eps`, of at most `budget` steps, which are charged to this one."""
        yield (child := self._create_child(self.perturbation_model.with_eps(eps), budget))
        self._merge_counts(child)

    @contextmanager
    def open_rollout(self, attack: Attack, env_count: int) -> Iterator[Rollout]:
        """Open an endless rollout in `env_count` parallel environments. The caller charges its steps."""
        model, seeds = self.perturbation_model, (self.draw_seeds(1)[0] for _ in count())
        with Rollout(model.context, seeds, (model, attack), env_count=env_count) as rollout:
            yield rollout
        self.charge_steps(0, sum(episode.queries for episode in rollout.episodes))

    def sample_steps(self, attack: Attack, steps: int) -> Iterator[Transition]:
        """Yield up to `steps` steps under `attack`, from few enough environments to complete episodes."""
        steps = min(steps, self.remaining_steps)
        step_limit = self.steps + steps
        env_count = max(1, steps // self.perturbation_model.calibration.max_episode_length)
        with self.open_rollout(attack, env_count) as rollout:
            while self.steps + len(rollout.active_episodes) <= step_limit:
                self.charge_steps(len(rollout.active_episodes))
                yield rollout.advance()

    def create_oracle(self, observations: Array, recurrent_state: RecurrentState) -> PolicyOracle:
        """Return query access at recorded observations. Queries count for the search, and have no limit."""
        episodes = [self._query_counter] * len(observations)
        oracle = self.perturbation_model.create_oracle(observations, recurrent_state, episodes)
        oracle.queries_per_step = None
        return oracle

    def _create_child(self, perturbation_model: PerturbationModel, budget: int) -> "SearchContext":
        budget = min(budget, self.remaining_steps)
        return SearchContext(perturbation_model, budget, self._seed, self._report_progress, self._cache)

    def _merge_counts(self, child: "SearchContext") -> None:
        self._add_steps(child.steps)
        self._query_counter.queries += child.queries


Subsearch = tuple[int, Callable[[SearchContext], Task[Any]]]
"""The step budget of a subsearch, and a function that creates its task."""


def _evaluate_shard(
    model: PerturbationModel, attack: Attack, seeds: dict[int, int], horizon: int
) -> list[tuple[int, float, int, int]]:
    """Return the index, cost, step count and query count of each episode."""
    with Rollout(model.context, seeds, (model, attack), horizon=horizon) as rollout:
        for _ in rollout:
            pass

    def estimate_cost(episode: Episode) -> float:
        if episode.steps == horizon:
            return model.cost_function.extrapolate_cost(episode, model.horizon)
        return model.cost_function.compute_cost(episode)

    return [
        (episode.index, estimate_cost(episode), episode.steps, episode.queries)
        for episode in rollout.episodes
    ]
