"""Vector environments: extracting one sub-environment, and replacing a model's training environments."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import gymnasium as gym

from feint.agents.environments.factory import Environment
from feint.agents.environments.wrappers import ConcatenateFrames, Env, list_training_envs
from feint.core.errors import FeintError

# Classes are matched by name, because Stable-Baselines3 is optional.
_IGNORED_WRAPPERS = (
    "VecMonitor",
    "VecCheckNan",
    "VecVideoRecorder",
    "RecordEpisodeStatistics",
    "DictInfoToList",
)
"""Vector wrappers that change neither observations nor actions."""


def unwrap_vector_env(settings: Environment) -> tuple[Environment, Any]:
    """Return settings for a single environment, and the vector's `VecNormalize` or None."""
    source, normalizer = settings.source, None
    if isinstance(source, gym.vector.VectorEnv):
        source = _unwrap_gymnasium(source)
    elif any(cls.__name__ == "VecEnv" for cls in type(source).__mro__):
        source, normalizer = _unwrap_sb3(source)
    return settings.model_copy(update={"source": source}), normalizer


def _unwrap_gymnasium(vector_env: Any) -> Any:
    if isinstance(vector_env, gym.vector.VectorWrapper):
        if type(vector_env).__name__ not in _IGNORED_WRAPPERS:
            raise _build_unsupported_error(vector_env)
        return _unwrap_gymnasium(vector_env.env)
    if isinstance(vector_env, gym.vector.SyncVectorEnv):
        return vector_env.envs[0]
    if isinstance(vector_env, gym.vector.AsyncVectorEnv):
        return vector_env.env_fns[0]
    if vector_env.spec is None:
        raise _build_unsupported_error(vector_env)
    vector_arguments = ("num_envs", "vectorization_mode")
    arguments = {
        name: value for name, value in vector_env.spec.kwargs.items() if name not in vector_arguments
    }
    return partial(gym.make, vector_env.spec.id, **arguments)


def _unwrap_sb3(vector_env: Any) -> tuple[Any, Any]:
    from stable_baselines3.common import vec_env

    if isinstance(vector_env, vec_env.DummyVecEnv):
        return vector_env.envs[0], None
    if not isinstance(vector_env, vec_env.VecEnvWrapper):
        raise _build_unsupported_error(vector_env)
    env, normalizer = _unwrap_sb3(vector_env.venv)
    if isinstance(vector_env, vec_env.VecNormalize):
        return env, vector_env
    if isinstance(vector_env, vec_env.VecFrameStack):
        # Frames that are stacked after normalization are padded with the mean.
        padding = getattr(normalizer.obs_rms, "mean", 0) if normalizer and normalizer.norm_obs else 0
        return ConcatenateFrames(env, vector_env.stacked_obs.n_stack, padding), normalizer
    # A Stable-Baselines3 policy transposes images itself.
    if isinstance(vector_env, vec_env.VecTransposeImage) or type(vector_env).__name__ in _IGNORED_WRAPPERS:
        return env, normalizer
    raise _build_unsupported_error(vector_env)


def _build_unsupported_error(vector_env: Any) -> FeintError:
    return FeintError(
        f"cannot extract a single environment from a {type(vector_env).__name__}; "
        "give env as a Gymnasium id, "
        "or as a function that creates one gymnasium.Env with the same preprocessing"
    )


def replace_training_envs(model: Any, envs: Sequence[Env]) -> None:
    """Make `model` train in `envs`, one per `model.n_envs`, under its current `VecNormalize` if it has one.

    The new `VecNormalize` shares its running statistics with the previous one, so either can be saved.
    """
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    vec_env: VecEnv = DummyVecEnv([partial(Monitor, env) for env in envs])
    if (previous := model.get_vec_normalize_env()) is not None:
        normalizer = copy(previous)  # its `__getstate__` omits the wrapped VecEnv
        normalizer.set_venv(vec_env)
        vec_env = normalizer
    model.set_env(vec_env)


def is_training_env(model: Any, env: Env) -> bool:
    """Return whether `env` is one of the in-process environments that `model` trains in."""
    return any(training_env.unwrapped is env.unwrapped for training_env in list_training_envs(model))
