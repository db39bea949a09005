"""APGD as a white-box method, which gets each gradient from the engine as one query."""

from typing import ClassVar, cast

import numpy as np
from pydantic import Field

from feint.classifiers.methods.apgd.config import BallNorm
from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import query_model_gradient
from feint.classifiers.threat_model import Threat


class Apgd(Method):
    """APGD (white-box): projected descent on the margin with an adaptive step size and random restarts."""

    name: ClassVar[str] = "apgd"
    needs: ClassVar[str] = "a torch or ONNX model, scores, Linf, L2 or L1, and an eps"
    gradient_loss = "margin"

    steps: int = Field(default=100, ge=1)
    """Steps per restart."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm != "l0" and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        import torch

        from feint.classifiers.methods.apgd.constraints import FeasibleSet
        from feint.classifiers.methods.apgd.steps import MomentumAscent, SparseAscent

        x, eps, norm = task.x, task.threat.eps, cast(BallNorm, task.threat.norm)
        assert eps is not None
        lower, upper = (torch.tensor(bound.reshape(1, -1)) for bound in task.perturbation_bounds)
        feasible_set = FeasibleSet.create(norm, eps, lower, upper, task.quantization_step or None)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        ascent_class = SparseAscent if norm == "l1" else MomentumAscent
        while True:
            ascent = ascent_class(feasible_set, feasible_set.sample_start(generator), self.steps)
            for _ in range(self.steps + 1):
                point = task.project(x + ascent.current.numpy().reshape(x.shape), eps)
                margin, gradient = yield from query_model_gradient(point)
                ascent.step(
                    torch.tensor([-margin]), -torch.tensor(gradient, dtype=torch.float32).reshape(1, -1)
                )
