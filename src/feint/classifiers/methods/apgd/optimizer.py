"""Batched APGD, the white-box attack of Croce and Hein (2020; 2021 for L1). Needs the `torch` extra.

The attack maximizes the cross-entropy, and then the targeted DLR loss for each of the most probable other
classes. It departs from the papers in that an input leaves the batch as soon as it has an adversarial
example, the cross-entropy is computed as log odds, and L2 and L1 steps skip elements that the box blocks.
Also, a Linf or L2 run with the DLR loss of a deterministic network stops early for an input whose loss has
converged far from the decision boundary.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from feint.classifiers.methods.apgd import losses
from feint.classifiers.methods.apgd.config import RESTART_COUNTS, TARGET_COUNTS, APGDConfig
from feint.classifiers.methods.apgd.constraints import GRID_TOLERANCE, FeasibleSet
from feint.classifiers.methods.apgd.steps import Ascent, MomentumAscent, SparseAscent
from feint.core.batch_splitter import BatchSplitter
from feint.core.errors import FeintError

Network = Callable[[Tensor], Tensor]
Confirmation = Callable[[Tensor, Tensor], Tensor]

_L1_WARM_UP_RADII = (3, 2)
"""Radii of the phases that initialize an L1 run, as multiples of eps."""
_L1_WARM_UP_FRACTION = 0.3
"""Fraction of the iterations in each of those phases."""


@dataclass(frozen=True)
class APGDResult:
    """The outcome for each input, on the CPU. Only a complete search that failed indicates robustness.

    Attributes:
        examples: The adversarial example or, without one, the feasible point with the lowest margin,
            averaged over draws. Same shape as the inputs.
        is_adversarial: Whether the example is adversarial and, given `is_confirmed`, confirmed. Shape (N,).
        is_timed_out: No example was found, and the deadline passed before the input's last run ended.
        has_invalid_gradient: No example was found, and the gradient was always zero or at times not finite.
        is_unconfirmed: No example was found, but `is_confirmed` rejected one that fooled the network.
    """

    examples: Tensor
    is_adversarial: Tensor
    is_timed_out: Tensor
    has_invalid_gradient: Tensor
    is_unconfirmed: Tensor


@dataclass(frozen=True)
class _Loss:
    """The objective of one run.

    Attributes:
        compute: Maps logits (n, K) and the CPU indices of their inputs (n,) to the losses to maximize (n,).
        allows_early_stop: Whether to drop inputs whose loss has converged far below zero.
    """

    compute: Callable[[Tensor, Tensor], Tensor]
    allows_early_stop: bool = False


def run_apgd(
    network: Network,
    inputs: Tensor,
    classes: Tensor,
    config: APGDConfig,
    *,
    generator: torch.Generator,
    lower: Tensor | float = 0.0,
    upper: Tensor | float = 1.0,
    deadline: float = math.inf,
    is_confirmed: Confirmation | None = None,
) -> APGDResult:
    """Search for an adversarial example of each input.

    Args:
        network: Maps a float32 batch to scores of shape (n, K), or (n,) for class 1 of two, treating
            rows independently. A module runs on the device of its weights, a function on that of `inputs`.
        inputs: The clean inputs, shape (N, ...), within the bounds and on the grid.
        classes: The true labels or, if `config.targeted`, the targets. Shape (N,).
        config: The threat model and the effort.
        generator: The source of the random starts. It does not seed a stochastic network.
        lower: Minimum of each element, broadcast to `inputs`. A frozen feature has `lower == upper`.
        upper: Maximum of each element, broadcast to `inputs`.
        deadline: The `time.monotonic()` value after which no further step starts.
        is_confirmed: Maps input indices (n,) and their candidate examples (n, ...), both on the CPU, to a
            boolean mask (n,) of those that fool the real model. The search continues for the others.

    Raises:
        FeintError: The arguments are inconsistent, or the network's output has no gradient.
    """
    attack = _Attack(network, inputs, classes, config, generator, lower, upper, deadline, is_confirmed)
    return attack.run()


class _Attack:
    """The state of one call of `run_apgd`. Per-input state is on the CPU; a chunk's is on the device."""

    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        classes: Tensor,
        config: APGDConfig,
        generator: torch.Generator,
        lower: Tensor | float,
        upper: Tensor | float,
        deadline: float,
        is_confirmed: Confirmation | None,
    ) -> None:
        self._network, self._config, self._generator = network, config, generator
        self._deadline, self._is_confirmed = deadline, is_confirmed
        weights = (
            chain(network.parameters(), network.buffers()) if isinstance(network, torch.nn.Module) else ()
        )
        self._device = next(iter(weights), inputs).device
        self._inputs, self._classes = inputs.detach().cpu().float(), classes.cpu().long()
        self._lower, self._upper = (
            torch.as_tensor(bound).to(self._inputs).expand_as(self._inputs) for bound in (lower, upper)
        )
        self._validate_inputs()
        self._splitter = BatchSplitter(config.batch_size)

        count = len(inputs)
        self._examples = self._inputs.clone()
        self._best_margins, self._min_margins = torch.full((count,), torch.inf), torch.zeros(count)
        self._is_solved = torch.zeros(count, dtype=torch.bool)
        self._is_timed_out = torch.zeros(count, dtype=torch.bool)
        self._was_rejected = torch.zeros(count, dtype=torch.bool)
        self._had_nonzero_gradient = torch.zeros(count, dtype=torch.bool)
        self._had_nonfinite_gradient = torch.zeros(count, dtype=torch.bool)

    def _validate_inputs(self) -> None:
        if self._inputs.ndim < 2 or self._classes.shape != self._inputs.shape[:1]:
            raise FeintError(
                f"inputs have shape {tuple(self._inputs.shape)} and classes {tuple(self._classes.shape)}, "
                "but must have shapes (N, ...) and (N,)"
            )
        if not ((self._lower <= self._inputs) & (self._inputs <= self._upper)).all():
            raise FeintError("inputs must lie between lower and upper; pass the bounds of their range")
        if (step := self._config.quantization_step) and ((self._inputs / step + 0.5) % 1 - 0.5).abs().gt(
            GRID_TOLERANCE
        ).any():
            raise FeintError(
                f"inputs must be multiples of quantization_step={step}; round them, or pass None"
            )

    def run(self) -> APGDResult:
        """Run each loss on all unsolved inputs before the next, so that a deadline cuts the last losses."""
        all_indices = torch.arange(len(self._inputs))
        if len(all_indices):
            logits = self._splitter.map_slices(
                lambda rows: self._evaluate_clean(all_indices[rows]), len(all_indices)
            )
            for loss in self._create_losses(torch.cat(logits)):
                indices = all_indices[~self._is_solved]
                self._splitter.map_slices(partial(self._attack_chunk, loss, indices), len(indices))
        is_unsolved = ~self._is_solved
        has_zero_gradient = ~self._had_nonzero_gradient & ~self._is_timed_out
        return APGDResult(
            examples=self._examples,
            is_adversarial=self._is_solved,
            is_timed_out=is_unsolved & self._is_timed_out,
            has_invalid_gradient=is_unsolved & (has_zero_gradient | self._had_nonfinite_gradient),
            is_unconfirmed=is_unsolved & self._was_rejected,
        )

    @torch.no_grad()
    def _evaluate_clean(self, indices: Tensor) -> Tensor:
        """Record the clean margins, accept inputs that already meet the goal, and return mean logits."""
        points = self._inputs[indices].to(self._device)
        draws = [self._compute_logits(points, indices).cpu() for _ in range(self._config.draw_count)]
        logits = torch.stack(draws).mean(0).float()
        if self._classes.min() < 0 or self._classes.max() >= logits.shape[1]:
            raise FeintError(
                f"classes range from {int(self._classes.min())} to {int(self._classes.max())}, "
                f"but the network has the classes 0 to {logits.shape[1] - 1}"
            )
        scales = logits.abs().nan_to_num(0.0, posinf=0.0).amax(1)
        self._min_margins[indices] = self._config.min_relative_margin * scales
        margins = torch.stack([self._compute_margins(each, indices) for each in draws])
        self._best_margins[indices] = margins.mean(0)
        self._accept_examples(indices, self._inputs[indices], margins)
        return logits

    def _create_losses(self, clean_logits: Tensor) -> Iterator[_Loss]:
        """Yield the loss of each run."""
        config = self._config

        def compute_cross_entropy(logits: Tensor, indices: Tensor) -> Tensor:
            log_odds = losses.compute_log_odds(logits, self._classes[indices].to(logits.device))
            return log_odds if config.targeted else -log_odds

        def compute_dlr(targets: Tensor, logits: Tensor, indices: Tensor) -> Tensor:
            labels = None if config.targeted else self._classes[indices].to(logits.device)
            return losses.compute_dlr(logits, targets[indices].to(logits.device), labels)

        restart_count = RESTART_COUNTS[config.norm] if config.restart_count is None else config.restart_count
        target_count = TARGET_COUNTS[config.norm] if config.target_count is None else config.target_count
        yield from [_Loss(compute_cross_entropy)] * restart_count
        if config.targeted:
            yield from [_Loss(partial(compute_dlr, self._classes))] * min(target_count, 1)
            return
        other_logits = losses.exclude_class(clean_logits.nan_to_num(), self._classes)
        ranking = other_logits.topk(config.count_other_classes(clean_logits.shape[1]), dim=1).indices
        for targets in ranking.T[config.skipped_target_count :][:target_count]:
            yield _Loss(partial(compute_dlr, targets), allows_early_stop=config.draw_count == 1)

    @torch.no_grad()
    def _attack_chunk(self, loss: _Loss, all_indices: Tensor, rows: slice) -> None:
        """Do one run, from a random start, on the inputs `all_indices[rows]`."""
        config, indices = self._config, all_indices[rows]
        indices = indices[~self._is_solved[indices]]  # a retry after running out of memory has solved some
        if not len(indices) or self._check_timeout(indices):
            return
        origins = self._inputs[indices]
        lower, upper = (
            (bound[indices] - origins).flatten(1).to(self._device) for bound in (self._lower, self._upper)
        )
        feasible_set = FeasibleSet.create(config.norm, config.eps, lower, upper, config.quantization_step)
        if config.norm != "l1":
            start = feasible_set.sample_start(self._generator)
            self._ascend(MomentumAscent(feasible_set, start, config.iteration_count), loss, indices)
            return
        warm_up_count = int(_L1_WARM_UP_FRACTION * config.iteration_count)
        larger_sets = [replace(feasible_set, radius=factor * config.eps) for factor in _L1_WARM_UP_RADII]
        start = larger_sets[0].sample_start(self._generator)
        for larger_set in larger_sets:
            ascent = SparseAscent(larger_set, larger_set.project(start), warm_up_count)
            self._ascend(ascent, loss, indices, is_warm_up=True)
            if self._check_timeout(indices):
                return
            start = ascent.best
        remaining_count = config.iteration_count - len(larger_sets) * warm_up_count
        self._ascend(SparseAscent(feasible_set, feasible_set.project(start), remaining_count), loss, indices)

    def _ascend(self, ascent: Ascent, loss: _Loss, indices: Tensor, *, is_warm_up: bool = False) -> None:
        """Iterate until every input is solved. Warm-up iterates lie outside the ball and are no examples."""
        origins = self._inputs[indices].to(self._device)
        # The lowest margin need not coincide with the highest loss, so it is tracked separately.
        best_perturbations, best_margins = torch.zeros_like(ascent.current), self._best_margins[indices]
        for iteration in range(ascent.iteration_count + 1):
            points = origins + ascent.current.reshape(origins.shape)
            loss_values, gradient, margins = self._compute_gradient(points, loss, indices)
            if not is_warm_up:
                improved = margins.mean(0) < best_margins
                best_margins = torch.where(improved, margins.mean(0), best_margins)
                best_perturbations[improved] = ascent.current[improved]
                self._verify_candidates(self._meets_goal(margins, indices), indices, ascent.current, ascent)

            is_finished = self._is_solved[indices]
            if iteration == ascent.iteration_count or self._check_timeout(indices):
                is_finished[:] = True
            elif loss.allows_early_stop and (has_converged := ascent.find_converged_rows()) is not None:
                is_finished |= has_converged.cpu()
            if is_finished.any():
                has_new_best = ~self._is_solved[indices] & (best_margins < self._best_margins[indices])
                self._verify_candidates(is_finished & has_new_best, indices, best_perturbations, ascent)
                if is_finished.all():
                    return
                state = (indices, origins, best_perturbations, best_margins, loss_values, gradient)
                indices, origins, best_perturbations, best_margins, loss_values, gradient = (
                    each[~is_finished] for each in state
                )
                ascent.keep_rows(~is_finished)
            ascent.step(loss_values, gradient)

    def _check_timeout(self, indices: Tensor) -> bool:
        """Return whether the deadline has passed, and if so mark the inputs as timed out."""
        if is_timed_out := time.monotonic() >= self._deadline:
            self._is_timed_out[indices] = True
        return is_timed_out

    def _compute_logits(self, points: Tensor, indices: Tensor) -> Tensor:
        outputs = self._network(points.clone())  # the network may normalize its input in place
        logits = losses.convert_to_logits(outputs, are_probabilities=self._config.outputs_probabilities)
        if self._config.abstain_class is None or self._config.targeted:
            return logits
        return losses.merge_class(
            logits, self._config.abstain_class, self._classes[indices].to(logits.device)
        )

    def _compute_margins(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Return margins, on the CPU, that are negative where the goal is met."""
        margins = (
            losses.compute_margin(logits.detach(), self._classes[indices].to(logits.device)).cpu().float()
        )
        return -margins if self._config.targeted else margins

    def _meets_goal(self, margins: Tensor, indices: Tensor) -> Tensor:
        return (margins < -self._min_margins[indices]).all(0)

    def _compute_gradient(
        self, points: Tensor, loss: _Loss, indices: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss (n,) and its gradient (n, D), summed over draws, and the margins (draws, n)."""
        loss_values, margins, total_gradient = [], [], None
        points.requires_grad_()
        for _ in range(self._config.draw_count):
            with torch.enable_grad():
                logits = self._compute_logits(points, indices)
                values, gradient = loss.compute(logits, indices), None
                if values.requires_grad:
                    (gradient,) = torch.autograd.grad(values.sum(), points, allow_unused=True)
            if gradient is None:
                raise FeintError(
                    "the network's output has no input gradient; return scores without detaching"
                )
            total_gradient = gradient if total_gradient is None else total_gradient + gradient
            loss_values.append(values.detach().float())
            margins.append(self._compute_margins(logits, indices))
        assert total_gradient is not None
        total_gradient = total_gradient.flatten(1).contiguous()
        largest = total_gradient.abs().amax(1).cpu()
        self._had_nonzero_gradient[indices] |= largest > 0
        if not largest.isfinite().all():
            self._had_nonfinite_gradient[indices] |= ~largest.isfinite()
            total_gradient = total_gradient.nan_to_num(0.0)
        return torch.stack(loss_values).sum(0), total_gradient, torch.stack(margins)

    def _verify_candidates(
        self, mask: Tensor, indices: Tensor, perturbations: Tensor, ascent: Ascent
    ) -> None:
        """Round the rows that `mask` selects to the grid, evaluate them on fresh draws, and keep the best."""
        if not mask.any():
            return
        indices, perturbations = indices[mask], perturbations[mask]
        origins, step = self._inputs[indices], self._config.quantization_step
        if step is None:
            points = origins + perturbations.cpu().reshape(origins.shape)
        else:
            steps = ascent.feasible_set.select_rows(mask).round_to_steps(perturbations).reshape(origins.shape)
            points = (((origins.double() / step).round() + steps) * step).float()
        points = points.clamp(self._lower[indices], self._upper[indices])
        draws = (
            self._compute_logits(points.to(self._device), indices) for _ in range(self._config.draw_count)
        )
        margins = torch.stack([self._compute_margins(logits, indices) for logits in draws])
        improved = margins.mean(0) < self._best_margins[indices]
        self._best_margins[indices[improved]] = margins.mean(0)[improved]
        self._examples[indices[improved]] = points[improved]
        self._accept_examples(indices, points, margins)

    def _accept_examples(self, indices: Tensor, points: Tensor, margins: Tensor) -> None:
        """Mark as solved the inputs whose point meets the goal and is confirmed."""
        meets_goal = self._meets_goal(margins, indices)
        indices, points = indices[meets_goal], points[meets_goal]
        if self._is_confirmed is not None and len(indices):
            is_confirmed = torch.as_tensor(
                self._is_confirmed(indices, points), dtype=torch.bool, device="cpu"
            )
            self._was_rejected[indices[~is_confirmed]] = True
            indices, points = indices[is_confirmed], points[is_confirmed]
        self._is_solved[indices], self._examples[indices] = True, points
