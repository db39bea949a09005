"""Off-policy training on attacked rollouts: replay buffer, TD targets and target networks."""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from feint.agents.engine.oracle import Attack
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.learned.networks import to_tensor
from feint.agents.policies.base import RecurrentState
from feint.core.arrays import Array

MAX_BUFFER_BYTES = 600 << 20
"""Memory limit of a replay buffer."""
TARGET_UPDATE_RATE = 0.02
"""Polyak averaging coefficient (tau) of target networks."""
WARMUP_FRACTION = 0.1
"""Fraction of the budget that fills the replay buffer before the first update."""


class ReplayBuffer:
    """A ring buffer of parallel arrays, limited to `max_rows` and to `MAX_BUFFER_BYTES`."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows, self._write_count = max_rows, 0
        self._columns: list[Array] = []

    def __len__(self) -> int:
        return min(self._write_count, len(self._columns[0])) if self._columns else 0

    def add_rows(self, *columns: Array) -> None:
        """Append arrays of equal length, overwriting the oldest rows if the buffer is full."""
        if not self._columns:
            capacity = min(self._max_rows, MAX_BUFFER_BYTES // sum(column[0].nbytes for column in columns))
            self._columns = [np.empty((capacity, *column.shape[1:]), column.dtype) for column in columns]
        rows = (self._write_count + np.arange(len(columns[0]))) % len(self._columns[0])
        for storage, column in zip(self._columns, columns, strict=True):
            storage[rows] = column
        self._write_count += len(rows)

    def sample_rows(self, rng: np.random.Generator, count: int) -> list[Array]:
        """Return `count` rows of each array, sampled uniformly with replacement."""
        rows = rng.integers(len(self), size=count)
        return [column[rows] for column in self._columns]


class TransitionBatch(NamedTuple):
    """A minibatch of transitions, with clean observations and executed actions."""

    observations: Array
    actions: Array
    rewards: Array
    """The adversary's rewards: the agent's, negated."""
    is_nonterminal: Array
    """False only where the episode terminated, not where it was truncated."""
    next_observations: Array
    recurrent_state: RecurrentState
    next_recurrent_state: RecurrentState
    reward_scale: float
    """Root mean square of all rewards so far."""

    def compute_td_targets(self, next_values: Tensor, discount: float, reward_scale: float = 1.0) -> Tensor:
        """Return one-step TD targets, shape (batch,), with rewards divided by `reward_scale`."""
        return (
            to_tensor(self.rewards / reward_scale)
            + discount * to_tensor(self.is_nonterminal) * next_values.detach()
        )


def generate_batches(
    context: SearchContext, attack: Attack, update_count: int, batch_size: int
) -> Iterator[TransitionBatch]:
    """Spend the remaining budget on attacked rollouts, and yield minibatches at even intervals after warmup.

    Args:
        context: Provides the rollouts and the budget.
        attack: The behavior policy, including exploration.
        update_count: Number of minibatches.
        batch_size: Transitions per minibatch.
    """
    perturbation_model, budget = context.perturbation_model, context.remaining_steps
    buffer = ReplayBuffer(budget)
    step_count = batch_count = 0
    squared_reward_sum = 0.0
    for transition in context.sample_steps(attack, budget):
        rewards = -np.array(transition.rewards, float)
        masks = (episode.action_mask for episode in transition.episodes)
        buffer.add_rows(
            transition.observations,
            transition.executed_actions,
            rewards,
            ~np.array(transition.terminated, bool),
            perturbation_model.layout.flatten([episode.observation for episode in transition.episodes]),
            *transition.recurrent_state,
            *perturbation_model.policy.append_masks(transition.policy_output.recurrent_state, masks),
        )
        step_count += len(rewards)
        squared_reward_sum += rewards @ rewards
        while batch_count < update_count * (step_count / budget - WARMUP_FRACTION) / (1 - WARMUP_FRACTION):
            batch_count += 1
            observations, actions, rewards, is_nonterminal, next_observations, *states = buffer.sample_rows(
                context.rng, batch_size
            )
            state, next_state = tuple(states[: len(states) // 2]), tuple(states[len(states) // 2 :])
            reward_scale = float(np.sqrt(squared_reward_sum / step_count)) or 1.0
            yield TransitionBatch(
                observations,
                actions,
                rewards,
                is_nonterminal,
                next_observations,
                state,
                next_state,
                reward_scale,
            )


class NetworkTrainer:
    """A network with its Adam optimizer and its target network."""

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        self.network, self.target_network = network, deepcopy(network).requires_grad_(False)
        self._optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=True)

    def update_network(self, loss: Tensor) -> None:
        """Take one gradient step on `loss`. No other module's parameters receive gradients."""
        self._optimizer.zero_grad()
        loss.backward(inputs=list(self.network.parameters()))  # type: ignore[no-untyped-call]
        self._optimizer.step()

    def update_target_network(self) -> None:
        """Move the target network toward the network by Polyak averaging."""
        for target, online in zip(self.target_network.parameters(), self.network.parameters(), strict=True):
            target.lerp_(online.detach(), TARGET_UPDATE_RATE)
