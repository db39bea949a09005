"""Builders and reference results that the policy tests share."""

from pathlib import Path

import pytest
import torch
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DDPG, DQN, SAC, TD3

from feint import ObservationThreat, evaluate_agent
from feint.agents import Environment

THREAT = ObservationThreat(eps=0.1)
STEPS = 12


def create_model(algorithm, env, policy="MlpPolicy", **settings):
    buffer_settings = {"buffer_size": 10} if algorithm in (DQN, QRDQN, DDPG, TD3, SAC, TQC) else {}
    settings = {"policy_kwargs": {"net_arch": [8]}} | buffer_settings | settings
    return algorithm(policy, env, seed=0, device="cpu", **settings)


def evaluate_briefly(policy, env="Pendulum-v1", method="random", **kwargs):
    """Evaluate `policy` on one episode of `STEPS` steps."""
    return evaluate_agent(
        policy, Environment(env, max_steps=STEPS, kwargs=kwargs), THREAT, method=method, episodes=1
    )


def compute_sb3_return(model):
    """Return the result of Stable-Baselines3's prediction loop in the model's own environment."""
    env = model.get_env()
    env.seed(0)
    observation, state, total = env.reset(), None, 0
    for _ in range(STEPS):
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, done, _ = env.step(action)
        total += reward[0]
        if done[0]:
            break
    return pytest.approx(total, rel=1e-4)


class CodeExecutionPayload:
    """Creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def export_onnx(module, inputs, path, *, is_batched=True, names=None):
    names = names or [f"input{index}" for index in range(len(inputs))]
    axes = {name: {0: "batch"} for name in names} if is_batched else None
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path
