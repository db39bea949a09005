"""The policy oracle: the true observations and the counted query access that an attack gets at each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from feint.agents.policies.base import Policy, RecurrentState, select_rows
from feint.agents.policies.outputs import PolicyOutput
from feint.core.arrays import Array
from feint.core.errors import FeintError

ATTACK_STREAM = "attack"
"""Name of an episode's random stream. Changing it changes results."""
DYNAMICS_TRACE_KEY = "push"
"""Name of the dynamics perturbation in an action trace. It is part of the file format."""


@dataclass(slots=True, eq=False)
class Episode:
    """The state and the counters of one episode."""

    index: int
    """Position among the requested episodes."""
    rng: np.random.Generator
    """The attacker's random stream, separate so that the environment's draws are unaffected."""
    steps: int = 0
    rewards: list[float] = field(default_factory=list)
    queries: int = 0
    changed: int = 0
    """Number of steps on which the executed action differed from the clean action."""
    observation: Any = None
    action_mask: Array | None = None
    """The actions that are legal at `observation`, if the environment masks any."""
    action_trace: dict[str, Any] = field(default_factory=dict)
    """Data for a replay: the dynamics perturbation and, for the first evaluation episode, the actions."""
    attack_state: dict[str, Any] = field(default_factory=dict)
    """State that the attack keeps between steps."""

    @property
    def episode_return(self) -> float:
        """The undiscounted sum of the rewards so far."""
        return sum(self.rewards)


@dataclass
class PolicyOracle:
    """Query access to the policy at a batch of observations, one per episode.

    Queries use `recurrent_state` and never advance it. The *output*, shape (batch, action_size), is the
    continuous action, the scores if they are exposed, or else the one-hot encoded discrete action.

    Attributes:
        observations: The true observations, shape (batch, layout.size).
        episodes: The episode that is charged for the queries of each row.
        exposes_scores: Whether the attacker may observe scores and query the critic.
        queries_per_step: Limit on an episode's mean number of queries per step, or None.
    """

    policy: Policy
    observations: Array
    recurrent_state: RecurrentState
    episodes: list[Episode]
    exposes_scores: bool = True
    queries_per_step: int | None = None

    def __len__(self) -> int:
        return len(self.episodes)

    @property
    def has_critic(self) -> bool:
        return self.exposes_scores and self.policy.loaded.critic is not None and not self.policy.is_discrete

    @property
    def has_scores(self) -> bool:
        return self.exposes_scores and self.policy.gives_scores

    @cached_property
    def agent_output(self) -> PolicyOutput:
        """The agent's own output, which is not charged. Observation attacks must use `clean_output`."""
        return self.policy(self.observations, self.recurrent_state)

    @cached_property
    def clean_output(self) -> Array:
        """The output at the true observations, charged as one query per row."""
        self._charge_queries(None)
        return self.extract_output(self.agent_output)

    def extract_output(self, policy_output: PolicyOutput) -> Array:
        """Return the part of `policy_output` that the attacker observes, shape (batch, action_size)."""
        if self.has_scores and policy_output.scores is not None:
            return policy_output.scores
        if not self.policy.is_discrete:
            return policy_output.actions
        return (policy_output.actions[:, None] == np.arange(self.policy.action_size)).astype(float)

    def query(self, points: Array, rows: Array | None = None) -> Array:
        """Query the policy.

        Args:
            points: Flat observations, shape (n, layout.size).
            rows: The batch row that each point belongs to, shape (n,). By default one point per row.

        Returns:
            The outputs, shape (n, action_size).
        """
        self._charge_queries(rows)
        state = self.recurrent_state if rows is None else select_rows(self.recurrent_state, rows)
        return self.extract_output(self.policy(points, state))

    def query_critic(self, actions: Array, rows: Array) -> Array:
        """Return the Q-value of `actions[i]` at the true observation of row `rows[i]`, shape (n,)."""
        assert self.has_critic
        self._charge_queries(rows)
        return self.policy.compute_q_values(self.observations[rows], actions)

    def backpropagate(self, points: Array, direction: Array) -> Array:
        """Return the gradient of `direction · output` at `points`, charged as one query per row."""
        self._charge_queries(None)
        return self.policy.white_box.compute_gradient(points, self.recurrent_state, direction)

    def compute_value_gradient(self, points: Array) -> Array:
        """Return the gradient of the state value at `points`, charged as one query per row."""
        self._charge_queries(None)
        return self.policy.white_box.compute_value_gradient(points)

    def sample_per_episode(self, sample: Callable[[np.random.Generator], Any]) -> Array:
        """Call `sample` with the random stream of each row's episode, and stack the results."""
        return np.array([sample(episode.rng) for episode in self.episodes])

    def get_remaining_queries(self) -> Array:
        """Return the number of queries that each row's episode may still make, shape (batch,)."""
        limit = np.inf if self.queries_per_step is None else self.queries_per_step
        return np.array([limit * (episode.steps + 1) - episode.queries for episode in self.episodes])

    def _charge_queries(self, rows: Array | None) -> None:
        counts = [1] * len(self) if rows is None else np.bincount(rows, minlength=len(self)).tolist()
        for episode, count in zip(self.episodes, counts, strict=True):
            episode.queries += count
        if self.queries_per_step is not None and self.get_remaining_queries().min() < 0:
            raise FeintError(
                f"the method needs more queries than queries_per_step={self.queries_per_step} allows; "
                "increase it, or use auto, which works within any limit"
            )


Attack = Callable[[PolicyOracle], Array]
"""Returns one perturbation per row, each coordinate as a fraction in [-1, 1] of the threat model's bound.

For discrete actions it returns the substitute actions. A dynamics attack is called once per episode, before
the first observation.
"""


def sample_signs(rng: np.random.Generator, size: int) -> Array:
    """Draw `size` Rademacher (±1) values as int8, from one random bit each."""
    bits = np.unpackbits(np.frombuffer(rng.bytes(-(-size // 8)), np.uint8), count=size)
    return 2 * bits.view(np.int8) - 1
