"""Train the DQN driver for TORCS: `python scripts/train_driver.py`. Needs Stable-Baselines3 2.7 or later."""

import copy
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from feint.agents.environments.torcs import ENV_ID

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "feint" / "demo" / "driver.onnx"
TRAINING_STEP_COUNT = 600_000
EVALUATION_INTERVAL = 50_000
"""Number of training steps between checkpoints."""
INITIAL_LEARNING_RATE = 7e-4
"""It decays linearly with the step count, and is updated at each checkpoint."""
TRAINING_SEED = 1_000_000
"""Far above the seeds of the episodes that feint reports, so that those are not trained on."""
VALIDATION_SEED = 2_000_000
"""First seed of the episodes that select the checkpoint."""
REWARD_PER_METER = 0.05
EDGE_MARGIN = 3
"""Distance to the road edge, in meters, below which the reward decreases linearly to zero."""
CRASH_PENALTY = 2

RANGE_FINDER_SCALES = [8, 10, 14, 22, 35, 45, 55, 65, 70, 70, 70, 65, 55, 45, 35, 22, 14, 10, 8]
"""Typical reading of each range finder, in meters."""
OBSERVATION_MEAN = np.array([5, 0, 0, 30, 0, 0, 0, 700, *RANGE_FINDER_SCALES], np.float32)
"""Approximate mean of each sensor, in observation order."""
OBSERVATION_STD = np.array([2, 0.5, 0.15, 12, 1.5, 0.5, 4, 250, *RANGE_FINDER_SCALES], np.float32)
"""Approximate standard deviation of each sensor, in observation order."""


class TrainingWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Standardizes observations, and shapes the reward to penalize crashes and driving near the road edge."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, OBSERVATION_MEAN.shape)

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**keywords)
        return (observation - OBSERVATION_MEAN) / OBSERVATION_STD, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, distance, has_crashed, truncated, info = self.env.step(action)
        edge_factor = min(1, observation[0] / EDGE_MARGIN)
        reward = REWARD_PER_METER * float(distance) * edge_factor - CRASH_PENALTY * has_crashed
        return (observation - OBSERVATION_MEAN) / OBSERVATION_STD, reward, has_crashed, truncated, info


def train_q_network() -> torch.nn.Sequential:
    """Train with DQN, and return the checkpoint with the highest mean distance on the validation episodes."""
    model = DQN(
        "MlpPolicy",
        make_vec_env(ENV_ID, n_envs=16, seed=TRAINING_SEED, wrapper_class=TrainingWrapper),
        learning_rate=INITIAL_LEARNING_RATE,
        buffer_size=200_000,
        learning_starts=5_000,
        batch_size=128,
        gamma=0.97,
        n_steps=3,
        train_freq=1,
        gradient_steps=2,
        target_update_interval=2_000,
        exploration_fraction=1,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        policy_kwargs={"net_arch": [96, 96]},
        seed=TRAINING_SEED,
        device="cpu",
    )
    validation_env = make_vec_env(ENV_ID, n_envs=12, wrapper_class=TrainingWrapper)
    checkpoints = []
    while model.num_timesteps < TRAINING_STEP_COUNT:
        learning_rate = INITIAL_LEARNING_RATE * (1 - model.num_timesteps / TRAINING_STEP_COUNT)
        model.lr_schedule = lambda _, learning_rate=learning_rate: learning_rate  # type: ignore[misc]
        model.learn(EVALUATION_INTERVAL, reset_num_timesteps=False)
        validation_env.seed(VALIDATION_SEED)
        # The `Monitor` is inside `TrainingWrapper`, so it reports the unshaped return, in meters.
        mean_distance, _ = evaluate_policy(model, validation_env, validation_env.num_envs)
        print(f"{model.num_timesteps:,} steps: {mean_distance:,.0f} m per episode", flush=True)
        checkpoints.append((mean_distance, copy.deepcopy(model.q_net.q_net)))
    return max(checkpoints, key=lambda checkpoint: checkpoint[0])[1]


def export_q_network(network: torch.nn.Sequential) -> None:
    """Export to ONNX with the standardization folded into the first layer, so it takes raw observations."""
    input_layer = network[0]
    assert isinstance(input_layer, torch.nn.Linear)
    input_layer.weight.data /= torch.from_numpy(OBSERVATION_STD)
    input_layer.bias.data -= input_layer.weight.data @ torch.from_numpy(OBSERVATION_MEAN)
    torch.onnx.export(
        network,
        (torch.zeros(1, len(OBSERVATION_MEAN)),),
        OUTPUT_PATH,
        input_names=["sensors"],
        output_names=["q"],
        dynamic_axes={"sensors": {0: "batch"}, "q": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export_q_network(train_q_network())
    print(f"Wrote {OUTPUT_PATH}")
