"""Environment settings, and the pool that creates instances with the wrappers that a policy requires."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id
from pydantic import Field

from feint.agents.environments import atari
from feint.agents.environments.evaluation_mode import EvaluationMode
from feint.agents.spaces import ObservationLayout
from feint.core.errors import FeintError, import_extra
from feint.core.settings import Settings

Env = gym.Env[Any, Any]

MAX_PARALLEL_ENVS = 16
"""Number of episodes that run in parallel and share each policy call."""


class Environment(Settings):
    """An environment with settings. `Environment("Hopper-v5")` is the same as the id alone."""

    source: Any
    """A Gymnasium id, a function that creates an environment, or an instance (slower: no batching)."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to `gymnasium.make`, or to the function."""
    atari: bool | None = None
    """Apply Atari preprocessing to an id. By default it follows from the policy's input shape."""
    max_steps: int | None = Field(default=None, ge=1)
    """Truncate episodes after this many steps."""

    def __init__(self, source: Any, **settings: Any) -> None:
        super().__init__(source=source, **settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle an id with its `EnvSpec`, because another process may not have registered it."""
        is_custom = isinstance(self.source, str) and not atari.is_atari_id(self.source)
        return _unpickle_environment, (dict(self), gym.registry.get(self.source) if is_custom else None)


def _unpickle_environment(settings: dict[str, Any], spec: EnvSpec | None) -> Environment:
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return Environment(**settings)


class EnvArgument(NamedTuple):
    """A keyword argument that the training environment was created with."""

    value: Any
    file: Path
    rejection_reason: str | None
    """Why the value must not be taken from the file, or None if it may be."""


@dataclass(frozen=True)
class EnvRequirements:
    """What a policy's files record about its training environment."""

    shapes: Any = None
    """The input's shape or a dict of shapes, with None for an axis of any length."""
    wrappers: tuple[Callable[[Env], Env], ...] = ()
    sb3_atari: atari.SB3Preprocessing | None = None
    """How a Stable-Baselines3 agent's Atari frames were preprocessed. None for other policies."""
    allows_channels_last: bool = False
    """Whether images may come with their channels last, though `shapes` has them first."""
    arguments: dict[str, EnvArgument] = field(default_factory=dict)

    def is_satisfied_by(self, layout: ObservationLayout) -> bool:
        """Return whether observations with `layout` match the policy's input shapes."""
        if not self.allows_channels_last:
            return self.shapes is None or _is_shape_match(self.shapes, layout.shapes)
        shapes = self.shapes if isinstance(self.shapes, dict) else {None: self.shapes}
        actual = {part.key: (part.shape, part.shape[-1:] + part.shape[:-1]) for part in layout.parts}
        return all(shape in actual.get(key, ()) for key, shape in shapes.items())


def _is_shape_match(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(key in actual and _is_shape_match(shape, actual[key]) for key, shape in expected.items())
    if isinstance(expected, dict) or isinstance(actual, dict) or len(expected) != len(actual):
        return False
    return all(
        required is None or required == length for required, length in zip(expected, actual, strict=True)
    )


class EnvPool:
    """Environment instances in evaluation mode, created on demand and reused between episodes.

    Args:
        settings: How to create an instance.
        requirements: The wrappers and arguments that the policy was trained with.
    """

    def __init__(self, settings: Environment, requirements: EnvRequirements) -> None:
        self.settings, self.requirements = settings, requirements
        self._is_user_instance = isinstance(settings.source, gym.Env)
        self.max_env_count = 1 if self._is_user_instance else MAX_PARALLEL_ENVS
        self._modes: list[EvaluationMode] = []
        unset = {
            name: argument for name, argument in requirements.arguments.items() if name not in settings.kwargs
        }
        self._applied_arguments, self._unapplied_arguments = (
            (unset, {}) if isinstance(settings.source, str) else ({}, unset)
        )
        for name, argument in self._applied_arguments.items():
            if argument.rejection_reason:
                raise FeintError(
                    f"{argument.file} sets the environment's {name} to {argument.rejection_reason}; "
                    f"set {name} yourself, with --env-arg or an Environment's kwargs"
                )
        self.kwargs = {
            name: argument.value for name, argument in self._applied_arguments.items()
        } | settings.kwargs

    @property
    def notes(self) -> list[str]:
        """Summary notes on how the instances differ from the given environment."""
        notes = self.get_evaluation_mode().list_notes()
        if self._applied_arguments:
            names = _format_arguments(self._applied_arguments)
            notes.append(f"The environment is created as in training, with {names}.")
        if self._unapplied_arguments:
            names = _format_arguments(self._unapplied_arguments)
            notes.append(f"Training set {names}; your own environment must do the same.")
        return notes

    def __getitem__(self, index: int) -> Env:
        return self.get_evaluation_mode(index).env

    def get_evaluation_mode(self, index: int = 0) -> EvaluationMode:
        """Return the `EvaluationMode` of the environment at `index`, which is created on first use."""
        while len(self._modes) <= index:
            with warnings.catch_warnings(action="ignore" if self._modes else None):  # warn only once
                env = self._create_env()
            if any(env.unwrapped is other.env.unwrapped for other in self._modes):
                raise FeintError(
                    "the env function returned the same environment twice; "
                    "create a new one in each call, or pass the environment itself"
                )
            self._modes.append(EvaluationMode(env, self._modes[0] if self._modes else None))
        return self._modes[index]

    def close(self, *, keep_count: int = 0) -> None:
        """Restore and close all but the first `keep_count` instances. A user's instance stays open."""
        while len(self._modes) > keep_count:
            mode = self._modes.pop()
            mode.restore()
            if not self._is_user_instance:
                mode.training_env.close()

    def _create_env(self) -> Env:
        source = self.settings.source
        if isinstance(source, str):
            return self._create_from_id(source)
        if self.settings.atari:
            raise FeintError("atari=True needs a Gymnasium id; in your own function, add the wrappers")
        env = source(**self.settings.kwargs) if callable(source) else source
        if not isinstance(env, gym.Env):
            raise FeintError(
                f"env produced a {type(env).__name__}; give a Gymnasium id, or a function that creates one "
                "gymnasium.Env (not a vector of them)"
            )
        # The user's own environment may have the agent's wrappers already.
        return (
            env
            if self.requirements.is_satisfied_by(ObservationLayout(env.observation_space))
            else self._apply_wrappers(env)
        )

    def _apply_wrappers(self, env: Env) -> Env:
        for wrapper in self.requirements.wrappers:
            env = wrapper(env)
        return env

    def _create_from_id(self, env_id: str) -> Env:
        is_atari_id, uses_preprocessing = atari.is_atari_id(env_id), self.settings.atari
        shapes, sb3_preprocessing = self.requirements.shapes, self.requirements.sb3_atari
        if uses_preprocessing is None:
            has_atari_wrapper = (
                sb3_preprocessing is not None and sb3_preprocessing.wrapper_arguments is not None
            )
            uses_preprocessing = is_atari_id and (has_atari_wrapper or atari.is_frame_stack_shape(shapes))
        if is_atari_id or uses_preprocessing:
            atari.register_atari_envs()
        if uses_preprocessing and not atari.is_atari_id(env_id):
            raise FeintError(f"{env_id} is not an Atari game; omit the atari option")
        kwargs = self.kwargs
        if uses_preprocessing:
            kwargs = (
                sb3_preprocessing.get_emulator_settings() if sb3_preprocessing else atari.EMULATOR_SETTINGS
            ) | kwargs
        with _translate_make_errors(env_id, self._applied_arguments):
            env = gym.make(env_id, **{"disable_env_checker": True, **kwargs})
        if uses_preprocessing and sb3_preprocessing:
            return sb3_preprocessing.wrap_env(env, shapes, self._apply_wrappers)
        return self._apply_wrappers(atari.apply_preprocessing(env, shapes) if uses_preprocessing else env)


def _format_arguments(arguments: dict[str, EnvArgument]) -> str:
    """List the names and files of arguments. Values are omitted because they may be credentials."""
    return ", ".join(f"{name} from {argument.file.name}" for name, argument in arguments.items())


@contextmanager
def _translate_make_errors(env_id: str, applied_arguments: dict[str, EnvArgument]) -> Iterator[None]:
    """Convert failures of `gym.make` to a `FeintError` that names the fix. Warn only on success."""
    try:
        with warnings.catch_warnings(record=True) as caught, _capture_mujoco_warnings(env_id):
            yield
    except gym.error.UnregisteredEnv as error:
        raise FeintError(
            f"cannot create {env_id}: {error} Write an Atari game as ALE/Pong-v5, "
            "and an environment of your own as module:Name-v0"
        ) from error
    except (gym.error.Error, ImportError, TypeError) as error:
        namespace, name, version = parse_env_id(env_id) if env_id in gym.registry else (None, "", None)
        newest = find_highest_version(namespace, name)
        if isinstance(error, ImportError) and newest != version:
            raise FeintError(
                f"{env_id} is deprecated and cannot be created ({error}); use {name}-v{newest}"
            ) from error
        arguments_text = f" with {_format_arguments(applied_arguments)}" if applied_arguments else ""
        raise FeintError(f"cannot create {env_id}{arguments_text}: {error}") from error
    for warning in caught:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


@contextmanager
def _capture_mujoco_warnings(env_id: str) -> Iterator[None]:
    """Reissue MuJoCo's warnings as Python warnings, instead of printing and logging them per instance."""
    if env_id not in gym.registry or "mujoco" not in str(gym.registry[env_id].entry_point):
        yield
        return
    mujoco, messages = import_extra("mujoco", extra="mujoco", needed_for=env_id), list[str]()
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
    for message in messages:
        warnings.warn(message, DeprecationWarning if "deprecated" in message else UserWarning, stacklevel=1)
