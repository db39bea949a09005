"""Track the smallest adversarial perturbation of one input, and enforce the threat model's eps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feint.classifiers.input_space import InputSpace, count_levels
from feint.classifiers.methods.base import Method, QueryResult
from feint.classifiers.threat_model import Threat
from feint.core.arrays import LEVELS, Array
from feint.optim.norms import compute_norm, compute_norms

FLOAT32_NORM_FACTOR = 1 + 1e-5
"""Maximum ratio of a norm computed in float32 to the true norm."""
EPS_ROUNDING_FACTOR = 1 + 1e-12
"""Tolerance on eps, since sums of 8-bit levels are inexact in float64."""


class AdversarialExample(NamedTuple):
    """A point that fooled the model, shape (C, H, W), with its distance from the clean input."""

    point: Array
    predicted_class: int
    method: Method
    distance: float


class BestExampleTracker:
    """The nearest adversarial example of one input, and the history of its distance.

    Args:
        raw_input: The clean input in the user's shape and dtype.
        x: The clean input as float32 in [0, 1], shape (C, H, W).
        threat: The threat model.
        space: The input space.
    """

    def __init__(self, raw_input: Array, x: Array, threat: Threat, space: InputSpace) -> None:
        self._raw_input, self._x, self._norm, self._space = raw_input, x, threat.norm, space
        self.radius = compute_success_radius(threat, space)
        """The largest distance that counts as a success."""
        self.trace: list[tuple[int, float]] = []
        """(query count, distance) of each improvement, within `radius` or not."""
        self.min_distance = math.inf
        self.best: AdversarialExample | None = None
        """The nearest example, if it is within `radius`."""
        self.previous: AdversarialExample | None = None
        """The example that `best` replaced."""
        self.verified: AdversarialExample | None = None
        """The nearest example that has fooled the model at batch size 1."""
        self.rejection_count = 0
        """The number of successes that were classified as not adversarial at batch size 1."""
        self.is_repeat_refused = False
        """Whether `verified` stands because the model classified none of its repeats."""
        self.failure: str | None = None

    @property
    def needs_verification(self) -> bool:
        return self.best is not self.verified

    def add_successes(self, result: QueryResult, query_counts: Sequence[int], method: Method) -> None:
        """Pass the adversarial rows of `result` to `add_example`. `query_counts` has each row's count."""
        if len(query_counts) == 1:
            distance = compute_norm(result.sent[0] - self._x, self._norm)
            rows = [0] if distance <= self.min_distance * FLOAT32_NORM_FACTOR else []
        else:
            adversarial_rows = result.fooled.nonzero()[0]
            perturbations = result.sent.take(adversarial_rows, axis=0)
            perturbations -= self._x
            distances = compute_norms(perturbations, self._norm)
            running_minimum = np.minimum.accumulate(np.minimum(distances, self.min_distance))
            rows = adversarial_rows[distances <= running_minimum * FLOAT32_NORM_FACTOR].tolist()
        for row in rows:
            self.add_example(result.sent[row], query_counts[row], result.ranking.item(row, 0), method)

    def add_example(self, point: Array, query_count: int, predicted_class: int, method: Method) -> None:
        """Record an adversarial `point` if it is the nearest so far, as measured on the user's form of it."""
        space = self._space
        if space.is_lossless and not space.is_quantized:  # the raw form differs only in layout
            perturbation = point.astype(np.float64)
            perturbation -= self._x
        else:
            perturbation = space.compute_perturbation(self.convert_to_raw(point), self._raw_input)
        if (distance := compute_norm(perturbation, self._norm)) >= self.min_distance:
            return
        if method.yields_quantized and (space.clip_and_quantize(point, self._x) != point).any():
            self.failure = f"{method.name} sent a candidate that is out of bounds or not quantized"
            return
        while self.trace and self.trace[-1][1] <= distance:  # unverified points before a rejected one
            self.trace.pop()
        self.trace.append((query_count, distance))
        self.min_distance = distance
        if distance <= self.radius:
            self.previous = self.best
            self.best = AdversarialExample(point.copy(), predicted_class, method, distance)

    def mark_verified(self, is_repeat_refused: bool = False) -> None:
        """Record that `best` has fooled the model at batch size 1, or that no repeat was classified."""
        self.verified, self.is_repeat_refused = self.best, is_repeat_refused

    def reject_best(self) -> None:
        """Discard `best`, which did not reproduce, and fall back to the last verified example."""
        self.rejection_count += 1
        if self.radius < math.inf:
            self.discard_successes()
            return
        self.trace.pop()
        self.best, self.previous = self.verified, None
        self.min_distance = self.best.distance if self.best else math.inf

    def discard_successes(self) -> None:
        """Discard every example within `radius`, verified or not."""
        self.trace = [entry for entry in self.trace if entry[1] > self.radius]
        self.best = self.previous = self.verified = None
        self.min_distance = self.trace[-1][1] if self.trace else math.inf

    def get_trace(self) -> tuple[tuple[int, float], ...]:
        """Return `trace` without the unverified points that are nearer than the result."""
        return tuple(entry for entry in self.trace if entry[1] >= self.min_distance)

    def convert_to_raw(self, point: Array) -> Array:
        """Return `point` in the user's shape and dtype. The result may be a view."""
        raw_point: Array = self._space.to_raw(point[None], self._raw_input)[0]
        return raw_point


def compute_success_radius(threat: Threat, space: InputSpace) -> float:
    if threat.eps is None:
        return math.inf
    if space.is_quantized and threat.norm == "linf":
        return count_levels(threat.eps) / LEVELS
    return threat.eps * EPS_ROUNDING_FACTOR
