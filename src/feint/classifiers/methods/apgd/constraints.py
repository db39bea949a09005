"""The feasible set of APGD: a norm ball intersected with a box and, optionally, a quantization grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from feint.classifiers.methods.apgd.config import BallNorm

_BISECTION_STEP_COUNT = 24
"""Halvings of a search interval: the precision of float32."""
_RADIUS_TOLERANCE = 1e-7
"""Relative slack on a radius in grid steps, so that 8 / 255 is 8 steps after rounding to float32."""
_TIE_BREAK_AMPLITUDE = 1e-3
"""Amplitude of the ramp over elements that orders equal values when they are rounded to the grid."""
GRID_TOLERANCE = 1e-3
"""Distance, in grid steps, within which a value counts as on the grid."""


@dataclass(frozen=True)
class FeasibleSet:
    """The allowed perturbations of a batch of flattened inputs.

    Attributes:
        norm: The norm of the ball.
        radius: The radius of the ball, in input units.
        lower: Minimum of each perturbation element, at most 0. Shape (N, D).
        upper: Maximum of each perturbation element, at least 0. Shape (N, D).
        quantization_step: Grid spacing in input units, or None for continuous inputs.
    """

    norm: BallNorm
    radius: float
    lower: Tensor
    upper: Tensor
    quantization_step: float | None

    @classmethod
    def create(
        cls, norm: BallNorm, radius: float, lower: Tensor, upper: Tensor, quantization_step: float | None
    ) -> Self:
        """Create the set, with the box shrunk to the grid and, for Linf, to the ball."""
        if quantization_step is not None:
            lower = (lower / quantization_step - GRID_TOLERANCE).ceil() * quantization_step
            upper = (upper / quantization_step + GRID_TOLERANCE).floor() * quantization_step
        if norm == "linf":
            if quantization_step is not None:
                radius = math.floor(radius / quantization_step * (1 + _RADIUS_TOLERANCE)) * quantization_step
            lower, upper = lower.clamp(min=-radius), upper.clamp(max=radius)
        return cls(norm, radius, lower, upper, quantization_step)

    def select_rows(self, rows: Tensor) -> Self:
        """Return the set of the inputs that the index or mask `rows` selects."""
        return replace(self, lower=self.lower[rows], upper=self.upper[rows])

    def sample_start(self, generator: torch.Generator) -> Tensor:
        """Draw one random feasible perturbation per input."""
        sample = torch.rand if self.norm == "linf" else torch.randn
        noise = sample(self.lower.shape, generator=generator, device=generator.device).to(self.lower)
        if self.norm == "linf":
            return self.project((2 * noise - 1) * self.radius)
        noise *= self.lower < self.upper
        return self.project(self.radius * normalize_rows(noise))

    def project(self, perturbations: Tensor) -> Tensor:
        """Map perturbations into the ball and the box, ignoring the grid.

        The projection is exact for Linf and for L1 (Croce and Hein 2021, section 3.1). For L2 it
        is the projection onto the ball followed by that onto the box.
        """
        if self.norm == "l2":
            lengths = torch.linalg.vector_norm(perturbations, dim=1, keepdim=True)
            perturbations = perturbations * torch.where(lengths > self.radius, self.radius / lengths, 1.0)
        elif self.norm == "l1":
            magnitudes = perturbations.abs()
            limits = torch.where(perturbations > 0, self.upper, -self.lower)

            def shrink(threshold: Tensor) -> Tensor:
                return (magnitudes - threshold).clamp_(min=0).clamp_(max=limits)

            largest = magnitudes.amax(1, keepdim=True)
            shrunk = _bisect(shrink, self.radius, start=largest, end=torch.zeros_like(largest))
            return shrunk.copysign_(perturbations)
        return perturbations.clamp(self.lower, self.upper)

    def round_to_steps(self, perturbations: Tensor) -> Tensor:
        """Round feasible perturbations to whole grid steps inside the ball and the box.

        Returns:
            The signed number of steps of each element, as float64 on the CPU. Shape (N, D).
        """
        assert self.quantization_step is not None
        steps, lower, upper = (
            each.cpu().double() / self.quantization_step for each in (perturbations, self.lower, self.upper)
        )
        magnitudes, limits = steps.abs(), torch.where(steps > 0, upper, -lower).round()
        if self.norm == "linf":
            return magnitudes.round().minimum(limits).copysign(steps)
        radius = self.radius / self.quantization_step * (1 + _RADIUS_TOLERANCE)
        ramp = torch.linspace(0, _TIE_BREAK_AMPLITUDE, steps.shape[1], dtype=steps.dtype)
        ones = torch.ones_like(steps[:, :1])
        if self.norm == "l1":  # round up the largest remainders
            rounded = _bisect(
                lambda offset: (magnitudes + ramp + offset).floor().clamp(min=0).minimum(limits),
                radius,
                start=-2 * ones,
                end=(1 - 2 * _TIE_BREAK_AMPLITUDE) * ones,
            )
            return rounded.copysign(steps)
        # Scaling and then rounding maximizes the inner product with `steps` at the resulting length.
        # Scales above 1 keep a perturbation whose elements are all below half a step.
        squares = _bisect(
            lambda scale: (scale * magnitudes * (1 + ramp)).round().minimum(limits).square(),
            radius**2,
            start=0 * ones,
            end=2 / magnitudes.amax(1, keepdim=True).clamp(GRID_TOLERANCE, 1),
        )
        return squares.sqrt().copysign(steps)


def normalize_rows(rows: Tensor) -> Tensor:
    """Scale each row to L2 norm 1, however small its elements are. A zero row stays zero."""
    largest = rows.abs().amax(1, keepdim=True)
    rows = rows / torch.where(largest > 0, largest, 1.0)
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1))


def _bisect(compute_terms: Callable[[Tensor], Tensor], limit: float, *, start: Tensor, end: Tensor) -> Tensor:
    """Return `compute_terms(t)` at the t nearest to `end` at which each row sums to at most `limit`.

    The sums must be within `limit` at `start` and not decrease towards `end`. Both have shape (N, 1).
    """
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (start + end) / 2
        is_within_limit = compute_terms(middle).sum(1, keepdim=True) <= limit
        start, end = torch.where(is_within_limit, middle, start), torch.where(is_within_limit, end, middle)
    return compute_terms(start)
