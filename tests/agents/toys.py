"""Small environments and policies whose optimal attacks are known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from feint.agents import Environment
from feint.demo.agent import POLICY

CARTPOLE = POLICY


WEIGHTS = np.array([[1.0], [-2.0], [0.5]], np.float32)


def make_cartpole(steps=40):
    return Environment("CartPole-v1", max_steps=steps)


class LinearRewardEnv(gym.Env):
    """Random observations; the reward is `gain` times the action. It logs each call."""

    observation_space = spaces.Box(-10, 10, (3,), np.float32)
    action_space = spaces.Box(-50, 50, (1,), np.float32)

    def __init__(self, length=10, log=None):
        self.length, self.gain, self.log = length, 2.0, [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append(("reset", seed))
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.state = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.state

    def step(self, action):
        self.log.append(("step", action.copy()))
        self.steps += 1
        return self.observe(), self.gain * float(action[0]), False, self.steps == self.length, {}


def apply_linear_policy(observations):
    return observations @ WEIGHTS


def create_linear_module():
    module = torch.nn.Linear(3, 1, bias=False)
    module.weight.data = torch.tensor(WEIGHTS.T)
    return module


class ImageEnv(gym.Env):
    """Random 8-bit frames; the reward is the action."""

    action_space = spaces.Discrete(3)

    def __init__(self, shape=(2, 36, 36)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.state = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return self.state

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), False, self.steps == 6, {}


def create_image_module():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(2, 2, 6, 6), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(72, 3)
        return torch.nn.Sequential(*layers)
