"""Bayesian optimization of dynamics perturbations, with a prior that the cost is nearly linear in them."""

from itertools import product

import numpy as np

from feint.agents.engine.search_context import SearchContext, draw_search_seeds
from feint.agents.methods.dynamics import create_dynamics_family
from feint.core.arrays import Array
from feint.optim.gaussian_process import GaussianProcessRegressor, LinearRbfKernel

RANDOM_STREAM = "physics"
"""Name of the search's random stream."""
BATCH_SIZE = 4
"""Number of candidates that are evaluated on the same seeds."""
RANDOM_BATCH_COUNT = 2
"""Number of initial batches of antithetic random vertices."""
TARGET_CANDIDATE_COUNT = 256
"""Rollouts beyond this count add seeds per candidate. At most twice as many candidates are evaluated."""
MAX_SEEDS_PER_CANDIDATE = 8
"""Maximum number of episodes per candidate."""
MAX_EXPLORATION_WEIGHT = 2.0
"""Largest multiple of the standard deviation in the lower confidence bound."""
MAX_INCUMBENT_EVALUATIONS = 3
"""How often the candidate with the lowest observed cost is evaluated."""
MIN_BATCH_DISTANCE = 0.5
"""Minimum L-infinity distance between the candidates of a batch, as a fraction of eps."""

POOL_SIZE = 256
"""Number of random vertices from which the acquisition function is minimized."""
GENERATION_COUNT = 4
"""Number of selection and mutation rounds on the acquisition function."""
PARENT_COUNT = 8
"""Number of points that survive each round."""
MIN_MUTATION_RATE = 0.15
"""Lower bound on the probability that a coordinate is mutated."""
MUTATION_SCALES = (0.1, 1, 10)
"""Standard deviations of a mutation, as fractions of eps."""

RBF_VARIANCES = (0.03, 0.3, 1.5)
"""Grid of variances of the kernel's nonlinear term, for standardized costs."""
LENGTH_SCALES = (0.3, 1.2)
"""Grid of length scales of the kernel's nonlinear term."""
NOISE_VARIANCES = (0.003, 0.05, 0.4)
"""Grid of observation noise variances."""
SEED_VARIANCES = (0.01, 1.0)
"""Grid of variances of the random effect that the candidates of a batch have in common."""


def search_dynamics(context: SearchContext) -> Array:
    """Minimize the cost, with as many rollouts as full-length episodes fit the budget.

    Returns:
        The evaluated perturbation with the lowest posterior mean, shape (parameter_count,).
    """
    horizon, size = context.perturbation_model.horizon, context.perturbation_model.perturbation_size
    context.require_steps(BATCH_SIZE * horizon, "auto")
    rng, family = context.create_rng(RANDOM_STREAM), create_dynamics_family(size)
    rollout_count = context.remaining_steps // horizon
    seed_count = int(np.clip(rollout_count // TARGET_CANDIDATE_COUNT, 1, MAX_SEEDS_PER_CANDIDATE))
    points, costs, posterior = np.empty((0, size)), np.empty(0), None
    for batch_index in range(min(rollout_count // seed_count, 2 * TARGET_CANDIDATE_COUNT) // BATCH_SIZE):
        if posterior is None or batch_index < RANDOM_BATCH_COUNT:
            vertices = rng.choice([-1.0, 1.0], (BATCH_SIZE // 2, size))
            batch = np.concatenate([vertices, -vertices])
        else:
            batch = _propose_batch(posterior, points, costs, rng)
        seeds = np.repeat(draw_search_seeds(rng, seed_count), BATCH_SIZE).tolist()
        batch_costs = context.evaluate_costs(family, batch, seeds, horizon).reshape(seed_count, -1).mean(0)
        points, costs = np.concatenate([points, batch]), np.concatenate([costs, batch_costs])
        posterior = _fit_gaussian_process(points, costs)
        context.record_estimate(posterior.predict_mean(points).min())
    assert posterior is not None
    return points[posterior.predict_mean(points).argmin()]


def _fit_gaussian_process(points: Array, costs: Array) -> GaussianProcessRegressor:
    """Return the posterior with the highest marginal likelihood on the hyperparameter grid."""
    batch_indices = np.arange(len(costs)) // BATCH_SIZE
    is_same_batch, posteriors = batch_indices[:, None] == batch_indices, []
    for rbf_variance, length_scale in product(RBF_VARIANCES, LENGTH_SCALES):
        kernel = LinearRbfKernel(points, rbf_variance, length_scale)
        gram_matrix = kernel.compute_covariance(points)
        for noise_variance, seed_variance in product(NOISE_VARIANCES, SEED_VARIANCES):
            covariance = gram_matrix + seed_variance * is_same_batch + noise_variance * np.eye(len(costs))
            posteriors.append(GaussianProcessRegressor(kernel, covariance, costs))
    return min(posteriors, key=GaussianProcessRegressor.compute_negative_log_likelihood)


def _propose_batch(
    posterior: GaussianProcessRegressor, points: Array, costs: Array, rng: np.random.Generator
) -> Array:
    """Minimize lower confidence bounds with increasing exploration weights, by random mutation."""
    incumbent, size = points[costs.argmin()], points.shape[1]
    # The posterior treats a rare failure of the agent as noise, so the incumbent is evaluated again.
    batch = [incumbent] if (points == incumbent).all(1).sum() < MAX_INCUMBENT_EVALUATIONS else []
    for exploration_weight in np.linspace(0, MAX_EXPLORATION_WEIGHT, BATCH_SIZE)[: BATCH_SIZE - len(batch)]:
        pool = np.concatenate([points, rng.choice([-1.0, 1.0], (POOL_SIZE, size))])
        for _ in range(GENERATION_COUNT):
            bounds = posterior.compute_lower_confidence_bound(pool, exploration_weight)
            for selected in batch:  # a nearby candidate on the same seeds adds no information
                bounds[np.abs(pool - selected).max(1) < MIN_BATCH_DISTANCE] = np.inf
            parents = pool[np.argsort(bounds)[:PARENT_COUNT]]
            children = parents[rng.integers(PARENT_COUNT, size=POOL_SIZE // 4)]
            is_mutated = rng.random(children.shape) < max(MIN_MUTATION_RATE, 1 / size)
            mutations = rng.standard_normal(children.shape) * rng.choice(MUTATION_SCALES, (len(children), 1))
            pool = np.concatenate([parents, np.clip(children + is_mutated * mutations, -1, 1)])
        batch.append(pool[0])
    return np.array(batch)
