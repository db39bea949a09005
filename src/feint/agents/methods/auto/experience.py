"""Collects trajectories for policy iteration, with results that do not depend on the number of workers."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.parallel import Task, partition_seeds
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.rollout import Rollout, Transition
from feint.agents.engine.rollout_cache import RolloutResult
from feint.agents.engine.search_context import SearchContext, draw_search_seeds
from feint.agents.methods.auto.actuation import Actuator, standardize_observations
from feint.agents.threat_model import ActionThreat
from feint.core.arrays import Array


class Experience(NamedTuple):
    """One row per step, ordered by episode. The field names are the cached arrays' names."""

    states: Array
    """Standardized clean observations, shape (steps, observation_size)."""
    effects: Array
    """The change that the perturbation caused, in the actuator's target space: shape (steps, target_size)."""
    rewards: Array
    terminated: Array
    last: Array
    """Whether the row is the last one of its episode."""


class RoundConfig(NamedTuple):
    """The size of one round of data collection."""

    round_index: int
    horizon: int
    step_budget: int
    env_count: int

    @property
    def step_count(self) -> int:
        """The exact number of steps in the round, regardless of episode lengths."""
        return self.step_budget // self.env_count * self.env_count


class _Trajectory(NamedTuple):
    """The recorded steps of one episode, which may be incomplete."""

    columns: list[Array]
    """The fields of `Experience` except `last`, then the cumulative query count."""
    has_ended: bool


def collect_experience(
    context: SearchContext,
    actuator: Actuator,
    attack: Attack | None,
    name: str,
    weights: Array,
    config: RoundConfig,
) -> Task[Experience]:
    """Roll out one round, or load it from the cache.

    Args:
        context: Provides the rollouts and the budget.
        actuator: Defines the space in which effects are recorded.
        attack: The behavior policy, or None for clean episodes.
        name: Unique name of the round. It seeds the episodes and is part of the cache key.
        weights: Parameters of `attack`, for the cache key.
        config: Size of the round.
    """
    cache_key = (name, weights, config.step_budget, config.horizon)
    arrays = yield from context.run_cached(
        cache_key, _roll_out_round(context, actuator, attack, name, config)
    )
    return Experience(
        **{
            key: array.astype(np.float32) if array.dtype.kind == "f" else array
            for key, array in arrays.items()
        }
    )


def _roll_out_round(
    context: SearchContext, actuator: Actuator, attack: Attack | None, name: str, config: RoundConfig
) -> Task[RolloutResult]:
    """Produce the steps of parallel environments that take their seeds from one queue.

    Workers cannot share a queue, so each uses its own seeds. An episode that is then shorter than it would
    be with a single queue is rolled out again.
    """
    roll_out = partial(_record_trajectories, context.perturbation_model, actuator, attack, config.horizon)
    env_count, steps_per_env = config.env_count, config.step_budget // config.env_count
    seeds = dict(enumerate(draw_search_seeds(context.create_rng(name), (steps_per_env + 1) * env_count)))
    trajectories: dict[int, _Trajectory] = {}
    shards = partition_seeds(seeds, context.shard_count, env_count)
    jobs = [partial(roll_out, shard, len(shard) // (steps_per_env + 1), steps_per_env) for shard in shards]
    while jobs:
        for shard_trajectories in (yield from context.submit_jobs(jobs)):
            trajectories |= shard_trajectories
        lengths, incomplete = _simulate_seed_queue(trajectories, env_count, steps_per_env)
        shards = partition_seeds({index: seeds[index] for index in incomplete}, context.shard_count)
        jobs = [
            partial(roll_out, shard, len(shard), max(lengths[index] for index in shard)) for shard in shards
        ]
    trimmed = [
        [column[:length] for column in trajectories[index].columns] for index, length in enumerate(lengths)
    ]
    *columns, query_counts = map(np.concatenate, zip(*trimmed, strict=True))
    is_last = np.isin(np.arange(len(query_counts)), np.cumsum(lengths) - 1)
    arrays = dict(zip(Experience._fields, [*columns, is_last], strict=True))
    return RolloutResult(arrays, len(is_last), int(query_counts[is_last].sum()))


def _simulate_seed_queue(
    trajectories: dict[int, _Trajectory], env_count: int, steps_per_env: int
) -> tuple[list[int], list[int]]:
    """Return each episode's length under a single queue, and the indices of too short trajectories."""
    used_steps, lengths, incomplete = [0] * env_count, list[int](), list[int]()
    while (remaining_steps := steps_per_env - used_steps[0]) > 0:
        trajectory = trajectories.get(len(lengths))
        length = len(trajectory.columns[0]) if trajectory else 0
        if length < remaining_steps and not (trajectory and trajectory.has_ended):
            incomplete.append(len(lengths))
            length = remaining_steps
        lengths.append(min(length, remaining_steps))
        heapq.heapreplace(used_steps, used_steps[0] + lengths[-1])
    return lengths, incomplete


def _record_trajectories(
    perturbation_model: PerturbationModel,
    actuator: Actuator,
    attack: Attack | None,
    horizon: int,
    seeds: dict[int, int],
    env_count: int,
    steps_per_env: int,
) -> dict[int, _Trajectory]:
    attack, compute_effects = _instrument_attack(perturbation_model, actuator, attack)
    with Rollout(
        perturbation_model.context,
        seeds,
        attack and (perturbation_model, attack),
        horizon=horizon,
        env_count=env_count,
    ) as rollout:
        rows = [
            (
                transition.observations,
                compute_effects(transition),
                transition.rewards,
                transition.terminated,
                [episode.queries for episode in transition.episodes],
                [episode.index for episode in transition.episodes],
            )
            for transition in islice(rollout, steps_per_env)
        ]
    observations, effects, rewards, terminated, query_counts, episode_indices = map(
        np.concatenate, zip(*rows, strict=True)
    )
    states = standardize_observations(perturbation_model, observations).astype(
        np.float16
    )  # halves the cache's size
    columns = states, effects.astype(np.float32), rewards.astype(np.float32), terminated, query_counts
    episodes = [episode for episode in rollout.episodes if episode.steps]
    boundaries = np.cumsum([episode.steps for episode in episodes])[:-1]
    spans = np.split(np.argsort(episode_indices, kind="stable"), boundaries)
    return {
        episode.index: _Trajectory(
            [column[span] for column in columns], episode not in rollout.active_episodes
        )
        for episode, span in zip(episodes, spans, strict=True)
    }


def _instrument_attack(
    perturbation_model: PerturbationModel, actuator: Actuator, attack: Attack | None
) -> tuple[Attack | None, Callable[[Transition], Array]]:
    """Return a recording wrapper of `attack`, and a function that computes its effects after each step."""
    if attack is None:
        return None, lambda transition: np.zeros((len(transition.episodes), actuator.target_size))
    latest: dict[str, Array] = {}
    policy = perturbation_model.policy

    def record_attack(oracle: PolicyOracle) -> Array:
        latest["perturbation"] = attack(oracle)
        if actuator.targets_output:
            # The clean action costs a query, unless the attack is on actions.
            is_action_attack = isinstance(perturbation_model.threat, ActionThreat)
            output = oracle.extract_output(oracle.agent_output) if is_action_attack else oracle.clean_output
            latest["clean_actions"] = output.argmax(1) if policy.is_discrete else output
        return latest["perturbation"]

    def compute_effects(transition: Transition) -> Array:
        if not actuator.targets_output:
            return latest["perturbation"]
        if policy.is_discrete:
            one_hot = np.eye(policy.action_size)
            return one_hot[transition.executed_actions] - one_hot[latest["clean_actions"]]
        return transition.executed_actions - latest["clean_actions"]

    return record_attack, compute_effects
