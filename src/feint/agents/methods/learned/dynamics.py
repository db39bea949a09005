"""The DDPG adversary of `env-search-bb`. It observes the dynamics perturbation and outputs an increment."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from feint.agents.methods.learned.networks import export_weights, seed_global_rngs
from feint.agents.methods.learned.sb3_training import create_box_space, create_ddpg
from feint.agents.methods.method import LearnedArrays
from feint.core.arrays import Array

MAX_INCREMENT = 0.5
"""Largest change of a parameter in one step, as a fraction of eps."""


class _ParameterSearchEnv(gym.Env[Any, Any]):
    """An environment in which each step evaluates one dynamics perturbation."""

    def __init__(
        self,
        evaluate_costs: Callable[[Array], Array],
        parameter_count: int,
        episode_length: int,
        warmup_steps: int,
    ) -> None:
        self._evaluate_costs, self._parameter_count = evaluate_costs, parameter_count
        self._episode_length, self._warmup_steps = episode_length, warmup_steps
        self.observation_space = self.action_space = create_box_space(parameter_count)
        self._costs: list[float] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._perturbation, self._step_count = np.zeros(self._parameter_count, np.float32), 0
        return self._perturbation, {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._perturbation = np.clip(self._perturbation + MAX_INCREMENT * action, -1, 1)
        self._step_count += 1
        self._costs.append(self._evaluate_costs(self._perturbation[None])[0])
        # The reward is the negated, standardized cost. The reciprocal would diverge as the cost nears 0.
        reward = (np.mean(self._costs[: self._warmup_steps]) - self._costs[-1]) / (np.std(self._costs) or 1.0)
        return self._perturbation, float(reward), False, self._step_count == self._episode_length, {}


def train_dynamics_adversary(
    evaluate_costs: Callable[[Array], Array],
    rng: np.random.Generator,
    *,
    parameter_count: int,
    candidate_count: int,
    episode_length: int,
) -> LearnedArrays:
    """Train DDPG to propose perturbations with a low cost.

    Args:
        evaluate_costs: Maps perturbations, shape (n, parameter_count), to costs, shape (n,).
        rng: Source of the training seed.
        parameter_count: Number of physical parameters.
        candidate_count: Total number of perturbations to evaluate.
        episode_length: Number of increments before the perturbation is reset to zero.

    Returns:
        The actor's weights.
    """
    warmup_steps = max(1, candidate_count // 5)
    with seed_global_rngs(rng) as seed:
        model = create_ddpg(
            _ParameterSearchEnv(evaluate_costs, parameter_count, episode_length, warmup_steps),
            noise_std=0.5,
            buffer_size=candidate_count,
            learning_starts=warmup_steps,
            batch_size=32,
            gamma=0.5,
            gradient_steps=int(np.clip(1000 // candidate_count, 1, 10)),
            tau=0.05,
            policy_kwargs={"net_arch": [64, 64]},
            seed=seed,
        )
        model.learn(candidate_count, log_interval=None)  # type: ignore[arg-type]
    return export_weights(model.actor)
