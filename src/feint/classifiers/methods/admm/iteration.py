"""The ADMM updates that all variants share, and the proximal operators of the distortion functions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from feint.core.arrays import Array
from feint.optim.norms import compute_norm, soft_threshold

DistortionKind = Literal["l2", "l1", "l0", "elastic-net"]


@dataclass(frozen=True)
class Distortion:
    """The paper's D: squared L2, L1, the number of perturbed pixels, or L1 + (beta / 2) * squared L2."""

    kind: DistortionKind
    beta: float = 1.0

    def __call__(self, perturbation: Array) -> float:
        if self.kind == "l2":
            return compute_norm(perturbation, "l2") ** 2
        if self.kind == "elastic-net":
            return compute_norm(perturbation, "l1") + self.beta / 2 * compute_norm(perturbation, "l2") ** 2
        return compute_norm(perturbation, self.kind)

    def apply_proximal_operator(self, point: Array, weight: float, low: Array, high: Array) -> Array:
        """Return the z in [low, high] that minimizes `weight * D(z) + |z - point|² / 2`.

        All arrays have shape (C, H, W), and the box must contain 0.
        """
        if self.kind == "l0":
            # A pixel is kept if its clipped value reduces the quadratic term by more than `weight`. The
            # paper thresholds before clipping, and so keeps pixels that the box has clipped to almost 0.
            clipped = np.clip(point, low, high)
            return clipped * ((clipped * (2 * point - clipped)).sum(axis=0) > 2 * weight)
        if self.kind == "l2":
            return np.clip(point / (1 + 2 * weight), low, high)
        ridge = weight * self.beta if self.kind == "elastic-net" else 0.0
        return np.clip(soft_threshold(point, weight) / (1 + ridge), low, high)


class AdmmState:
    """The iterates for minimizing f(delta) + gamma * D(z) subject to z = delta, with only z in the box.

    One iteration calls `update_z`, chooses a new delta near `penalty_center`, then calls `update_dual`.
    The dual variable is stored in scaled form, u / rho, so that rho can change between iterations.

    Args:
        distortion: The function D.
        box: Elementwise lower and upper bounds of z.
        delta: The initial perturbation.
    """

    def __init__(self, distortion: Distortion, box: tuple[Array, Array], delta: Array) -> None:
        self.distortion, self.box = distortion, box
        self.reset_iterates(delta)

    def reset_iterates(self, delta: Array) -> None:
        """Set both primal variables to `delta` and the dual variable to 0."""
        self.delta = self.z = delta
        self._scaled_dual = np.zeros_like(delta)

    def update_z(self, weight: float) -> Array:
        """Apply the proximal operator with `weight` = gamma / rho, and return the new z."""
        self.z = self.distortion.apply_proximal_operator(self.delta - self._scaled_dual, weight, *self.box)
        return self.z

    @property
    def penalty_center(self) -> Array:
        """b = z + u / rho. The next delta should minimize f(delta) + (rho / 2) |delta - b|²."""
        return self.z + self._scaled_dual

    def solve_linearized_delta(self, gradient: Array | float, eta: float, rho: float) -> Array:
        """Return that minimizer for f linearized at the current delta, with the proximal weight `eta`."""
        return (eta * self.delta + rho * self.penalty_center - gradient) / (eta + rho)

    def update_dual(self, delta: Array) -> None:
        """Accept the new `delta`, and add the residual z - delta to the dual variable."""
        self.delta = delta
        self._scaled_dual += self.z - delta
