"""Bandits-TD, a score-based attack with time-dependent and data-dependent gradient priors.

Ilyas, Engstrom and Madry, "Prior Convictions: Black-Box Adversarial Attacks with Bandits and Priors",
ICLR 2019.
"""

from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import GradientEstimator, take_projected_step
from feint.classifiers.methods.common.losses import create_objective, select_loss
from feint.classifiers.methods.common.sampling import CoarseGrid, choose_grid_side
from feint.classifiers.threat_model import Threat
from feint.optim.norms import compute_norm, normalize_l2

ITERATE_QUERY_INTERVAL = 5
"""Steps between queries of the iterate itself. The probes lie outside the eps-ball and cannot succeed."""
MAX_GRID_SIDE = 50
"""The upper limit of the default `side`."""
RMS_WINDOW = 20
"""The time constant, in steps, of the moving average that normalizes the gradient estimates."""


class Bandits(Method):
    """Bandits-TD (score-based): learn a coarse gradient prior with two queries per step, and descend it."""

    name: ClassVar[str] = "bandits"
    needs: ClassVar[str] = "scores, Linf or L2, and an eps"

    side: int | None = Field(default=None, ge=1)
    """Cells of the prior per spatial axis. Defaults to half the image's longer side, clipped to [8, 50]."""
    rate: float | None = Field(default=None, gt=0)
    """Step size of the perturbation. Defaults to eps / 5 for Linf and eps / 10 for L2."""
    prior_rate: float = Field(default=0.1, gt=0)
    """Learning rate of the prior: the update per cell from an estimate of average magnitude."""
    look_ahead: float = Field(default=0.1, ge=0)
    """L2 distance along the prior from the iterate to the center of the probes."""
    width: float = Field(default=1e-3, gt=0)
    """Probe size per cell, as a fraction of the input range."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm in ("linf", "l2") and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        x, eps, is_linf = task.x, task.threat.eps, task.threat.norm == "linf"
        assert eps is not None
        grid = CoarseGrid(x.shape, self.side or choose_grid_side(x.shape, max_side=MAX_GRID_SIDE))
        estimator = GradientEstimator(task, rng, self.width, grid)
        objective = create_objective(select_loss(task))
        step_size = self.rate or eps / (5 if is_linf else 10)
        gradient_sum, mean_rms = np.zeros(grid.shape, np.float32), 0.0
        perturbation, prior = np.zeros_like(x), np.zeros_like(x)
        for step in count(1):
            center = x + perturbation - self.look_ahead * normalize_l2(prior)
            gradient = (yield from estimator.estimate_nes_gradient(objective, center, 1)).gradient
            mean_rms += (compute_norm(gradient, "l2") / grid.size**0.5 - mean_rms) / min(step, RMS_WINDOW)
            gradient_sum += self.prior_rate / (mean_rms or 1.0) * gradient
            # Exponentiated-gradient updates on [-1, 1] equal the tanh of the summed updates.
            prior = grid.upsample(np.tanh(gradient_sum) if is_linf else gradient_sum)
            perturbation = take_projected_step(task, perturbation, prior, step_size, eps)
            if step % ITERATE_QUERY_INTERVAL == 1:
                yield task.project(x + perturbation, eps)[None]
