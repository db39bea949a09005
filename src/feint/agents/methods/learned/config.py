"""Hyperparameters of the learned attacks, which both the method classes and the training code import."""

from typing import Literal

from pydantic import Field

from feint.core.settings import Settings


class TrainingConfig(Settings):
    """Hyperparameters of all learned attacks."""

    learning_rate: float = Field(default=1e-3, gt=0)


class MinibatchConfig(TrainingConfig):
    """Hyperparameters of training on minibatches from a replay buffer."""

    updates: int = Field(default=4000, ge=1)
    """Number of gradient steps, distributed over the budget."""
    batch: int = Field(default=64, ge=1)
    """Minibatch size."""


class ObservationNetworkConfig(MinibatchConfig):
    """Hyperparameters of `obs-nn-wb`."""

    objective: Literal["value", "critic", "td"] | None = None
    """`value` minimizes the agent's own Q-value of the induced action. `critic` learns a Q-function of the
    negated reward and maximizes it. `td` minimizes the TD error of the agent's Q-function on the negated
    reward. The default is `value`, or `critic` for an agent without Q-values."""
    discount: float = Field(default=0.98, ge=0, lt=1)


class ActionNetworkConfig(MinibatchConfig):
    """Hyperparameters of `act-nn-wb`."""

    discount: float = Field(default=0.98, ge=0, lt=1)
    bound: float | None = Field(default=None, gt=0)
    """Maximum offset to a Q-value. By default only eps, the fraction of replaced actions, is a limit."""


class SurrogateConfig(TrainingConfig):
    """Hyperparameters of attacks that train a surrogate policy."""

    architecture: Literal["same", "other"] = "other"
    """Whether the surrogate has the agent's hidden layer sizes. Weights are never copied."""


class DistillationConfig(SurrogateConfig, MinibatchConfig):
    """Hyperparameters of `obs-imi-bb`."""

    temperature: float = Field(default=0.01, gt=0)
    """Softmax temperature of the teacher's scores."""
