"""Disable the training behavior of wrappers, so that an episode depends only on its seed and actions."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.wrappers import NormalizeObservation

from feint.agents.environments.wrapper_state import StateRestoringEnv, find_wrapper_states
from feint.agents.environments.wrappers import Env, iterate_wrappers, list_wrappers

Wrapper = gym.Wrapper[Any, Any, Any, Any]

# Classes are matched by name, because Stable-Baselines3 is optional and CleanRL has copies of its wrappers.
REWARD_SCALING_WRAPPERS = ("NormalizeReward", "ClipReward", "ClipRewardEnv")
"""Wrappers that rescale rewards for training."""

RESET_STEPPING_WRAPPERS = ("NoopResetEnv", "FireResetEnv", "EpisodicLifeEnv")
"""Wrappers that take steps in `reset` and discard their rewards."""

RAW_REWARD_WRAPPERS = (*REWARD_SCALING_WRAPPERS, "RewardRecorder")
"""Returns sum the rewards below the innermost of these. An RL Zoo config inserts its own `RewardRecorder`."""


class RewardRecorder(Wrapper):
    """Accumulate the rewards and the end-of-episode flags that the wrappers above it may change."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.unreported_reward = 0.0
        self.terminated = self.truncated = False
        self.is_mid_episode = False
        """While True, a `reset` by an outer wrapper keeps the record."""
        self.is_between_lives = False
        """While True, steps after the end of the game belong to the next game and are not recorded."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if not self.is_mid_episode:
            self.unreported_reward, self.terminated, self.truncated = 0.0, False, False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if not (self.is_between_lives and (self.terminated or self.truncated)):
            self.unreported_reward += float(result[1])
            self.terminated, self.truncated = result[2:4]
        return result


class RawEpisodes(Wrapper):
    """Count the rewards earned in `reset`, and join the lives of an `EpisodicLifeEnv` into one episode.

    Args:
        env: The environment.
        recorder: One of its wrappers.
        uses_raw_rewards: Report the recorder's reward of each step instead of that of `env`.
    """

    def __init__(self, env: Env, recorder: RewardRecorder, *, uses_raw_rewards: bool) -> None:
        super().__init__(env)
        self._recorder, self._uses_raw_rewards = recorder, uses_raw_rewards
        self._life_wrappers = list_wrappers(env, "EpisodicLifeEnv")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        for wrapper in self._life_wrappers:
            wrapper.was_real_done = True  # otherwise it ignores `seed` and continues the previous game
        self._recorder.is_mid_episode = self._recorder.is_between_lives = False
        result = self.env.reset(seed=seed, options=options)
        self._recorder.is_mid_episode = True
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recorder = self._recorder
        reset_reward = recorder.unreported_reward
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not self._uses_raw_rewards:
            recorder.unreported_reward = reset_reward + float(reward)
        if terminated and not truncated and any(not wrapper.was_real_done for wrapper in self._life_wrappers):
            recorder.is_between_lives = True
            observation, info = self.env.reset()  # as a VecEnv does; the game may end during this reset
            recorder.is_between_lives = False
            terminated, truncated = recorder.terminated, recorder.truncated
        reward, recorder.unreported_reward = recorder.unreported_reward, 0.0
        return observation, reward, terminated, truncated, info


class EvaluationMode:
    """Freeze the observation statistics of `env` and report its raw rewards, until `restore` is called.

    Args:
        env: The environment, whose wrappers are modified in place.
        reference: Another instance of the same environment, whose statistics this one shares.

    Attributes:
        env: The environment to evaluate in.
        training_env: The environment as it was given.
        unfitted_normalizers: The `NormalizeObservation` wrappers that were updating and had seen no data.
        wrapper_states: The user-defined wrappers whose state is restored before each episode.
    """

    def __init__(self, env: Env, reference: "EvaluationMode | None" = None) -> None:
        self.env = self.training_env = env
        self._undo_stack = ExitStack()
        self._normalizers: list[NormalizeObservation[Any, Any, Any]] = [
            wrapper
            for wrapper in iterate_wrappers(env)
            if _is_normalizer(wrapper) and wrapper.update_running_mean
        ]
        self.unfitted_normalizers = [
            wrapper
            for wrapper in self._normalizers
            if not wrapper.obs_rms.mean.any() and (wrapper.obs_rms.var == 1).all()
        ]
        sources = reference._normalizers if reference else self._normalizers
        for wrapper, source in zip(self._normalizers, sources, strict=True):
            self._override_attribute(wrapper, "update_running_mean", False)
            self._override_attribute(wrapper, "obs_rms", deepcopy(source.obs_rms))
        if wrappers := list_wrappers(env, *RAW_REWARD_WRAPPERS, *RESET_STEPPING_WRAPPERS):
            uses_raw_rewards = bool(list_wrappers(env, *RAW_REWARD_WRAPPERS))
            recorder = RewardRecorder(wrappers[-1].env)
            self._override_attribute(wrappers[-1], "env", recorder)
            self.env = RawEpisodes(env, recorder, uses_raw_rewards=uses_raw_rewards)
        self.wrapper_states = find_wrapper_states(
            wrapper for wrapper in iterate_wrappers(env) if not _is_normalizer(wrapper)
        )
        for wrapper, state in self.wrapper_states:
            for attribute, value in state.items():
                self._override_attribute(wrapper, attribute, deepcopy(value))
        if self.wrapper_states:
            self.env = StateRestoringEnv(self.env, self.wrapper_states)

    def _override_attribute(self, wrapper: Wrapper, attribute: str, value: Any) -> None:
        self._undo_stack.callback(setattr, wrapper, attribute, getattr(wrapper, attribute))
        setattr(wrapper, attribute, value)

    def restore(self) -> None:
        """Undo every modification of the wrappers."""
        self._undo_stack.close()

    @property
    def disables_training_wrappers(self) -> bool:
        """Whether observation statistics are frozen or reward scaling is bypassed."""
        return bool(self._normalizers or list_wrappers(self.training_env, *REWARD_SCALING_WRAPPERS))

    def list_notes(self) -> list[str]:
        """Describe, for the summary, how evaluation differs from the environment as it was given."""
        notes = []
        if self.unfitted_normalizers:
            notes.append(
                "NormalizeObservation had no statistics, so they were estimated from clean warm-up episodes "
                "and frozen. To evaluate the agent as trained, set its obs_rms to the training statistics."
            )
        elif self._normalizers:
            notes.append("The statistics of NormalizeObservation are frozen.")
        if wrappers := list_wrappers(self.training_env, *REWARD_SCALING_WRAPPERS):
            notes.append(f"Returns are sums of the raw rewards, before {type(wrappers[-1]).__name__}.")
        if self.wrapper_states:
            names = ", ".join(type(wrapper).__name__ for wrapper, _ in self.wrapper_states)
            notes.append(f"The numeric attributes of {names} are restored before each episode.")
        return notes


def _is_normalizer(wrapper: Wrapper) -> bool:
    """Return whether `wrapper` has the interface of Gymnasium's `NormalizeObservation`."""
    return hasattr(wrapper, "obs_rms") and hasattr(wrapper, "update_running_mean")
