"""HopSkipJump (HSJA), a decision-based L2 and Linf attack.

Chen, Jordan and Wainwright, "HopSkipJumpAttack: A Query-Efficient Decision-Based Attack", IEEE S&P 2020.
"""

from functools import partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import (
    BOUNDARY_PROBE_WIDTH,
    compute_bisection_tolerance,
    estimate_boundary_normal,
)
from feint.classifiers.methods.common.line_search import BoundaryProjector
from feint.classifiers.methods.common.sampling import sample_gaussian_blocks
from feint.classifiers.methods.common.starting_points import (
    EarlyStopping,
    find_starting_point,
    run_with_restarts,
)
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array
from feint.optim.norms import compute_norm

MAX_BACKTRACKING_STEPS = 12
"""The number of step sizes, each half the previous one, that are tried along a normal."""
MAX_STALLED_STEPS = 8
"""The number of iterations without progress after which the attack restarts."""


class HopSkipJump(Method):
    """HopSkipJump (decision-based): estimate the boundary normal, step along it and bisect back."""

    name: ClassVar[str] = "hopskipjump"
    needs: ClassVar[str] = "L2 or Linf"

    probes: int = Field(default=100, ge=2)
    """Probes in the first iteration. Iteration t uses √t times as many."""
    width: float = Field(default=BOUNDARY_PROBE_WIDTH, ge=1e-6, le=1)
    """Standard deviation of a probe per coordinate. On 8-bit inputs, at least one quantization step."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.norm in ("l2", "linf")

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return run_with_restarts(
            partial(find_starting_point, task, rng), partial(self._minimize_distance, task, rng)
        )

    def _minimize_distance(self, task: Task, rng: np.random.Generator, starting_point: Array) -> Search[None]:
        x, norm, width = task.x, task.threat.norm, max(self.width, task.quantization_step)
        projector, early_stopping = BoundaryProjector(task, rng), EarlyStopping(MAX_STALLED_STEPS)
        perturbation = starting_point - x

        def sample_offsets(probe_count: int) -> Array:
            offsets = sample_gaussian_blocks(rng, (probe_count, *x.shape))
            offsets *= width
            return offsets

        for iteration in count(1):
            tolerance = compute_bisection_tolerance(width, compute_norm(perturbation, "l2"))
            distance = yield from projector.find_minimum_radius(
                perturbation, compute_norm(perturbation, norm), tolerance=tolerance
            )
            if not early_stopping.should_continue(distance):
                return
            perturbation = projector.project_to_radius(perturbation, distance)
            probe_count = int(self.probes * iteration**0.5)
            normal = yield from estimate_boundary_normal(task, x + perturbation, sample_offsets, probe_count)
            step = (np.sign(normal) if norm == "linf" else normal) * (distance / iteration**0.5)
            for halving_count in range(MAX_BACKTRACKING_STEPS):
                result = yield (x + perturbation + step / 2**halving_count)[None]
                if result.fooled[0]:
                    perturbation = result.sent[0] - x
                    break
