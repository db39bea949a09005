"""The update rules and step size schedules of APGD, for a batch of flattened perturbations."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from feint.classifiers.methods.apgd.constraints import FeasibleSet, normalize_rows

_STEP_WEIGHT = 0.75
"""Weight of the gradient step against the momentum (alpha in Croce and Hein 2020)."""
_MIN_INCREASE_FRACTION = 0.75
"""Fraction of a period's steps that must increase the loss to keep the step size (rho)."""
_FIRST_PERIOD_PERCENT = 22
"""Iterations before the first checkpoint, in percent of all."""
_PERIOD_DECREASE_PERCENT = 3
"""Decrease in length from one period to the next."""
_MIN_PERIOD_PERCENT = 6
"""Length of the shortest period."""
_EARLY_STOP_PERCENT = 57
"""Iterations, in percent of all, after which a run that has converged below zero may stop."""
_EARLY_STOP_RATIO = 10
"""Least ratio of the loss's distance from zero to its gain since the first checkpoint in such a run."""

_L1_PERIOD_FRACTION = 0.04
"""Iterations between L1 checkpoints, as a fraction of all (Croce and Hein 2021)."""
_L1_INITIAL_DENSITY = 0.2
"""Fraction of the elements that the first L1 steps update."""
_L1_SUPPORT_RATIO = 1.5
"""Nonzero elements of the best perturbation per element that an L1 step updates."""
_L1_STABLE_RATIO = 0.95
"""Ratio of successive update counts from which the sparsity counts as converged."""
_L1_STEP_DECAY = 1.5
"""Divisor of the L1 step size at a checkpoint with converged sparsity."""
_L1_MIN_STEP_FRACTION = 0.1
"""Smallest L1 step size, as a fraction of the radius."""


class Ascent(ABC):
    """The state of a projected gradient ascent. Every tensor attribute has one row per input.

    Args:
        feasible_set: The allowed perturbations.
        start: The first iterate, shape (N, D).
        iteration_count: The number of steps that the schedule spans.
    """

    def __init__(self, feasible_set: FeasibleSet, start: Tensor, iteration_count: int) -> None:
        self.feasible_set, self.current, self.best = feasible_set, start, start.clone()
        self._iteration, self.iteration_count = 0, iteration_count
        self._best_loss = torch.full_like(start[:, 0], -torch.inf)
        self._best_gradient = torch.zeros_like(start)

    def keep_rows(self, mask: Tensor) -> None:
        """Drop the inputs for which `mask` is False."""
        self.feasible_set = self.feasible_set.select_rows(mask)
        vars(self).update({name: each[mask] for name, each in vars(self).items() if isinstance(each, Tensor)})

    def find_converged_rows(self) -> Tensor | None:
        """Return the mask of rows whose loss has converged far below zero, or None between checks."""
        return None

    def step(self, loss: Tensor, gradient: Tensor) -> None:
        """Advance `current`, given the loss (N,) and its gradient (N, D) there. Overwrites `gradient`."""
        (improved,) = (loss > self._best_loss).nonzero(as_tuple=True)
        self._best_loss[improved] = loss[improved]
        self.best.index_copy_(0, improved, self.current.index_select(0, improved))
        self._best_gradient.index_copy_(0, improved, gradient.index_select(0, improved))
        if (restarts := self._adapt_step_size(loss)) is not None:
            self.current = torch.where(restarts[:, None], self.best, self.current)
            gradient = torch.where(restarts[:, None], self._best_gradient, gradient)
        if self.feasible_set.norm != "linf":
            # An element that the box fixes at 0 in the gradient's direction would waste step length.
            limits = torch.where(gradient > 0, self.feasible_set.upper, self.feasible_set.lower)
            gradient.mul_((limits != 0) | (self.current != 0))
        self.current = self._compute_next(gradient)
        self._iteration += 1

    @abstractmethod
    def _adapt_step_size(self, loss: Tensor) -> Tensor | None:
        """At a checkpoint, adapt the step size and return the mask of rows that restart from `best`."""

    @abstractmethod
    def _compute_next(self, gradient: Tensor) -> Tensor:
        """Return the next iterate."""


class MomentumAscent(Ascent):
    """APGD for Linf and L2 (Croce and Hein 2020, algorithm 1)."""

    def __init__(self, feasible_set: FeasibleSet, start: Tensor, iteration_count: int) -> None:
        super().__init__(feasible_set, start, iteration_count)
        self._previous, self._previous_loss = start, torch.full_like(self._best_loss, torch.inf)
        self._step_size = torch.full_like(self._best_loss, 2 * feasible_set.radius)
        self._increase_count = torch.zeros_like(self._best_loss)
        self._checkpoint_loss = self._best_loss.clone()
        self._first_checkpoint_loss = self._best_loss.clone()
        self._was_halved = torch.ones_like(self._best_loss, dtype=torch.bool)
        self._last_checkpoint, self._checkpoints = 0, compute_checkpoints(iteration_count)

    def find_converged_rows(self) -> Tensor | None:
        if self._iteration != math.ceil(_EARLY_STOP_PERCENT * self.iteration_count / 100) + 1:
            return None
        return -self._best_loss > _EARLY_STOP_RATIO * (self._best_loss - self._first_checkpoint_loss)

    def _adapt_step_size(self, loss: Tensor) -> Tensor | None:
        self._increase_count += loss > self._previous_loss
        self._previous_loss = loss
        if self._iteration not in self._checkpoints:
            return None
        if not self._last_checkpoint:
            self._first_checkpoint_loss = self._best_loss.clone()
        period = self._iteration - self._last_checkpoint
        is_oscillating = self._increase_count < _MIN_INCREASE_FRACTION * period
        has_stalled = ~self._was_halved & (self._best_loss <= self._checkpoint_loss)
        self._was_halved = is_oscillating | has_stalled
        self._step_size = torch.where(self._was_halved, self._step_size / 2, self._step_size)
        self._last_checkpoint, self._checkpoint_loss = self._iteration, self._best_loss.clone()
        self._increase_count.zero_()
        return self._was_halved

    def _compute_next(self, gradient: Tensor) -> Tensor:
        direction = gradient.sign_() if self.feasible_set.norm == "linf" else normalize_rows(gradient)
        iterate = self.feasible_set.project(direction.mul_(self._step_size[:, None]).add_(self.current))
        if self._iteration:
            # current + alpha * (iterate - current) + (1 - alpha) * (current - previous), in place
            iterate.mul_(_STEP_WEIGHT).add_(self.current, alpha=2 * (1 - _STEP_WEIGHT))
            iterate = self.feasible_set.project(iterate.sub_(self._previous, alpha=1 - _STEP_WEIGHT))
        self._previous = self.current
        return iterate


class SparseAscent(Ascent):
    """APGD for L1, with adaptive sparsity and no momentum (Croce and Hein 2021, algorithm 1)."""

    def __init__(self, feasible_set: FeasibleSet, start: Tensor, iteration_count: int) -> None:
        super().__init__(feasible_set, start, iteration_count)
        self._step_size = torch.full_like(self._best_loss, feasible_set.radius)
        support_size = start.count_nonzero(dim=1)
        self._update_count = (support_size / _L1_SUPPORT_RATIO).clamp(
            1, max(1, _L1_INITIAL_DENSITY * start.shape[1])
        )

    def _adapt_step_size(self, loss: Tensor) -> Tensor | None:
        if not self._iteration or self._iteration % math.ceil(_L1_PERIOD_FRACTION * self.iteration_count):
            return None
        update_count = (self.best.count_nonzero(dim=1) / _L1_SUPPORT_RATIO).clamp(min=1)
        restarts = update_count < _L1_STABLE_RATIO * self._update_count
        radius = self.feasible_set.radius
        decayed = (self._step_size / _L1_STEP_DECAY).clamp(min=_L1_MIN_STEP_FRACTION * radius)
        self._update_count, self._step_size = update_count, torch.where(restarts, radius, decayed)
        return restarts

    def _compute_next(self, gradient: Tensor) -> Tensor:
        magnitudes, ranks = gradient.abs(), self._update_count.ceil().long()[:, None]
        thresholds = magnitudes.topk(int(ranks.max()), dim=1).values.gather(1, ranks - 1)
        direction = gradient.sign_().mul_(magnitudes >= thresholds)
        step_size = self._step_size / direction.count_nonzero(dim=1).clamp(min=1)
        return self.feasible_set.project(direction.mul_(step_size[:, None]).add_(self.current))


def compute_checkpoints(iteration_count: int) -> set[int]:
    """Return the iterations at which Linf and L2 APGD may halve the step size."""
    checkpoints, percent, period = set(), _FIRST_PERIOD_PERCENT, _FIRST_PERIOD_PERCENT
    while percent < 100:
        checkpoints.add(math.ceil(percent * iteration_count / 100))
        period = max(period - _PERIOD_DECREASE_PERCENT, _MIN_PERIOD_PERCENT)
        percent += period
    return checkpoints
