"""The result of replaying one adversarial example."""

from dataclasses import dataclass

from feint.classifiers.records import Status


@dataclass(frozen=True, kw_only=True)
class ReplayRecord:
    """One example's result on the replayed model."""

    index: int
    """The input's index in the data set."""
    name: str | None
    """The input's file name, if it came from a file."""
    label: int | None
    status: Status
    """`"misclassified"` refers to the clean input, whose example then counts as neither fooled nor held."""
    accuracy: float
    """The input's contribution to the accuracy: 1 if it held, else 0. For a stochastic model with a correct
    clean prediction, the fraction of classified repeats that the example did not fool."""
    distance: float
    """Norm of the example's perturbation, in the source run's norm."""
    queries: int
    """Number of rows that the model evaluated, for the example and its clean input."""
    reason: str = ""
    """The cause of an error."""
    abstentions: int = 0
    """Number of outputs without a class. They are never adversarial."""
