"""Stable-Baselines3 policies, from objects or zips, with their normalization and wrappers."""

import inspect
import re
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from feint.agents.environments.atari import read_sb3_preprocessing
from feint.agents.environments.factory import EnvRequirements
from feint.agents.environments.wrappers import ConcatenateFrames
from feint.agents.policies.base import LoadedPolicy
from feint.agents.policies.normalization import (
    NormalizationStatistics,
    describe_normalization,
    read_normalization,
    was_trained_normalized,
)
from feint.agents.policies.pytorch import TorchNetwork
from feint.agents.policies.sb3.checkpoint import read_checkpoint
from feint.agents.policies.sb3.rl_zoo import ZooConfig, read_zoo_config
from feint.agents.spaces import ObservationLayout
from feint.core.errors import FeintError


class _PreprocessingModule(torch.nn.Module):
    """Applies the transposition and normalization of the training VecEnv wrappers to raw observations."""

    def __init__(self, policy: Any, normalization: NormalizationStatistics | None) -> None:
        super().__init__()
        self.policy = policy
        self._shapes = {part.key: part.shape for part in ObservationLayout(policy.observation_space).parts}
        self._clip = normalization.clip if normalization else np.inf
        self._moments = {
            key: [torch.tensor(moments[key]) for moments in (normalization.mean, normalization.std)]
            for key in (normalization.mean if normalization else ())
            if normalization
        }
        if isinstance(space := policy.action_space, spaces.Box):
            self._low, self._high = (torch.tensor(bound.ravel()).float() for bound in (space.low, space.high))

    def preprocess_observations(self, observations: Any) -> Any:
        if self.policy.training:
            self.policy.set_training_mode(False)
        if isinstance(observations, dict):
            return {key: self._preprocess_part(key, observations[key]) for key in self._shapes}
        return self._preprocess_part(None, observations)

    def _preprocess_part(self, key: str | None, batch: torch.Tensor) -> torch.Tensor:
        if batch.shape[1:] != self._shapes[key]:
            batch = batch.movedim(-1, 1)
        if key in self._moments:
            mean, std = (moment.to(batch) for moment in self._moments[key])
            batch = ((batch - mean) / std).clamp(-self._clip, self._clip)
        return batch.float()


class _ActorModule(_PreprocessingModule):
    """Q-values or logits for discrete actions, otherwise the deterministic action."""

    def forward(self, observations: Any, *recurrent_state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        policy, observations = self.policy, self.preprocess_observations(observations)
        if hasattr(policy, "q_net"):
            return (policy.q_net(observations),)
        if hasattr(policy, "quantile_net"):
            return (policy.quantile_net(observations).mean(1),)
        if recurrent_state:
            state = tuple(part.float().transpose(0, 1).contiguous() for part in recurrent_state)
            distribution, state = policy.get_distribution(
                observations, state, state[0].new_zeros(len(recurrent_state[0]))
            )
            recurrent_state = tuple(part.transpose(0, 1) for part in state)
        elif _is_plain_gaussian(policy):  # building the distribution would take longer than the network
            features = BasePolicy.extract_features(policy, observations, policy.pi_features_extractor)
            return (self._bound_actions(policy.action_net(policy.mlp_extractor.forward_actor(features))),)
        elif hasattr(policy, "get_distribution"):
            distribution = policy.get_distribution(observations)
        elif hasattr(policy, "action_net") and isinstance(policy.action_space, spaces.Discrete):  # ARS
            return (policy.action_net(policy.extract_features(observations, policy.features_extractor)),)
        else:
            return (self._bound_actions(policy._predict(observations, deterministic=True)),)
        if not isinstance(policy.action_space, spaces.Box):
            return (_get_logits(distribution), *recurrent_state)
        return (self._bound_actions(distribution.mode()), *recurrent_state)

    def _bound_actions(self, actions: torch.Tensor) -> torch.Tensor:
        if not isinstance(self.policy.action_space, spaces.Box):
            return actions
        low, high = self._low.to(actions), self._high.to(actions)
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return actions.clamp(low, high)


def _get_logits(distribution: Any) -> torch.Tensor:
    """Return the logits of each value of each action dimension, concatenated."""
    if hasattr(distribution, "distributions"):  # MaskablePPO with several dimensions
        members = distribution.distributions
    else:
        members = distribution.distribution
    if isinstance(members, torch.distributions.Bernoulli):
        return torch.stack([torch.zeros_like(members.logits), members.logits], 2).flatten(1)
    return (
        torch.cat([member.logits for member in members], 1) if isinstance(members, list) else members.logits
    )


def _is_plain_gaussian(policy: Any) -> bool:
    """Return whether `policy` is exactly the stock class; a subclass may compute actions differently."""
    return type(policy) is ActorCriticPolicy and type(policy.action_dist) is DiagGaussianDistribution


class _CriticModule(_PreprocessingModule):
    """The mean Q-value over the critic ensemble, for actions in the environment's range."""

    def forward(self, observations: Any, actions: torch.Tensor) -> torch.Tensor:
        low, high = self._low.to(actions), self._high.to(actions)
        values = self.policy.critic(
            self.preprocess_observations(observations), (2 * (actions - low) / (high - low) - 1).float()
        )
        values = torch.cat(values, 1) if isinstance(values, tuple) else values.flatten(1)  # TQC: quantiles
        return values.mean(1)


class _ValueModule(_PreprocessingModule):
    """The state value of an actor-critic policy."""

    def forward(self, observations: Any) -> torch.Tensor:
        return self.policy.predict_values(self.preprocess_observations(observations))


def load_from_object(agent: Any, normalization: Any) -> LoadedPolicy:
    """Load an algorithm such as `PPO`, or its policy. `normalization` is as in `Agent`."""
    is_policy = isinstance(agent, BasePolicy)
    if normalization is None and not is_policy:
        normalization = agent.get_vec_normalize_env()
    policy = agent if is_policy else agent.policy
    was_normalized = not is_policy and was_trained_normalized(
        policy.observation_space,
        agent._last_obs,
        agent._last_original_obs,
        is_off_policy=hasattr(agent, "buffer_size"),
    )
    config = ZooConfig(atari=read_sb3_preprocessing(agent))
    return _build_loaded_policy(type(agent).__name__, policy, normalization, was_normalized, config)


def load_from_zip(path: Path, normalization: Any, *, trust_code: bool) -> LoadedPolicy:
    """Load a zip, with the statistics and config in its directory or in the RL Zoo layout."""
    policy, was_normalized = read_checkpoint(path, trust_code=trust_code)
    config = read_zoo_config(partial(_find_companion_file, path), trust_code=trust_code)
    if normalization is None and config.is_normalized is not False:
        normalization = _find_statistics_file(path)
        if normalization is None and config.is_normalized:
            raise FeintError(
                f"the config.yml of {path} says that it was trained with VecNormalize, but there is no "
                "vecnormalize.pkl in its directory; give the file with the normalization option"
            )
    return _build_loaded_policy(path.name, policy, normalization, was_normalized, config)


def _find_statistics_file(path: Path) -> Path | None:
    # CheckpointCallback keeps `NAME_vecnormalize_N_steps.pkl` for each `NAME_N_steps.zip`.
    checkpoint = re.fullmatch(r"(.*)_(\d+_steps)", path.stem)
    names = [f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"] if checkpoint else []
    paths = (_find_companion_file(path, name) for name in (*names, "vecnormalize.pkl", "vec_normalize.pkl"))
    return next(filter(None, paths), None)


def _find_companion_file(path: Path, name: str) -> Path | None:
    # The zoo keeps `Env-v1.zip`, `best_model.zip` and checkpoints next to one directory `Env-v1/`.
    zoo_directories = [other.with_suffix("") for other in sorted(path.parent.glob("*.zip"))]
    is_snapshot = path.stem == "best_model" or path.stem.startswith("rl_model_")
    directories = [path.with_suffix(""), *(zoo_directories if is_snapshot else []), path.parent]
    return next((directory / name for directory in directories if (directory / name).is_file()), None)


def _build_loaded_policy(
    name: str, policy: Any, source: Any, was_normalized: bool, config: ZooConfig
) -> LoadedPolicy:
    notes = []
    normalization = read_normalization(source) if source else None
    if normalization:
        notes.append(describe_normalization(source))
    elif source is None and was_normalized:
        notes.append(
            "The agent was trained under VecNormalize, but no statistics were found. If it normalized "
            "observations, these returns are too low: give them with the normalization option."
        )
        warnings.warn(notes[-1], stacklevel=2)
    wrappers = config.wrappers
    if config.frame_stack > 1:  # frames were stacked after normalizing, so the padding is the mean
        padding = normalization.mean.get(None, 0) if normalization else 0
        wrappers += (partial(ConcatenateFrames, count=config.frame_stack, padding=padding),)
    layout = ObservationLayout(policy.observation_space)
    if normalization:
        normalization = _tile_statistics(normalization, layout)
    recurrent_state: tuple[Any, ...] = ()
    if hasattr(policy, "lstm_actor"):
        recurrent_state = (
            np.zeros((1, policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size), np.float32),
        ) * 2
    dtype = torch.float64 if normalization else torch.float32  # as VecNormalize computes
    has_critic = getattr(policy, "critic", None) is not None
    has_value = hasattr(policy, "predict_values") and not recurrent_state
    return LoadedPolicy(
        name=name,
        network=TorchNetwork(_ActorModule(policy, normalization), len(recurrent_state), dtype),
        requirements=EnvRequirements(
            layout.shapes,
            wrappers,
            sb3_atari=config.atari,
            allows_channels_last=True,
            arguments=config.arguments,
        ),
        initial_state=recurrent_state,
        critic=TorchNetwork(_CriticModule(policy, normalization), 0, dtype) if has_critic else None,
        value=TorchNetwork(_ValueModule(policy, normalization), 0, dtype) if has_value else None,
        observation_std=normalization.std if normalization else None,
        action_space=policy.action_space,
        is_maskable="action_masks" in inspect.signature(policy.predict).parameters,
        notes=tuple(notes),
        packages=("stable-baselines3", "torch"),
    )


def _tile_statistics(
    normalization: NormalizationStatistics, layout: ObservationLayout
) -> NormalizationStatistics:
    """Tile the statistics of one frame over a frame stack, and reject statistics of another shape."""
    shapes = {part.key: part.shape for part in layout.parts}

    def tile_values(key: str | None, values: Any) -> Any:
        shape = shapes.get(key)
        if shape and values.ndim and values.shape[:-1] == shape[:-1] and shape[-1] % values.shape[-1] == 0:
            return np.tile(values, shape[-1] // values.shape[-1])
        raise FeintError(
            f"the VecNormalize statistics have shape {values.shape}, but the policy takes {layout.shapes}; "
            "give the agent's own with the normalization option, or False for none"
        )

    return replace(
        normalization,
        mean={key: tile_values(key, values) for key, values in normalization.mean.items()},
        std={key: tile_values(key, values) for key, values in normalization.std.items()},
    )
