"""Score-based ZO-ADMM."""

import math

import numpy as np

from feint.classifiers.methods.admm.iteration import AdmmState
from feint.classifiers.methods.admm.settings import ZerothOrderSettings
from feint.classifiers.methods.base import Search, Task
from feint.classifiers.methods.common.gradients import GradientEstimator
from feint.classifiers.methods.common.line_search import prune_pixels, query_eps_projection
from feint.classifiers.methods.common.losses import (
    compute_initial_loss,
    create_objective,
    get_margin,
    is_confidently_adversarial,
)
from feint.core.arrays import Array

DEFAULT_PROBE_WIDTH = 0.005
"""The probe size per coordinate if `nu` is not set."""
MARGIN_STEP_FRACTION = 0.2
"""The fraction of the clean margin that a gradient step of size 1 / rho removes on a linear model."""
BOX_STEP_FRACTION = 0.6
"""The step per coordinate, as a fraction of the box radius, under Linf, L0 and L1, whose optima saturate."""
WARM_START_STEP_MULTIPLIER = 4.0
"""Enlarges the first steps after a warm start, which is mostly noise that they have to replace."""
STEP_GROWTH_FACTOR = 1.02
"""Multiplies the step multiplier at each gradient estimate before the first success."""
STEP_DECAY_DIVISOR = 1.05
"""Divides it at each later estimate."""
INITIAL_DISTORTION_WEIGHT = 0.25
"""The initial gamma * D, as a fraction of the clean margin."""
WEIGHT_GROWTH_FACTOR = 1.1
"""Multiplies that weight after an adversarial z."""
WEIGHT_DECAY_DIVISOR = 1.02
"""Divides that weight after any other z."""
GRADIENT_NORM_WINDOW = 10
"""The time constant, in estimates, of the moving average of the gradient norm."""


def run_score_based_admm(
    settings: ZerothOrderSettings, task: Task, rng: np.random.Generator, initial_delta: Array
) -> Search[None]:
    """Iterate indefinitely from `initial_delta`. An iteration costs Q + 2 queries, or 2 where f is 0."""
    x, distortion, kappa = task.x, settings.create_distortion(task), settings.kappa
    low, high = task.get_linf_box(settings.get_box_radius(task))
    state = AdmmState(distortion, (low - x, high - x), initial_delta)
    parameters = _AdaptiveParameters(settings, task, is_warm_start=bool(initial_delta.any()))
    probe_width = settings.nu / x.size**0.5 if settings.nu else DEFAULT_PROBE_WIDTH
    estimator, objective = GradientEstimator(task, rng, probe_width), create_objective(get_margin)
    while True:
        z = state.update_z(parameters.proximal_weight)
        result = yield x + np.stack([state.delta, z])
        is_delta_adversarial, is_z_adversarial = is_confidently_adversarial(result, kappa)
        yield from query_eps_projection(task, x + z)
        if is_z_adversarial and distortion.kind in ("l0", "l1"):
            z = yield from prune_pixels(task, z, lambda pruned: is_confidently_adversarial(pruned, kappa)[0])
            state.reset_iterates(z)
            is_delta_adversarial = False  # the gradient at z shows which remaining pixels to increase
        parameters.update_distortion_weight(distortion(z) if is_z_adversarial else None)

        gradient: Array | float = 0.0  # the hinge loss is constant beyond kappa
        if not is_delta_adversarial:
            estimate = yield from estimator.estimate_one_sided_gradient(
                objective, x + state.delta, settings.directions
            )
            gradient = estimate.gradient
            parameters.update_step_size(estimate.true_norm)
        state.update_dual(state.solve_linearized_delta(gradient, parameters.eta, parameters.rho))


class _AdaptiveParameters:
    """gamma, rho and eta: taken from the settings if set, else scaled to the model's margin and gradient."""

    def __init__(self, settings: ZerothOrderSettings, task: Task, is_warm_start: bool) -> None:
        self._settings, self._task = settings, task
        self._initial_loss = compute_initial_loss(task, settings.kappa)
        self._estimate_count, self._gradient_norm = 0, 0.0
        self._best_distortion, self._distortion_weight = math.inf, INITIAL_DISTORTION_WEIGHT
        self._step_multiplier = WARM_START_STEP_MULTIPLIER if is_warm_start else 1.0
        self.rho, self.eta = settings.rho or 1.0, 0.0

    @property
    def proximal_weight(self) -> float:
        """gamma / rho. At the optimum gamma * D is comparable to the margin, so it is 0 until D is known."""
        default_gamma = self._distortion_weight * self._initial_loss / max(self._best_distortion, 1e-12)
        return min((self._settings.gamma or default_gamma) / self.rho, 1e6)

    def update_distortion_weight(self, distortion: float | None) -> None:
        """Increase gamma after a success with `distortion`, or decrease it after a failure (None)."""
        if distortion is None:
            self._distortion_weight = max(self._distortion_weight / WEIGHT_DECAY_DIVISOR, 1e-3)
        else:
            self._best_distortion = min(self._best_distortion, distortion)
            self._distortion_weight = min(self._distortion_weight * WEIGHT_GROWTH_FACTOR, 1e6)

    def update_step_size(self, gradient_norm: float) -> None:
        """Update rho and eta from a new estimate of the gradient's L2 norm."""
        self._estimate_count += 1
        window = min(self._estimate_count, GRADIENT_NORM_WINDOW)
        self._gradient_norm += (gradient_norm - self._gradient_norm) / window
        if self._best_distortion == math.inf:  # the boundary may be farther than the gradient predicts
            self._step_multiplier = min(self._step_multiplier * STEP_GROWTH_FACTOR, 100)
        else:
            self._step_multiplier = max(self._step_multiplier / STEP_DECAY_DIVISOR, 1)
        scale = self._gradient_norm / self._compute_step_length() if self._gradient_norm > 1e-12 else 1.0
        self.rho = self._settings.rho or scale
        self.eta = (self._settings.alpha or scale) * self._estimate_count**0.5

    def _compute_step_length(self) -> float:
        """Return the distance that a step of size 1 / rho moves along the true gradient."""
        settings, task = self._settings, self._task
        # The estimate's noise moves each coordinate by the step length divided by sqrt(Q).
        max_length = BOX_STEP_FRACTION * settings.get_box_radius(task) * settings.directions**0.5
        if task.threat.norm == "linf" or settings.create_distortion(task).kind in ("l0", "l1"):
            return max_length
        length = MARGIN_STEP_FRACTION * self._step_multiplier * self._initial_loss / self._gradient_norm
        return min(length, max_length)
