"""Gradient-based observation attacks that compute a new perturbation at every step: FGSM, C&W and PGD."""

from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import softmax

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods.gradients import (
    FiniteDifferences,
    GradientEstimator,
    SampledFiniteDifferences,
    backpropagate_gradient,
    compute_loss_gradient,
    compute_margin_gradient,
    estimate_negative_q_gradient,
)
from feint.agents.methods.method import LearnedArrays, Method
from feint.agents.policies.base import Policy
from feint.agents.threat_model import Access
from feint.core.arrays import Array
from feint.core.errors import FeintError

HARD_MARGIN_TEMPERATURE = 1e-9
"""Softmax temperature at which the smooth margin equals the margin to the best other action."""


def compute_fgsm_perturbation(
    perturbation_model: PerturbationModel, estimator: GradientEstimator, oracle: PolicyOracle
) -> Array:
    """Return the sign of the loss gradient, shape (batch, observation_size)."""
    return np.sign(compute_loss_gradient(perturbation_model, oracle, estimator))


class Fgsm(Method):
    """FGSM: one signed gradient step on each observation."""

    name: ClassVar[str] = "obs-fgsm-wb"
    needs: ClassVar[Access] = "weights"

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        perturbation_model.require_queries(2, self.name)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return partial(compute_fgsm_perturbation, perturbation_model, backpropagate_gradient)


class Fd(Method, FiniteDifferences):
    """FGSM with finite differences, at two queries per coordinate."""

    name: ClassVar[str] = "obs-fd-bb"
    needs: ClassVar[Access] = "scores"

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        perturbation_model.require_queries(2 * len(perturbation_model.perturbable_indices) + 1, self.name)

    def is_batch_invariant(self, perturbation_model: PerturbationModel) -> bool:
        return True

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return partial(compute_fgsm_perturbation, perturbation_model, self.estimate_gradient)


class Sfd(SampledFiniteDifferences, Fd):
    """FGSM with finite differences that are sampled around large partial derivatives."""

    name: ClassVar[str] = "obs-sfd-bb"

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        perturbation_model.require_queries(1, self.name)


class CarliniWagner(Method):
    """C&W: optimizes each observation's perturbation, trading its norm against the loss."""

    name: ClassVar[str] = "obs-cw-wb"
    needs: ClassVar[Access] = "weights"
    steps: int = Field(default=50, ge=1)
    """Number of Adam steps per observation."""
    stride: float = Field(default=0.1, gt=0)
    """Adam's learning rate, as a fraction of eps."""
    weight: float = Field(default=10.0, gt=0)
    """Weight of the loss relative to the squared norm, which is in the units of eps."""
    confidence: float = Field(default=0.0, ge=0)
    """The margin by which another discrete action should exceed the clean one."""

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        perturbation_model.require_queries(2 * self.steps + 2, self.name)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return partial(self._optimize_perturbation, perturbation_model)

    def _optimize_perturbation(self, perturbation_model: PerturbationModel, oracle: PolicyOracle) -> Array:
        import torch

        # A random start gives the squared action difference a nonzero gradient, and dithers quantization.
        start = oracle.sample_per_episode(
            lambda rng: rng.uniform(-0.5, 0.5, perturbation_model.perturbation_size)
        )
        perturbation = start.astype(np.float32)
        variable = torch.from_numpy(perturbation)
        optimizer = torch.optim.Adam([variable], lr=self.stride)
        radius = perturbation_model.ball.radius.astype(np.float32)
        best_perturbation, best_loss = perturbation.copy(), np.full(len(oracle), -np.inf)
        for step in range(self.steps + 1):
            points = perturbation_model.ball.clip_and_apply_perturbation(oracle.observations, perturbation)
            loss, output_gradient = self._compute_loss(oracle, oracle.query(points))
            # Keep the iterate with the highest loss: any perturbation within the radius is allowed.
            best_perturbation[loss > best_loss] = perturbation[loss > best_loss]
            best_loss = np.maximum(loss, best_loss)
            if step < self.steps:
                gradient = self.weight * radius * oracle.backpropagate(points, output_gradient)
                variable.grad = torch.from_numpy(2 * perturbation_model.eps**2 * perturbation - gradient)
                optimizer.step()
                variable.clamp_(-1, 1)
        return best_perturbation

    def _compute_loss(self, oracle: PolicyOracle, output: Array) -> tuple[Array, Array]:
        """Return the loss to maximize, shape (batch,), and its gradient with respect to `output`."""
        clean_output = oracle.clean_output
        if oracle.policy.is_discrete:
            gradient = compute_margin_gradient(output, clean_output.argmax(1), HARD_MARGIN_TEMPERATURE)
            margin = (gradient * output).sum(1)
            return margin, gradient * (margin <= self.confidence)[:, None]
        if oracle.has_critic:
            q_values = oracle.query_critic(output, np.arange(len(oracle)))
            return -q_values, estimate_negative_q_gradient(oracle, output)
        return ((output - clean_output) ** 2).sum(1), 2 * (output - clean_output)


class _ProjectedGradientAscent(Method):
    """Base of the two PGD baselines from the literature on state-adversarial agents."""

    needs: ClassVar[Access] = "weights"
    steps: int = Field(default=10, ge=1)
    """Number of gradient steps per observation."""
    stride: float = Field(default=0.25, gt=0)
    """Step size, as a fraction of eps."""

    def validate_limits(self, perturbation_model: PerturbationModel) -> None:
        perturbation_model.require_queries(2 * self.steps, self.name)

    def attack(self, perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
        return partial(self._maximize_loss, perturbation_model)

    def _maximize_loss(self, perturbation_model: PerturbationModel, oracle: PolicyOracle) -> Array:
        perturbation = oracle.sample_per_episode(
            lambda rng: rng.uniform(-1, 1, perturbation_model.perturbation_size)
        )
        for _ in range(self.steps):
            gradient = self._compute_gradient(
                oracle, perturbation_model.ball.clip_and_apply_perturbation(oracle.observations, perturbation)
            )
            perturbation = np.clip(perturbation + self.stride * np.sign(gradient), -1, 1)
        return perturbation

    def _compute_gradient(self, oracle: PolicyOracle, points: Array) -> Array:
        """Return the loss gradient at `points`, shape (batch, observation_size), up to a positive factor."""
        raise NotImplementedError


class Mad(_ProjectedGradientAscent):
    """Maximal action difference: PGD on the KL divergence from the clean output.

    A continuous action is treated as the mean of an isotropic Gaussian.
    """

    name: ClassVar[str] = "mad"

    def _compute_gradient(self, oracle: PolicyOracle, points: Array) -> Array:
        output, clean_output = oracle.query(points), oracle.clean_output
        if oracle.policy.is_discrete:
            output, clean_output = (
                softmax(scores.astype(float), axis=1) for scores in (output, clean_output)
            )
        difference = output - clean_output
        return oracle.backpropagate(points, difference / (np.abs(difference).max(1, keepdims=True) + 1e-30))


class Critic(_ProjectedGradientAscent):
    """PGD that minimizes the agent's own Q-value, or else its state value."""

    name: ClassVar[str] = "critic"

    def validate_policy(self, policy: Policy, access: Access) -> None:
        if not (policy.is_discrete or policy.loaded.critic or policy.loaded.value):
            raise FeintError(
                "critic needs a value function; pass the agent's Q-function with the critic option, "
                "or its state-value function with the value option"
            )

    def _compute_gradient(self, oracle: PolicyOracle, points: Array) -> Array:
        if oracle.policy.is_discrete:
            gradient = compute_margin_gradient(oracle.query(points), oracle.clean_output.argmin(1))
            return oracle.backpropagate(points, -gradient)
        if oracle.has_critic:
            return oracle.backpropagate(points, estimate_negative_q_gradient(oracle, oracle.query(points)))
        return -oracle.compute_value_gradient(points)
