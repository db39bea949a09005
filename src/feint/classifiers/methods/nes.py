"""NES (natural evolution strategies), a Linf attack with score-based, top-k and decision-based variants.

Ilyas, Engstrom, Athalye and Lin, "Black-box Adversarial Attacks with Limited Queries and Information",
ICML 2018. The NES gradient estimate is `GradientEstimator.estimate_nes_gradient` in `common/gradients.py`.
"""

from collections import deque
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.input_space import count_levels
from feint.classifiers.methods.base import Method, QueryResult, Search, Task
from feint.classifiers.methods.common.gradients import GradientEstimator
from feint.classifiers.methods.common.line_search import BoundaryProjector, query_eps_projection
from feint.classifiers.methods.common.losses import (
    Objective,
    create_objective,
    create_smoothed_objective,
    select_loss,
)
from feint.classifiers.methods.common.starting_points import find_starting_point
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS, Array
from feint.optim.norms import normalize_l2

STEP_FRACTION = 0.2
"""The default step size as a fraction of the radius. The authors' code uses 0.01 at a radius of 0.05."""
MIN_ANNEALING_FACTOR = 0.02
"""The minimum step size of the query-limited attack, as a fraction of the initial one."""
MAX_BACKTRACKING_STEPS = 4
"""The number of step sizes, each half the previous one, that are tried per gradient estimate."""
STEP_GROWTH_FACTOR = 1.5
"""Restores a backtracked step size at each iteration."""
MIN_STEP_SCALE = 0.01
"""The minimum backtracked step size, as a fraction of the full one."""


class Nes(Method):
    """NES (score-based, top-k or decision-based): sign descent on antithetic gradient estimates."""

    name: ClassVar[str] = "nes"
    needs: ClassVar[str] = "Linf and an eps"

    pairs: int = Field(default=25, ge=1)
    """Antithetic pairs per gradient estimate: the paper's n / 2."""
    sigma: float = Field(default=1e-3, gt=0)
    """Standard deviation of a probe per coordinate. It is increased for 8-bit inputs and tied scores."""
    rate: float | None = Field(default=None, gt=0)
    """Maximum step size. Defaults to a fifth of the radius; the authors use 0.01."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Decay factor of the moving average of the gradient estimates."""
    plateau: int = Field(default=5, ge=2)
    """The query-limited attack halves its step size when the loss has increased over this many steps."""
    samples: int = Field(default=2, ge=1)
    """The paper's m: noisy copies per proxy score under label access. The authors use 50."""
    mu: float | None = Field(default=None, gt=0)
    """Half-width of the uniform noise of those copies. Defaults to `sigma`."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "linf" and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        if task.threat.access == "label":
            # The proxy score is constant unless the probes can reach the decision boundary.
            return self._run_partial_information_attack(task, rng, tolerance=0.1 / task.x.size**0.5)
        if task.threat.access == "top-k" and task.target is not None:
            return self._run_partial_information_attack(task, rng, tolerance=0.01)
        # In an untargeted top-k attack, the true class is visible until the attack succeeds.
        return self._run_query_limited_attack(task, rng)

    def _run_query_limited_attack(self, task: Task, rng: np.random.Generator) -> Search[None]:
        """Run PGD from the clean input, with NES gradients and momentum."""
        assert task.threat.eps is not None
        estimator, objective = GradientEstimator(task, rng, self.sigma), create_objective(select_loss(task))
        step_size, box = self._get_step_size(task.threat.eps), task.get_linf_box(task.threat.eps)
        min_step_size, point, velocity = step_size * MIN_ANNEALING_FACTOR, task.x, np.zeros_like(task.x)
        losses: deque[float] = deque(maxlen=self.plateau)
        while True:
            estimate = yield from estimator.estimate_nes_gradient(objective, point, self.pairs)
            velocity = self.momentum * velocity + (1 - self.momentum) * estimate.gradient
            losses.append(estimate.mean_loss)
            if len(losses) == self.plateau and losses[-1] > losses[0]:
                step_size = max(step_size / 2, min_step_size)
                losses.clear()
            # The iterate is not quantized, so that steps below one level accumulate.
            point = np.clip(point - step_size * np.sign(velocity), *box)
            yield point[None]

    def _run_partial_information_attack(
        self, task: Task, rng: np.random.Generator, tolerance: float
    ) -> Search[None]:
        """From an adversarial starting point, alternately shrink the Linf box and take a gradient step.

        Both moves keep the iterate feasible. `tolerance` is the relative tolerance of the box's radius.
        """
        x, eps, is_feasible = task.x, task.threat.eps, partial(_is_feasible, task)
        assert eps is not None
        estimator = GradientEstimator(task, rng, self.sigma)
        projector = BoundaryProjector(task, rng, is_feasible)
        min_radius = count_levels(eps) / LEVELS if task.quantization_step else eps
        starting_point = yield from find_starting_point(task, rng)
        perturbation, radius = starting_point - x, max(task.distance(starting_point), min_radius)
        velocity, reduction, step_scale = np.zeros_like(x), 0.5, 1.0
        while True:
            new_radius = yield from projector.find_minimum_radius(
                perturbation, radius, tolerance=tolerance, initial_reduction=reduction, min_radius=min_radius
            )
            if new_radius < radius:
                perturbation = projector.project_to_radius(perturbation, new_radius)
            radius, reduction = new_radius, max(1 - new_radius / radius if radius else 0.0, tolerance)
            yield from query_eps_projection(task, x + perturbation)

            objective = self._create_partial_objective(task, rng, estimator.width.value)
            estimate = yield from estimator.estimate_nes_gradient(objective, x + perturbation, self.pairs)
            velocity[:] = self.momentum * velocity + (1 - self.momentum) * normalize_l2(estimate.gradient)
            direction, step_scale = -np.sign(velocity), min(step_scale * STEP_GROWTH_FACTOR, 1.0)
            for _ in range(MAX_BACKTRACKING_STEPS):
                step = step_scale * self._get_step_size(radius) * direction
                candidate = projector.project_to_radius(task.clip_perturbation(perturbation + step), radius)
                if is_feasible((yield (x + candidate)[None])):
                    perturbation = candidate
                    break
                step_scale = max(step_scale / 2, MIN_STEP_SCALE)

    def _create_partial_objective(
        self, task: Task, rng: np.random.Generator, probe_width: float
    ) -> Objective:
        """Return the target's loss under top-k access, or the paper's proxy score under label access."""
        if task.threat.access != "label":
            return create_objective(select_loss(task))
        noise = 2 * rng.random((self.samples, *task.x.shape), dtype=np.float32) - 1
        return create_smoothed_objective(partial(_compute_rank_loss, task), noise * (self.mu or probe_width))

    def _get_step_size(self, radius: float) -> float:
        return self.rate or STEP_FRACTION * radius


def _is_feasible(task: Task, result: QueryResult) -> bool:
    """Return whether the point is adversarial or, in a targeted top-k attack, has its target in the top k."""
    if task.target is None or task.threat.access == "label":
        return bool(result.fooled[0])
    return bool(result.valid[0] and task.target in result.ranking[0])


def _compute_rank_loss(task: Task, result: QueryResult) -> Array:
    """Return the paper's 1 - R / k: the target's rank over k, or 1 if hidden. Reversed if untargeted."""
    matches = result.ranking == task.reference_class
    loss = np.where(matches.any(axis=1), matches.argmax(axis=1) / matches.shape[1], 1.0)
    return 1 - loss if task.target is None else loss
