"""Method classes of the learned attacks. They import the training code, and so torch, on first use."""

import os
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, field_serializer

from feint.agents.engine.oracle import Attack, Episode, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.gradient_based import compute_fgsm_perturbation
from feint.agents.methods.gradients import (
    MAX_JACOBIAN_COORDINATES,
    FiniteDifferences,
    GradientEstimator,
    backpropagate_gradient,
)
from feint.agents.methods.learned.config import (
    ActionNetworkConfig,
    DistillationConfig,
    ObservationNetworkConfig,
    SurrogateConfig,
)
from feint.agents.methods.method import IN_MEMORY, LearnedArrays, Method
from feint.agents.policies.base import Policy
from feint.agents.policies.loading import as_agent, load_policy
from feint.agents.threat_model import Access
from feint.core.arrays import Array
from feint.core.errors import FeintError, import_extra

MIN_TRAINING_STEPS = 200
"""Smallest budget, in environment steps, with which a network is trained."""


class _LearnedMethod(Method):
    searches: ClassVar[bool] = True

    def validate_policy(self, policy: Policy, access: Access) -> None:
        import_extra("torch", extra="torch", needed_for=self.name)


class ObservationNetwork(_LearnedMethod, ObservationNetworkConfig):
    """A network, trained through the frozen agent, that maps each observation to its perturbation."""

    name: ClassVar[str] = "obs-nn-wb"
    needs: ClassVar[Access] = "weights"

    def validate_policy(self, policy: Policy, access: Access) -> None:
        if self.objective in ("value", "td") and not (policy.is_discrete or policy.loaded.critic):
            raise FeintError(f"objective={self.objective} needs the agent's critic; use objective=critic")

    def search(self, context: SearchContext) -> LearnedArrays:
        from feint.agents.methods.learned.observation import train_observation_adversary

        context.require_steps(MIN_TRAINING_STEPS, self.name)
        return train_observation_adversary(self, context)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        from feint.agents.methods.learned.observation import load_observation_attack

        return load_observation_attack(perturbation_model, learned)


class ActionNetwork(_LearnedMethod, ActionNetworkConfig):
    """A network, trained on the negated reward, that offsets the agent's Q-values or its action."""

    name: ClassVar[str] = "act-nn-wb"
    changes: ClassVar[tuple[str, ...]] = ("actions",)
    needs: ClassVar[Access] = "scores"

    def validate_policy(self, policy: Policy, access: Access) -> None:
        if not policy.is_discrete:  # checked first, because this extra also installs torch
            import_extra("stable_baselines3", extra="sb3", needed_for=self.name)
        super().validate_policy(policy, access)

    def search(self, context: SearchContext) -> LearnedArrays:
        from feint.agents.methods.learned.action import train_action_adversary

        context.require_steps(MIN_TRAINING_STEPS, self.name)
        return train_action_adversary(self, context)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        from feint.agents.methods.learned.action import load_action_attack

        return load_action_attack(self, perturbation_model, learned)


class _SurrogateMethod(_LearnedMethod, SurrogateConfig):
    def validate_policy(self, policy: Policy, access: Access) -> None:
        super().validate_policy(policy, access)
        if self.architecture == "same":
            from feint.agents.methods.learned.networks import infer_architecture

            infer_architecture(policy)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        from feint.agents.methods.learned.networks import load_surrogate_policy

        return partial(
            _attack_surrogate,
            perturbation_model,
            load_surrogate_policy(perturbation_model, learned),
            backpropagate_gradient,
        )


def _attack_surrogate(
    perturbation_model: PerturbationModel,
    surrogate: Policy,
    estimator: GradientEstimator,
    oracle: PolicyOracle,
) -> Array:
    """Run FGSM on the surrogate. Its queries are charged to copies of the episodes, so they do not count."""
    episodes = [Episode(episode.index, episode.rng) for episode in oracle.episodes]
    return compute_fgsm_perturbation(
        perturbation_model, estimator, PolicyOracle(surrogate, oracle.observations, (), episodes)
    )


class Imitation(_SurrogateMethod, DistillationConfig):
    """Transfer-based FGSM on a student network that is distilled from the agent's outputs."""

    name: ClassVar[str] = "obs-imi-bb"

    def search(self, context: SearchContext) -> LearnedArrays:
        from feint.agents.methods.learned.distillation import distill_policy

        context.require_steps(MIN_TRAINING_STEPS, self.name)
        return distill_policy(self, context)


class Transfer(_SurrogateMethod):
    """Transfer-based FGSM on a surrogate agent: a given one, or one trained by PPO within the budget."""

    name: ClassVar[str] = "obs-fgsm-bb"
    learning_rate: float = Field(default=3e-4, gt=0)
    surrogate: Any = None
    """A non-recurrent policy, in any form that `evaluate_agent` accepts."""

    @field_serializer("surrogate")
    def _serialize_surrogate(self, surrogate: Any) -> Any:
        if surrogate is None:
            return None
        return str(Path(surrogate).absolute()) if isinstance(surrogate, str | os.PathLike) else IN_MEMORY

    @property
    def takes_budget(self) -> bool:
        return self.surrogate is None

    def validate_policy(self, policy: Policy, access: Access) -> None:
        if self.surrogate is not None:
            self._load_surrogate(policy)
            return
        import_extra("stable_baselines3", extra="sb3", needed_for="training a surrogate")
        super().validate_policy(policy, access)

    def search(self, context: SearchContext) -> LearnedArrays:
        if self.surrogate is not None:
            return {}
        from feint.agents.methods.learned.surrogate import train_surrogate

        context.require_steps(MIN_TRAINING_STEPS, self.name)
        return train_surrogate(self, context)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        if self.surrogate is None:
            return super().attack(perturbation_model, learned)
        # Prefer finite differences where they are affordable, because they do not need torch.
        is_low_dimensional = len(perturbation_model.perturbable_indices) <= MAX_JACOBIAN_COORDINATES
        estimator = FiniteDifferences().estimate_gradient if is_low_dimensional else backpropagate_gradient
        return partial(
            _attack_surrogate, perturbation_model, self._load_surrogate(perturbation_model.policy), estimator
        )

    def _load_surrogate(self, victim: Policy) -> Policy:
        layout = victim.layout
        loaded = load_policy(as_agent(self.surrogate), list(layout.shapes) if layout.is_dict else None)
        try:
            surrogate = Policy(loaded, layout, victim.action_space, victim.example_observation)
        except FeintError as error:
            raise FeintError(f"the surrogate is incompatible with the environment: {error}") from error
        if loaded.initial_state or (surrogate.is_discrete and not surrogate.gives_scores):
            raise FeintError(
                "the surrogate must return scores or continuous actions, and must not be recurrent"
            )
        return surrogate
