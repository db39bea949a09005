"""Projected gradient descent (PGD), a white-box Linf and L2 attack.

Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards Deep Learning Models Resistant to Adversarial
Attacks", ICLR 2018.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import (
    GradientOracle,
    query_model_gradient,
    take_projected_step,
)
from feint.classifiers.methods.common.sampling import sample_unit_ball
from feint.classifiers.threat_model import Threat


class Pgd(Method):
    """PGD (white-box): projected steepest descent on the margin, with random restarts."""

    name: ClassVar[str] = "pgd"
    needs: ClassVar[str] = "a torch or ONNX model, scores, Linf or L2, and an eps"
    gradient_loss = "margin"  # the cross-entropy's gradient underflows on a model with large logits

    steps: int = Field(default=50, ge=1)
    """Steps per restart."""
    rate: float | None = Field(default=None, gt=0)
    """Step size. By default it decays linearly from eps / 4 to 0 in each restart."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm in ("linf", "l2") and threat.eps is not None

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return self.search_with_oracle(task, rng, query_model_gradient)

    def search_with_oracle(
        self, task: Task, rng: np.random.Generator, oracle: GradientOracle
    ) -> Search[None]:
        """Run the attack with the gradients from `oracle`."""
        x, eps, perturbation = task.x, task.threat.eps, np.zeros_like(task.x)
        assert eps is not None
        while True:
            for step in range(self.steps + 1):
                _, gradient = yield from oracle(task.project(x + perturbation, eps))
                step_size = self.rate or eps / 4 * (1 - step / self.steps)
                perturbation = take_projected_step(task, perturbation, gradient, step_size, eps)
            if task.threat.norm == "linf":
                perturbation = eps * (2 * rng.random(x.shape, dtype=np.float32) - 1)
            else:
                perturbation = eps * sample_unit_ball(rng, (1, *x.shape))[0]
