"""Atari preprocessing, as Gymnasium and Stable-Baselines3 apply it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TransformObservation

from feint.agents.environments.wrappers import ConcatenateFrames, Env, list_training_envs, list_wrappers
from feint.core.errors import import_extra

FRAME_SIZE = 84
"""Side length of a preprocessed frame, in pixels."""
DEFAULT_STACK_SIZE = 4
"""Number of stacked frames if the policy declares no input shape."""
FRAME_SKIP = 4
"""Number of emulator frames per step."""
MAX_NOOP_STEPS = 30
"""Maximum number of no-op actions after a reset."""
EMULATOR_SETTINGS = {"frameskip": 1, "repeat_action_probability": 0.0}
"""The settings of the NoFrameskip ids, whose agents fail under the sticky actions of v5."""


def register_atari_envs() -> None:
    """Register the ALE environments with Gymnasium."""
    ale = import_extra("ale_py", extra="atari", needed_for="Atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Warning)  # no banner for each emulator


def is_atari_id(env_id: str) -> bool:
    """Return whether `env_id` names an Atari game. Call `register_atari_envs` before creating one."""
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        return True
    return env_id in gym.registry and "ale_py" in str(gym.registry[env_id].entry_point)


def is_frame_stack_shape(shape: Any) -> bool:
    """Whether a policy's input shape is that of stacked, preprocessed frames."""
    return isinstance(shape, tuple) and len(shape) == 3 and shape.count(FRAME_SIZE) == 2


def apply_preprocessing(env: Env, shape: Any) -> Env:
    """Apply frame skipping, grayscale and resizing, and stack frames oldest first to match `shape`."""
    import_extra("cv2", extra="atari", needed_for="Atari preprocessing")
    shape = shape if is_frame_stack_shape(shape) else (DEFAULT_STACK_SIZE, FRAME_SIZE, FRAME_SIZE)
    env = AtariPreprocessing(env, noop_max=MAX_NOOP_STEPS, frame_skip=FRAME_SKIP, screen_size=FRAME_SIZE)
    if shape[0] != FRAME_SIZE:
        return FrameStackObservation(env, shape[0])
    return _transpose_frames(FrameStackObservation(env, shape[2]), (1, 2, 0))


@dataclass(frozen=True)
class SB3Preprocessing:
    """The Atari preprocessing of a Stable-Baselines3 agent.

    Attributes:
        wrapper_arguments: The arguments of its `AtariWrapper`. None if it is not known to have had one.
        is_applied_by_config: Whether that wrapper is among those of the agent's RL Zoo config.
        training_id: The environment id that the agent was trained on, if it is known.
        emulator_settings: The emulator's settings in training, if they are known.
    """

    wrapper_arguments: dict[str, Any] | None = None
    is_applied_by_config: bool = False
    training_id: str | None = None
    emulator_settings: dict[str, Any] | None = None

    def get_emulator_settings(self) -> dict[str, Any]:
        """Return the emulator's `frameskip` and `repeat_action_probability` in training."""
        if self.emulator_settings is not None:
            return self.emulator_settings
        if self.training_id in gym.registry:
            registered = gym.registry[self.training_id].kwargs
            return {name: registered[name] for name in EMULATOR_SETTINGS if name in registered}
        # With `frame_skip=1` the wrapper skips no frames, so the id's own settings apply.
        return {} if (self.wrapper_arguments or {}).get("frame_skip") == 1 else EMULATOR_SETTINGS

    def wrap_env(self, env: Env, shape: Any, apply_config: Callable[[Env], Env]) -> Env:
        """Apply `AtariWrapper`, the config's other wrappers and the frame stack.

        Args:
            env: The emulator.
            shape: The policy's input shape.
            apply_config: Applies the wrappers and the frame stack of the agent's RL Zoo config.
        """
        import_extra("cv2", extra="atari", needed_for="Atari preprocessing")
        from stable_baselines3.common.atari_wrappers import AtariWrapper

        if not self.is_applied_by_config:
            env = AtariWrapper(env, **(self.wrapper_arguments or {}))
        env = apply_config(env)
        frame_shape = env.observation_space.shape or ()
        if isinstance(shape, tuple) and frame_shape[2:] == (1,):
            env = ConcatenateFrames(env, max(math.prod(shape) // math.prod(frame_shape), 1))
        actual_shape = env.observation_space.shape or ()
        return _transpose_frames(env, (2, 0, 1)) if shape == actual_shape[-1:] + actual_shape[:-1] else env


def read_sb3_preprocessing(model: Any) -> SB3Preprocessing | None:
    """Read the Atari preprocessing of a Stable-Baselines3 algorithm from its in-process environment.

    Returns:
        None if that environment has Gymnasium's `AtariPreprocessing`. The defaults if there is no
        such environment, or if it has no `AtariWrapper`.
    """
    env: Any = next(iter(list_training_envs(model)), None)
    if list_wrappers(env, "AtariPreprocessing"):
        return None
    if not list_wrappers(env, "AtariWrapper"):
        return SB3Preprocessing()

    def read_attribute(class_name: str, attribute: str, default: float) -> Any:
        return next((getattr(wrapper, attribute) for wrapper in list_wrappers(env, class_name)), default)

    arguments = {
        "noop_max": read_attribute("NoopResetEnv", "noop_max", 0),
        "frame_skip": read_attribute("MaxAndSkipEnv", "_skip", 1),
        "screen_size": read_attribute("WarpFrame", "width", FRAME_SIZE),
        "action_repeat_probability": read_attribute("StickyActionEnv", "action_repeat_probability", 0),
        "terminal_on_life_loss": bool(list_wrappers(env, "EpisodicLifeEnv")),
        "clip_reward": bool(list_wrappers(env, "ClipRewardEnv")),
    }
    emulator_settings = {
        "frameskip": env.unwrapped._frameskip,
        "repeat_action_probability": env.unwrapped.ale.getFloat("repeat_action_probability"),
    }
    return SB3Preprocessing(arguments, emulator_settings=emulator_settings)


def _transpose_frames(env: Any, axes: tuple[int, int, int]) -> Env:
    space = env.observation_space
    transposed = gym.spaces.Box(space.low.transpose(axes), space.high.transpose(axes), dtype=space.dtype)
    return TransformObservation(env, lambda frames: frames.transpose(axes), transposed)
