"""Loss gradients of a policy: by backpropagation, finite differences or sampled finite differences (SFD)."""

from collections.abc import Callable
from functools import partial

import numpy as np
from pydantic import Field
from scipy.special import softmax

from feint.agents.engine.oracle import PolicyOracle
from feint.agents.engine.perturbation import PerturbationModel
from feint.agents.spaces import ObservationLayout
from feint.core.arrays import Array
from feint.core.settings import Settings
from feint.optim.finite_differences import estimate_partial_derivatives

MAX_JACOBIAN_COORDINATES = 256
"""Largest observation size at which full finite differences are affordable at every step."""
CRITIC_DIFFERENCE_STEP = 0.01
"""Finite-difference step for the critic, as a fraction of the action range."""

GradientEstimator = Callable[[PerturbationModel, PolicyOracle, Array, Array], Array]
"""Maps `(perturbation_model, oracle, points, output_gradient)` to the gradient of `output_gradient · output`.

`points` and the result have shape (batch, observation_size), and `output_gradient` (batch, action_size).
"""


def compute_loss_gradient(
    perturbation_model: PerturbationModel,
    oracle: PolicyOracle,
    estimator: GradientEstimator,
    start: Array | None = None,
) -> Array:
    """Compute the gradient of the attack loss with respect to each observation.

    The loss is the cross-entropy of the agent's discrete action, else the negative Q-value if there is a
    critic, else the squared action difference.

    Args:
        perturbation_model: The threat model, applied to the policy.
        oracle: The batch of observations.
        estimator: Computes the vector-Jacobian product.
        start: Perturbation at which the squared action difference is differentiated, because its gradient is
            zero at the clean observation. Random by default.

    Returns:
        The gradient up to a positive factor, shape (batch, observation_size).
    """
    points, clean_output = oracle.observations, oracle.clean_output
    if oracle.policy.is_discrete:
        return estimator(
            perturbation_model, oracle, points, compute_margin_gradient(clean_output, clean_output.argmax(1))
        )
    if oracle.has_critic:
        return estimator(
            perturbation_model, oracle, points, estimate_negative_q_gradient(oracle, clean_output)
        )
    if start is None:
        start = oracle.sample_per_episode(
            lambda rng: rng.uniform(-1, 1, perturbation_model.perturbation_size)
        )
    points = perturbation_model.ball.clip_and_apply_perturbation(points, start)
    return estimator(perturbation_model, oracle, points, oracle.query(points) - clean_output)


def compute_margin_gradient(scores: Array, actions: Array, temperature: float = 1.0) -> Array:
    """Compute the gradient of `logsumexp(other scores) - scores[action]` with respect to the scores.

    It has the signs of the cross-entropy's gradient, but does not vanish when the policy is confident.

    Args:
        scores: Logits or Q-values, shape (batch, action_size).
        actions: Reference actions, shape (batch,).
        temperature: Softmax temperature over the other actions.
    """
    is_reference = actions[:, None] == np.arange(scores.shape[1])
    return softmax(np.where(is_reference, -np.inf, scores / temperature), axis=1) - is_reference


def estimate_negative_q_gradient(oracle: PolicyOracle, actions: Array) -> Array:
    """Estimate the gradient of `-Q(clean observation, action)`, at two critic queries per coordinate.

    `actions` and the result have shape (batch, action_size).
    """
    batch_size, action_size = actions.shape
    space = ObservationLayout(oracle.policy.action_space)
    step = CRITIC_DIFFERENCE_STEP * np.where(np.isfinite(space.high - space.low), space.high - space.low, 1)
    rows, coordinates = np.divmod(np.arange(batch_size * action_size), action_size)
    derivatives = estimate_partial_derivatives(
        oracle.query_critic, actions, rows, coordinates, step, space.low, space.high
    )
    return -derivatives.reshape(batch_size, action_size)


def backpropagate_gradient(
    perturbation_model: PerturbationModel, oracle: PolicyOracle, points: Array, output_gradient: Array
) -> Array:
    """The white-box `GradientEstimator`."""
    return oracle.backpropagate(points, output_gradient)


def estimate_jacobians(
    perturbation_model: PerturbationModel, oracle: PolicyOracle, points: Array, step: Array
) -> Array:
    """Estimate the policy's Jacobians by central differences, at two queries per perturbable coordinate.

    Args:
        perturbation_model: The threat model, applied to the policy.
        oracle: Answers and counts the queries.
        points: Shape (batch, observation_size).
        step: Finite-difference step in observation units, shape (observation_size,).

    Returns:
        Shape (batch, action_size, observation_size), with zeros for coordinates that are not perturbable.
    """
    batch_size, perturbable = len(oracle), perturbation_model.perturbable_indices
    rows, columns = np.divmod(np.arange(batch_size * len(perturbable)), len(perturbable))
    coordinates = perturbable[columns]
    transposed = np.zeros((batch_size, perturbation_model.layout.size, oracle.policy.action_size))
    transposed[rows, coordinates] = _estimate_output_derivatives(
        perturbation_model.layout, oracle, points, rows, coordinates, step
    )
    return transposed.transpose(0, 2, 1)


def _estimate_output_derivatives(
    layout: ObservationLayout,
    oracle: PolicyOracle,
    points: Array,
    rows: Array,
    coordinates: Array,
    step: Array,
) -> Array:
    """Estimate the derivative of every output at `points[rows[i]]` along `coordinates[i]`."""
    step = np.where(layout.is_integer, np.maximum(np.floor(step), 1), step)
    return estimate_partial_derivatives(
        oracle.query, points, rows, coordinates, step, layout.low, layout.high
    )


class FiniteDifferences(Settings):
    """Central differences along every coordinate."""

    delta: float = Field(default=1e-3, gt=0)
    """Finite-difference step in the units of eps. At least 1 for integer observations."""

    def estimate_gradient(
        self,
        perturbation_model: PerturbationModel,
        oracle: PolicyOracle,
        points: Array,
        output_gradient: Array,
    ) -> Array:
        """A black-box `GradientEstimator`."""
        jacobians = estimate_jacobians(
            perturbation_model, oracle, points, self.delta * perturbation_model.scale
        )
        return np.einsum("fo,foc->fc", output_gradient, jacobians)


class SampledFiniteDifferences(FiniteDifferences):
    """Central differences at random coordinates, then at the neighbors of large partial derivatives."""

    first: float = Field(default=0.03, gt=0, le=1)
    """Fraction of the coordinates in the initial random sample."""
    rounds: int = Field(default=20, ge=0)
    """Maximum number of expansions to neighboring coordinates."""
    quantile: float = Field(default=0.9, ge=0, le=1)
    """A partial derivative is large if its magnitude reaches this quantile of the initial sample."""

    def estimate_gradient(
        self,
        perturbation_model: PerturbationModel,
        oracle: PolicyOracle,
        points: Array,
        output_gradient: Array,
    ) -> Array:
        def estimate_derivatives(row: int, coordinates: Array) -> Array:
            rows, step = np.full(len(coordinates), row), self.delta * perturbation_model.scale
            derivatives = _estimate_output_derivatives(
                perturbation_model.layout, oracle, points, rows, coordinates, step
            )
            return derivatives @ output_gradient[row] * perturbation_model.scale[coordinates]

        gradients = []
        for row, episode in enumerate(oracle.episodes):
            # Rows of one episode split its remaining queries equally.
            row_count = sum(other is episode for other in oracle.episodes[row:])
            limit = np.floor(oracle.get_remaining_queries()[row] / (2 * row_count))
            estimate_row = partial(estimate_derivatives, row)
            gradients.append(
                self.sample_gradient(
                    estimate_row,
                    perturbation_model.layout,
                    perturbation_model.perturbable_indices,
                    episode.rng,
                    limit,
                )
            )
        return np.array(gradients)

    def sample_gradient(
        self,
        estimate_derivatives: Callable[[Array], Array],
        layout: ObservationLayout,
        perturbable_indices: Array,
        rng: np.random.Generator,
        max_coordinates: float = np.inf,
    ) -> Array:
        """Estimate one gradient from an adaptive sample of its entries.

        Args:
            estimate_derivatives: Maps coordinate indices to the partial derivatives there.
            layout: Defines which coordinates are adjacent.
            perturbable_indices: Coordinates that may be sampled.
            rng: Source of the sample.
            max_coordinates: Maximum number of entries to estimate.

        Returns:
            Shape (observation_size,), with zeros at the coordinates that were not sampled.
        """
        gradient, is_pending = np.zeros(layout.size), np.zeros(layout.size, bool)
        is_pending[perturbable_indices] = True
        initial_count = int(np.ceil(self.first * len(perturbable_indices)))
        indices = rng.choice(perturbable_indices, initial_count, replace=False)
        threshold = None
        for _ in range(self.rounds + 1):
            indices = indices[: int(min(max_coordinates, len(indices)))]
            if not len(indices):
                break
            gradient[indices], is_pending[indices] = estimate_derivatives(indices), False
            max_coordinates -= len(indices)
            magnitudes = np.abs(gradient[indices])
            if threshold is None:
                threshold = max(np.quantile(magnitudes, self.quantile), np.finfo(float).tiny)
            is_neighbor = compute_neighbor_mask(layout, indices[magnitudes >= threshold])
            indices = rng.permutation(np.flatnonzero(is_neighbor & is_pending))
        return gradient


def compute_neighbor_mask(layout: ObservationLayout, coordinates: Array) -> Array:
    """Return a flat mask of the coordinates adjacent to `coordinates`: in images, 4-connected per channel."""
    is_source, is_neighbor = np.zeros((2, layout.size), bool)
    is_source[coordinates] = True
    for part in layout.parts:
        part_sources, part_neighbors = (
            mask[part.columns].reshape(part.shape) for mask in (is_source, is_neighbor)
        )
        for axis in set(range(len(part.shape))) - {part.channel_axis}:
            sources, neighbors = part_sources.swapaxes(0, axis), part_neighbors.swapaxes(0, axis)
            neighbors[1:] |= sources[:-1]
            neighbors[:-1] |= sources[1:]
    return is_neighbor
