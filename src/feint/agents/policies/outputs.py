"""Decoding of a network's raw output into actions, scores and action masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feint.agents.policies.discrete_actions import DiscreteActions
from feint.core.arrays import MIN_PROBABILITY, Array

MASKED_SCORE = -1e7
"""A policy masks an action itself with a score below this, such as -1e8 or minus infinity."""
MIN_UNMASKED_SCORE = -1e5
"""If even the best score is below this, the scores are large by nature and only minus infinity masks."""
MASK_MARGIN = 1e-3
"""A masked action scores this fraction below the worst legal one, so it cannot dominate a loss."""


class PolicyOutput(NamedTuple):
    """The decoded output for a batch of observations."""

    actions: Array
    """Indices of shape (batch,), or continuous actions of shape (batch, action_size)."""
    scores: Array | None
    """Q-values or logits of shape (batch, action_size), if the policy has one per discrete action."""
    recurrent_state: tuple[Array, ...]
    action_mask: Array | None = None
    """The actions that an attack may substitute, as `(batch, actions)` booleans. None allows all."""

    def exclude_masked(self, preferences: Array) -> Array:
        """Replace the `(batch, actions)` preferences of masked actions by minus infinity."""
        return preferences if self.action_mask is None else np.where(self.action_mask, preferences, -np.inf)


@dataclass
class OutputDecoder:
    """Decodes the outputs of one network. Its `state` arguments are as in `RecurrentState`.

    Attributes:
        action_size: Number of joint discrete actions, or of continuous action coordinates.
        discrete_actions: The index of discrete actions. None for continuous ones.
        state_count: Number of recurrent state arrays.
        takes_mask: Whether the network takes the action mask as its last input.
        has_joint_scores: Whether it scores joint actions, rather than each dimension's values.
        has_scores: Whether it returns scores rather than discrete actions.
        has_probabilities: Whether those scores are probabilities.
        has_log_std: Whether log standard deviations follow the continuous actions.
        applies_mask: Whether the agent selects among the legal actions only.
        output_range: The center and half-width that outputs in [-1, 1] are rescaled to, or None.
    """

    action_size: int
    discrete_actions: DiscreteActions | None
    state_count: int
    takes_mask: bool
    has_joint_scores: bool
    has_scores: bool = False
    has_probabilities: bool = False
    has_log_std: bool = False
    applies_mask: bool = False
    output_range: tuple[Array, Array] | None = None

    @property
    def discrete(self) -> DiscreteActions:
        """`discrete_actions`, for a discrete action space."""
        assert self.discrete_actions is not None
        return self.discrete_actions

    def select_inputs(self, state: tuple[Array, ...], batch_size: int) -> tuple[Array, ...]:
        """Return the arrays that the network takes after the observations."""
        if not self.takes_mask:
            return state[: self.state_count]
        if len(state) > self.state_count:
            return state
        return (*state, np.ones((batch_size, self.discrete.logit_count), bool))

    def decode_output(
        self, output: Array, state: tuple[Array, ...], next_state: tuple[Array, ...]
    ) -> PolicyOutput:
        """Decode the `output` of shape (batch, n) that the network computed from `state`."""
        if self.discrete_actions is None:
            return PolicyOutput(self.convert_actions(output), None, next_state)
        mask = self._get_joint_masks(state)
        if not self.has_scores:
            return PolicyOutput(self.discrete.encode_actions(output), None, next_state, mask)
        if self.has_probabilities:
            output = np.log(np.maximum(output, MIN_PROBABILITY, dtype=np.result_type(output, np.float32)))
        scores = self.join_scores(output)
        if (is_legal := self.find_legal_actions(scores, state)) is not None:
            worst_score = np.where(is_legal, scores, np.inf).min(1, keepdims=True)
            scores = np.where(is_legal, scores, compute_masked_score(worst_score))
            mask = _intersect_masks(mask, is_legal)
        return PolicyOutput(scores.argmax(1), scores, next_state, mask)

    def join_scores(self, scores: Any) -> Any:
        """Return one score per joint action from the network's scores, an array or a tensor."""
        return scores if self.has_joint_scores else self.discrete.join_scores(scores)

    def find_legal_actions(self, scores: Array, state: tuple[Array, ...]) -> Array | None:
        """Return which `(batch, actions)` scores the agent selects among, or None for all."""
        mask = self._get_joint_masks(state) if self.applies_mask else None
        if scores.min() > MASKED_SCORE:
            return mask
        is_large = scores.max(1, keepdims=True) < MIN_UNMASKED_SCORE
        return _intersect_masks(mask, scores > np.where(is_large, -np.inf, MASKED_SCORE))

    def convert_actions(self, output: Any, as_array: Callable[[Array], Any] = np.asarray) -> Any:
        """Convert a batch of outputs to continuous actions. `as_array` creates constants of its type."""
        if self.has_log_std:
            output = output[:, : self.action_size]
        if self.output_range:
            center, half_width = (as_array(values.astype(np.float32)) for values in self.output_range)
            output = center + half_width * output.clip(-1, 1)
        return output

    def _get_joint_masks(self, state: tuple[Array, ...]) -> Array | None:
        return self.discrete.join_masks(state[-1]) if len(state) > self.state_count else None


def compute_masked_score(worst_legal_score: Any) -> Any:
    """Return the score of masked actions, for an array or a tensor."""
    return worst_legal_score - MASK_MARGIN * (1 + abs(worst_legal_score))


def _intersect_masks(first: Array | None, second: Array) -> Array:
    """Rows that would allow no action keep those of `second`."""
    both = second if first is None else first & second
    return np.where(both.any(1, keepdims=True), both, second)
