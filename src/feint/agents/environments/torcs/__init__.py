"""The TORCS driving environment. The simulator is a child process, which `torcs/build` sets up."""

import gymnasium as gym

from feint.agents.environments.torcs.driving import OFF_ROAD, SENSORS, TorcsEnv

ENV_ID = "feint/Torcs-v0"
gym.register(ENV_ID, f"{TorcsEnv.__module__}:{TorcsEnv.__name__}", max_episode_steps=1000)

__all__ = ["ENV_ID", "OFF_ROAD", "SENSORS", "TorcsEnv"]
