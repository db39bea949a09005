"""Decision-based ZO-ADMM.

The smoothed label loss is constant away from the decision boundary, so every iterate is projected onto it.
"""

from itertools import count

import numpy as np

from feint.classifiers.methods.admm.iteration import AdmmState
from feint.classifiers.methods.admm.settings import SmoothingSettings
from feint.classifiers.methods.base import QueryResult, Search, Task
from feint.classifiers.methods.common.gradients import GradientEstimator
from feint.classifiers.methods.common.line_search import BoundaryProjector, prune_pixels, query_eps_projection
from feint.classifiers.methods.common.losses import Objective, create_objective, create_smoothed_objective
from feint.classifiers.methods.common.sampling import sample_unit_ball
from feint.classifiers.methods.common.starting_points import find_starting_point
from feint.core.arrays import Array
from feint.optim.norms import compute_norm

PROBE_FRACTION = 0.05
"""The default nu, as a fraction of the current L2 distance."""
RELATIVE_STEP_LENGTH = 1.4
"""The length of a gradient step of size 1 / rho, as a multiple of that distance."""
RELATIVE_DISTORTION_WEIGHT = 0.005
"""The default gamma * D / rho, as a fraction of that distance squared."""
MAX_BACKTRACKING_STEPS = 4
"""The number of step sizes, each half the previous one, that are tried per gradient estimate."""


def run_decision_based_admm(
    settings: SmoothingSettings, task: Task, rng: np.random.Generator
) -> Search[None]:
    """Iterate indefinitely. An iteration costs up to Q * N queries, plus about ten for the line search."""
    x, distortion, sqrt_dimension = task.x, settings.create_distortion(task), task.x.size**0.5
    projector, estimator = BoundaryProjector(task, rng), GradientEstimator(task, rng, 0.0)
    tolerance = PROBE_FRACTION / sqrt_dimension  # a probe's component along the boundary normal
    starting_point = yield from find_starting_point(task, rng)
    delta = yield from projector.project_to_boundary(starting_point - x, tolerance=tolerance)
    state = AdmmState(distortion, task.perturbation_bounds, delta)
    for iteration in count(1):
        yield from query_eps_projection(task, x + delta)
        distance = compute_norm(delta, "l2")
        estimator.width.requested = (settings.nu or PROBE_FRACTION * distance) / sqrt_dimension
        objective, direction_count = _create_label_objective(settings, iteration, x.shape, rng)
        estimate = yield from estimator.estimate_one_sided_gradient(objective, x + delta, direction_count)

        scale = compute_norm(estimate.gradient, "l2") / (RELATIVE_STEP_LENGTH * distance) or 1.0
        rho, eta = settings.rho or scale, (settings.alpha or scale) * iteration**0.5
        if settings.gamma:
            state.update_z(settings.gamma / rho)
        else:
            state.update_z(RELATIVE_DISTORTION_WEIGHT * distance**2 / distortion(delta))
        step = task.clip_perturbation(state.solve_linearized_delta(estimate.gradient, eta, rho)) - delta
        for _ in range(MAX_BACKTRACKING_STEPS):
            if (yield (x + (delta + step))[None]).fooled[0]:
                delta = yield from projector.project_to_boundary(
                    delta + step, tolerance=tolerance, initial_reduction=0.02
                )
                if distortion.kind == "l0":
                    delta = yield from prune_pixels(task, delta)
                break
            step /= 2
        state.update_dual(delta)


def _create_label_objective(
    settings: SmoothingSettings, iteration: int, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[Objective, int]:
    """Return the objective and the number of probe directions for `iteration`."""
    if settings.mu:
        noise = settings.mu * sample_unit_ball(rng, (settings.samples, *shape))
        return create_smoothed_objective(_compute_label_loss, noise), settings.directions
    # The probe offset already smooths the label, so each noisy copy can use a separate direction.
    # Early iterations are far from the optimum and need fewer directions.
    direction_count = int(settings.directions * min(1 + iteration**0.5, settings.samples))
    return create_objective(_compute_label_loss), direction_count


def _compute_label_loss(result: QueryResult) -> Array:
    return np.where(result.fooled, -1.0, 1.0)
