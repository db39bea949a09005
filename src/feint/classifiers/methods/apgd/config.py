"""The settings of APGD. Importing this does not import torch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from feint.core.errors import FeintError

BallNorm = Literal["linf", "l2", "l1"]

RESTART_COUNTS = {"linf": 1, "l2": 1, "l1": 5}
"""Default number of cross-entropy runs, as in the papers."""
TARGET_COUNTS = {"linf": 9, "l2": 9, "l1": 5}
"""Default number of targeted DLR runs, as in the papers."""


@dataclass(frozen=True, kw_only=True)
class APGDConfig:
    """The threat model and the effort of `run_apgd`.

    Attributes:
        norm: The norm of the ball.
        eps: The radius of the ball, in input units.
        targeted: Whether the given classes are targets to reach, instead of labels to leave.
        quantization_step: Grid spacing of inputs and examples, such as 1 / 255. None is continuous.
        outputs_probabilities: Whether the network returns probabilities instead of logits.
        draw_count: Forward passes per evaluation of a stochastic network. Gradients are averaged over
            them, and an example is adversarial only if it is in all of them.
        iteration_count: Steps per run.
        restart_count: Cross-entropy runs. The default is 1, or 5 for L1.
        target_count: Most DLR runs. The default is 9, or 5 for L1. A targeted attack has at most one.
        skipped_target_count: The number of most probable other classes that the DLR runs skip.
        abstain_class: The class with which the network abstains. Predicting it is never adversarial.
        min_relative_margin: Margin by which an example must be adversarial, as a fraction of the largest
            absolute clean logit, so that it reproduces on a runtime with other rounding errors.
        batch_size: Most inputs per forward pass. It is halved whenever the device runs out of memory.
    """

    norm: BallNorm
    eps: float
    targeted: bool = False
    quantization_step: float | None = None
    outputs_probabilities: bool = False
    draw_count: int = 1
    iteration_count: int = 100
    restart_count: int | None = None
    target_count: int | None = None
    skipped_target_count: int = 0
    abstain_class: int | None = None
    min_relative_margin: float = 2e-5
    batch_size: int = 128

    def __post_init__(self) -> None:
        if self.norm not in get_args(BallNorm):
            raise FeintError(f"norm is {self.norm!r}, but APGD supports only {get_args(BallNorm)}")
        for name in ("eps", "quantization_step", "draw_count", "iteration_count", "batch_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise FeintError(f"{name} is {value}, but must be positive and finite")
        for name in ("restart_count", "target_count", "skipped_target_count", "min_relative_margin"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise FeintError(f"{name} is {value}, but must be at least 0")

    def count_other_classes(self, class_count: int) -> int:
        """Return how many of the network's `class_count` classes meet the goal for one input."""
        return 1 if self.targeted else class_count - 1 - (self.abstain_class is not None)
