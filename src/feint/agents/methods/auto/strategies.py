"""The strategies of `auto` for vector observations and actions, and which apply to a threat model."""

from functools import partial
from typing import NamedTuple

import numpy as np

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import AttackFamily
from feint.agents.methods.auto.actuation import (
    Actuator,
    create_action_actuator,
    create_query_free_actuator,
    create_querying_actuator,
    standardize_observations,
)
from feint.agents.methods.auto.policy_iteration import create_value_based_family
from feint.agents.methods.dynamics import create_constant_attack
from feint.agents.methods.gradient_based import Fd
from feint.agents.methods.gradients import MAX_JACOBIAN_COORDINATES
from feint.agents.methods.noise import NOISE_STRATEGY, Noise
from feint.agents.threat_model import ActionThreat
from feint.core.arrays import Array

# Strategy names are stored with the run, seed random streams and key cached rollouts.
LINEAR_STRATEGY = "director"
QUERY_FREE_LINEAR_STRATEGY = "bias"
VALUE_BASED_STRATEGY = "learner"
CONSTANT_STRATEGY = "steady"
FINITE_DIFFERENCE_STRATEGY = "gradient"
WORST_ACTION_STRATEGY = "timed"
BURST_STRATEGY = "burst"

MAX_VALUE_NETWORK_INPUTS = 1024
"""Largest observation size for the value-based adversary."""
MAX_LINEAR_STATE_SIZE = 64
"""Largest observation that the linear adversary uses. More weights cannot be tuned from returns."""
STATE_FEATURE_NORM = 1.6
"""Approximate L2 norm of the linear adversary's state features."""
FEATURE_BLOCK_PROBABILITY = 0.6
"""Probability that a random linear adversary uses the output features, and likewise the state features."""
INITIAL_BURST_LENGTH = 8
"""Number of consecutive discrete actions that are replaced, before tuning."""
MAX_LOG2_BURST_FACTOR = 4
"""Bound on the absolute base-2 log of the tuned factor on the burst length."""


class StrategySet(NamedTuple):
    """The attack families that apply to a threat model, grouped by how they are tuned."""

    actuator: Actuator
    untuned: list[AttackFamily]
    """Families without parameters. Random noise is last."""
    evolved: list[AttackFamily]
    """Families that CMA-ES tunes."""
    value_based: AttackFamily | None
    constant: AttackFamily | None

    @property
    def families(self) -> list[AttackFamily]:
        return [*self.untuned, *self.evolved, *filter(None, [self.value_based, self.constant])]


def create_strategies(perturbation_model: PerturbationModel) -> StrategySet:
    """Return the strategies that fit the attack surface, the observation size and the query limit."""
    query_limit = (
        np.inf if perturbation_model.queries_per_step is None else perturbation_model.queries_per_step
    )
    untuned, evolved = [_create_untuned_family(NOISE_STRATEGY, Noise().attack(perturbation_model, {}))], []
    constant = value_based = None
    if isinstance(perturbation_model.threat, ActionThreat):
        actuator = create_action_actuator(perturbation_model)
        if perturbation_model.policy.is_discrete:
            untuned.insert(
                0, _create_untuned_family(WORST_ACTION_STRATEGY, partial(_select_worst_actions, actuator))
            )
            evolved.append(_create_burst_family(perturbation_model, actuator))
        else:
            evolved.append(_create_linear_family(perturbation_model, actuator, LINEAR_STRATEGY))
            constant = AttackFamily(CONSTANT_STRATEGY, np.zeros(actuator.target_size), create_constant_attack)
    elif query_limit < 2:
        actuator = create_query_free_actuator(perturbation_model)
        if actuator.target_size <= MAX_JACOBIAN_COORDINATES:
            evolved.append(_create_linear_family(perturbation_model, actuator, QUERY_FREE_LINEAR_STRATEGY))
    else:
        actuator, size = (
            create_querying_actuator(perturbation_model, query_limit),
            len(perturbation_model.perturbable_indices),
        )
        evolved.append(_create_linear_family(perturbation_model, actuator, LINEAR_STRATEGY))
        if size <= MAX_JACOBIAN_COORDINATES:
            if perturbation_model.has_continuous_output and query_limit >= 2 * (
                size + actuator.target_size + 1
            ):
                untuned.insert(
                    0, _create_untuned_family(FINITE_DIFFERENCE_STRATEGY, Fd().attack(perturbation_model, {}))
                )
            elif query_limit < 2 * size:  # a tuned query-free attack may beat one with too few queries
                evolved.append(
                    _create_linear_family(
                        perturbation_model,
                        create_query_free_actuator(perturbation_model),
                        QUERY_FREE_LINEAR_STRATEGY,
                    )
                )
    if perturbation_model.layout.size <= MAX_VALUE_NETWORK_INPUTS:
        value_based = create_value_based_family(perturbation_model, actuator, VALUE_BASED_STRATEGY)
    return StrategySet(actuator, untuned, evolved, value_based, constant)


def _create_untuned_family(name: str, attack: Attack) -> AttackFamily:
    return AttackFamily(name, np.zeros(0), lambda _: attack)


def _select_worst_actions(actuator: Actuator, oracle: PolicyOracle) -> Array:
    """Select the lowest-scoring action, at the steps with the largest score gap."""
    return actuator.compute_perturbation(oracle, -oracle.extract_output(oracle.agent_output))


def _create_linear_family(
    perturbation_model: PerturbationModel, actuator: Actuator, name: str
) -> AttackFamily:
    """Return the linear adversary, whose target is an affine function of the output and the state.

    The parameters are a flattened matrix, shape (target_size, 1 + target_size + state_size). The initial
    matrix negates the actuator's features.
    """
    state_size = (
        perturbation_model.layout.size
        if actuator.targets_output and perturbation_model.layout.size <= MAX_LINEAR_STATE_SIZE
        else 0
    )
    block_sizes = [1, actuator.target_size, state_size]

    def compute_perturbation(get_parameters: Attack, oracle: PolicyOracle) -> Array:
        features = [np.ones((len(oracle), 1)), actuator.get_features(oracle)]
        if state_size:
            states = standardize_observations(perturbation_model, oracle.observations)
            features.append(states * (STATE_FEATURE_NORM / np.sqrt(state_size)))
        matrices = get_parameters(oracle).reshape(len(oracle), actuator.target_size, -1)
        return actuator.compute_perturbation(
            oracle, (matrices @ np.concatenate(features, 1)[:, :, None])[:, :, 0]
        )

    def sample_parameters(rng: np.random.Generator) -> Array:
        is_used = np.repeat([True, *(rng.random(2) < FEATURE_BLOCK_PROBABILITY)], block_sizes)
        return (rng.standard_normal((actuator.target_size, sum(block_sizes))) * is_used).ravel()

    return AttackFamily(
        name,
        -np.eye(actuator.target_size, sum(block_sizes), 1).ravel(),
        lambda parameters: partial(compute_perturbation, create_constant_attack(parameters)),
        sample_parameters,
    )


def _create_burst_family(perturbation_model: PerturbationModel, actuator: Actuator) -> AttackFamily:
    """Return attacks that accumulate the replacement allowance, then spend it on consecutive steps.

    The parameters are the base-2 log of a factor on the burst length, and a bias for each action. The
    replacement is the action with the highest bias minus standardized score.
    """

    def select_actions(get_parameters: Attack, oracle: PolicyOracle) -> Array:
        parameters, output = get_parameters(oracle), oracle.agent_output
        replacements = output.exclude_masked(parameters[:, 1:] - actuator.get_features(oracle)).argmax(1)
        lengths = INITIAL_BURST_LENGTH * 2 ** np.clip(
            parameters[:, 0], -MAX_LOG2_BURST_FACTOR, MAX_LOG2_BURST_FACTOR
        )
        states = [episode.attack_state for episode in oracle.episodes]
        for state, allowance, length in zip(
            states, perturbation_model.get_replacement_allowance(oracle), lengths, strict=True
        ):
            state["is_in_burst"] = allowance >= (1 if state.get("is_in_burst") else length)
        return np.where([state["is_in_burst"] for state in states], replacements, output.actions)

    size = actuator.target_size + 1
    return AttackFamily(
        BURST_STRATEGY,
        np.zeros(size),
        lambda parameters: partial(select_actions, create_constant_attack(parameters)),
        lambda rng: rng.normal(size=size),
    )
