"""The result of attacking one input: its status, adversarial example and query count."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

Status = Literal["fooled", "held", "misclassified", "error"]

CONFIRMATION_REPEATS = 10
"""Number of repeated queries that confirm a success on a stochastic model."""
CONFIRMATION_THRESHOLD = 8
"""Minimum number of those repeats that must be adversarial."""
RADIUS_TOLERANCE = 1 + 1e-7
"""A distance that exceeds a radius by at most this factor counts as inside it."""

# Stored values of `Record.reason`. The engine revises these records when it learns more about the model.
UNCONFIRMED_SUCCESS = "a success from before the model was known to be random awaits confirmation"
UNCHECKED_ABSTENTION = "the model has abstained on every clean input, which may be an outage"
INTERMITTENT_CLEAN_ABSTENTION = "the model abstained on the clean input, and classified it when queried again"
CLEAN_ABSTENTION = "the model abstains on the clean input"


class LazyArray:
    """A descriptor for a field that holds an array, or in a large run a function that reads it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, value: Any) -> None:
        vars(record)[self._name] = None if value is self else value

    def __get__(self, record: object, owner: type) -> Any:
        value = self if record is None else vars(record)[self._name]
        return value() if callable(value) else value


@dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """One input's result. Only the status `"held"` counts as robust."""

    index: int
    """The input's index in the data set."""
    name: str | None
    """The input's file name, if it came from a file."""
    label: int | None
    target: int | None
    predicted: int | None
    """The model's class for the clean input."""
    status: Status
    reason: str
    queries: int
    """Number of rows that the model evaluated for this input, including the clean one."""
    budget: int
    distance: float | None
    """Norm of the perturbation from the input to `adversarial`, in the threat model's norm."""
    adversarial: Array | None = field(default=LazyArray(), repr=False)  # type: ignore[assignment]
    """An adversarial example, verified at batch size 1, in the input's shape and dtype."""
    fooled_as: int | None
    method: str | None
    """The method that found `adversarial`."""
    white_box: bool
    """Whether any method read the model's gradients."""
    invalid_answers: int
    """Number of model outputs that contained NaN or infinity."""
    failure: str | None
    """Why a method failed, even if another one succeeded."""
    trace: tuple[tuple[int, float], ...] = field(repr=False)
    """(query count, distance) of each closer adversarial example, whether or not it is within eps."""
    original: Array | None = field(default=LazyArray(), repr=False)  # type: ignore[assignment]
    """The clean input, stored only with `adversarial` or `best_example`."""
    abstentions: int = 0
    """Number of model outputs without a class. They are never adversarial."""
    random: bool = False
    """Whether the model was known to be stochastic. `adversarial` then fooled it in 8 of 10 repeats."""
    clean_accuracy: float | None = None
    """For a stochastic model, the fraction of repeats of the clean input that were classified correctly."""
    best_example: Array | None = field(default=LazyArray(), repr=False)  # type: ignore[assignment]
    """For a stochastic model, the most adversarial point found within eps, also if the input held."""
    expected_accuracy: float | None = None
    """The fraction of fresh, classified repeats of `best_example` that did not fool the model. It is scaled
    by the fraction of clean repeats that were classified, or in a targeted attack by `clean_accuracy`."""
    is_repeat_refused: bool = False
    """Whether `adversarial` fooled the model once, and the model classified no repeat of it."""
    discarded_successes: int = 0
    """Number of successes that were discarded because they did not reproduce at batch size 1."""
    flat: bool = False
    """Whether many candidates had tied scores, as from rounding or a tree ensemble."""
    batch_dependent: bool = False
    """Whether a candidate's output in a batch differed from its repeatable output at batch size 1."""
    misleading_scores: bool = False
    """Whether `auto` found that the scores do not lead to the decision boundary, and searched by labels."""
    inherited: bool = False
    """Whether a sweep copied this success from the run at a smaller eps."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self)}

    @property
    def is_sound(self) -> bool:
        """Whether the search had no errors, so that its failure to find a closer example is evidence."""
        return self.status != "error" and not self.invalid_answers and self.failure is None

    @property
    def queries_to_success(self) -> int | None:
        """The query count at which the model was first fooled within `distance`."""
        return self.trace[-1][0] if self.status == "fooled" else None

    @property
    def robust_probability(self) -> float:
        """This input's contribution to the robust accuracy at the threat model's eps, from 0 to 1."""
        if self.expected_accuracy is not None and self.status in ("held", "fooled"):
            return self.expected_accuracy
        return self.clean_probability if self.status == "held" else 0.0

    @property
    def clean_probability(self) -> float:
        """This input's contribution to the clean accuracy, from 0 to 1."""
        if self.predicted is None:
            return 0.0
        return float(self.predicted == self.label) if self.clean_accuracy is None else self.clean_accuracy

    def is_fooled_within(self, eps: float) -> bool:
        return self.distance is not None and self.distance <= eps * RADIUS_TOLERANCE

    def is_robust_at(self, eps: float) -> bool:
        """Return whether the input is classified correctly and a sound search failed within `eps`."""
        return self.is_sound and self.status != "misclassified" and not self.is_fooled_within(eps)

    def can_use_budget(self, budget: int, threat: Threat) -> bool:
        """Return whether raising the budget to `budget` could change this result."""
        is_searching = self.status == "held" or (self.status == "fooled" and threat.eps is None)
        # A stochastic model's search can leave part of the budget that it reserved for repeats.
        return is_searching and (self.queries == self.budget or self.random) and self.budget < budget

    def get_distance_after(self, query_count: int) -> float:
        """Return the smallest adversarial distance after `query_count` queries, or infinity."""
        return min((distance for count, distance in self.trace if count <= query_count), default=math.inf)
