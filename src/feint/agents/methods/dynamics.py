"""Attacks on the environment's physical parameters: random search and a DDPG adversary."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.agents.engine.oracle import Attack
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import AttackFamily, SearchContext
from feint.agents.methods.method import DYNAMICS_KEY, LearnedArrays, Method
from feint.agents.policies.base import Policy
from feint.agents.threat_model import Access
from feint.core.arrays import Array
from feint.core.errors import import_extra

DYNAMICS_FAMILY_NAME = "held"
"""Keys the cached rollouts of dynamics searches."""
RANDOM_SEARCH_BATCH_SIZE = 16
"""Number of random candidates that are evaluated together."""


def create_constant_attack(perturbations: Array) -> Attack:
    """Return the attack that applies `perturbations[i % len(perturbations)]` throughout episode `i`."""
    return lambda oracle: perturbations[[episode.index % len(perturbations) for episode in oracle.episodes]]


def create_dynamics_family(parameter_count: int) -> AttackFamily:
    """Return the family of perturbations that are constant within an episode."""
    return AttackFamily(DYNAMICS_FAMILY_NAME, np.zeros(parameter_count), create_constant_attack)


class CandidateEvaluator:
    """Evaluates dynamics perturbations on common seeds, and tracks the one with the lowest cost.

    Attributes:
        remaining_count: Number of candidates that the budget still allows. It is the same for every method,
            however early episodes end.
        best_perturbation: Shape (parameter_count,), as fractions of eps.
    """

    def __init__(self, context: SearchContext, seed_count: int, method_name: str) -> None:
        self._context, self._seeds = context, context.draw_seeds(seed_count)
        self._horizon = context.perturbation_model.horizon
        context.require_steps(seed_count * self._horizon, method_name)
        self.remaining_count = context.remaining_steps // (seed_count * self._horizon)
        self.best_perturbation, self._best_cost = (
            np.zeros(context.perturbation_model.perturbation_size),
            np.inf,
        )
        self._family = create_dynamics_family(context.perturbation_model.perturbation_size)

    def evaluate_candidates(self, perturbations: Array) -> Array:
        """Return the mean cost, shape (n,), of `perturbations`, shape (n, parameter_count)."""
        seeds = np.repeat(self._seeds, len(perturbations)).tolist()
        episode_costs = self._context.evaluate_costs(self._family, perturbations, seeds, self._horizon)
        costs = episode_costs.reshape(-1, len(perturbations)).mean(0)
        self.remaining_count -= len(perturbations)
        if costs.min() < self._best_cost:
            self.best_perturbation, self._best_cost = perturbations[costs.argmin()].copy(), costs.min()
        self._context.record_estimate(self._best_cost)
        return costs


class RandomDynamics(Method):
    """Random search over physical parameters within eps."""

    name: ClassVar[str] = "env-rand-bb"
    changes: ClassVar[tuple[str, ...]] = ("dynamics",)
    searches: ClassVar[bool] = True
    starts: int = Field(default=2, ge=1)
    """Number of episodes per candidate."""

    def search(self, context: SearchContext) -> LearnedArrays:
        evaluator = CandidateEvaluator(context, self.starts, self.name)
        while count := min(evaluator.remaining_count, RANDOM_SEARCH_BATCH_SIZE):
            evaluator.evaluate_candidates(
                context.rng.uniform(-1, 1, (count, context.perturbation_model.perturbation_size))
            )
        return {DYNAMICS_KEY: evaluator.best_perturbation}

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        return True

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return create_constant_attack(learned[DYNAMICS_KEY][None])


class LearnedDynamics(RandomDynamics):
    """The best physical parameters that a DDPG adversary proposes during training."""

    name: ClassVar[str] = "env-search-bb"
    proposals: int = Field(default=10, ge=1)
    """Number of steps in one episode of the adversary. Each episode starts from the nominal parameters."""

    def validate_policy(self, policy: Policy, access: Access) -> None:
        import_extra("stable_baselines3", extra="sb3", needed_for=self.name)

    def search(self, context: SearchContext) -> LearnedArrays:
        from feint.agents.methods.learned.dynamics import train_dynamics_adversary

        evaluator = CandidateEvaluator(context, self.starts, self.name)
        weights = train_dynamics_adversary(
            evaluator.evaluate_candidates,
            context.rng,
            parameter_count=context.perturbation_model.perturbation_size,
            candidate_count=evaluator.remaining_count,
            episode_length=self.proposals,
        )
        return {**weights, DYNAMICS_KEY: evaluator.best_perturbation}
