"""Evaluation episodes, clean and under attack, and the statistics that are estimated from clean ones."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count, islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from feint.agents.engine.context import EvaluationContext
from feint.agents.engine.oracle import Attack, Episode
from feint.agents.engine.parallel import (
    Task,
    dispatch_jobs,
    gather_tasks,
    partition_seeds,
    run_until_complete,
)
from feint.agents.engine.perturbation import Calibration, PerturbationModel
from feint.agents.engine.rollout import Rollout, Transition
from feint.agents.engine.search_context import MIN_SEARCH_SEED
from feint.agents.records import EpisodeResults
from feint.core.arrays import Array
from feint.core.progress import show_progress

MAX_SAMPLE_BYTES = 16 << 20
"""Memory limit of the clean observations from which the calibration is computed."""
SEED_STRIDE = 10_000
"""Distance between the first reset seeds of consecutive run seeds."""
WARMUP_STEPS = 5_000
"""Number of clean steps from which the statistics of `NormalizeObservation` are estimated."""

_ProgressCallback = Callable[[int], None]


def get_evaluation_seeds(seed: int, episode_count: int) -> list[int]:
    """Return the reset seeds of the evaluation episodes: 0, 1, ... for seed 0, and 10,000, ... for seed 1."""
    return [(SEED_STRIDE * seed + index) % MIN_SEARCH_SEED for index in range(episode_count)]


class EpisodeBatch(NamedTuple):
    """Finished episodes in the order of their seeds, and their total wall-clock time."""

    episodes: list[Episode]
    seconds: float

    @property
    def action_trace(self) -> dict[str, Array]:
        """The arrays that replay the first episode."""
        return {name: np.array(values) for name, values in self.episodes[0].action_trace.items()}

    def to_results(self, perturbation_model: PerturbationModel) -> EpisodeResults:
        """Convert to the stored record, with goal distances if the threat model has a goal."""
        cost = perturbation_model.cost_function
        return EpisodeResults(
            returns=[episode.episode_return for episode in self.episodes],
            rewards=[episode.rewards for episode in self.episodes],
            lengths=[episode.steps for episode in self.episodes],
            distances=list(map(cost.compute_cost, self.episodes)) if cost.has_goal else None,
            changed=sum(episode.changed for episode in self.episodes),
            queries=sum(episode.queries for episode in self.episodes),
            seconds=self.seconds,
        )


class _ObservationSampler:
    """Keeps the observations of evenly spaced steps, and doubles the spacing at `MAX_SAMPLE_BYTES`."""

    def __init__(self) -> None:
        self.batches: list[Array] = []
        self._step_count, self._stride = 0, 1

    def add_transition(self, transition: Transition) -> None:
        if self._step_count % self._stride == 0:
            self.batches.append(transition.observations)
            if len(self.batches) * self.batches[0].nbytes > MAX_SAMPLE_BYTES:
                self.batches, self._stride = self.batches[::2], 2 * self._stride
        self._step_count += 1


def roll_out_clean(context: EvaluationContext, seeds: Sequence[int]) -> tuple[EpisodeBatch, Calibration]:
    """Roll out one unperturbed episode per reset seed, and return them with their observation statistics."""
    sampler = _ObservationSampler()
    with show_progress("Clean episodes", len(seeds)) as report_progress:
        start_time = perf_counter()
        episodes = _run_rollout(Rollout(context, seeds), report_progress, sampler.add_transition)
        batch = EpisodeBatch(episodes, perf_counter() - start_time)
    rows = np.concatenate(sampler.batches)
    rows = rows if rows.dtype.kind == "f" else rows.astype(np.float32)
    mean, std = rows.mean(0, dtype=np.float64), rows.std(0).astype(np.float64)
    return batch, Calibration(mean, std, max(episode.steps for episode in episodes))


def roll_out_attacked(
    perturbation_model: PerturbationModel,
    attack: Attack,
    seeds: Sequence[int],
    label: str,
    *,
    is_batch_invariant: bool = False,
) -> EpisodeBatch:
    """Roll out one episode per reset seed under `attack`.

    Args:
        perturbation_model: Bounds and applies the attack's perturbations.
        attack: Proposes the perturbations.
        seeds: Reset seeds.
        label: Name of the attack in the progress bar.
        is_batch_invariant: Whether episodes may be sharded across workers.
    """
    context, start_time = perturbation_model.context, perf_counter()
    shards = partition_seeds(dict(enumerate(seeds)), context.worker_count if is_batch_invariant else 1)

    def run_shard(shard: dict[int, int], report_progress: _ProgressCallback) -> Task[list[Episode]]:
        job = partial(_roll_out_shard, perturbation_model, attack, shard)
        if len(shards) == 1:
            return job(report_progress)
        [episodes] = yield from dispatch_jobs(context, [job], allow_inline=False)
        report_progress(len(episodes))
        return episodes

    with show_progress(f"Episodes under {label}", len(seeds)) as report_progress:
        results = run_until_complete(gather_tasks(run_shard(shard, report_progress) for shard in shards))
    return EpisodeBatch(
        sorted(chain(*results), key=lambda episode: episode.index), perf_counter() - start_time
    )


def fit_observation_statistics(context: EvaluationContext) -> None:
    """Update unfitted `NormalizeObservation` wrappers for `WARMUP_STEPS` clean steps, then freeze them.

    Call it before the pool creates a second environment, which copies the statistics of the first. The seeds
    are constant and never reported, so every worker and every resumed run obtains the same statistics.
    """
    normalizers = context.env_pool.get_evaluation_mode().unfitted_normalizers
    if not normalizers:
        return
    for wrapper in normalizers:
        wrapper.update_running_mean = True
    with Rollout(context, count(MIN_SEARCH_SEED), env_count=1) as rollout:
        for _ in islice(rollout, WARMUP_STEPS):
            pass
    for wrapper in normalizers:
        wrapper.update_running_mean = False


def _roll_out_shard(
    perturbation_model: PerturbationModel,
    attack: Attack,
    seeds: dict[int, int],
    report_progress: _ProgressCallback | None = None,
) -> list[Episode]:
    rollout = Rollout(perturbation_model.context, seeds, (perturbation_model, attack), count_changes=True)
    return _run_rollout(rollout, report_progress)


def _run_rollout(
    rollout: Rollout,
    report_progress: _ProgressCallback | None,
    on_transition: Callable[[Transition], None] | None = None,
) -> list[Episode]:
    """Run every episode to its end, and record the actions of the first."""
    reported_count, action_batches = 0, []
    with rollout:
        first_episode = rollout.episodes[0]
        for transition in rollout:
            if on_transition:
                on_transition(transition)
            if transition.episodes[0] is first_episode:
                action_batches.append(transition.executed_actions)
            if report_progress and rollout.active_episodes is not transition.episodes:
                finished_count = len(rollout.episodes) - len(rollout.active_episodes)
                report_progress(finished_count - reported_count)
                reported_count = finished_count
    first_episode.action_trace["actions"] = np.concatenate([actions[:1] for actions in action_batches])
    return rollout.episodes
