"""Batched rollouts: parallel episodes with one policy call per step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from feint.agents.engine.context import EvaluationContext
from feint.agents.engine.oracle import ATTACK_STREAM, Attack, Episode
from feint.agents.engine.perturbation import (
    ActionPerturbation,
    DynamicsPerturbation,
    ObservationPerturbation,
    PerturbationModel,
)
from feint.agents.environments.factory import Env
from feint.agents.policies.base import RecurrentState, select_rows
from feint.agents.policies.outputs import PolicyOutput
from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.random import create_rng


@dataclass(slots=True)
class Transition:
    """One step of each active episode, one row each. `Episode.observation` is already the next one."""

    episodes: list[Episode]
    observations: Array
    recurrent_state: RecurrentState
    perturbed_observations: Array
    policy_output: PolicyOutput
    executed_actions: Array
    rewards: list[float]
    terminated: list[bool]


class _EnvSlot(NamedTuple):
    """An environment, its current episode, and the stack that restores its dynamics."""

    episode: Episode
    env: Env
    cleanup: ExitStack


class Rollout:
    """Runs one episode per seed. Use it as a context manager, which restores perturbed dynamics on exit.

    Args:
        context: The agent and its environments.
        seeds: Reset seeds, indexed in order or by the keys of a dict.
        adversary: The perturbation model and the attack. None for clean episodes.
        horizon: Maximum number of steps per episode.
        env_count: Maximum number of parallel environments.
        count_changes: Whether to count the actions that an observation attack changes.
    """

    def __init__(
        self,
        context: EvaluationContext,
        seeds: Iterable[int] | dict[int, int],
        adversary: tuple[PerturbationModel, Attack] | None = None,
        *,
        horizon: int | None = None,
        env_count: int | None = None,
        count_changes: bool = False,
    ) -> None:
        self._context, self._adversary, self._count_changes = context, adversary, count_changes
        self._policy = context.policy
        # Dynamics are perturbed once per episode, observations and actions at every step.
        self._step_adversary = (
            None if adversary and isinstance(adversary[0], DynamicsPerturbation) else adversary
        )
        self._seeds = iter(seeds.items()) if isinstance(seeds, dict) else enumerate(seeds)
        self._horizon = min(horizon or context.max_steps, context.max_steps)
        self._env_count = min(env_count or context.env_pool.max_env_count, context.env_pool.max_env_count)
        self._slots: list[_EnvSlot] = []
        self._cleanup = ExitStack()
        self.episodes: list[Episode] = []
        """Every episode started so far, in the order of the seeds."""

    def __enter__(self) -> Self:
        try:
            for env_index, (index, seed) in enumerate(islice(self._seeds, self._env_count)):
                cleanup = self._cleanup.enter_context(ExitStack())
                self._slots.append(
                    self._start_episode(index, seed, self._context.env_pool[env_index], cleanup)
                )
        except BaseException:
            self._cleanup.close()
            raise
        self._recurrent_state = self._policy.create_initial_state(len(self._slots))
        self.active_episodes = [slot.episode for slot in self._slots]
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __iter__(self) -> Iterator[Transition]:
        while self._slots:
            yield self.advance()

    def _start_episode(self, index: int, seed: int, env: Env, cleanup: ExitStack) -> _EnvSlot:
        episode = Episode(index, create_rng(seed, ATTACK_STREAM))
        if self._adversary:
            perturbation_model, attack = self._adversary
            episode.observation, info = perturbation_model.reset_env(env, attack, episode, cleanup, seed)
        else:
            episode.observation, info = env.reset(seed=seed)
        episode.action_mask = self._policy.read_mask(env, episode.observation, info)
        self.episodes.append(episode)
        return _EnvSlot(episode, env, cleanup)

    def advance(self) -> Transition:
        """Step every active episode once, and replace those that end."""
        episodes, policy = self.active_episodes, self._policy
        recurrent_state = self._recurrent_state = policy.append_masks(
            self._recurrent_state, (episode.action_mask for episode in episodes)
        )
        observations = policy.layout.flatten([episode.observation for episode in episodes])
        if self._step_adversary:
            policy_inputs, policy_output, executed_actions = self._apply_attack(
                *self._step_adversary, observations
            )
        else:
            policy_inputs, policy_output = observations, policy(observations, recurrent_state)
            executed_actions = policy_output.actions
        actions, terminations, finished_rows = policy.to_env_actions(executed_actions), [], []
        rewards: list[Any] = []
        for row, (episode, env, _) in enumerate(self._slots):
            episode.observation, reward, terminated, truncated, info = env.step(actions[row])
            episode.rewards.append(float(reward))
            episode.steps += 1
            rewards.append(reward)
            terminations.append(terminated)
            if terminated or truncated or episode.steps == self._horizon:
                finished_rows.append(row)
            elif policy.mask_source:
                episode.action_mask = policy.read_mask(env, episode.observation, info)
        self._recurrent_state = policy_output.recurrent_state
        if finished_rows:
            self._replace_finished_episodes(finished_rows)
        return Transition(
            episodes,
            observations,
            recurrent_state,
            policy_inputs,
            policy_output,
            executed_actions,
            rewards,
            terminations,
        )

    def _apply_attack(
        self, perturbation_model: PerturbationModel, attack: Attack, observations: Array
    ) -> tuple[Array, PolicyOutput, Array]:
        """Return the observations that the agent receives, its output, and the executed actions."""
        oracle = perturbation_model.create_oracle(observations, self._recurrent_state, self.active_episodes)
        if isinstance(perturbation_model, ObservationPerturbation):
            policy_inputs = perturbation_model.perturb_observations(attack, oracle)
            policy_output = self._policy(policy_inputs, self._recurrent_state)
            executed_actions = policy_output.actions
        else:
            assert isinstance(perturbation_model, ActionPerturbation)
            policy_inputs, policy_output = observations, oracle.agent_output
            executed_actions = perturbation_model.perturb_actions(attack, oracle)
        if self._count_changes or isinstance(perturbation_model, ActionPerturbation):
            for row in np.flatnonzero(
                perturbation_model.find_changed_actions(executed_actions, oracle.agent_output.actions)
            ):
                self.active_episodes[row].changed += 1
        return policy_inputs, policy_output, executed_actions

    def _replace_finished_episodes(self, finished_rows: list[int]) -> None:
        """Start pending episodes in the slots of finished ones, and drop the slots that stay empty."""
        slots: list[Any] = list(self._slots)
        recurrent_state = tuple(array.copy() for array in self._recurrent_state)
        for row in finished_rows:
            episode, env, cleanup = slots[row]
            cleanup.close()
            if not math.isfinite(episode.episode_return):
                raise FeintError(
                    f"an episode's return is {episode.episode_return}; check the environment's rewards"
                )
            episode.observation = deepcopy(episode.observation)  # reset may reuse its buffer
            episode.attack_state.clear()
            pending = next(self._seeds, None)
            slots[row] = pending and self._start_episode(*pending, env, cleanup)
            for array, initial in zip(recurrent_state, self._policy.loaded.initial_state, strict=True):
                array[row] = initial[0]
        active_rows = [row for row, slot in enumerate(slots) if slot]
        self._slots, self._recurrent_state = (
            [slots[row] for row in active_rows],
            select_rows(recurrent_state, active_rows),
        )
        self.active_episodes = [slot.episode for slot in self._slots]
