"""Agent metrics: mean return, its paired drop under attack, retained return and the strongest attack.

The summary, the report, sweeps, comparisons and the gate only format these values. A cost is the
attacker's objective: an episode's return, or its distance to the goal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from feint.agents.records import NOISE_CHOICE, AttackResult, EpisodeResults, SearchCost
from feint.core.arrays import Array
from feint.core.formatting import Interval
from feint.core.statistics import compute_mean_interval

CONTROL_METHOD = "random noise"
"""The `method` of the strongest attack, also in JSON, where the random control beat every method."""
MIN_REWARD_GAP = 1e-9
"""A smaller difference in mean cumulative reward is rounding error."""


@dataclass(frozen=True)
class MeanEstimate:
    """A mean over episodes."""

    mean: float
    interval: Interval | None
    """Student's 95% confidence interval, or None for one episode."""

    @classmethod
    def from_values(cls, values: ArrayLike) -> Self:
        return cls(float(np.mean(np.asarray(values))), compute_mean_interval(values))


@dataclass(frozen=True)
class ReturnDrop:
    """The effect of an attack, relative to the clean episodes with the same seeds."""

    clean: EpisodeResults
    attacked: EpisodeResults

    @property
    def change(self) -> MeanEstimate:
        """Attacked minus clean cost, which is negative if the attack did harm."""
        return compute_paired_difference(self.attacked, self.clean)

    @property
    def is_significant(self) -> bool:
        """Whether the confidence interval for `change` lies below 0."""
        return (interval := self.change.interval) is not None and interval[1] < 0

    @property
    def retained_fraction(self) -> float | None:
        """`1 - (clean - attacked) / abs(clean)` of mean returns. None with a goal or a clean mean of 0."""
        if self.clean.distances is not None or not self.clean.mean_cost:
            return None
        return 1 + (self.attacked.mean_cost - self.clean.mean_cost) / abs(self.clean.mean_cost)

    @property
    def early_end_steps(self) -> list[int]:
        """The lengths of the attacked episodes that are shorter than their clean ones."""
        lengths = zip(self.attacked.lengths, self.clean.lengths, strict=True)
        return [length for length, clean_length in lengths if length < clean_length]

    def find_loss_step(self, fraction: float) -> int | None:
        """Return the first step by which `fraction` of the lost reward has accumulated, if any was lost."""
        step_count = max(*self.clean.lengths, *self.attacked.lengths)
        gap = compute_reward_curve(self.clean, step_count) - compute_reward_curve(self.attacked, step_count)
        return int(np.argmax(gap >= fraction * gap[-1])) if gap[-1] > MIN_REWARD_GAP else None


def select_strongest_method(results: Sequence[AttackResult]) -> AttackResult:
    """Return the result with the smallest minimum eps, and among equals the lowest mean cost."""
    return min(results, key=lambda result: (result.least_eps or np.inf, result.outcome.mean_cost))


def select_strongest_attack(result: AttackResult, control: EpisodeResults | None) -> AttackResult:
    """Return `result`, or a copy with the episodes of the random `control` if their mean cost is lower."""
    if control is None or control.mean_cost >= result.outcome.mean_cost:
        return result
    update = {"method": CONTROL_METHOD, "outcome": control, "choice": NOISE_CHOICE, "changes": []}
    return result.model_copy(update=update)


def compute_paired_difference(episodes: EpisodeResults, baseline: EpisodeResults) -> MeanEstimate:
    """Return the mean cost of `episodes` minus that of `baseline`, paired by seed."""
    return MeanEstimate.from_values(np.subtract(episodes.costs, baseline.costs))


def compute_reward_curve(episodes: EpisodeResults, step_count: int) -> Array:
    """Return the mean cumulative reward after 0 to `step_count` steps, shape (step_count + 1,).

    An episode that has ended keeps its return.
    """
    totals = np.zeros(step_count + 1)
    for rewards in episodes.rewards:
        totals[1 : len(rewards) + 1] += rewards
    return totals.cumsum() / len(episodes.rewards)


def compute_late_improvement(search: SearchCost) -> float | None:
    """Return the decrease of the estimated cost in the second half of `search`, if the first has one."""
    early_costs = [point.cost for point in search.trace if point.steps <= search.steps / 2]
    return early_costs[-1] - search.trace[-1].cost if early_costs else None


def find_largest_insufficient_eps(result: AttackResult) -> float | None:
    """Return the largest eps below `result.eps` at which the method missed the target return."""
    failures = (trial.eps for trial in result.search.radii if not (trial.is_noise or trial.enough))
    return max((eps for eps in failures if eps < result.eps), default=None)
