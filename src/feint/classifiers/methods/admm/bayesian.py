"""Score-based BO-ADMM, whose delta update is one iteration of Bayesian optimization."""

from itertools import count

import numpy as np

from feint.classifiers.methods.admm.iteration import AdmmState
from feint.classifiers.methods.admm.settings import BayesianSettings
from feint.classifiers.methods.base import Search, Task
from feint.classifiers.methods.common.losses import compute_initial_loss, is_confidently_adversarial
from feint.classifiers.methods.common.sampling import CoarseGrid, sample_gaussian
from feint.core.arrays import Array
from feint.optim.adam import Adam
from feint.optim.gaussian_process import GaussianProcess, compute_log_expected_improvement

INITIAL_SAMPLE_COUNT = 9
"""The number of random points queried before the first Gaussian process fit."""
INITIAL_SAMPLE_STD = 0.05
"""Their standard deviation per cell."""
INITIAL_PROXIMAL_WEIGHT = 0.05
"""The default gamma / rho at the first iteration."""
MAX_SEARCH_SCALE = 0.3
"""The upper limit of the adaptive search scale per cell."""
REFIT_INTERVAL = 10
"""Iterations between hyperparameter fits of the Gaussian process."""
FITTING_STEPS = 5
"""Optimizer steps per hyperparameter fit."""
ACQUISITION_START_COUNT = 2
"""The number of points from which the acquisition function is maximized."""
ACQUISITION_STEPS = 8
"""Adam steps from each of those points."""


class BayesianSearch:
    """Models the loss f with a Gaussian process. ADMM's quadratic penalty is known, so it is added exactly.

    Attributes:
        best_perturbation: The queried perturbation with the lowest loss, shape (C, H, W).
    """

    def __init__(self, settings: BayesianSettings, task: Task, rng: np.random.Generator) -> None:
        self._settings, self._task, self._rng = settings, task, rng
        self._grid = CoarseGrid(task.x.shape, settings.side)
        self._box = self._grid.compute_bounds(task.x, settings.get_box_radius(task))
        self._low, self._high = (bound.ravel() for bound in self._box)
        self._process = GaussianProcess(self._grid.size, ard=settings.ard)
        self._initial_loss = compute_initial_loss(task, settings.kappa)
        self._deltas = np.zeros((1, self._grid.size), np.float32)
        self._losses = np.array([self._initial_loss])
        self.best_perturbation, self._best_loss = np.zeros_like(task.x), self._initial_loss

    def run_admm(self, max_queries: int | None = None) -> Search[None]:
        """Iterate indefinitely or, with `max_queries`, until the first success or that query count."""
        settings, grid, task = self._settings, self._grid, self._task
        sample_std = min(INITIAL_SAMPLE_STD, settings.get_box_radius(task))
        samples = sample_std * sample_gaussian(self._rng, (INITIAL_SAMPLE_COUNT, grid.size))
        is_success = yield from self._query_deltas(np.clip(samples, self._low, self._high))
        min_scale = max(task.quantization_step, 1e-5)
        scale, weight = max(self._choose_initial_scale(sample_std), min_scale), INITIAL_PROXIMAL_WEIGHT
        state = AdmmState(settings.create_distortion(task), self._box, np.zeros(grid.shape, np.float32))
        for iteration in count():
            query_count = 1 + INITIAL_SAMPLE_COUNT + iteration
            if max_queries is not None and (is_success or query_count >= max_queries):
                return
            # With this rho, moving every cell by `scale` has a penalty of a quarter of the initial loss.
            rho = settings.rho or self._initial_loss / (2 * scale**2 * grid.size)
            state.update_z(settings.gamma / rho if settings.gamma else weight)
            fitting_steps = 0 if iteration % REFIT_INTERVAL else FITTING_STEPS
            self._process.fit_observations(self._deltas, self._losses, fitting_steps=fitting_steps)
            delta = self._maximize_expected_improvement(state.penalty_center.ravel(), rho, scale)
            is_success = yield from self._query_deltas(delta[None])
            state.update_dual(delta.reshape(grid.shape))
            weight = min(weight * 1.3, 1) if is_success else max(weight / 1.03, 1e-3)
            if task.threat.eps is None:
                scale = max(scale * 0.9, min_scale) if is_success else min(scale * 1.01, MAX_SEARCH_SCALE)

    def _choose_initial_scale(self, sample_std: float) -> float:
        """Return the search scale per cell, from the threat model's eps or else from the initial samples."""
        threat, loss_std = self._task.threat, float(self._losses.std())
        if threat.norm == "linf":
            return self._settings.get_box_radius(self._task)
        if threat.norm == "l2" and threat.eps is not None:
            return threat.eps / self._task.x.size**0.5
        if not loss_std:
            return MAX_SEARCH_SCALE
        # On a linear model, 25 random steps of this size, each with the right sign, reach the boundary.
        return min(0.2 * sample_std * self._initial_loss / loss_std, MAX_SEARCH_SCALE)

    def _query_deltas(self, deltas: Array) -> Search[bool]:
        """Record the losses of `deltas`, shape (n, grid.size), and return whether any is adversarial."""
        task, kappa, history = self._task, self._settings.kappa, self._settings.history
        points = task.x + self._grid.upsample(deltas.reshape(-1, *self._grid.shape))
        if task.threat.eps is not None:
            points = np.stack([task.project(point, task.threat.eps) for point in points])
        result = yield points
        losses = np.maximum(result.margin + kappa, 0)
        if losses.min() < self._best_loss:
            self.best_perturbation, self._best_loss = result.sent[losses.argmin()] - task.x, losses.min()
        self._deltas = np.concatenate([self._deltas, deltas])[-history:]
        self._losses = np.concatenate([self._losses, losses])[-history:]
        return bool(is_confidently_adversarial(result, kappa).any())

    def _maximize_expected_improvement(self, center: Array, rho: float, scale: float) -> Array:
        """Maximize the EI of f + (rho / 2) |delta - center|² by gradient ascent near the best observation."""

        def compute_penalty(deltas: Array) -> Array:
            return rho / 2 * np.vecdot(deltas - center, deltas - center)

        penalized_losses = self._losses + compute_penalty(self._deltas)
        noise = sample_gaussian(self._rng, (ACQUISITION_START_COUNT, len(center)))
        deltas = np.clip(self._deltas[penalized_losses.argmin()] + scale / 3 * noise, self._low, self._high)
        adam = Adam(deltas.shape)
        for step in range(ACQUISITION_STEPS + 1):
            posterior = self._process.predict(deltas)
            log_improvement, mean_derivative, std_derivative = compute_log_expected_improvement(
                posterior.mean + compute_penalty(deltas), posterior.std, penalized_losses.min()
            )
            if step < ACQUISITION_STEPS:
                gradient = posterior.gradient(mean_derivative, std_derivative)
                gradient += (rho * mean_derivative[:, None]).astype(np.float32) * (deltas - center)
                deltas = np.clip(deltas + scale / 7 * adam.compute_direction(gradient), self._low, self._high)
        return deltas[log_improvement.argmax()]
