"""The feasible set (an Lp ball within the input bounds) and its smoothed linear maximization oracle."""

import numpy as np

from feint.classifiers.methods.base import Task
from feint.core.arrays import EPSILON, Array
from feint.optim.norms import compute_norm, compute_norms, project_onto_l1_box

DEFAULT_SHARPNESS = {"linf": 20.0, "l2": 1.0, "l1": 30.0, "l0": 1.0}
"""Finite, so that the perturbation is a continuous function of the gradient."""
DITHER_WIDTH = 0.98
"""The width of the uniform dither in quantized Linf attacks, in quantization steps."""


class LpBall:
    """The perturbations that a threat model allows. Radii are continuous, also for 8-bit inputs and L0.

    Attributes:
        norm: The threat model's norm.
        default_sharpness: The usual `sharpness` of `maximize_linear`.
        max_radius: The radius at which the ball contains every valid input.
    """

    def __init__(self, task: Task, rng: np.random.Generator) -> None:
        self._task, self.norm = task, task.threat.norm
        self.default_sharpness = DEFAULT_SHARPNESS[self.norm]
        self.max_radius = compute_norm(np.ones_like(task.x), self.norm)
        self._origin = task.x
        if task.quantization_step and self.norm == "linf":
            # Without dither, all pixels would reach the next quantization level at the same radius.
            dither = rng.random(task.x.shape, np.float32) - 0.5
            self._origin = task.x + task.quantization_step * DITHER_WIDTH * dither

    def to_candidates(self, perturbations: Array) -> Array:
        """Add `perturbations` to the input, with dither in a quantized Linf attack."""
        return self._origin + perturbations

    def to_feasible_candidates(self, perturbations: Array, eps: float) -> Array:
        """Add `perturbations`, shape (n, C, H, W), and project them to lie within `eps` once quantized."""
        task = self._task
        if self.norm == "linf":
            return task.project(task.x + perturbations, eps)
        return np.stack([task.project(candidate, eps) for candidate in task.x + perturbations])

    def maximize_linear(self, gradients: Array, radii: Array | float, sharpness: float) -> Array:
        """Approximately maximize the inner product with each gradient over the ball and the input bounds.

        Args:
            gradients: Shape (n, C, H, W).
            radii: The ball's radius, a scalar or shape (n,).
            sharpness: The factor by which each normalized gradient is scaled before it is projected. The
                result is exact in the limit of infinity. Unused in L2.

        Returns:
            The perturbations, shape (n, C, H, W).
        """
        radii = np.full(len(gradients), radii, np.float32)
        if self.norm == "l2":
            return self._maximize_l2(gradients, radii)
        lower, upper = self._task.perturbation_bounds
        scaled = scale_rows(gradients, sharpness * self._compute_normalizers(gradients, radii))
        if self.norm == "l1":
            rows = zip(scaled, radii, strict=True)
            return np.stack([project_onto_l1_box(row, lower, upper, radius) for row, radius in rows])
        np.maximum(scaled, lower, out=scaled)
        perturbations = np.minimum(scaled, upper, out=scaled)
        if self.norm == "l0":
            return _select_top_pixels(perturbations, gradients, radii)
        for perturbation, radius in zip(perturbations, radii, strict=True):
            perturbation.clip(-radius, radius, out=perturbation)
        return perturbations

    def get_projection_sharpness(self, perturbation: Array, radius: float) -> float:
        """Return the sharpness at which `maximize_linear` projects `perturbation` without scaling it."""
        return 1 / float(self._compute_normalizers(perturbation[None], np.array([radius]))[0])

    def _maximize_l2(self, gradients: Array, radii: Array) -> Array:
        """Rescale and clip repeatedly, so that unclipped pixels make up the norm lost to clipping."""
        perturbations, scales = gradients, np.ones_like(radii)
        for iteration in range(4):
            ratios = radii / (compute_norms(perturbations, "l2") + EPSILON)
            if iteration and ratios.max() < 1.005:
                break
            scales *= np.minimum(ratios, 10) if iteration else ratios
            perturbations = self._task.clip_perturbation(scale_rows(gradients, scales))
        return perturbations

    def _compute_normalizers(self, gradients: Array, radii: Array) -> Array:
        """Return the factor that gives each gradient the L1 norm of a vertex of the ball (L0: the box)."""
        l1_norms = np.abs(gradients).reshape(len(gradients), -1).sum(axis=1) + EPSILON
        return {"linf": radii * gradients[0].size, "l0": gradients[0].size}.get(self.norm, radii) / l1_norms


def scale_rows(batch: Array, factors: Array) -> Array:
    """Multiply each row of `batch`, shape (n, C, H, W), by its entry in `factors`, shape (n,)."""
    return batch * factors[:, None, None, None]


def sample_feasible_candidates(task: Task, radius: float, count: int, rng: np.random.Generator) -> Array:
    """Sample uniformly from the ball's bounding box and project into the ball: shape (count, C, H, W)."""
    lower, upper = (bound.clip(-radius, radius) for bound in task.perturbation_bounds)
    perturbations = rng.uniform(lower, upper, (count, *task.x.shape))
    return np.stack([task.project(candidate, radius) for candidate in task.x + perturbations])


def _select_top_pixels(perturbations: Array, gradients: Array, radii: Array) -> Array:
    """Keep the pixels of largest inner product. A fractional radius scales the last one."""
    products = (perturbations * gradients).sum(axis=1).reshape(len(gradients), -1)
    weights = np.zeros_like(products)
    for row, radius in enumerate(radii.tolist()):
        count = min(int(radius) + 1, products.shape[1])
        top_indices = np.argpartition(products[row], -count)[-count:]  # the smallest of them comes first
        weights[row, top_indices], weights[row, top_indices[0]] = 1, min(radius - count + 1, 1)
    return perturbations * weights.reshape(-1, 1, *gradients.shape[2:])
