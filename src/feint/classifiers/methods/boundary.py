"""Boundary Attack, a decision-based L2 attack: a random walk along the decision boundary.

Brendel, Rauber and Bethge, "Decision-Based Adversarial Attacks", ICLR 2018.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.line_search import BoundaryProjector, query_eps_projection
from feint.classifiers.methods.common.sampling import iterate_gaussians
from feint.classifiers.methods.common.starting_points import find_starting_point
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS, Array

SPHERICAL_TEST_INTERVAL = 10
"""Steps between purely spherical candidates, which only measure the curvature of the boundary."""
EPS_PROJECTION_INTERVAL = 100
"""Steps between queries of the iterate's projection onto the eps-ball."""
SPHERICAL_SUCCESS_RATE = 0.3
"""The acceptance rate to which the spherical step size is adapted."""
INWARD_SUCCESS_RATE = 0.25
"""The acceptance rate to which the inward step size is adapted."""
MAX_STEP_SIZE = 0.5
"""The upper limit of both step sizes, as a fraction of the distance."""


class Boundary(Method):
    """Boundary Attack (decision-based): take random spherical and inward steps that stay adversarial."""

    name: ClassVar[str] = "boundary"
    needs: ClassVar[str] = "L2"

    sphere_step: float = Field(default=0.01, gt=0, le=1)
    """Initial step size on the sphere around the input, as a fraction of the distance."""
    inward_step: float = Field(default=0.01, gt=0, lt=1)
    """Initial step size toward the input, as a fraction of the distance."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm == "l2"

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        x, sphere_step, inward_step = task.x, self.sphere_step, self.inward_step
        starting_point = yield from find_starting_point(task, rng)
        projector = BoundaryProjector(task, rng)
        perturbation = yield from projector.project_to_boundary(starting_point - x, tolerance=0.01)
        squared_norm, is_quantized = _compute_squared_norm(perturbation), bool(task.quantization_step)
        # Stochastic rounding draws from `rng` between steps, so quantized inputs do not prefetch.
        for step, noise in enumerate(iterate_gaussians(rng, x.shape, prefetch=not is_quantized)):
            if step % EPS_PROJECTION_INTERVAL == 0:
                yield from query_eps_projection(task, x + perturbation)
            is_spherical_test = step % SPHERICAL_TEST_INTERVAL == 0
            scale = 1.0 if is_spherical_test else 1 - inward_step
            candidate = _rotate_and_scale(perturbation, squared_norm, sphere_step, scale, noise)
            candidate = _round_stochastically(candidate, rng) if is_quantized else candidate
            candidate += x
            result = yield candidate[None]
            is_adversarial = result.fooled.item()
            if is_spherical_test:
                rate_error = is_adversarial - SPHERICAL_SUCCESS_RATE
                sphere_step = _adapt_step_size(sphere_step, rate_error, gain=0.3, minimum=1e-3)
                continue
            rate_error = is_adversarial - INWARD_SUCCESS_RATE
            inward_step = _adapt_step_size(inward_step, rate_error, gain=0.1, minimum=1e-6)
            if is_adversarial:
                perturbation = result.sent[0] - x
                squared_norm = _compute_squared_norm(perturbation)


def _compute_squared_norm(vector: Array) -> float:
    """Return the squared L2 norm, or 1 for a zero vector, so that it is a safe divisor."""
    return float(np.vdot(vector, vector)) or 1.0


def _rotate_and_scale(
    perturbation: Array, squared_norm: float, step_size: float, scale: float, noise: Array
) -> Array:
    """Add an orthogonal step of relative `step_size`, then set the norm to `scale` times the original.

    The result overwrites `noise`.
    """
    noise -= float(np.vdot(noise, perturbation)) / squared_norm * perturbation
    noise *= step_size * squared_norm**0.5 / _compute_squared_norm(noise) ** 0.5
    noise += perturbation
    noise *= scale / (1 + step_size**2) ** 0.5
    return noise


def _round_stochastically(perturbation: Array, rng: np.random.Generator) -> Array:
    """Quantize at random, which preserves small steps, without increasing the expected squared norm."""
    levels, dither = perturbation * LEVELS, rng.random(perturbation.shape, dtype=np.float32)
    remainder = levels - np.floor(levels)
    rounding_variance = np.vdot(remainder, 1 - remainder)
    levels *= max(1 - rounding_variance / (np.vdot(levels, levels) or 1), 0) ** 0.5
    return np.floor(levels + dither) / LEVELS


def _adapt_step_size(step_size: float, rate_error: float, *, gain: float, minimum: float) -> float:
    return min(max(step_size * (1 + gain * rate_error), minimum), MAX_STEP_SIZE)
