"""Wrapper utilities: inspecting a wrapper stack, and Stable-Baselines3's frame stacking."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from feint.core.errors import FeintError

Env = gym.Env[Any, Any]


def iterate_wrappers(env: Env) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def list_wrappers(env: Env, *class_names: str) -> list[Any]:
    """List the wrappers of `env`, outermost first, that are instances of a class in `class_names`."""
    return [
        wrapper
        for wrapper in iterate_wrappers(env)
        if any(cls.__name__ in class_names for cls in type(wrapper).__mro__)
    ]


def list_training_envs(model: Any) -> list[Env]:
    """List the environments that `model` trains in, except those that run in subprocesses."""
    vec_env = getattr(model, "env", None)
    return [] if vec_env is None else getattr(vec_env.unwrapped, "envs", [])


class ConcatenateFrames(gym.ObservationWrapper[Any, Any, Any]):
    """Concatenate the last `count` observations, oldest first, along their channel axis or last axis.

    Args:
        env: An environment with a `Box` observation space.
        count: Number of frames.
        padding: Value of the frames before the first one. It may lie outside the observation space.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int, padding: Any = 0) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box):
            raise FeintError(f"cannot stack frames of {space}; give env as a function that stacks them")
        is_channels_first = space.dtype == np.uint8 and len(space.shape) == 3 and np.argmin(space.shape) == 0
        self._axis = 0 if is_channels_first else -1
        self._padding_frames = [np.full(space.shape, padding, space.dtype)] * count
        self._frames = deque(self._padding_frames, maxlen=count)
        low, high = (np.concatenate([bound] * count, self._axis) for bound in (space.low, space.high))
        self.observation_space = spaces.Box(low, high, dtype=space.dtype.type)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._frames.extend(self._padding_frames)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        self._frames.append(np.array(observation, self.observation_space.dtype))
        return np.concatenate(self._frames, self._axis)
