"""The settings and the evidence about the model that all inputs of a run share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from feint.classifiers.input_space import InputSpace
from feint.classifiers.methods.base import Method
from feint.classifiers.models.surrogates import TorchSurrogate
from feint.classifiers.threat_model import Threat
from feint.core.arrays import Array

CONTROL_CLASS_COUNT = 2
"""Classes with a control input. Of two, at least one differs from any constant prediction."""


@dataclass(frozen=True)
class RunConfig:
    """The immutable settings of a run."""

    threat: Threat
    space: InputSpace
    methods: Sequence[Method]
    budget: int
    """Maximum number of queries per input."""
    seed: int
    is_targeted: bool
    iterate_starting_points: Callable[[Array, int, int | None], Iterator[Array]]
    """Yields starting points for a clean input, its label and its target."""
    class_names: Sequence[str] | None = None
    highest_class: tuple[int, str] = (0, "")
    """The highest label or target in the data, and a description of the input that has it."""
    surrogates: Sequence[TorchSurrogate] = ()
    setup_results: Mapping[Method, Any] = field(default_factory=dict)
    """The return value of `Method.prepare`, for each method that has a setup."""
    abstain_class: int | None = None
    """The class with which the model abstains."""
    is_stochastic: bool | None = None
    """The user's `Model.random` setting. None means that repeated queries decide."""
    output_shape: tuple[int, ...] | None = None
    """The shape of one row of the model's output, if stored outputs show it."""

    @cached_property
    def is_white_box(self) -> bool:
        return any(method.gradient_loss for method in self.methods)


@dataclass
class ModelEvidence:
    """Mutable facts about the model, established by one input's search and shared within a process."""

    is_stochastic: bool = False
    """Whether two identical calls have returned different responses."""
    is_batch_dependent: bool = False
    """Whether a response has depended on the other rows of its batch."""
    rejects_repeats: bool = False
    """Whether the model abstains on a point that it has received before, and classifies a near copy."""
    control_inputs: dict[int, Array] = field(default_factory=dict)
    """Clean inputs, in raw form, by the class that the model gave them. They serve as control queries."""
    outage_classes: set[int] = field(default_factory=set)
    """The classes that the model has returned for every input during an outage."""

    def add_control_input(self, predicted_class: int, raw_input: Array) -> None:
        """Keep `raw_input` if it is the first of its class, up to `CONTROL_CLASS_COUNT` classes."""
        if len(self.control_inputs) < CONTROL_CLASS_COUNT:
            self.control_inputs.setdefault(predicted_class, raw_input)

    def merge_from(self, other: "ModelEvidence") -> None:
        """Add the evidence of another process."""
        self.is_stochastic |= other.is_stochastic
        self.is_batch_dependent |= other.is_batch_dependent
        self.rejects_repeats |= other.rejects_repeats
        self.outage_classes |= other.outage_classes
        for predicted_class, raw_input in other.control_inputs.items():
            self.add_control_input(predicted_class, raw_input)
