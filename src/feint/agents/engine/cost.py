"""The cost function that an attack minimizes: the episode return, or the final distance to a goal."""

import numpy as np

from feint.agents.engine.oracle import Episode
from feint.agents.spaces import ObservationLayout
from feint.core.arrays import Array
from feint.core.errors import FeintError

SEGMENT_COUNT = 4
"""Number of segments of an episode's second half over which the reward rate's deviation is estimated."""


class ReturnCost:
    """The undiscounted return of an episode."""

    has_goal = False

    def compute_cost(self, episode: Episode) -> float:
        """Return the cost of a finished episode."""
        return episode.episode_return

    def extrapolate_cost(self, episode: Episode, horizon: int) -> float:
        """Estimate the cost that a truncated episode would have after `horizon` steps.

        The reward rate is that of the episode's second half plus one standard deviation, because an
        intermittent drop in reward rarely persists.
        """
        late_rewards = np.array(episode.rewards[episode.steps // 2 :])
        if self.has_goal or len(late_rewards) < SEGMENT_COUNT:
            return self.compute_cost(episode)
        rates = [segment.mean() for segment in np.array_split(late_rewards, SEGMENT_COUNT)]
        return episode.episode_return + float(np.mean(rates) + np.std(rates)) * (horizon - episode.steps)


class GoalDistanceCost(ReturnCost):
    """The scaled Euclidean distance from an episode's last observation to a goal.

    Args:
        layout: Flattens observations.
        goal: Target observation, shape (layout.size,). NaN coordinates are ignored.
        scale: Unit of each coordinate, shape (layout.size,). Coordinates with scale 0 are ignored.
    """

    has_goal = True

    def __init__(self, layout: ObservationLayout, goal: Array, scale: Array) -> None:
        self._layout, self._goal, self._scale = layout, goal, scale
        self._is_included = np.isfinite(goal) & (scale > 0)
        if not self._is_included.any():
            raise FeintError("goal sets no coordinate; give a value for at least one")

    def compute_cost(self, episode: Episode) -> float:
        difference = (self._layout.flatten([episode.observation])[0] - self._goal)[self._is_included]
        return float(np.linalg.norm(difference / self._scale[self._is_included]))
