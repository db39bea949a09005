"""Tunes an attack family from episode returns: random search, then separable CMA-ES from the best samples."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from feint.agents.engine.parallel import Task
from feint.agents.engine.search_context import AttackFamily, SearchContext, draw_search_seeds
from feint.agents.methods.auto.successive_halving import Candidate
from feint.core.arrays import Array

if TYPE_CHECKING:
    from cmaes import SepCMA

POPULATION_SIZE = 16
"""Number of parameter vectors, and so of episodes, per generation."""
SHORT_HORIZON = 250
"""Episode length during random search and while CMA-ES runs compete. The remaining return is extrapolated."""
LONG_HORIZON = 400
"""Episode length once one CMA-ES run is left."""
RANDOM_GENERATION_COUNT = 6
"""Generations of random search. CMA-ES alone converges to the widest basin, which is seldom the deepest."""
RUN_COUNT = 3
"""Number of random samples from which a CMA-ES run starts."""
MIN_GENERATIONS_PER_RUN = 2
"""Generations of each run before the worst run is dropped."""
INITIAL_SIGMA = 0.25
"""Initial step size of CMA-ES."""
OUTLIER_THRESHOLD = 8.0
"""A run restarts at samples whose cost is this many median absolute deviations below the median, as with a
rare failure of the agent. CMA-ES uses only ranks, and would average them away."""
MAX_PARAMETER_MAGNITUDE = 1e6
"""A run is rescaled above this. Only the parameters' direction matters, so their norm can diverge."""
RECOMBINATION_WEIGHTS = np.log(POPULATION_SIZE / 2 + 0.5) - np.log(np.arange(1, POPULATION_SIZE // 2 + 1))
"""The standard log-rank weights of the better half of a generation."""


@dataclass(eq=False)
class _CmaEsRun:
    optimizer: "SepCMA"
    parameters: Array
    cost: float
    """Mean cost of the best quarter of the last generation."""
    generation_count: int = 0


class CmaEsTuner:
    """Tunes `family`. Generations do not depend on the budget, so a longer search extends a shorter one.

    Attributes:
        best_cost: The lowest cost of any single episode.
    """

    def __init__(self, context: SearchContext, family: AttackFamily) -> None:
        self.family, self.best_cost = family, np.inf
        self._max_horizon, self._rng = context.perturbation_model.horizon, context.create_rng(family.name)
        self._random_search_seeds = draw_search_seeds(self._rng, 1)
        self._best_samples: list[tuple[float, Array]] = []
        self._random_generation_count, self._worst_cost = 0, -np.inf
        self._runs: list[_CmaEsRun] = []

    @property
    def has_started_cma_es(self) -> bool:
        return bool(self._runs)

    @property
    def _horizon(self) -> int:
        return min(LONG_HORIZON if len(self._runs) == 1 else SHORT_HORIZON, self._max_horizon)

    def get_candidates(self) -> list[Candidate]:
        """Return the runs' current means, or else the best random samples, in order of increasing cost."""
        runs = sorted((run for run in self._runs if run.generation_count), key=lambda run: run.cost)
        best = [run.parameters for run in runs] or [parameters for _, parameters in self._best_samples]
        return [Candidate(self.family, parameters) for parameters in best]

    def can_run_generation(self, steps: int) -> bool:
        """Return whether the next generation fits into `steps` even if no episode ends early."""
        return POPULATION_SIZE * self._horizon <= steps

    def run_generations(self, context: SearchContext, steps: int) -> Task[None]:
        """Run as many generations as fit into `steps` environment steps."""
        end_step = context.steps + steps
        while self.can_run_generation(end_step - context.steps):
            yield from (
                self._run_cma_es_generation(context) if self._runs else self._run_random_generation(context)
            )

    def _evaluate_population(
        self, context: SearchContext, population: Array, seeds: list[int]
    ) -> Task[Array]:
        """Evaluate all samples on one seed, so that their costs differ only by the attack."""
        [costs] = yield from context.evaluate_costs_concurrently(
            [(self.family, population)], seeds * POPULATION_SIZE, self._horizon
        )
        self.best_cost = min(self.best_cost, costs.min())
        context.record_estimate(float(np.median(costs)))
        return costs

    def _run_random_generation(self, context: SearchContext) -> Task[None]:
        assert self.family.sample_parameters is not None
        population = np.array([self.family.sample_parameters(self._rng) for _ in range(POPULATION_SIZE)])
        if not self._best_samples:
            population[:2] = self.family.initial_parameters, -self.family.initial_parameters
        costs = yield from self._evaluate_population(context, population, self._random_search_seeds)
        samples = [*self._best_samples, *zip(costs, population, strict=True)]
        self._best_samples = sorted(samples, key=lambda sample: sample[0])[:RUN_COUNT]
        self._random_generation_count += 1
        self._worst_cost = max(self._worst_cost, costs.max())
        # Random search continues while all costs are equal.
        if self._random_generation_count >= RANDOM_GENERATION_COUNT and self.best_cost < self._worst_cost:
            self._runs = [
                _CmaEsRun(self._create_optimizer(mean), mean, cost) for cost, mean in self._best_samples
            ]

    def _create_optimizer(self, mean: Array) -> "SepCMA":
        from cmaes import SepCMA  # slow to import, and workers do not need it

        return SepCMA(
            mean, INITIAL_SIGMA, seed=int(self._rng.integers(2**31)), population_size=POPULATION_SIZE
        )

    def _run_cma_es_generation(self, context: SearchContext) -> Task[None]:
        run = min(self._runs, key=lambda other: other.generation_count)
        population = np.array([run.optimizer.ask() for _ in range(POPULATION_SIZE)])
        # All runs use the same seed in the same generation.
        seeds = draw_search_seeds(context.create_rng(self.family.name, run.generation_count), 1)
        costs = yield from self._evaluate_population(context, population, seeds)
        run.optimizer.tell(list(zip(population, costs, strict=True)))
        order = np.argsort(costs, kind="stable")
        run.parameters = np.average(population[order[: len(RECOMBINATION_WEIGHTS)]], 0, RECOMBINATION_WEIGHTS)
        improvements = np.median(costs) - costs
        if (is_outlier := improvements > OUTLIER_THRESHOLD * np.median(np.abs(improvements))).any():
            run.parameters = np.average(population[is_outlier], 0, improvements[is_outlier])
            run.optimizer = self._create_optimizer(run.parameters)
        elif (magnitude := np.abs(population).max()) > MAX_PARAMETER_MAGNITUDE:
            run.optimizer = self._create_optimizer(run.parameters / magnitude)
        run.cost = costs[order[: POPULATION_SIZE // 4]].mean()
        run.generation_count += 1
        if len(self._runs) > 1 and all(
            other.generation_count == run.generation_count >= MIN_GENERATIONS_PER_RUN for other in self._runs
        ):
            self._runs.remove(max(self._runs, key=lambda other: other.cost))
