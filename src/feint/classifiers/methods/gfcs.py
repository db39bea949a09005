"""GFCS (gradient first, coimage second), a score-based L2 attack with transfer-based search directions.

Lord, Mueller and Bertinetto, "Attacking deep networks with surrogate-based adversarial black-box methods
is easy", ICLR 2022.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import (
    Method,
    Search,
    SurrogateUse,
    Task,
    create_goal_weighting,
    create_random_weighting,
)
from feint.classifiers.methods.common.random_search import get_loss
from feint.classifiers.threat_model import Threat
from feint.optim.norms import normalize_l2

STEP_FRACTION = 2 / 12.27
"""The paper's step size divided by its eps."""


class GFCS(Method):
    """GFCS (score-based, with surrogates): step along surrogate gradients, then along random coimages."""

    name: ClassVar[str] = "gfcs"
    needs: ClassVar[str] = "surrogates, scores, L2 and an eps"
    surrogates: ClassVar[SurrogateUse] = "needed"

    step: float | None = Field(default=None, gt=0)
    """L2 step size. Defaults to 16% of eps, as in the paper."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm == "l2" and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        eps, reference_class = task.threat.eps, task.reference_class
        assert eps is not None
        step_size, best_result = self.step or STEP_FRACTION * eps, task.clean
        untried_indices = rng.permutation(len(task.surrogates)).tolist()
        while True:
            if untried_indices:
                competing_class = next(int(c) for c in best_result.ranking[0] if c != reference_class)
                index = untried_indices.pop()
                weighting = create_goal_weighting(reference_class, task.target is not None, competing_class)
            else:
                index, weighting = int(rng.integers(len(task.surrogates))), create_random_weighting(rng)
            direction = normalize_l2(task.surrogates[index](best_result.sent, weighting)[0])
            for sign in (1, -1):
                result = yield task.project(best_result.sent[0] + sign * step_size * direction, eps)[None]
                if get_loss(task, result) < get_loss(task, best_result):
                    best_result, untried_indices = result, rng.permutation(len(task.surrogates)).tolist()
                    break
