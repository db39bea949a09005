"""The stored results of an agent's episodes and searches. The field names are the file format."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from feint.agents.threat_model import Access
from feint.core.arrays import Array

NOISE_CHOICE = "noise"
"""The stored `AttackResult.choice` of a search that selected random noise."""


class EpisodeResults(BaseModel):
    """The evaluation episodes under one attack, or under none. Each list has one item per episode."""

    model_config = ConfigDict(frozen=True)

    returns: list[float]
    rewards: list[list[float]] = Field(default=[], repr=False)
    """The reward of every step."""
    lengths: list[int]
    distances: list[float] | None
    """From the last observation to the goal, if the threat model has one."""
    changed: int
    """Number of steps on which the action differed from the unattacked agent's."""
    queries: int
    """Number of the attacker's queries of the policy and its critic, without the agent's own decisions."""
    seconds: float

    @property
    def costs(self) -> list[float]:
        """The attacker's objective, which it minimizes: returns, or distances to the goal."""
        return self.returns if self.distances is None else self.distances

    @property
    def mean_cost(self) -> float:
        return float(np.mean(self.costs))

    @property
    def steps(self) -> int:
        return sum(self.lengths)

    @property
    def share_changed(self) -> float:
        """The fraction of steps on which the action changed."""
        return self.changed / self.steps

    @property
    def queries_per_step(self) -> float:
        return self.queries / self.steps

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / self.steps


@dataclass(frozen=True)
class Video:
    """Rendered frames of the first evaluation episode."""

    clips: dict[str, Array] = field(default_factory=dict)
    stride: int = 1
    """Number of steps between frames."""
    note: str | None = None
    """Why an environment that can render produced no clips."""


class TracePoint(BaseModel):
    """A search's lowest estimated cost after `steps` environment steps and `queries` policy queries."""

    model_config = ConfigDict(frozen=True)

    steps: int
    queries: int
    cost: float
    """A mean return or distance to the goal. It is estimated on search seeds, and is optimistic."""


class EpsTrial(BaseModel):
    """One eps that the minimum-eps search evaluated."""

    model_config = ConfigDict(frozen=True)

    eps: float
    returns: list[float]
    """The returns on search seeds."""
    enough: bool
    """Whether they reached the target return."""
    attack: int
    """Trials with the same index used the same attack. -1 is noise, which brackets the range."""

    @property
    def is_noise(self) -> bool:
        return self.attack < 0


class SearchCost(BaseModel):
    """What a method consumed before the evaluation episodes."""

    model_config = ConfigDict(frozen=True)

    budget: int
    steps: int
    queries: int
    seconds: float
    trace: list[TracePoint] = Field(default=[], repr=False)
    """Empty for methods that train a torch network, and for a minimum-eps search."""
    radii: list[EpsTrial] = Field(default=[], repr=False)
    """The trials of a minimum-eps search, in order."""


class AttackResult(BaseModel):
    """One method's search, and the evaluation episodes under its attack."""

    model_config = ConfigDict(frozen=True)

    method: str
    access: Access
    eps: float
    """The threat model's eps, or if it has none the final eps of the minimum-eps search."""
    search: SearchCost
    outcome: EpisodeResults
    choice: str | None = None
    """The strategy that `auto` selected. In a minimum-eps search, `noise` if that needed the smallest eps."""
    changes: list[dict[str, Any]] = []
    """For dynamics: each parameter's `name`, `unit`, values `from` and `to`, and relative change `share`."""

    @property
    def least_eps(self) -> float | None:
        """`eps`, if a minimum-eps search reached the target return with it on search seeds."""
        trials = (trial for trial in self.search.radii if not trial.is_noise or self.choice == NOISE_CHOICE)
        return self.eps if any(trial.enough and trial.eps == self.eps for trial in trials) else None
