"""Estimates a policy's mean Jacobian over many image observations, from random probes in a cosine basis.

Most of one observation's Jacobian is specific to it. An updated posterior would track that part and lose
the common one, so probes are drawn from the prior and their results are summed.
"""

import numpy as np

from feint.agents.engine.oracle import PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.engine.rollout import Rollout
from feint.agents.engine.rollout_cache import RolloutResult
from feint.agents.engine.search_context import SearchContext, draw_search_seeds
from feint.core.arrays import EPSILON, Array
from feint.optim.cosine_basis import CosineBasis
from feint.optim.gradient_posterior import GradientPosterior
from feint.optim.gradient_prior import GradientPrior

ESTIMATION_STREAM = "survey"
"""Name of the estimation's random stream and of its cache entry."""
JACOBIAN_KEY = "slopes"
"""Name of the cached Jacobian array."""
SPECTRAL_TILT = -3.0
"""Shifts the prior to low frequencies: the mean Jacobian is much smoother than that of one observation."""
ENV_COUNT = 4
"""Number of parallel environments."""
SCORE_BASED_PROBE_COUNT = 8
"""Probes per observation if the policy returns scores or a continuous action."""
DECISION_BASED_PROBE_COUNT = 16
"""Probes per observation if the policy returns only a discrete action, which is less informative."""
INITIAL_PROBE_SCALE = 1.5
"""Root mean square of a probe, in radii."""
PROBE_SCALE_RANGE = (0.7, 16.0)
"""Bounds on the adapted scale of decision-based probes, in radii."""
TARGET_DISAGREEMENT = 0.4
"""Target fraction of decision-based probes whose action differs from the majority's."""
PROBE_ADAPTATION_RATE = 0.2
"""Change of the log probe scale per unit of error in the disagreement."""
TARGET_NOISE_STD = 0.1
"""Standard deviation of the noise on a unit target for continuous actions."""


class ObservationBasis:
    """A cosine basis over flat observations. Stacked frames are treated as color channels."""

    def __init__(self, perturbation_model: PerturbationModel) -> None:
        shape = perturbation_model.layout.image_shape
        self._is_channels_last = shape is not None and perturbation_model.layout.parts[0].channel_axis == 2
        self._shape = (1, 1, perturbation_model.layout.size) if shape is None else (1, *shape)[-3:]
        channels_first = (self._shape[2], *self._shape[:2]) if self._is_channels_last else self._shape
        self._basis = CosineBasis(channels_first, flat=shape is None)
        self._prior, self._output_size = GradientPrior(self._basis), perturbation_model.policy.action_size
        self._inverse_radius = 1 / np.where(
            perturbation_model.ball.radius > 0, perturbation_model.ball.radius, np.inf
        ).astype(np.float32)

    def create_posterior(self) -> GradientPosterior:
        """Return a posterior without observations over the gradient of each policy output."""
        return GradientPosterior(self._prior, self._output_size, SPECTRAL_TILT)

    def to_observations(self, coefficients: Array) -> Array:
        """Convert coefficients, shape (n, coefficient_count), to flat offsets in radii."""
        images = self._basis.to_pixels(coefficients)
        return (np.moveaxis(images, 1, 3) if self._is_channels_last else images).reshape(len(images), -1)

    def to_coefficients(self, points: Array, origin: Array) -> Array:
        """Return the coefficients of `points - origin` in radii, shape (n, coefficient_count)."""
        offsets = ((points - origin.astype(np.float32)) * self._inverse_radius).astype(np.float32, copy=False)
        images = offsets.reshape(-1, *self._shape)
        return self._basis.to_coefficients(np.moveaxis(images, 3, 1) if self._is_channels_last else images)


def estimate_mean_jacobian(context: SearchContext, steps: int) -> RolloutResult:
    """Probe the policy for at most `steps` environment steps.

    Returns:
        Under `JACOBIAN_KEY`, the mean Jacobian up to a factor, shape (action_size, coefficient_count).
    """
    perturbation_model, rng = context.perturbation_model, context.create_rng(ESTIMATION_STREAM)
    attack, step_count = _ProbingAttack(perturbation_model), 0
    seeds = (draw_search_seeds(rng, 1)[0] for _ in range(steps))
    with Rollout(
        perturbation_model.context, seeds, (perturbation_model, attack), env_count=ENV_COUNT
    ) as rollout:
        while rollout.active_episodes and step_count + len(rollout.active_episodes) <= steps:
            step_count += len(rollout.advance().episodes)
    query_count = sum(episode.queries for episode in rollout.episodes)
    return RolloutResult({JACOBIAN_KEY: attack.jacobian}, step_count, query_count)


class _ProbingAttack:
    """Attacks with the current Jacobian estimate, and updates it by probing around the perturbed point."""

    def __init__(self, perturbation_model: PerturbationModel) -> None:
        self._perturbation_model, self._basis = perturbation_model, ObservationBasis(perturbation_model)
        self._prior = self._basis.create_posterior()
        self.jacobian, self._probe_scale = np.zeros_like(self._prior.mean), INITIAL_PROBE_SCALE

    def __call__(self, oracle: PolicyOracle) -> Array:
        perturbations = np.sign(self._basis.to_observations(compute_targets(oracle) @ self.jacobian))
        centers = self._perturbation_model.ball.clip_and_apply_perturbation(
            oracle.observations, perturbations
        )
        for row in range(len(oracle)):
            self._probe_observation(oracle, row, centers[[row]])
        return perturbations

    def _probe_observation(self, oracle: PolicyOracle, row: int, center: Array) -> None:
        ball, is_score_based = self._perturbation_model.ball, self._perturbation_model.has_continuous_output
        count = SCORE_BASED_PROBE_COUNT if is_score_based else DECISION_BASED_PROBE_COUNT
        # Only differences between probes are informative, so accumulate queries for a full batch.
        if oracle.get_remaining_queries()[row] < count:
            return
        directions = sample_directions(self._prior, count, oracle.episodes[row].rng)
        offsets = directions * np.float32(self._probe_scale * np.sqrt(center.size))
        points = ball.add_offsets(center, self._basis.to_observations(offsets) * ball.step_radius)
        outputs = oracle.query(points, np.full(count, row))
        changes = center_scores(oracle, outputs - outputs.mean(0)).astype(np.float32)
        # Normalizing gives every observation the same weight.
        self.jacobian += normalize_rows(changes.ravel()).reshape(changes.shape).T @ normalize_rows(offsets)
        if not is_score_based:
            error = TARGET_DISAGREEMENT - 1 + outputs.mean(0).max()
            self._probe_scale = float(
                np.clip(self._probe_scale * np.exp(PROBE_ADAPTATION_RATE * error), *PROBE_SCALE_RANGE)
            )


def compute_targets(oracle: PolicyOracle) -> Array:
    """Return unit directions in output space, shape (batch, action_size).

    They are the negated scores, or for continuous actions the last output change plus noise.
    """
    if oracle.policy.is_discrete:
        return normalize_rows(-center_scores(oracle, oracle.clean_output))
    size = oracle.policy.action_size
    noise = oracle.sample_per_episode(lambda rng: rng.standard_normal(size))
    last_changes = [episode.attack_state.get("output_change", np.zeros(size)) for episode in oracle.episodes]
    return normalize_rows(normalize_rows(np.array(last_changes)) + TARGET_NOISE_STD * noise)


def sample_directions(posterior: GradientPosterior, count: int, rng: np.random.Generator) -> Array:
    """Sample unit vectors scaled by the posterior's standard deviations, shape (count, coefficient_count)."""
    std = np.sqrt(posterior.sample_variance(rng))
    return normalize_rows((rng.random((count, len(std)), np.float32) - 0.5) * std)


def normalize_rows(vectors: Array) -> Array:
    """Scale the last axis to unit L2 norm, as float32. Zero vectors stay zero."""
    return (vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + EPSILON)).astype(np.float32)


def center_scores(oracle: PolicyOracle, outputs: Array) -> Array:
    """Subtract the mean score, which does not affect the argmax. Continuous actions are unchanged."""
    return outputs - outputs.mean(-1, keepdims=True) if oracle.policy.is_discrete else outputs
