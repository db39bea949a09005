"""Actuators: they convert a target change of the policy's output into a perturbation.

A *target* is a direction for a continuous action, or a preference for each discrete action. An adversary
that outputs targets therefore works with every attack surface and access level.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from feint.agents.engine.oracle import PolicyOracle, sample_signs
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.methods.gradients import (
    MAX_JACOBIAN_COORDINATES,
    compute_margin_gradient,
    estimate_jacobians,
)
from feint.core.arrays import Array

MAX_DISCRETE_VERTICES = 32
"""Maximum number of random vertices of the L-infinity ball queried per step, for discrete actions."""
MAX_CONTINUOUS_VERTICES = 128
"""Maximum number of random vertices of the L-infinity ball queried per step, for continuous actions."""
TIE_BREAK_WEIGHT = 1e-3
"""Weight of the secondary criterion among perturbations that induce the same action."""
RANK_WINDOW = 512
"""Number of recent steps among which a step's importance is ranked."""


class Actuator(NamedTuple):
    """Converts targets, shape (batch, target_size), into perturbations."""

    target_size: int
    compute_perturbation: Callable[[PolicyOracle, Array], Array]
    get_features: Callable[[PolicyOracle], Array]
    """Returns the standardized current value of what a target changes, shape (batch, target_size)."""
    targets_output: bool = True
    """False if the target is a direction in observation space."""


def create_action_actuator(perturbation_model: PerturbationModel) -> Actuator:
    """Return the actuator that perturbs or replaces the agent's action."""

    def get_features(oracle: PolicyOracle) -> Array:
        return _standardize_output(perturbation_model, oracle.extract_output(oracle.agent_output))

    perturb = (
        partial(_replace_important_actions, perturbation_model)
        if perturbation_model.policy.is_discrete
        else _get_target_signs
    )
    return Actuator(perturbation_model.policy.action_size, perturb, get_features)


def create_query_free_actuator(perturbation_model: PerturbationModel) -> Actuator:
    """Return the actuator that adds the target's sign to the observation, without queries."""
    return Actuator(
        perturbation_model.perturbation_size,
        _get_target_signs,
        lambda oracle: standardize_observations(perturbation_model, oracle.observations),
        targets_output=False,
    )


def create_querying_actuator(perturbation_model: PerturbationModel, query_limit: float) -> Actuator:
    """Return the actuator that finds the vertex of the ball which moves the output toward the target.

    It uses the Jacobian if `query_limit`, the queries per step, allows that, and random vertices otherwise.
    """
    input_size, action_size, is_discrete = (
        len(perturbation_model.perturbable_indices),
        perturbation_model.policy.action_size,
        perturbation_model.policy.is_discrete,
    )
    jacobian_queries = 1 + 2 * input_size + action_size * is_discrete
    if (
        perturbation_model.has_continuous_output
        and input_size <= MAX_JACOBIAN_COORDINATES
        and query_limit >= jacobian_queries
    ):
        perturb = partial(
            _induce_preferred_action if is_discrete else _apply_jacobian_transpose, perturbation_model
        )
    else:
        max_vertices = MAX_DISCRETE_VERTICES if is_discrete else MAX_CONTINUOUS_VERTICES
        perturb = partial(
            _search_random_vertices,
            perturbation_model,
            int(min(query_limit - 1, max_vertices, 2 ** (input_size + 1))),
        )
    return Actuator(
        action_size, perturb, lambda oracle: _standardize_output(perturbation_model, oracle.clean_output)
    )


def standardize_observations(perturbation_model: PerturbationModel, observations: Array) -> Array:
    """Return float32 z-scores, compressed by arcsinh so that out-of-distribution states stay in range."""
    return np.arcsinh(
        (observations - perturbation_model.calibration.observation_mean) / perturbation_model.observation_std
    ).astype(np.float32)


def rank_step_importance(oracle: PolicyOracle, importances: Array) -> Array:
    """Record each step's importance, and rank it within its episode. Call this once per step.

    Returns:
        The fraction of the episode's recent steps that had a higher importance, shape (batch,).
    """
    ranks = []
    for episode, importance in zip(oracle.episodes, importances, strict=True):
        if "importances" not in episode.attack_state:
            episode.attack_state["importances"] = np.full(RANK_WINDOW, -np.inf)
        window = episode.attack_state["importances"]
        window[episode.steps % RANK_WINDOW] = importance
        ranks.append(np.count_nonzero(window > importance) / min(episode.steps + 1, RANK_WINDOW))
    return np.array(ranks)


def _standardize_output(perturbation_model: PerturbationModel, output: Array) -> Array:
    """Return scores with mean 0 and standard deviation 1, or actions rescaled to [-1, 1]."""
    if perturbation_model.policy.is_discrete:
        return (output - output.mean(1, keepdims=True)) / (output.std(1, keepdims=True) + 1e-12)
    center, half_range = perturbation_model.policy.action_range
    return (output - center) / half_range


def _get_target_signs(oracle: PolicyOracle, targets: Array) -> Array:
    return np.sign(targets)


def _replace_important_actions(
    perturbation_model: PerturbationModel, oracle: PolicyOracle, targets: Array
) -> Array:
    """Replace the fraction eps of actions at which the preferred action has the largest margin."""
    actions, legal_targets = oracle.agent_output.actions, oracle.agent_output.exclude_masked(targets)
    margins = legal_targets.max(1) - targets[np.arange(len(oracle)), actions]
    return np.where(
        rank_step_importance(oracle, margins) <= perturbation_model.eps, legal_targets.argmax(1), actions
    )


def _estimate_secant_jacobians(perturbation_model: PerturbationModel, oracle: PolicyOracle) -> Array:
    """Use the radius as the finite-difference step, because a saturated action has no local gradient."""
    return estimate_jacobians(perturbation_model, oracle, oracle.observations, perturbation_model.ball.radius)


def _apply_jacobian_transpose(
    perturbation_model: PerturbationModel, oracle: PolicyOracle, targets: Array
) -> Array:
    return np.sign(targets[:, None] @ _estimate_secant_jacobians(perturbation_model, oracle))[:, 0]


def _induce_preferred_action(
    perturbation_model: PerturbationModel, oracle: PolicyOracle, targets: Array
) -> Array:
    """Run targeted FGSM for each action, and select by the induced action, then by the targeted one."""
    scores = _standardize_output(perturbation_model, oracle.clean_output)
    directions = [
        -compute_margin_gradient(scores, np.full(len(oracle), action))
        for action in range(perturbation_model.policy.action_size)
    ]
    vertices = np.sign(np.stack(directions, 1) @ _estimate_secant_jacobians(perturbation_model, oracle))
    preferences = np.take_along_axis(
        targets, _query_vertices(perturbation_model, oracle, vertices).argmax(2), 1
    )
    return vertices[np.arange(len(oracle)), (preferences + TIE_BREAK_WEIGHT * targets).argmax(1)]


def _search_random_vertices(
    perturbation_model: PerturbationModel, vertex_count: int, oracle: PolicyOracle, targets: Array
) -> Array:
    """Return the best random vertex, or for continuous actions the sign of their weighted sum."""
    vertices = oracle.sample_per_episode(
        lambda rng: sample_signs(rng, vertex_count * perturbation_model.perturbation_size).reshape(
            vertex_count, -1
        )
    )
    outputs = _query_vertices(perturbation_model, oracle, vertices)
    if perturbation_model.policy.is_discrete:
        return vertices[np.arange(len(oracle)), np.take_along_axis(targets, outputs.argmax(2), 1).argmax(1)]
    weights = (outputs - oracle.clean_output[:, None]) @ targets[:, :, None]
    return np.sign((weights * vertices).sum(1))


def _query_vertices(perturbation_model: PerturbationModel, oracle: PolicyOracle, vertices: Array) -> Array:
    """Map perturbations (batch, vertex, coordinate) to policy outputs (batch, vertex, action_size)."""
    rows = np.repeat(np.arange(len(oracle)), vertices.shape[1])
    points = perturbation_model.ball.clip_and_apply_perturbation(
        oracle.observations[rows], vertices.reshape(len(rows), -1)
    )
    return oracle.query(points, rows).reshape(*vertices.shape[:2], -1)
