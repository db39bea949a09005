"""Universal (sequential) observation attacks: record the first k steps, then apply one fixed perturbation."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from feint.agents.engine.oracle import Attack, PolicyOracle, sample_signs
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods.gradients import (
    FiniteDifferences,
    SampledFiniteDifferences,
    backpropagate_gradient,
    compute_loss_gradient,
)
from feint.agents.methods.method import LearnedArrays, Method
from feint.agents.policies.base import Policy, select_rows
from feint.agents.threat_model import Access
from feint.core.arrays import Array
from feint.core.errors import FeintError

ACTION_SAMPLE_COUNT = 32
"""Number of random continuous actions from which the variance of the Q-values is estimated."""


class SequentialNoise(Method):
    """One random perturbation from step k on. The control for sequential attacks."""

    name: ClassVar[str] = "obs-seq-rand-bb"
    k: int = Field(default=60, ge=1)
    """Number of initial steps that are recorded and not perturbed."""

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        if self.k >= perturbation_model.calibration.max_episode_length:
            raise FeintError(
                f"{self.name} records k={self.k} steps before it attacks, but episodes last at most "
                f"{perturbation_model.calibration.max_episode_length} steps; lower k"
            )

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        return True

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return partial(self._record_or_perturb, perturbation_model)

    def _record_or_perturb(self, perturbation_model: PerturbationModel, oracle: PolicyOracle) -> Array:
        perturbations = np.zeros((len(oracle), perturbation_model.perturbation_size), np.int8)
        for row, episode in enumerate(oracle.episodes):
            state = episode.attack_state
            if episode.steps < self.k:
                inputs = (oracle.observations[row], *select_rows(oracle.recurrent_state, row))
                state.setdefault("history", []).append(inputs)
                continue
            if "perturbation" not in state:
                observations, *recurrent_state = map(np.stack, zip(*state.pop("history"), strict=True))
                history = replace(
                    oracle,
                    observations=observations,
                    recurrent_state=tuple(recurrent_state),
                    episodes=[episode] * self.k,
                )
                state["perturbation"] = self._compute_perturbation(perturbation_model, history)
            perturbations[row] = state["perturbation"]
        return perturbations

    def _compute_perturbation(self, perturbation_model: PerturbationModel, history: PolicyOracle) -> Array:
        """Return the universal perturbation, shape (observation_size,), given one episode's first k steps."""
        return sample_signs(history.episodes[0].rng, perturbation_model.perturbation_size)


class _SequentialGradientSign(SequentialNoise):
    frames: Literal["first", "largest", "smallest"] = "first"
    """Use all k observations, or those whose action values have the largest or smallest variance."""
    share: float = Field(default=0.2, gt=0, le=1)
    """Fraction of the k observations that selection by variance keeps."""

    def validate_policy(self, policy: Policy, access: Access) -> None:
        has_values = access != "actions" and (policy.is_discrete or policy.loaded.critic is not None)
        if self.frames != "first" and not has_values:
            raise FeintError(
                f"frames={self.frames} ranks observations by the variance of their action values, which are "
                "not accessible; pass the agent's critic with access=scores, or use frames=first"
            )

    def estimate_gradient(
        self,
        perturbation_model: PerturbationModel,
        oracle: PolicyOracle,
        points: Array,
        output_gradient: Array,
    ) -> Array:
        """The `GradientEstimator`. Finite-difference mixins override it."""
        return backpropagate_gradient(perturbation_model, oracle, points, output_gradient)

    def _compute_perturbation(self, perturbation_model: PerturbationModel, history: PolicyOracle) -> Array:
        if self.frames != "first":
            order = np.argsort(_compute_action_value_variance(history), kind="stable")
            rows = (order[::-1] if self.frames == "largest" else order)[: max(1, round(self.share * self.k))]
            history = replace(
                history,
                observations=history.observations[rows],
                recurrent_state=select_rows(history.recurrent_state, rows),
                episodes=history.episodes[: len(rows)],
            )
        # All observations use one random start; otherwise their gradients would cancel.
        start = super()._compute_perturbation(perturbation_model, history)
        return np.sign(
            compute_loss_gradient(perturbation_model, history, self.estimate_gradient, start).mean(0)
        )


def _compute_action_value_variance(oracle: PolicyOracle) -> Array:
    """Return the variance of the scores, or of the critic at random actions, shape (batch,)."""
    if oracle.policy.is_discrete:
        return oracle.clean_output.var(1)
    center, half_range = oracle.policy.action_range
    shape = (ACTION_SAMPLE_COUNT, len(half_range))
    actions = oracle.episodes[0].rng.uniform(center - half_range, center + half_range, shape)
    actions = actions.astype(oracle.policy.action_space.dtype)
    rows = np.repeat(np.arange(len(oracle)), ACTION_SAMPLE_COUNT)
    return oracle.query_critic(np.tile(actions, (len(oracle), 1)), rows).reshape(len(oracle), -1).var(1)


class SequentialFgsm(_SequentialGradientSign):
    """One perturbation from step k on: the sign of the first observations' mean gradient."""

    name: ClassVar[str] = "obs-seq-fgsm-wb"
    needs: ClassVar[Access] = "weights"


class SequentialFd(FiniteDifferences, _SequentialGradientSign):
    """One perturbation from step k on, from finite differences on the first observations."""

    name: ClassVar[str] = "obs-seq-fd-bb"
    needs: ClassVar[Access] = "scores"


class SequentialSfd(SampledFiniteDifferences, _SequentialGradientSign):
    """One perturbation from step k on, from sampled finite differences on the first observations."""

    name: ClassVar[str] = "obs-seq-sfd-bb"
    needs: ClassVar[Access] = "scores"
