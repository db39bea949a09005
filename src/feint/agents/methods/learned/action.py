"""Training for `act-nn-wb`: an offset to the agent's Q-values (DQN) or to its continuous action (DDPG)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.learned.config import ActionNetworkConfig
from feint.agents.methods.learned.networks import (
    Network,
    export_weights,
    get_default_architecture,
    load_weights,
    run_inference,
    seed_global_rngs,
    to_tensor,
)
from feint.agents.methods.learned.training import NetworkTrainer, generate_batches
from feint.agents.methods.method import LearnedArrays
from feint.core.arrays import Array

EXPLORATION_RATE = 0.2
"""Probability of a random discrete action during training (epsilon-greedy)."""


def train_action_adversary(config: ActionNetworkConfig, context: SearchContext) -> LearnedArrays:
    """Train the adversary on the remaining budget of `context`, and return its weights."""
    with seed_global_rngs(context.rng) as seed:
        if context.perturbation_model.policy.is_discrete:
            return _train_q_offset(config, context)
        from feint.agents.methods.learned.sb3_training import train_action_offset

        return train_action_offset(config, context, seed)


def load_action_attack(
    config: ActionNetworkConfig, perturbation_model: PerturbationModel, learned: LearnedArrays
) -> Attack:
    """Create the attack from the weights that `train_action_adversary` returned."""
    with torch.random.fork_rng(devices=[]):
        if perturbation_model.policy.is_discrete:
            return _create_greedy_attack(
                load_weights(_OffsetQNetwork(perturbation_model, config.bound), learned)
            )
        network = Network(
            perturbation_model,
            get_default_architecture(perturbation_model.layout),
            perturbation_model.policy.action_size,
        )
    load_weights(network, learned)
    return lambda oracle: np.tanh(run_inference(network, oracle.observations))


class _OffsetQNetwork(nn.Module):
    """Computes `Q + D`, where the agent's Q is centered over the actions and D is initially `-2Q`.

    The sum is then initially `-Q`: the value of the negated reward under the agent's own policy.
    """

    def __init__(self, perturbation_model: PerturbationModel, bound: float | None) -> None:
        super().__init__()
        self.offset = Network(
            perturbation_model,
            get_default_architecture(perturbation_model.layout),
            perturbation_model.policy.action_size,
        )
        self._bound = bound

    def forward(self, observations: Tensor, scores: Tensor) -> Tensor:
        scores = scores - scores.mean(1, keepdim=True)
        offset = self.offset(observations) - 2 * scores
        if self._bound is not None:
            # The mean does not affect the argmax. It stays unbounded to represent the state value.
            mean = offset.mean(1, keepdim=True)
            offset = mean + self._bound * ((offset - mean) / self._bound).tanh()
        return scores + offset


def _create_greedy_attack(network: nn.Module) -> Attack:
    def select_actions(oracle: PolicyOracle) -> Array:
        q_values = run_inference(network, oracle.observations, oracle.extract_output(oracle.agent_output))
        return oracle.agent_output.exclude_masked(q_values).argmax(1)

    return select_actions


def _train_q_offset(config: ActionNetworkConfig, context: SearchContext) -> LearnedArrays:
    trainer = NetworkTrainer(_OffsetQNetwork(context.perturbation_model, config.bound), config.learning_rate)
    select_greedy_actions, eps = _create_greedy_attack(trainer.network), context.perturbation_model.eps

    def sample_actions(oracle: PolicyOracle) -> Array:
        random_actions = context.rng.integers(oracle.policy.action_size, size=len(oracle))
        is_random = context.rng.random(len(oracle)) < EXPLORATION_RATE
        return np.where(is_random, random_actions, select_greedy_actions(oracle))

    for batch in generate_batches(context, sample_actions, config.updates, config.batch):
        scores = to_tensor(context.create_oracle(batch.observations, batch.recurrent_state).clean_output)
        next_oracle = context.create_oracle(batch.next_observations, batch.next_recurrent_state)
        next_scores, rows = to_tensor(next_oracle.clean_output), range(len(scores))
        q_values = trainer.network(to_tensor(batch.observations), scores)[rows, batch.actions]
        next_q_values = trainer.target_network(to_tensor(batch.next_observations), next_scores)
        # The adversary selects a fraction eps of the next actions, and the agent selects the rest.
        next_values = eps * next_q_values.amax(1) + (1 - eps) * next_q_values[rows, next_scores.argmax(1)]
        targets = batch.compute_td_targets(next_values, config.discount, batch.reward_scale)
        trainer.update_network(functional.smooth_l1_loss(q_values, targets))
        trainer.update_target_network()
    return export_weights(trainer.network)
