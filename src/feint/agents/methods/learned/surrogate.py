"""Training for `obs-fgsm-bb`: a PPO surrogate agent in the same environment, without querying the victim."""

from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from feint.agents.engine.search_context import SearchContext
from feint.agents.environments.factory import Env
from feint.agents.methods.learned.config import SurrogateConfig
from feint.agents.methods.learned.networks import (
    Network,
    export_weights,
    seed_global_rngs,
    select_architecture,
)
from feint.agents.methods.learned.sb3_training import create_box_space, disable_logging, get_extractor_kwargs
from feint.agents.methods.method import LearnedArrays

MAX_ENV_COUNT = 8
"""Maximum number of parallel environments."""
MAX_ROLLOUT_SIZE = 1024
"""Maximum number of steps between PPO updates, over all environments."""
MINIBATCH_COUNT = 8
"""Number of minibatches per PPO epoch."""


class _BudgetedEnv(gym.Env[Any, Any]):
    """Flattens observations, resets on search seeds, and charges each step to the search budget."""

    def __init__(self, context: SearchContext, env: Env) -> None:
        self._context, self._env, self._policy = context, env, context.perturbation_model.policy
        self.observation_space = create_box_space(self._policy.layout.size, np.inf)
        is_discrete = self._policy.is_discrete
        self.action_space = gym.spaces.Discrete(self._policy.action_size) if is_discrete else env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._step_count = 0
        observation, info = self._env.reset(seed=self._context.draw_seeds(1)[0])
        self._mask = self._policy.read_mask(self._env, observation, info)
        return self._policy.layout.flatten([observation])[0], {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._context.charge_steps(1)
        self._step_count += 1
        if self._mask is not None and action not in (legal := self._policy.list_legal_actions(self._mask)):
            action = self._context.rng.choice(legal)
        env_action = self._policy.to_env_actions(np.array([action]))[0]
        observation, reward, terminated, truncated, info = self._env.step(env_action)
        truncated = truncated or self._step_count >= self._context.perturbation_model.context.max_steps
        if not (terminated or truncated):
            self._mask = self._policy.read_mask(self._env, observation, info)
        return self._policy.layout.flatten([observation])[0], reward, terminated, truncated, {}


def train_surrogate(config: SurrogateConfig, context: SearchContext) -> LearnedArrays:
    """Train PPO on the remaining budget of `context`, and return the actor's weights and architecture."""
    perturbation_model = context.perturbation_model
    env_pool, architecture = (
        perturbation_model.context.env_pool,
        select_architecture(perturbation_model.policy, config.architecture),
    )
    env_count = min(MAX_ENV_COUNT, env_pool.max_env_count)
    steps_per_env = (
        min(MAX_ROLLOUT_SIZE, context.remaining_steps) // (MINIBATCH_COUNT * env_count) * MINIBATCH_COUNT
    )
    rollout_size = steps_per_env * env_count
    envs = DummyVecEnv([partial(_BudgetedEnv, context, env_pool[index]) for index in range(env_count)])
    policy_kwargs = {"share_features_extractor": False, "net_arch": [], "log_std_init": -1.0}
    with seed_global_rngs(context.rng) as seed:
        model = PPO(
            "MlpPolicy",
            VecNormalize(envs, norm_obs=False),
            learning_rate=config.learning_rate,
            n_steps=steps_per_env,
            batch_size=rollout_size // MINIBATCH_COUNT,
            n_epochs=4 if architecture.convolutions else 10,
            policy_kwargs=get_extractor_kwargs(perturbation_model, architecture) | policy_kwargs,
            seed=seed,
            device="cpu",
        )
        step_count = context.remaining_steps // rollout_size * rollout_size
        disable_logging(model).learn(step_count, log_interval=None)  # type: ignore[arg-type]
        network = Network(perturbation_model, architecture, perturbation_model.policy.action_size)
    network.body, network.head = model.policy.pi_features_extractor.backbone, model.policy.action_net  # type: ignore[assignment]
    return export_weights(network, architecture)
