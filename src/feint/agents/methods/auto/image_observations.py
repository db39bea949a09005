"""The attack of `auto` on images: follow the mean Jacobian, and refine it by queries at important steps."""

from functools import partial
from typing import NamedTuple

import numpy as np

from feint.agents.engine.oracle import Attack, PolicyOracle
from feint.agents.engine.parallel import run_inline, run_until_complete
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.search_context import AttackFamily, SearchContext
from feint.agents.methods.auto.actuation import TIE_BREAK_WEIGHT, rank_step_importance
from feint.agents.methods.auto.jacobian_estimation import (
    ESTIMATION_STREAM,
    JACOBIAN_KEY,
    ObservationBasis,
    center_scores,
    compute_targets,
    estimate_mean_jacobian,
    normalize_rows,
    sample_directions,
)
from feint.agents.methods.auto.successive_halving import Candidate, select_final_candidate
from feint.core.arrays import EPSILON, Array

REFINEMENT_STRATEGY = "tracker"
"""Stored strategy name of `JacobianRefinementAttack`."""
MAX_ESTIMATION_STEPS = 2000
"""Maximum number of environment steps for estimating the mean Jacobian."""
CANDIDATES_PER_ROUND = 8
"""Number of perturbations that are queried together."""
ROUND_COUNT = 2
"""Maximum number of refinement rounds per observation."""
REFINED_STEP_FRACTION = 0.5
"""Fraction of the steps that are refined: those with the largest range of scores."""
POSTERIOR_WEIGHT = 0.7
"""Weight of the posterior mean gradient in a candidate, relative to the best direction so far."""
NOISE_WEIGHT = 0.7
"""Weight of the random direction in a candidate, relative to the best direction so far."""
MEASUREMENT_RELIABILITY = 0.12
"""The `reliability` of finite differences in `GradientPosterior.update`."""


def search_image_attack(context: SearchContext) -> Candidate:
    """Estimate the mean Jacobian, then select among the attacks that use it with the remaining budget."""
    steps = min(MAX_ESTIMATION_STEPS, context.remaining_steps)
    estimation = run_inline(partial(estimate_mean_jacobian, context, steps))
    jacobian = run_until_complete(context.run_cached((ESTIMATION_STREAM, steps), estimation))[JACOBIAN_KEY]
    return select_final_candidate(
        context, [Candidate(family, jacobian) for family in create_image_families(context.perturbation_model)]
    )


def create_image_families(perturbation_model: PerturbationModel) -> list[AttackFamily]:
    """Return the refinement attack and query-free constant perturbations, parameterized by the Jacobian."""
    basis, axes = (
        ObservationBasis(perturbation_model),
        np.eye(perturbation_model.policy.action_size, dtype=np.float32),
    )
    # The family names are stored with the run and key cached rollouts.
    if perturbation_model.policy.is_discrete:
        targets = {f"a steady push towards action {index}": axis for index, axis in enumerate(axes)}
    else:
        targets = {f"a steady push up on output {index}": axis for index, axis in enumerate(axes)}
        targets |= {f"a steady push down on output {index}": -axis for index, axis in enumerate(axes)}

    def create_universal_attack(target: Array, jacobians: Array) -> Attack:
        perturbation = np.sign(basis.to_observations(target[None] @ jacobians[0]))
        return lambda oracle: np.repeat(perturbation, len(oracle), 0)

    def create_refinement_attack(jacobians: Array) -> Attack:
        return JacobianRefinementAttack(perturbation_model, basis, jacobians[0])

    return [
        AttackFamily(REFINEMENT_STRATEGY, np.zeros(0), create_refinement_attack, is_batch_invariant=False),
        *(
            AttackFamily(name, np.zeros(0), partial(create_universal_attack, target))
            for name, target in targets.items()
        ),
    ]


class _QueriedDirections(NamedTuple):
    directions: Array
    """Basis coefficients, shape (n, coefficient_count)."""
    points: Array
    output_changes: Array
    objectives: Array
    """The output change along the target. For discrete actions, mainly the induced action's preference."""


class JacobianRefinementAttack:
    """Perturbs along the mean Jacobian, unless a queried direction is better on the current observation.

    Args:
        perturbation_model: The threat model, applied to the policy.
        basis: Converts coefficients to observations.
        mean_jacobian: Shape (action_size, coefficient_count).
    """

    def __init__(
        self, perturbation_model: PerturbationModel, basis: ObservationBasis, mean_jacobian: Array
    ) -> None:
        self._perturbation_model, self._basis, self._mean_jacobian = perturbation_model, basis, mean_jacobian

    def __call__(self, oracle: PolicyOracle) -> Array:
        importances = np.ptp(oracle.clean_output, axis=1) * oracle.policy.is_discrete
        targets = compute_targets(oracle)
        directions = normalize_rows(targets @ self._mean_jacobian)
        is_important = rank_step_importance(oracle, importances) <= REFINED_STEP_FRACTION
        for row in np.flatnonzero(is_important & (oracle.get_remaining_queries() >= 2)).tolist():
            directions[row] = self._refine_direction(oracle, row, targets[row], directions[row])
        return np.sign(self._basis.to_observations(directions))

    def _refine_direction(self, oracle: PolicyOracle, row: int, target: Array, initial: Array) -> Array:
        """Query the last correction (round 0), then random candidates that update a gradient posterior."""
        episode, posterior = oracle.episodes[row], None
        state, query = episode.attack_state, partial(self._query_directions, oracle, row, target)
        best = query(initial[None])
        for round_index in range(0 if "correction" in state else 1, 1 + ROUND_COUNT):
            count = int(min(CANDIDATES_PER_ROUND, oracle.get_remaining_queries()[row]))
            # A positive objective means that the induced action has a below-average score.
            if not count or (oracle.policy.is_discrete and best.objectives[0] > 0):
                break
            if round_index:
                posterior = posterior or self._basis.create_posterior()
                mean = normalize_rows(best.directions) + POSTERIOR_WEIGHT * normalize_rows(
                    target @ posterior.mean
                )
                queried = query(
                    normalize_rows(mean + NOISE_WEIGHT * sample_directions(posterior, count, episode.rng))
                )
                if self._perturbation_model.has_continuous_output and round_index < ROUND_COUNT:
                    offsets = self._basis.to_coefficients(queried.points, best.points)
                    posterior.update(
                        offsets, queried.output_changes - best.output_changes, target, MEASUREMENT_RELIABILITY
                    )
            else:
                queried = query((initial + state["correction"])[None])
            if queried.objectives.max() > best.objectives[0]:
                best = _QueriedDirections(*(field[[queried.objectives.argmax()]] for field in queried))
                state["correction"] = best.directions[0] - initial
        state["output_change"] = best.output_changes[0]
        return best.directions[0]

    def _query_directions(
        self, oracle: PolicyOracle, row: int, target: Array, directions: Array
    ) -> _QueriedDirections:
        perturbations = np.sign(self._basis.to_observations(directions))
        points = self._perturbation_model.ball.clip_and_apply_perturbation(
            oracle.observations[[row]], perturbations
        )
        outputs, clean_output = oracle.query(points, np.full(len(points), row)), oracle.clean_output[row]
        changes = center_scores(oracle, outputs - clean_output)
        objectives = changes @ target
        if oracle.policy.is_discrete:
            scale = np.ptp(clean_output) + np.abs(objectives) + EPSILON
            objectives = target[outputs.argmax(1)] + TIE_BREAK_WEIGHT * objectives / scale
        return _QueriedDirections(directions, points, changes, objectives)
