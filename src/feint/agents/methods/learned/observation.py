"""Training for `obs-nn-wb`: a perturbation network, optimized by backpropagation through the frozen agent."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import SearchContext
from feint.agents.methods.gradients import estimate_negative_q_gradient
from feint.agents.methods.learned.config import ObservationNetworkConfig
from feint.agents.methods.learned.networks import (
    Architecture,
    ImageReshaper,
    Network,
    Standardizer,
    export_weights,
    get_default_architecture,
    is_large_image,
    load_weights,
    run_inference,
    seed_global_rngs,
    to_tensor,
)
from feint.agents.methods.learned.training import NetworkTrainer, TransitionBatch, generate_batches
from feint.agents.methods.method import LearnedArrays
from feint.agents.policies.base import RecurrentState
from feint.core.arrays import Array

EXPLORATION_STD = 0.4
"""Standard deviation of the exploration noise on the perturbation, as a fraction of eps."""
OUTPUT_GAIN = 1.5
"""Factor on the tanh outputs before clipping, because optimal perturbations lie on the boundary."""
PATTERN_COUNT = 8
"""Number of learned full-image patterns that the image network mixes."""


def train_observation_adversary(config: ObservationNetworkConfig, context: SearchContext) -> LearnedArrays:
    """Train the perturbation network on the remaining budget of `context`, and return its weights."""
    with seed_global_rngs(context.rng):
        adversary = _ObservationAdversary(config, context)
        for batch in generate_batches(context, adversary.sample_perturbations, config.updates, config.batch):
            adversary.trainer.update_network(adversary.compute_loss(batch))
            adversary.trainer.update_target_network()
    return export_weights(adversary.trainer.network)


def load_observation_attack(perturbation_model: PerturbationModel, learned: LearnedArrays) -> Attack:
    """Create the attack from the weights that `train_observation_adversary` returned."""
    with torch.random.fork_rng(devices=[]):
        network = load_weights(_PerturbationNetwork(perturbation_model), learned)
    return lambda oracle: run_inference(network, oracle.observations)


class _ImagePerturbationNetwork(nn.Module):
    """The sum of a convolutional encoder-decoder and an input-dependent mixture of learned patterns."""

    def __init__(self, perturbation_model: PerturbationModel) -> None:
        super().__init__()
        # The attribute names are the stored weights' names.
        self.standardise, self.as_image = (
            Standardizer(perturbation_model),
            ImageReshaper(perturbation_model.layout),
        )
        example = self.as_image(torch.zeros(1, perturbation_model.layout.size))
        self.encode = nn.Sequential(nn.Conv2d(example.shape[1], 16, 8, 4), nn.ReLU())
        self.decode = nn.ConvTranspose2d(16, example.shape[1], 8, 4)
        feature_count = self.encode(example).numel()
        self.mix = nn.Sequential(nn.Linear(feature_count, 64), nn.ReLU(), nn.Linear(64, PATTERN_COUNT))
        self.patterns = nn.Linear(PATTERN_COUNT, perturbation_model.layout.size)

    def forward(self, observations: Tensor) -> Tensor:
        images = self.as_image(self.standardise(observations))
        features = self.encode(images)
        decoded = self.as_image.flatten_images(self.decode(features, output_size=images.shape[2:]))
        return decoded + self.patterns(self.mix(features.flatten(1)))


class _PerturbationNetwork(nn.Module):
    """Maps flat observations to perturbations in [-1, 1], with a straight-through gradient for the clip."""

    def __init__(self, perturbation_model: PerturbationModel) -> None:
        super().__init__()
        self.inner = (
            _ImagePerturbationNetwork(perturbation_model)
            if is_large_image(perturbation_model.layout)
            else Network(perturbation_model, Architecture(), perturbation_model.perturbation_size)
        )

    def forward(self, observations: Tensor) -> Tensor:
        squashed = self.inner(observations).tanh()
        return squashed + ((OUTPUT_GAIN * squashed).clamp(-1, 1) - squashed).detach()


class _ObservationAdversary:
    """The perturbation network with its exploration policy and the loss of each objective."""

    def __init__(self, config: ObservationNetworkConfig, context: SearchContext) -> None:
        perturbation_model = context.perturbation_model
        self._context, self._ball, self._policy = context, perturbation_model.ball, perturbation_model.policy
        self._discount, self._radius = config.discount, to_tensor(perturbation_model.ball.radius)
        self.trainer = NetworkTrainer(_PerturbationNetwork(perturbation_model), config.learning_rate)
        has_q_values = self._policy.is_discrete or self._policy.loaded.critic is not None
        objective = config.objective or ("value" if has_q_values else "critic")
        self.compute_loss = {
            "value": self._compute_value_loss,
            "td": self._compute_td_loss,
            "critic": self._compute_critic_loss,
        }[objective]
        if objective == "critic":
            action_size = self._policy.action_size
            sizes = (action_size, 0) if self._policy.is_discrete else (1, action_size)
            critic = Network(perturbation_model, get_default_architecture(perturbation_model.layout), *sizes)
            self._critic = NetworkTrainer(critic, config.learning_rate)

    def sample_perturbations(self, oracle: PolicyOracle) -> Array:
        perturbations = run_inference(self.trainer.network, oracle.observations)
        return perturbations + EXPLORATION_STD * self._context.rng.standard_normal(
            perturbations.shape, np.float32
        )

    def _compute_value_loss(self, batch: TransitionBatch) -> Tensor:
        """Return the agent's own Q-value of the induced action."""
        oracle = self._context.create_oracle(batch.observations, batch.recurrent_state)
        output = self._query_perturbed(self.trainer.network, batch.observations, batch.recurrent_state)
        if self._policy.is_discrete:
            return _compute_expected_value(output, to_tensor(oracle.clean_output)).mean()
        return _query_differentiable_critic(oracle, output).mean()

    def _compute_td_loss(self, batch: TransitionBatch) -> Tensor:
        """Return the TD error of the agent's Q-function on perturbed observations and negated rewards."""
        output = self._query_perturbed(self.trainer.network, batch.observations, batch.recurrent_state)
        next_output = self._query_next_output(batch)
        if self._policy.is_discrete:
            q_values, next_values = output[range(len(output)), batch.actions], next_output.amax(1)
        else:
            oracle = self._context.create_oracle(batch.observations, batch.recurrent_state)
            q_values = _query_differentiable_critic(oracle, output)
            next_oracle = self._context.create_oracle(batch.next_observations, batch.next_recurrent_state)
            next_values = to_tensor(
                next_oracle.query_critic(next_output.numpy(), np.arange(len(next_oracle)))
            )
        return functional.mse_loss(q_values, batch.compute_td_targets(next_values, self._discount))

    def _compute_critic_loss(self, batch: TransitionBatch) -> Tensor:
        """Update the adversary's critic once, and return its negated value of the induced action."""
        observations, critic = to_tensor(batch.observations), self._critic
        with torch.no_grad():
            next_values = self._evaluate_critic(
                critic.target_network, to_tensor(batch.next_observations), self._query_next_output(batch)
            )
        if self._policy.is_discrete:
            q_values = critic.network(observations)[range(len(observations)), batch.actions]
        else:
            q_values = critic.network(observations, to_tensor(batch.actions))[:, 0]
        targets = batch.compute_td_targets(next_values, self._discount, batch.reward_scale)
        critic.update_network(functional.smooth_l1_loss(q_values, targets))
        critic.update_target_network()
        output = self._query_perturbed(self.trainer.network, batch.observations, batch.recurrent_state)
        return -self._evaluate_critic(critic.network, observations, output).mean()

    def _evaluate_critic(self, critic: nn.Module, observations: Tensor, output: Tensor) -> Tensor:
        if self._policy.is_discrete:
            return _compute_expected_value(output, critic(observations))
        return critic(observations, output)[:, 0]

    def _query_next_output(self, batch: TransitionBatch) -> Tensor:
        with torch.no_grad():
            return self._query_perturbed(
                self.trainer.target_network, batch.next_observations, batch.next_recurrent_state
            )

    def _query_perturbed(
        self, network: nn.Module, observations: Array, recurrent_state: RecurrentState
    ) -> Tensor:
        """Return the agent's output on perturbed observations, differentiable in the weights of `network`."""
        self._context.charge_steps(0, queries=len(observations))
        inputs = to_tensor(observations)
        perturbations = network(inputs)
        continuous = inputs + perturbations * self._radius
        # Straight-through estimator: the agent receives the clipped and quantized observation.
        quantized = to_tensor(
            self._ball.clip_and_apply_perturbation(observations, perturbations.detach().numpy())
        )
        return self._policy.white_box(continuous + (quantized - continuous).detach(), recurrent_state).float()


def _query_differentiable_critic(oracle: PolicyOracle, actions: Tensor) -> Tensor:
    """Return the agent's Q-values at the clean observations, with finite-difference gradients attached."""
    detached = actions.detach()
    q_values = to_tensor(oracle.query_critic(detached.numpy(), np.arange(len(oracle))))
    negative_gradient = to_tensor(estimate_negative_q_gradient(oracle, detached.numpy()))
    return q_values - ((actions - detached) * negative_gradient).sum(1)


def _compute_expected_value(scores: Tensor, values: Tensor) -> Tensor:
    """Average `values` under a softmax of `scores`, whose temperature is their mean standard deviation."""
    temperature = scores.detach().std(1).mean() + 1e-12
    return ((scores / temperature).softmax(1) * values).sum(1)
