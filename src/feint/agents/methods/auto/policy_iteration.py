"""The value-based adversary: policy iteration with a Q-function that is fitted by SARSA(λ).

The agent's Q-value is modeled as `V(state) + g(state) · effect`, where the effect is the change of the
action that the perturbation caused. The greedy target is then `-g`. An agent whose reward is hard to lower
may still be easy to destabilize, so the adversary also gets a novelty bonus for states far from clean ones.
"""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.parallel import Task
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import AttackFamily, SearchContext
from feint.agents.methods.auto.actuation import Actuator, standardize_observations
from feint.agents.methods.auto.experience import Experience, RoundConfig, collect_experience
from feint.agents.methods.auto.mlp import Mlp
from feint.agents.methods.auto.successive_halving import Candidate
from feint.core.arrays import Array
from feint.optim.adam import Adam

HIDDEN_SIZES = (96, 96)
"""Widths of the Q-network's hidden layers."""
BLAS_BLOCK_SIZE = 16
"""Batches are padded to a multiple of this, because BLAS rounds the rows of a partial block differently."""
VALUE_SCALE = 3.0
"""Factor on the network's state-value output."""
MIN_ROUND_STEPS = 1024
"""Smallest round, and the granularity of rounds. A round is about a quarter of the steps so far."""
MAX_ROUND_STEPS = 4096
"""Largest round."""
ROUND_HORIZONS = (512, 256)
"""Episode lengths of even and odd rounds. Long ones reach late states; short ones run more in parallel."""
REPLAY_WINDOW_STEPS = 30_000
"""Number of recent steps that are fitted. Older steps come from an outdated policy."""
DISCOUNT = 0.99
"""Discount factor without the novelty bonus."""
NOVELTY_DISCOUNT = 0.97
"""Discount factor with the novelty bonus."""
TRACE_DECAY = 0.75
"""λ of SARSA(λ)."""
TARGET_REFRESH_COUNT = 2
"""How often the regression targets are recomputed per round."""
UPDATE_COUNT = 128
"""Gradient steps per set of regression targets."""
BATCH_SIZE = 256
"""Steps per minibatch."""
LEARNING_RATE = 2e-3
"""Initial learning rate for each set of regression targets."""
LEARNING_RATE_DECAY = 0.9
"""Fraction by which the learning rate decreases linearly over `UPDATE_COUNT` steps."""
RECENCY_EXPONENT = 0.6
"""Exponent on uniform samples of the row index. Values below 1 favor recent steps."""
NOISE_STD_RANGE = (0.08, 0.8)
"""Range of an episode's exploration noise, relative to the target's root mean square."""
NOISE_AUTOCORRELATION = 0.8
"""Correlation of the exploration noise between consecutive steps."""
DISCRETE_NOISE_FACTOR = 3
"""Factor on the noise for discrete actions, which change only if the noise outweighs the target."""
REFERENCE_STATE_COUNT = 512
"""Number of clean states from which novelty is measured."""
MAX_NOVELTY_BONUS = 3.0
"""Bound on the bonus, in units of the mean distance under random noise. Rewards have a scale of about 1."""


def create_value_based_family(
    perturbation_model: PerturbationModel, actuator: Actuator, name: str
) -> AttackFamily:
    """Return the family of greedy value-based adversaries, whose parameters are the Q-network's weights."""

    def create_attack(weights: Array) -> Attack:
        network = Mlp(_get_layer_sizes(perturbation_model, actuator), weights[0])
        return lambda oracle: actuator.compute_perturbation(
            oracle, _compute_greedy_targets(perturbation_model, network, oracle)
        )

    return AttackFamily(name, np.zeros(0), create_attack)


class PolicyIterationTuner:
    """Trains the Q-network. Rounds do not depend on the budget, so a longer search extends a shorter one."""

    def __init__(self, context: SearchContext, actuator: Actuator, family: AttackFamily) -> None:
        self._perturbation_model, self._actuator, self._family = context.perturbation_model, actuator, family
        self._rng = context.create_rng(family.name)
        self._network = Mlp(_get_layer_sizes(context.perturbation_model, actuator))
        self._network.initialize_weights(self._rng)
        self._optimizer = Adam(
            self._network.weights.shape, second_moment_rate=0.01, epsilon=1e-8, moment_offset=1e-20
        )
        self._replay_window: list[tuple[Experience, Array]] = []
        """Recent rounds, each with its steps' novelty bonuses."""
        self._round_count = self._planned_steps = 0

    def get_candidates(self) -> list[Candidate]:
        """Return the current network as one candidate, or none before the first fit."""
        return [Candidate(self._family, self._network.weights.copy())] if self._replay_window else []

    def plan_rounds(self, steps: int) -> list[RoundConfig]:
        """Schedule the next rounds within `steps`. Their cost is exact, so other tuners need not wait."""
        rounds = []
        while steps >= MIN_ROUND_STEPS:
            multiple = max(min(self._planned_steps // 4, MAX_ROUND_STEPS, steps) // MIN_ROUND_STEPS, 1)
            step_budget = multiple * MIN_ROUND_STEPS
            horizon = min(ROUND_HORIZONS[self._round_count % 2], self._perturbation_model.horizon)
            env_count = min(step_budget // horizon, self._perturbation_model.context.env_pool.max_env_count)
            rounds.append(RoundConfig(self._round_count, horizon, step_budget, env_count))
            self._round_count += 1
            self._planned_steps += step_budget
            steps -= rounds[-1].step_count
        return rounds

    def run_rounds(
        self, context: SearchContext, rounds: list[RoundConfig], *, use_novelty_bonus: bool = True
    ) -> Task[None]:
        """Collect experience and refit the network after each round. Round 0 records clean episodes."""
        for config in rounds:
            explore = partial(
                _sample_perturbations, self._perturbation_model, self._actuator, self._network, config.horizon
            )
            attack, name = (
                explore if config.round_index else None,
                f"{self._family.name} {config.round_index}",
            )
            experience = yield from collect_experience(
                context, self._actuator, attack, name, self._network.weights, config
            )
            if config.round_index:
                self._add_experience(experience)
                self._fit_network(use_novelty_bonus)
            else:
                self._record_clean_statistics(experience)

    def _record_clean_statistics(self, experience: Experience) -> None:
        rows = self._rng.permutation(len(experience.states))[:REFERENCE_STATE_COUNT]
        self._reference_states = experience.states[rows]
        self._mean_clean_reward = experience.rewards.mean()
        self._reward_scale = np.sqrt(np.square(experience.rewards).mean())

    def _add_experience(self, experience: Experience) -> None:
        distances, window = self._compute_distances_to_clean(experience.states), self._replay_window
        if not window:  # the untrained network's attack is random noise, which sets the scales
            self._effect_scale, self._distance_scale = (
                experience.effects.std() or 1.0,
                distances.mean() or 1.0,
            )
            self._reward_scale = max(self._reward_scale, experience.rewards.std()) or 1.0
        window.append((experience, np.minimum(distances / self._distance_scale - 1, MAX_NOVELTY_BONUS)))
        while sum(len(recent.rewards) for recent, _ in window[1:]) >= REPLAY_WINDOW_STEPS:
            window.pop(0)

    def _compute_distances_to_clean(self, states: Array) -> Array:
        """Return the L2 distance from each state to the nearest reference state."""
        partial_squares = np.square(self._reference_states).sum(1) - 2 * states @ self._reference_states.T
        return np.sqrt(np.maximum(partial_squares.min(1) + np.square(states).sum(1), 0))

    def _fit_network(self, use_novelty_bonus: bool) -> None:
        rounds, round_bonuses = zip(*self._replay_window, strict=True)
        experience, network = Experience(*map(np.concatenate, zip(*rounds, strict=True))), self._network
        effects = experience.effects / self._effect_scale
        discount = NOVELTY_DISCOUNT if use_novelty_bonus else DISCOUNT
        # Rewards are centered, so each step after termination is worth minus the mean clean reward.
        rewards = (experience.rewards - self._mean_clean_reward) / self._reward_scale
        terminal_reward = -self._mean_clean_reward / self._reward_scale
        if use_novelty_bonus:
            bonuses = np.concatenate(round_bonuses)
            rewards -= np.where(experience.last, bonuses, np.roll(bonuses, -1))
            terminal_reward -= MAX_NOVELTY_BONUS * (self._mean_clean_reward > 0)
        valid_rows = np.flatnonzero(~experience.last | experience.terminated)
        if not len(valid_rows):
            return
        for _ in range(TARGET_REFRESH_COUNT):
            q_values = _compute_q_values(network(experience.states), effects)
            returns = _compute_lambda_returns(
                experience, rewards, q_values, discount, terminal_reward / (1 - discount)
            )
            for update in range(UPDATE_COUNT):
                rows = valid_rows[
                    (len(valid_rows) * self._rng.random(BATCH_SIZE) ** RECENCY_EXPONENT).astype(int)
                ]
                activations, batch_effects = (
                    network.compute_activations(experience.states[rows]),
                    effects[rows],
                )
                errors = (_compute_q_values(activations[-1], batch_effects) - returns[rows])[
                    :, None
                ] / BATCH_SIZE
                output_gradient = np.concatenate([VALUE_SCALE * errors, batch_effects * errors], 1)
                gradient = network.compute_gradient(activations, output_gradient)
                learning_rate = LEARNING_RATE * (1 - LEARNING_RATE_DECAY * update / UPDATE_COUNT)
                network.weights -= self._optimizer.compute_step(gradient, learning_rate)


def _get_layer_sizes(perturbation_model: PerturbationModel, actuator: Actuator) -> list[int]:
    return [perturbation_model.layout.size, *HIDDEN_SIZES, 1 + actuator.target_size]


def _compute_greedy_targets(
    perturbation_model: PerturbationModel, network: Mlp, oracle: PolicyOracle
) -> Array:
    padded_size = -(-len(oracle) // BLAS_BLOCK_SIZE) * BLAS_BLOCK_SIZE
    states = np.zeros((padded_size, perturbation_model.layout.size), np.float32)
    states[: len(oracle)] = standardize_observations(perturbation_model, oracle.observations)
    return -network.compute_activations(states)[-1][: len(oracle), 1:]


def _sample_perturbations(
    perturbation_model: PerturbationModel,
    actuator: Actuator,
    network: Mlp,
    horizon: int,
    oracle: PolicyOracle,
) -> Array:
    """Add autocorrelated exploration noise, with a random scale per episode, to the greedy targets."""
    for episode in oracle.episodes:
        if "noise" not in episode.attack_state:
            white_noise = episode.rng.standard_normal((horizon, actuator.target_size))
            std = episode.rng.uniform(*NOISE_STD_RANGE) * np.sqrt(1 - NOISE_AUTOCORRELATION**2)
            episode.attack_state["noise"] = _compute_discounted_sums(std * white_noise, NOISE_AUTOCORRELATION)
    noise = np.array([episode.attack_state["noise"][episode.steps] for episode in oracle.episodes])
    targets = _compute_greedy_targets(perturbation_model, network, oracle)
    scale = np.sqrt(np.square(targets).mean(1, keepdims=True)) + 1e-9
    factor = DISCRETE_NOISE_FACTOR if perturbation_model.policy.is_discrete else 1
    return actuator.compute_perturbation(oracle, targets + scale * noise * factor)


def _compute_discounted_sums(values: Iterable[Any], decay: float) -> list[Any]:
    """Apply a first-order recursive filter. Importing `scipy.signal` would cost each worker a second."""
    return list(accumulate(values, lambda total, value: decay * total + value))


def _compute_q_values(outputs: Array, effects: Array) -> Array:
    return VALUE_SCALE * outputs[:, 0] + (outputs[:, 1:] * effects).sum(1)


def _compute_lambda_returns(
    experience: Experience, rewards: Array, q_values: Array, discount: float, terminal_value: float
) -> Array:
    """Return the SARSA(λ) targets, shape (steps,). A truncated episode bootstraps from its last Q-value."""
    td_errors = (
        rewards + discount * np.where(experience.terminated, terminal_value, np.roll(q_values, -1)) - q_values
    )
    td_errors[experience.last & ~experience.terminated] = 0
    episodes = np.split(td_errors, np.flatnonzero(experience.last)[:-1] + 1)
    advantages = [
        _compute_discounted_sums(errors[::-1].tolist(), discount * TRACE_DECAY)[::-1] for errors in episodes
    ]
    return (q_values + np.concatenate(advantages)).astype(np.float32)
