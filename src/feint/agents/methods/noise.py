"""Random perturbations: the control that every attack is compared with."""

from typing import ClassVar

from feint.agents.engine.oracle import Attack, PolicyOracle, sample_signs
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods.method import LearnedArrays, Method
from feint.agents.threat_model import THREATS, ActionThreat
from feint.core.arrays import Array

NOISE_STRATEGY = "noise"
"""Stored name of random noise when a search selects it. It also keys cached rollouts."""


class Noise(Method):
    """Random perturbations of size eps, resampled each step (dynamics: each episode). The control."""

    name: ClassVar[str] = "random"
    changes: ClassVar[tuple[str, ...]] = tuple(THREATS)

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        return True

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        size = perturbation_model.perturbation_size

        def sample_other_actions(oracle: PolicyOracle) -> Array:
            output = oracle.agent_output
            if output.action_mask is not None:
                preferences = oracle.sample_per_episode(lambda rng: rng.random(size))
                preferences[range(len(oracle)), output.actions] = -1
                return output.exclude_masked(preferences).argmax(1)
            offsets = oracle.sample_per_episode(lambda rng: rng.integers(1, max(size, 2)))
            return (output.actions + offsets) % size

        if isinstance(perturbation_model.threat, ActionThreat) and perturbation_model.policy.is_discrete:
            return sample_other_actions
        return lambda oracle: oracle.sample_per_episode(lambda rng: sample_signs(rng, size))
