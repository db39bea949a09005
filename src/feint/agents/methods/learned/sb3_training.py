"""Stable-Baselines3 adapters for the learned attacks, and the DDPG adversary on continuous actions."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DDPG
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.rollout import Rollout
from feint.agents.engine.search_context import SearchContext
from feint.agents.environments.factory import Env
from feint.agents.methods.learned.config import ActionNetworkConfig
from feint.agents.methods.learned.networks import (
    HIDDEN_WIDTH,
    Architecture,
    Backbone,
    Network,
    export_weights,
    get_default_architecture,
)
from feint.agents.methods.learned.training import MAX_BUFFER_BYTES, TARGET_UPDATE_RATE
from feint.agents.methods.method import LearnedArrays
from feint.core.arrays import Array

ACTION_NOISE_STD = 0.45
"""Standard deviation of the exploration noise's increment per step, as a fraction of eps."""
ACTION_NOISE_DECAY = 0.1
"""Mean reversion per step. Uncorrelated noise averages out, and never makes an agent fall."""


def create_box_space(size: int, bound: float = 1.0) -> spaces.Box:
    """Return the space [-bound, bound]^size."""
    return spaces.Box(-bound, bound, (size,), np.float32)


def disable_logging[Algorithm: BaseAlgorithm](model: Algorithm) -> Algorithm:
    """Replace the default logger, which creates a temporary directory, and return `model`."""
    model.set_logger(Logger(None, []))
    return model


def create_ddpg(env: Env, noise_std: float, *, noise_decay: float = 1.0, **ddpg_kwargs: Any) -> DDPG:
    """Create a DDPG model on the CPU.

    Args:
        env: Training environment.
        noise_std: Standard deviation of the exploration noise's increment per step.
        noise_decay: Ornstein-Uhlenbeck mean reversion per step. 1 gives uncorrelated noise.
        **ddpg_kwargs: Passed to `DDPG`.
    """
    shape = env.action_space.shape or ()
    mean, std = np.zeros(shape), np.full(shape, noise_std)
    noise: ActionNoise = (
        NormalActionNoise(mean, std)
        if noise_decay == 1
        else OrnsteinUhlenbeckActionNoise(mean, std, theta=noise_decay, dt=1)
    )
    return disable_logging(DDPG("MlpPolicy", env, action_noise=noise, device="cpu", **ddpg_kwargs))


class _BackboneExtractor(BaseFeaturesExtractor):
    def __init__(
        self, observation_space: spaces.Box, perturbation_model: PerturbationModel, architecture: Architecture
    ) -> None:
        backbone = Backbone(perturbation_model, architecture)
        super().__init__(observation_space, backbone.feature_count)
        self.backbone = backbone

    def forward(self, observations: Tensor) -> Tensor:
        return self.backbone(observations)


def get_extractor_kwargs(perturbation_model: PerturbationModel, architecture: Architecture) -> dict[str, Any]:
    """Return the `policy_kwargs` that make a `Backbone` the policy's features extractor."""
    return {
        "features_extractor_class": _BackboneExtractor,
        "features_extractor_kwargs": {"perturbation_model": perturbation_model, "architecture": architecture},
    }


class _ActionAdversaryEnv(gym.Env[Any, Any]):
    """The agent and its environment as one environment, whose actions are action perturbations."""

    rollout: Rollout

    def __init__(self, context: SearchContext) -> None:
        self._context, self._layout = context, context.perturbation_model.layout
        self.observation_space = create_box_space(self._layout.size, np.inf)
        self.action_space = create_box_space(context.perturbation_model.perturbation_size)
        self.perturbation: Array = np.zeros(0)
        self._squared_reward_sum = self._step_count = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # The rollout has already started the next episode.
        return self._layout.flatten([self.rollout.active_episodes[0].observation])[0], {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._context.charge_steps(1)
        self.perturbation = action[None]
        transition = self.rollout.advance()
        (episode,), (reward,), (terminated,) = transition.episodes, transition.rewards, transition.terminated
        self._squared_reward_sum += reward**2
        self._step_count += 1
        adversary_reward = -reward / (np.sqrt(self._squared_reward_sum / self._step_count) or 1.0)
        truncated = self.rollout.active_episodes[0] is not episode and not terminated
        return self._layout.flatten([episode.observation])[0], adversary_reward, terminated, truncated, {}


def train_action_offset(config: ActionNetworkConfig, context: SearchContext, seed: int) -> LearnedArrays:
    """Train an offset to continuous actions by DDPG, and return the actor as `Network` weights."""
    perturbation_model, env = context.perturbation_model, _ActionAdversaryEnv(context)
    architecture = get_default_architecture(perturbation_model.layout)
    update_interval = max(1, context.remaining_steps // config.updates)
    step_count = context.remaining_steps // update_interval * update_interval
    with context.open_rollout(lambda _: env.perturbation, 1) as env.rollout:
        model = create_ddpg(
            env,
            noise_std=ACTION_NOISE_STD,
            noise_decay=ACTION_NOISE_DECAY,
            learning_rate=config.learning_rate,
            buffer_size=min(step_count, MAX_BUFFER_BYTES // (8 * perturbation_model.layout.size)),
            learning_starts=step_count // 60,
            batch_size=config.batch,
            gamma=config.discount,
            train_freq=update_interval,
            gradient_steps=1,
            tau=TARGET_UPDATE_RATE,
            policy_kwargs=get_extractor_kwargs(perturbation_model, architecture)
            | {"net_arch": {"pi": [], "qf": [HIDDEN_WIDTH]}},
            seed=seed,
        )
        model.learn(step_count, log_interval=None)  # type: ignore[arg-type]
    network = Network(perturbation_model, architecture, perturbation_model.policy.action_size)
    network.body, network.head = model.actor.features_extractor.backbone, model.actor.mu[0]  # type: ignore[assignment]
    return export_weights(network)
