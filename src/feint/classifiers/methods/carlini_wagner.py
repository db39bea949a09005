"""The Carlini-Wagner (C&W) attack, a white-box L2 attack.

Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks", IEEE S&P 2017.
"""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from feint.classifiers.methods.base import Method, Search, Task
from feint.classifiers.methods.common.gradients import GradientOracle, query_model_gradient
from feint.classifiers.methods.common.line_search import query_eps_projection
from feint.classifiers.methods.common.sampling import sample_gaussian
from feint.classifiers.threat_model import Threat
from feint.optim.adam import Adam
from feint.optim.norms import compute_norm

TANH_SCALE = 1.5
"""Extends the range of tanh past the input bounds, so that pixels on a bound have a nonzero gradient."""
MAX_LATENT = math.atanh(1 / TANH_SCALE)
"""The tanh-space value that maps to the upper input bound."""
MAX_LEARNING_RATE = 0.05
"""The upper limit of the default `rate`."""
EPS_PROJECTION_INTERVAL = 10
"""Steps between queries of the iterate's projection onto the eps-ball."""
RESTART_NOISE_STD = 0.1
"""The tanh-space noise that is added after each round until one succeeds."""


class CarliniWagner(Method):
    """C&W (white-box): Adam on the squared L2 norm plus c times the margin, with a binary search on c."""

    name: ClassVar[str] = "cw"
    needs: ClassVar[str] = "a torch or ONNX model, scores and L2"
    gradient_loss = "margin"

    steps: int = Field(default=200, ge=1)
    """Adam steps per value of c."""
    rate: float | None = Field(default=None, gt=0)
    """Initial learning rate in tanh space. By default it scales with a linearized model's perturbation."""
    c: float | None = Field(default=None, gt=0)
    """Initial weight of the margin. Defaults to twice the value that a linearized model requires."""
    kappa: float = Field(default=0.0, ge=0)
    """Confidence: the margin by which the iterates must be adversarial."""

    def fits(self, threat: Threat, targeted: bool) -> bool:
        return threat.access == "scores" and threat.norm == "l2"

    def search(self, task: Task, rng: np.random.Generator) -> Search[None]:
        return self.search_with_oracle(task, rng, query_model_gradient)

    def search_with_oracle(
        self, task: Task, rng: np.random.Generator, oracle: GradientOracle
    ) -> Search[None]:
        """Run the attack with the margins and gradients from `oracle`."""
        x = task.x
        margin, gradient = yield from oracle(x)
        gradient_norm = max(compute_norm(gradient, "l2"), 1e-6)
        linearized_distance = max(margin + self.kappa, 1e-6) / gradient_norm
        c = self.c or 4 * linearized_distance / gradient_norm
        rate = self.rate or min(max(4 * linearized_distance / x.size**0.5, 1e-3), MAX_LEARNING_RATE)
        c_lower, c_upper, success_count = 0.0, math.inf, 0
        latent = np.arctanh((2 * x - 1) / TANH_SCALE)
        while True:  # each round is warm-started from the previous one
            adam, has_succeeded = Adam(x.shape), False
            for step in range(1, self.steps + 1):
                tanh = np.tanh(latent)
                point = np.clip((1 + TANH_SCALE * tanh) / 2, 0, 1)
                margin, gradient = yield from oracle(point)
                is_adversarial = margin < -self.kappa
                # A success in the first half of a round is due to the previous c.
                has_succeeded |= is_adversarial and 2 * step > self.steps
                total_gradient = 2 / c * (point - x) + (0 if is_adversarial else gradient)
                latent -= rate / (1 + success_count) * adam.compute_direction(total_gradient * (1 - tanh**2))
                np.clip(latent, -MAX_LATENT, MAX_LATENT, out=latent)
                if step % EPS_PROJECTION_INTERVAL == 0:
                    yield from query_eps_projection(task, point)
            if has_succeeded:
                c_upper, success_count = c, success_count + 1
            else:
                c_lower, c_upper = c, c_upper if c_upper > 1.1 * c else math.inf
            c = min(max((c_lower + c_upper) / 2, 1e-12), 10 * c, 1e12)
            if not success_count:  # the boundary is farther than estimated, or the gradient vanishes
                rate = self.rate or min(3 * rate, MAX_LEARNING_RATE)
                latent += RESTART_NOISE_STD * sample_gaussian(rng, x.shape)
